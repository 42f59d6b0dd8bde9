"""Registry of the kinds of table that reports accept."""

import pandas as pd

from workbench.reports import errors, models, speeds
from workbench.reports.document import Kind

# To report another kind, add it here. Reports follow this order.
KINDS = [*models.KINDS, errors.KIND, speeds.KIND]
_TABLE_PRODUCERS = "wb.sweep (not its summary), wb.benchmark or another of the workbench's measurements"


def detect_table_kind(table: object) -> Kind:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(
            f"expected a table from {_TABLE_PRODUCERS}, got {type(table).__name__}; "
            "wb.read_table opens a saved one"
        )
    columns = set(table.columns)
    # A table may also have all columns of a simpler kind, so ties go to the kind with more columns.
    kind = min(KINDS, key=lambda kind: (len(kind.columns - columns) / len(kind.columns), -len(kind.columns)))
    if missing := sorted(kind.columns - columns):
        raise ValueError(
            f"expected a table from {_TABLE_PRODUCERS}, got one with no column {', '.join(missing)}"
        )
    if table.empty:
        raise ValueError(f"the table of {kind.name} has no rows")
    return kind
