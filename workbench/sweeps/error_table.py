"""Construction of an error table from the kernels' error sums."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.jobs.result_store import Columns
from workbench.methods.layer_config import LayerConfig
from workbench.ops.blocks import Matrix
from workbench.ops.error_measurement import ERROR_COLUMNS, Status
from workbench.ops.tensors import compute_stored_bytes
from workbench.schemes import names
from workbench.sweeps.error_sums import ErrorSums
from workbench.sweeps.grid import Trial, get_trial_scheme, pin_trial_seed
from workbench.sweeps.metrics import (
    MEAN_TO_SUM_COLUMN,
    METRICS,
    compute_metric_columns,
    compute_sqnr_db,
    get_metric_column_names,
)

OUTPUT_SQNR = "output_sqnr_db"

_MEAN_TO_SUM_INDEX = {name: ERROR_COLUMNS.index(sum_name) for name, sum_name in MEAN_TO_SUM_COLUMN.items()}
_STATUS, _MAX_ERROR, _FLUSHED_BLOCKS = map(ERROR_COLUMNS.index, ("status", "max_error", "flushed_blocks"))
_NON_FINITE, _SCALE_OVERFLOW = int(Status.NON_FINITE), int(Status.SCALE_OVERFLOW)


class RowBatch(NamedTuple):
    """Finished rows of one tensor."""

    tensor_name: str
    trials: Sequence[Trial]
    columns: Columns
    cache_key: str | None  # None without a store
    is_from_store: bool = False


def get_result_column_names(metrics: Sequence[str], has_inputs: bool = False) -> list[str]:
    """Return the names of the measured columns, in the table's order."""
    size_columns = ["rows", "columns", "values", "bits_per_value"]
    error_columns = ["sqnr_db", *[OUTPUT_SQNR] * has_inputs, "mse", "max_error", "signal_power"]
    return [*size_columns, *error_columns, *get_metric_column_names(metrics), "flushed_blocks", "status"]


def compute_result_columns(
    matrix: Matrix, trials: Sequence[Trial], sums: ErrorSums, detailed: bool
) -> Columns:
    """Compute the measured columns from `sums`, with all the optional metrics if `detailed`."""
    flags, row_count = sums[:, _STATUS].astype(int), len(trials)
    is_non_finite, is_ok = flags & _NON_FINITE > 0, flags & (_NON_FINITE | _SCALE_OVERFLOW) == 0
    valid_sums = np.where(is_ok[:, None], sums, np.nan)
    means = {
        name: valid_sums[:, column] / matrix.element_count for name, column in _MEAN_TO_SUM_INDEX.items()
    }
    means["signal_power"] = np.where(is_non_finite, np.nan, matrix.statistics.mean_square)
    shape = tuple(matrix.values.shape)
    return {
        "rows": np.full(row_count, matrix.shape[0]),
        "columns": np.full(row_count, matrix.shape[1]),
        "values": np.full(row_count, matrix.element_count),
        "bits_per_value": np.array(
            [8 * _count_stored_bytes(trial, matrix, shape) / matrix.element_count for trial in trials]
        ),
        "sqnr_db": compute_sqnr_db(means["signal_power"], means["mse"]),
        "mse": means["mse"],
        "max_error": valid_sums[:, _MAX_ERROR],
        "signal_power": means["signal_power"],
        **(compute_metric_columns(METRICS, means) if detailed else {}),
        "flushed_blocks": np.where(is_ok, sums[:, _FLUSHED_BLOCKS], 0).astype(int),
        "status": np.where(is_ok, "ok", np.where(is_non_finite, "non-finite input", "scale overflow")),
    }


def _count_stored_bytes(trial: Trial, matrix: Matrix, shape: tuple[int, ...]) -> int:
    if isinstance(trial, LayerConfig):
        return trial.compute_stored_bytes(matrix.shape, matrix.shape[1], 0)
    return compute_stored_bytes(trial, shape)


def build_scheme_columns(trials: Sequence[Trial]) -> dict[str, Any]:
    """Build the columns that describe schemes. `method` and `seed` appear only if a trial has one."""
    methods = [trial.method if isinstance(trial, LayerConfig) else "rtn" for trial in trials]
    schemes = [get_trial_scheme(trial) for trial in trials]
    seeds = [get_trial_scheme(pin_trial_seed(trial)).seed for trial in trials]
    has_seeds = any(seed is not None for seed in seeds)
    return {
        "scheme": [str(scheme) for scheme in trials],
        **({"method": methods} if set(methods) - {"rtn"} else {}),
        **{
            name: [getattr(scheme, name) for scheme in schemes]
            for name in ("format", "family", "bits", "group")
        },
        "block": [names.format_block(scheme.block) for scheme in schemes],
        **({"seed": pd.array(seeds, dtype="UInt64")} if has_seeds else {}),
    }


def build_error_table(
    batches: Sequence[RowBatch],
    tensor_names: Iterable[str],
    trials: Sequence[Trial],
    column_names: Sequence[str],
) -> pd.DataFrame:
    """Concatenate `batches`, and sort the rows in the order of `tensor_names`, then of `trials`."""
    scheme_table = pd.DataFrame(build_scheme_columns(trials))
    if not batches:
        return pd.DataFrame(columns=["tensor", *scheme_table, *column_names])
    tensor_index_by_name = {name: index for index, name in enumerate(tensor_names)}
    scheme_index_by_name = {name: index for index, name in enumerate(scheme_table["scheme"])}
    row_counts = [len(batch.trials) for batch in batches]
    tensor_indices = np.repeat([tensor_index_by_name[batch.tensor_name] for batch in batches], row_counts)
    scheme_indices = np.array(
        [scheme_index_by_name[str(scheme)] for batch in batches for scheme in batch.trials]
    )
    order = np.lexsort((scheme_indices, tensor_indices))
    return pd.DataFrame(
        {
            "tensor": pd.Series(list(tensor_index_by_name)).array.take(tensor_indices[order]),
            **{name: scheme_table[name].array.take(scheme_indices[order]) for name in scheme_table.columns},
            **{
                name: np.concatenate([batch.columns[name] for batch in batches])[order]
                for name in column_names
            },
        }
    )
