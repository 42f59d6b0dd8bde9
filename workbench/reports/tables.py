"""Conversion of DataFrames to formatted report tables."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pandas as pd

from workbench.plot.formatting import format_count, format_decibels
from workbench.plot.style import get_family_style
from workbench.reports.document import Folded, Heading, Row, Table

MISSING_VALUE_TEXT = "\N{EN DASH}"


class Column(NamedTuple):
    heading: str
    format_value: Callable[[Any], str] = str
    is_number: bool = True


def build_sqnr_column(heading: str) -> Column:
    return Column(heading, lambda sqnr_db: format_decibels(sqnr_db, unit=""))


COLUMNS = {
    "budget_bits": Column("Budget", "{:.1f} bits".format, is_number=False),
    "scheme": Column("Scheme", is_number=False),
    "family": Column("Family", is_number=False),
    "tensor": Column("Tensor", is_number=False),
    "shape": Column("Shape"),
    "bits_per_value": Column("Bits per value", "{:.3f}".format),
    "megabytes": Column("Size (MB)", "{:,.2f}".format),
    "sqnr_db": build_sqnr_column("SQNR (dB)"),
    "worst_sqnr_db": build_sqnr_column("Worst tensor (dB)"),
    "mse": Column("MSE", "{:.2e}".format),
    "max_error": Column("Largest error", "{:.3g}".format),
    "pareto": Column("On the front", lambda is_on_front: "yes" if is_on_front else ""),
    "operation": Column("Operation", is_number=False),
    "batch": Column("Batch", "{:.0f}".format),
    "median_ms": Column("Median (ms)", "{:.3f}".format),
    "spread_ms": Column("Spread (ms)", "{:.3f}".format),
    "gb_per_s": Column("GB/s", "{:.1f}".format),
    "gop_per_s": Column("GOP/s", "{:,.0f}".format),
    "share_of_limit": Column("Share of limit", "{:.0%}".format),
    "limit": Column("Limit", is_number=False),
    "speedup_vs_dense": Column("Speed vs dense", "{:.2f}x".format),
    "threads": Column("Threads"),
    "what": Column("What happened", is_number=False),
    "count": Column("Count"),
    "where": Column("Where", is_number=False),
    "schemes": Column("Schemes", is_number=False),
}


def build_table(frame: pd.DataFrame, columns: Mapping[str, Column] | None = None) -> Table:
    """Format `frame` using `COLUMNS` plus `columns`. A ``family`` column colours a dot before each scheme."""
    column_specs, names = COLUMNS | dict(columns or {}), [name for name in frame.columns if name != "family"]
    rows = [
        Row(
            get_family_style(record["family"]).color if "family" in record else None,
            [
                MISSING_VALUE_TEXT if pd.isna(record[name]) else column_specs[name].format_value(record[name])
                for name in names
            ],
        )
        for record in frame.to_dict("records")
    ]
    has_dots = "family" in frame
    headings = [
        Heading(column_specs[name].heading, column_specs[name].is_number, has_dots and name == "scheme")
        for name in names
    ]
    return Table(headings, rows)


def build_folded_table(title: str, table: Table) -> Folded:
    return Folded(title, format_count(len(table.rows), "row"), table)


def drop_duplicates_and_attrs(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` without duplicate rows, or the attrs that pandas would copy in every operation."""
    rows = table.drop_duplicates(ignore_index=True)
    rows.attrs = {}
    return rows
