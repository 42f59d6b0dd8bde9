"""`sweep` and `Sweep`: argument validation, job creation and the result table."""

import math
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import closing
from typing import Any

import pandas as pd

from workbench.hardware import machine
from workbench.jobs.executors import run_jobs, validate_executor
from workbench.jobs.result_store import StorePath
from workbench.ops.arrays import Array, get_matrix_shape
from workbench.ops.devices import Device, validate_device
from workbench.ops.preprocessing import normalize_importance
from workbench.progress import create_progress_bar, keep_partial_table
from workbench.schemes import Scheme, SchemeLike
from workbench.sources import load
from workbench.sweeps.cache import SweepCache
from workbench.sweeps.error_table import RowBatch, build_error_table, get_result_column_names
from workbench.sweeps.grid import Group, build_trials, to_bounded_list
from workbench.sweeps.layer_inputs import resolve_layer_inputs
from workbench.sweeps.metrics import validate_metrics
from workbench.sweeps.tensor_job import TensorJob

MAX_ROWS = 20_000_000  # a few gigabytes


def sweep(
    source: Any = None,
    formats: Iterable[SchemeLike] | None = None,
    bits: Iterable[int] | None = None,
    groups: Iterable[Group] | None = None,
    schemes: Iterable[SchemeLike] | None = None,
    *,
    metrics: Iterable[str] = (),
    importance: Array | Mapping[str, Array] | None = None,
    inputs: Array | Mapping[str, Array] | None = None,
    methods: Iterable[str] | None = None,
    calibration: Array | Mapping[str, Array] | None = None,
    store: StorePath | None = None,
    executor: Executor | None = None,
    device: Device | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Measure the error of each scheme on each tensor, one row per pair. docs/sweeps.md lists the columns.

    After an interrupt or an error, `get_partial_table` returns the finished rows.

    Args:
        source: anything that `load` takes.
        formats: "int", "fp" and "lloyd" expand over `bits`, and every format but a preset over `groups`.
        importance: per-column error weights, for schemes with a scale search.
        inputs: the rows that each weight multiplies, as `capture` returns them; adds `output_sqnr_db`.
        methods: calibration methods to combine with each scheme, such as "rtn", "gptq" or "awq+gptq".
        calibration: separate input rows for the methods; by default the first three quarters of `inputs`.
        store: a directory that caches finished rows, so that a rerun measures only the missing ones.
        executor: distributes the tensors over its workers.
        device: where to measure, one tensor at a time; by default, each tensor's own device.
    """
    return Sweep(
        *(source, formats, bits, groups, schemes),
        metrics=metrics,
        importance=importance,
        inputs=inputs,
        methods=methods,
        calibration=calibration,
        store=store,
        executor=executor,
        device=device,
    ).finish(progress)


class Sweep:
    """A sweep that runs as it is iterated. It takes the arguments of `sweep`, and validates them eagerly.

    Each iteration measures one batch and yields the completed fraction. Leaving the loop stops the work, and
    a new loop resumes it. `table` may be called at any time, from any thread.

    Attributes:
        total_rows, finished_rows: the final and the current row count of the table.
        reused_rows: the number of finished rows that came from the store.
    """

    def __init__(
        self,
        source: Any = None,
        formats: Iterable[SchemeLike] | None = None,
        bits: Iterable[int] | None = None,
        groups: Iterable[Group] | None = None,
        schemes: Iterable[SchemeLike] | None = None,
        *,
        metrics: Iterable[str] = (),
        importance: Array | Mapping[str, Array] | None = None,
        inputs: Array | Mapping[str, Array] | None = None,
        methods: Iterable[str] | None = None,
        calibration: Array | Mapping[str, Array] | None = None,
        store: StorePath | None = None,
        executor: Executor | None = None,
        device: Device | None = None,
    ) -> None:
        axes = {"formats": formats, "bits": bits, "groups": groups, "schemes": schemes, "methods": methods}
        grid_arguments = {
            name: to_bounded_list(values) for name, values in axes.items() if values is not None
        }
        self.schemes, metric_names = build_trials(**grid_arguments), validate_metrics(metrics)
        target_device = None if device is None else validate_device(device)
        self._executor, tensors = validate_executor(executor), load(source)
        shapes = {name: tuple(shape) for name, shape in tensors.shapes.items() if math.prod(shape)}
        if not shapes:
            raise ValueError(f"There is nothing to sweep: every tensor of {tensors.name} is empty.")
        if len(shapes) * len(self.schemes) > MAX_ROWS:
            raise ValueError(
                f"{len(shapes):,} tensors and {len(self.schemes):,} schemes exceed the limit of {MAX_ROWS:,} "
                "rows in one table; sweep them in parts."
            )
        layer_inputs = resolve_layer_inputs(inputs, calibration, shapes, self.schemes)
        skip_reasons = {
            name: "it has no inputs" if name in shapes else "it is empty"
            for name in tensors
            if name not in layer_inputs
        }
        shapes = {name: shapes[name] for name in layer_inputs}
        importance_by_name = _resolve_importance(
            importance, shapes, [trial for trial in self.schemes if isinstance(trial, Scheme)]
        )
        self._column_names = get_result_column_names(metric_names, inputs is not None)
        self._cache = None if store is None else SweepCache(store, self._column_names)

        self._jobs = {}
        for name in shapes:
            arrays = layer_inputs[name] | (
                {"importance": importance_by_name[name]} if importance_by_name else {}
            )
            entry, is_cached = tensors.entries[name], store is not None
            self._jobs[name] = TensorJob(
                name, entry, self.schemes, arrays, bool(metric_names), target_device, is_cached
            )

        self._finished_batches: list[RowBatch] = []
        self.total_rows, self.finished_rows, self.reused_rows = len(shapes) * len(self.schemes), 0, 0
        self._total_work, self._finished_work = sum(map(math.prod, shapes.values())) * len(self.schemes), 0
        options = {"metrics": metric_names, "device": target_device and str(target_device)}
        call_arguments = grid_arguments | {name: value for name, value in options.items() if value}
        self._attrs = {
            "source": tensors.name,
            **({"revision": tensors.revision} if tensors.revision else {}),
            **({"restored": tensors.restored} if tensors.restored else {}),
            "left_out": tensors.left_out | skip_reasons,
            "call": _format_call(
                tensors.expression,
                call_arguments,
                importance=importance,
                inputs=inputs,
                calibration=calibration,
            ),
        }

    def __iter__(self) -> Generator[float, None, None]:
        try:
            with closing(self._run_jobs()) as steps:
                for _ in steps:
                    yield self._finished_work / self._total_work
        finally:
            if self._cache:
                self._cache.store.merge_small_files()

    def finish(self, progress: bool = True) -> pd.DataFrame:
        """Measure the remaining rows, and return the table."""
        with keep_partial_table(self.table):
            with (
                create_progress_bar("Sweeping", self._total_work, progress) as bar,
                closing(iter(self)) as steps,
            ):
                for _ in steps:
                    bar.update(self._finished_work - bar.n)
            return self.table()

    def table(self) -> pd.DataFrame:
        """Return the finished rows. `attrs["unfinished_rows"]` counts the missing ones, if any."""
        batches = self._finished_batches.copy()
        table = build_error_table(batches, self._jobs, self.schemes, self._column_names)
        table.attrs.update(self._attrs, machine=machine.describe_machine())
        if len(table) < self.total_rows:
            started_names = {batch.tensor_name for batch in batches}
            skip_reasons = {
                name: "the sweep stopped before it" for name in self._jobs if name not in started_names
            }
            table.attrs["left_out"] = table.attrs["left_out"] | skip_reasons
            table.attrs["unfinished_rows"] = self.total_rows - len(table)
        return table

    def _run_jobs(self) -> Generator[None, None, None]:
        remaining_jobs = dict(self._jobs)
        for batch in self._finished_batches:
            remaining_jobs[batch.tensor_name] = remaining_jobs[batch.tensor_name].exclude_trials(batch.trials)
        jobs = [job for job in remaining_jobs.values() if job.trials]
        return run_jobs(jobs, self._record_batch, self._executor, self._cache)

    def _record_batch(self, batch: RowBatch) -> None:
        row_count = len(batch.trials)
        if not row_count:
            return
        if self._cache and not batch.is_from_store:
            self._cache.save_results(batch)
        self._finished_batches.append(batch)
        self.finished_rows += row_count
        self.reused_rows += row_count * batch.is_from_store
        self._finished_work += row_count * self._jobs[batch.tensor_name].input_element_count


def _resolve_importance(
    importance: Array | Mapping[str, Array] | None, shapes: dict[str, tuple[int, ...]], schemes: list[Scheme]
) -> Mapping[str, Array]:
    """Validate `importance` for every tensor up front, so that a long sweep cannot fail near its end."""
    if importance is None:
        return {}
    search_scheme = next((scheme for scheme in schemes if scheme.search), None)
    if search_scheme is None:
        raise ValueError(
            "importance requires a scale search, and no scheme has one: add one such as 'int4-g32-search'."
        )
    importance_by_name = importance if isinstance(importance, Mapping) else dict.fromkeys(shapes, importance)
    for name, shape in shapes.items():
        if name not in importance_by_name:
            raise ValueError(f"importance has no entry for the tensor {name!r}.")
        try:
            normalize_importance(importance_by_name[name], get_matrix_shape(shape)[1], search_scheme)
        except ValueError as error:
            raise type(error)(f"For the tensor {name!r}, {error}") from None
    return importance_by_name


def _format_call(source: str, arguments: dict[str, Any], **objects: Any) -> str:
    argument_texts = [source, *(f"{name}={_format_argument(values)}" for name, values in arguments.items())]
    argument_texts += [f"{name}={name}" for name, value in objects.items() if value is not None]
    return f"wb.sweep({', '.join(argument_texts)})"


def _format_argument(value: Any) -> str:
    """Format `value` as a Python expression whose only free variable is `wb`."""
    if isinstance(value, Scheme):
        return f"wb.{value!r}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_format_argument, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return repr(value.tolist() if hasattr(value, "tolist") else value)
