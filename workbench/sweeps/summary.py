"""Aggregation of an error table to one row per scheme, and selection of the best schemes."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.schemes import PRESETS
from workbench.sweeps.coverage import identify_tensors, select_shared_tensors
from workbench.sweeps.error_table import OUTPUT_SQNR
from workbench.sweeps.metrics import METRICS, compute_metric_columns, compute_sqnr_db, get_required_means

SIZE_STEP_BITS = 0.5
MAX_SCHEMES_TO_BENCHMARK_ALL = 16
_SCHEME_COLUMNS = ["format", "family", "bits", "group", "block"]
_RESULT_COLUMNS = ["values", "bits_per_value", "sqnr_db", "max_error", "flushed_blocks", "status"]


def summarize(errors: pd.DataFrame) -> pd.DataFrame:
    """Aggregate each scheme's error over the tensors that have every scheme, and sort by size.

    The metrics are those of the concatenated tensors; `attrs["excluded_tensors"]` lists any others. Failed
    rows count only in `failed_tensors`, and a scheme that failed on a tensor where another succeeded is
    never on the Pareto front.

    Raises:
        ValueError: no tensor was measured under every scheme.
    """
    metrics = [name for name in METRICS if name in errors]
    required_columns = ["tensor", "scheme", *_SCHEME_COLUMNS, *_RESULT_COLUMNS, *get_required_means(metrics)]
    if missing_columns := [name for name in required_columns if name not in errors]:
        raise ValueError(f"errors must be a table from sweep, got one with no {missing_columns[0]!r} column.")
    errors = select_shared_tensors(errors)
    rows = errors.reset_index(drop=True)
    rows.attrs = {}  # pandas copies them at every step
    rows = rows.assign(tensor=identify_tensors(rows)).astype({"scheme": str})
    rows = rows.drop_duplicates(["tensor", "scheme", "mse"])  # overlapping sweeps repeat rows
    is_ok, scheme = rows["status"] == "ok", rows["scheme"]
    # Different results for one tensor and scheme are averaged, so the tensor has one weight in every scheme.
    weights = 1 / rows.groupby(["tensor", "scheme"])["scheme"].transform("size")

    def sum_weighted(column: "pd.Series[Any]") -> "pd.Series[int]":
        return (column * weights).groupby(scheme).sum().round().astype(int)

    # A scheme that failed everywhere still has a size.
    element_weights = (rows["values"] * weights).where(is_ok | ~is_ok.groupby(scheme).transform("any"), 0)

    grouped = rows.groupby("scheme", sort=False)
    summary = grouped[["method"] * ("method" in rows) + _SCHEME_COLUMNS].first().fillna({"method": "rtn"})
    summary["tensors"] = sum_weighted(is_ok)
    summary["values"] = sum_weighted(rows["values"].where(is_ok, 0))

    def compute_weighted_mean(name: str) -> "pd.Series[float]":
        """Average a column; NaN if a contributing row lacks it, as after concatenating sweeps."""
        terms = (rows[name] * element_weights).where(element_weights > 0, 0.0)
        total = terms.groupby(scheme).sum().mask(terms.isna().groupby(scheme).any())
        return (total / element_weights.groupby(scheme).sum()).loc[summary.index]

    means = {name: compute_weighted_mean(name) for name in get_required_means(metrics)}
    output_columns = {}
    if OUTPUT_SQNR in rows:
        # Layers' outputs differ widely in magnitude, so their noise ratios are averaged.
        rows["output_noise"] = compute_output_noise_ratio(rows)
        output_columns[OUTPUT_SQNR] = compute_sqnr_db(
            np.ones(len(summary)), compute_weighted_mean("output_noise")
        )
    summary = summary.assign(
        bits_per_value=compute_weighted_mean("bits_per_value"),
        sqnr_db=compute_sqnr_db(means["signal_power"], means["mse"]),
        **output_columns,
        worst_sqnr_db=grouped["sqnr_db"].min(),
        max_error=grouped["max_error"].max(),
        mse=means["mse"],
        signal_power=means["signal_power"],
        **compute_metric_columns(metrics, means),
        flushed_blocks=grouped["flushed_blocks"].sum(),
        failed_tensors=sum_weighted(~is_ok),
    )
    is_complete = rows[is_ok].groupby("scheme")["tensor"].nunique() == rows.loc[is_ok, "tensor"].nunique()
    result = _mark_pareto_front(summary, is_complete.reindex(summary.index, fill_value=False)).reset_index()
    result.attrs.update(errors.attrs)
    return result


def compute_output_noise_ratio(errors: pd.DataFrame) -> "pd.Series[float]":
    """Compute each row's noise-to-signal ratio at its layer's output."""
    noise: pd.Series[float] = 10 ** (-errors[OUTPUT_SQNR] / 10)
    return noise.mask(errors["mse"] == 0, 0)


def _mark_pareto_front(summary: pd.DataFrame, is_eligible: "pd.Series[bool]") -> pd.DataFrame:
    quality = summary["sqnr_db"].where(is_eligible).fillna(-np.inf)
    # Rounding makes sizes that differ only by the order of a sum count as equal.
    order = np.lexsort((-quality, summary["bits_per_value"].round(9)))
    quality = quality.iloc[order]
    return summary.iloc[order].assign(pareto=quality > quality.cummax().shift(fill_value=-np.inf))


def get_nominal_bits(summary: pd.DataFrame) -> "pd.Series[float]":
    """Round the sizes for comparison with a budget, so that NVFP4 with its tensor scale fits 4.5 bits."""
    return summary["bits_per_value"].round(2)


def select_best_per_bit_budget(summary: pd.DataFrame) -> pd.DataFrame:
    """Select the best scheme for each budget, in steps of 0.5 bit, if it improves on smaller budgets."""
    front = summary[summary["pareto"]].sort_values(["bits_per_value", "sqnr_db"])
    budgets = np.ceil(get_nominal_bits(front) / SIZE_STEP_BITS) * SIZE_STEP_BITS
    return front.assign(budget_bits=budgets).drop_duplicates("budget_bits", keep="last")


def select_schemes_to_benchmark(summary: pd.DataFrame) -> list[str]:
    """Select every scheme of a small sweep, or the presets and the best per bit width of a large one."""
    if len(summary) <= MAX_SCHEMES_TO_BENCHMARK_ALL:
        return list(summary["scheme"])
    best = select_best_per_bit_budget(summary).drop_duplicates("bits")
    return [name for name in summary["scheme"] if name in PRESETS or name in set(best["scheme"])]
