"""`benchmark`: argument validation, the timing cache and the result table."""

import os
import platform
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, fields
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.hardware import limits, machine
from workbench.jobs.code_hash import compute_code_hash
from workbench.jobs.hashing import hash_content
from workbench.jobs.result_store import ResultStore, StorePath
from workbench.methods.layer_config import get_stored_scheme
from workbench.ops.backend import get_device_backend
from workbench.ops.devices import CPU, Device, validate_device
from workbench.ops.runtime import get_thread_count
from workbench.ops.tensors import compute_stored_bytes
from workbench.progress import create_progress_bar, keep_partial_table
from workbench.schemes import Scheme, SchemeLike
from workbench.sweeps.error_table import build_scheme_columns
from workbench.sweeps.grid import to_list
from workbench.timing.runner import (
    NO_BATCH,
    BenchmarkRunner,
    TimingRecord,
    compute_time_bounds,
)

_CODE_HASH = compute_code_hash(__name__)
_LIMIT_COLUMNS = [field.name for field in fields(limits.Limits)]


def benchmark(
    schemes: pd.DataFrame | Iterable[SchemeLike] | SchemeLike,
    shape: tuple[int, int] = (4096, 4096),
    batches: Iterable[int] = (1, 32),
    progress: bool = True,
    *,
    store: StorePath | None = None,
    device: Device = CPU,
) -> pd.DataFrame:
    """Time `quantize`, `dequantize` and `linear` for each scheme, or each scheme of a table.

    The weights are seeded normal float32 values of `shape` (out x in). Memory-bound calls run with cold
    caches, as a layer of a large model does. docs/performance.md lists the columns.
    `store` is a directory that caches timings; only those from this machine are reused.
    On a GPU, `linear` takes bfloat16 inputs, and times are measured between CUDA events.
    After an interrupt or an error, `get_partial_table` returns the rows of the finished schemes.
    """
    if isinstance(schemes, pd.DataFrame) and "scheme" not in schemes:
        raise ValueError(f"schemes must have a 'scheme' column if it is a table, got {list(schemes)}.")
    requested_schemes = to_list(schemes["scheme"] if isinstance(schemes, pd.DataFrame) else schemes)
    unique_schemes = list(dict.fromkeys(map(get_stored_scheme, requested_schemes)))
    if not unique_schemes:
        raise ValueError("There is no scheme to benchmark: schemes must not be empty.")
    dimensions, requested_batches = to_list(shape), to_list(batches)
    sizes = dimensions + requested_batches
    if len(dimensions) != 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise ValueError(
            f"shape (two sizes) and batches must be positive integers, got {shape} and {requested_batches}."
        )

    weight_shape = int(dimensions[0]), int(dimensions[1])
    batch_sizes = list(dict.fromkeys([NO_BATCH, *map(int, requested_batches)]))
    device = validate_device(device)
    timings = _TimingCache(store, weight_shape, device)
    missing_batches = {
        scheme: untimed_batches
        for scheme in unique_schemes
        if (untimed_batches := [batch for batch in batch_sizes if not timings.get_records(scheme, batch)])
    }
    build_table = partial(_build_table, timings, unique_schemes, weight_shape, batch_sizes, device)
    if missing_batches:
        with (
            keep_partial_table(build_table),
            closing(timings),
            create_progress_bar("Timing", len(missing_batches) + 1, progress) as bar,
            torch.no_grad(),
        ):
            runner = BenchmarkRunner(weight_shape, batch_sizes[1:], device)
            bar.update()
            for scheme, untimed_batches in missing_batches.items():
                timings.add_records(runner.time_scheme(scheme, untimed_batches), runner.limits)
                bar.update()
    return build_table()


