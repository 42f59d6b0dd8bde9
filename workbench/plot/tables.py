"""Validation and selection of the tables passed to plots and reports."""

from typing import Any

import pandas as pd

from workbench.plot.formatting import format_count, format_name_list, truncate_name
from workbench.schemes import scheme
from workbench.sweeps import summarize
from workbench.sweeps.coverage import EXCLUDED_KEY, partition_by_schemes, select_shared_tensors


def validate_table(table: pd.DataFrame, columns: set[str], producer: str) -> None:
    """Raise unless ``table`` is a non-empty DataFrame with ``columns``. ``producer`` names its source."""
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"expected a table from {producer}, got {type(table).__name__}")
    if missing := sorted(columns - set(table.columns)):
        raise ValueError(f"expected a table from {producer}, got one with no column {', '.join(missing)}")
    if table.empty:
        raise ValueError(f"the table from {producer} has no rows")


def get_scheme_summary(errors: pd.DataFrame) -> pd.DataFrame:
    """Return one row per scheme, from a sweep's table or from its summary."""
    validate_table(errors, {"scheme", "family", "bits_per_value", "sqnr_db"}, "wb.sweep")
    if "pareto" not in errors:
        return summarize(errors)
    return select_same_tensors(errors).sort_values("bits_per_value")


def select_same_tensors(table: pd.DataFrame) -> pd.DataFrame:
    """Select the rows of the tensors that have every scheme. Concatenated summaries are only validated."""
    if {"tensor", "scheme", "sqnr_db"} <= set(table):
        return select_shared_tensors(table)
    if {"scheme", "failed_tensors", "signal_power"} <= set(table):
        # Within one summary, these rows have the same size and power, and so count as one tensor.
        complete = table[(table["failed_tensors"] == 0) | table.get("pareto", False)]
        if partition_by_schemes(complete.assign(tensor="")).nunique() > 1:
            raise ValueError(
                "Schemes can be compared only on the same tensors, and this table joins summaries of "
                "different tensors. Plot each summary separately, or summarize the joined sweeps."
            )
    return table


def describe_coverage(table: pd.DataFrame) -> list[str]:
    """Return plot notes on the measurements that ``table`` lacks."""
    notes = []
    if unfinished := table.attrs.get("unfinished_rows"):
        notes.append(f"The sweep was stopped, and lacks {format_count(unfinished, 'row')}.")
    if excluded := table.attrs.get(EXCLUDED_KEY):
        notes.append(f"Not in every scheme, so excluded: {format_name_list(map(truncate_name, excluded))}")
    return notes


def get_row_families(table: pd.DataFrame, column: str) -> "pd.Series[Any]":
    """Return the ``family`` column, or else the family of each scheme in ``column`` (None if invalid)."""
    if "family" in table:
        return table["family"]
    return table[column].map({name: find_scheme_family(name) for name in table[column].unique()})


def find_scheme_family(name: object) -> str | None:
    try:
        return scheme(str(name)).family
    except ValueError:
        return None