def _build_table(
    timings: "_TimingCache",
    schemes: list[Scheme],
    shape: tuple[int, int],
    batches: list[int],
    device: torch.device,
) -> pd.DataFrame:
    """Build the rows of the schemes that have timings for all `batches`, which starts with `NO_BATCH`."""
    finished_schemes = [
        scheme for scheme in schemes if all(timings.get_records(scheme, batch) for batch in batches)
    ]
    if not finished_schemes:
        table = pd.DataFrame()
        table.attrs["unfinished_schemes"] = len(schemes)
        return table
    best_limits = reduce(limits.Limits.merge_max, timings.limits)
    input_dtype = get_device_backend(device).inference_dtype
    device_columns = {
        "device": str(device),
        "input_type": str(input_dtype).removeprefix("torch."),
    }
    rows = [
        _build_row(scheme, record, shape, best_limits) | device_columns
        for scheme in finished_schemes
        for record in sorted(
            (record for batch in batches for record in timings.get_records(scheme, batch)),
            key=lambda record: record.operation if record.batch else "",
        )
    ]
    table = pd.DataFrame(rows).astype({"batch": "Int64"})
    if "seed" in table:  # without a conversion through float64
        table["seed"] = pd.DataFrame(rows, dtype=object)["seed"].astype("UInt64")
    device_argument = "" if device == CPU else f", device={str(device)!r}"
    scheme_names = [str(scheme) for scheme in schemes]
    call = f"wb.benchmark({scheme_names}, shape={shape}, batches={batches[1:]}{device_argument})"
    table.attrs.update(call=call, machine=machine.describe_machine(), limits=asdict(best_limits))
    if len(finished_schemes) < len(schemes):
        table.attrs["unfinished_schemes"] = len(schemes) - len(finished_schemes)
    return table


class _TimingCache:
    """The timings of one shape on this machine, in memory and optionally in a result store."""

    def __init__(self, store_path: StorePath | None, shape: tuple[int, int], device: torch.device) -> None:
        self.limits: list[limits.Limits] = []
        self._records: dict[tuple[str, int], dict[str, TimingRecord]] = {}
        self._store = None if store_path is None else ResultStore(store_path, "timings", _CODE_HASH)
        if self._store:
            # The host name distinguishes machines with the same processor and different memory.
            self._key = hash_content(
                repr((shape, device, machine.describe_machine(), platform.node(), os.cpu_count()))
            )
            stored_columns = self._store.find_rows(self._key, [*TimingRecord._fields, *_LIMIT_COLUMNS])
            for row in zip(*(column.tolist() for column in stored_columns.values()), strict=True):
                self._index_records(
                    [TimingRecord(*row[: -len(_LIMIT_COLUMNS)])], limits.Limits(*row[-len(_LIMIT_COLUMNS) :])
                )

    def get_records(self, scheme: Scheme, batch: int) -> list[TimingRecord]:
        return list(self._records.get((str(scheme), batch), {}).values())

    def add_records(self, records: list[TimingRecord], hardware_limits: limits.Limits) -> None:
        if self._store:
            rows = pd.DataFrame(records).assign(**asdict(hardware_limits))
            self._store.add_rows(self._key, {name: rows[name].tolist() for name in rows.columns})
        self._index_records(records, hardware_limits)

    def close(self) -> None:
        if self._store:
            self._store.merge_small_files()

    def _index_records(self, records: list[TimingRecord], hardware_limits: limits.Limits) -> None:
        self.limits.append(hardware_limits)
        for record in records:
            self._records.setdefault((record.scheme, record.batch), {})[record.operation] = record


def _build_row(
    scheme: Scheme, record: TimingRecord, shape: tuple[int, int], best_limits: limits.Limits
) -> dict[str, Any]:
    bounds, median = compute_time_bounds(record, best_limits), record.median_s
    limit = max(bounds, key=bounds.__getitem__)
    return {
        **{name: column[0] for name, column in build_scheme_columns([scheme]).items()},
        "bits_per_value": 8 * compute_stored_bytes(scheme, shape) / (shape[0] * shape[1]),
        "operation": record.operation,
        "batch": record.batch or None,
        "rows": shape[0],
        "columns": shape[1],
        "median_ms": 1e3 * median,
        "spread_ms": 1e3 * record.spread_s,
        "gb_per_s": (record.read_bytes + record.written_bytes) / median / 1e9,
        "gop_per_s": record.operations / median / 1e9 if record.operations else np.nan,
        "limit": limit,
        "limit_ms": 1e3 * bounds[limit],
        "share_of_limit": bounds[limit] / median,
        "dense": record.dense,
        "dense_ms": 1e3 * record.dense_s,
        "speedup_vs_dense": record.dense_s / median,
        "threads": get_thread_count(),
        "status": "ok" if record.is_right else "wrong result",
    }
