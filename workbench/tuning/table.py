"""Conversion of tuning-log entries to a table."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from workbench.ops.matmul import trial_log
from workbench.ops.matmul.problems import SCHEDULE_TYPES

_LEADING_COLUMNS = ["run", "stage", "candidate", "status", "median_ms", "spread_ms", "gop_per_s"]
_SHAPE_COLUMNS = ["rows", "outputs", "depth"]
_TRAILING_COLUMNS = ["operation", *_SHAPE_COLUMNS, "shape_class", "cold", "cpu", "time", "detail"]


def tuning_trials() -> pd.DataFrame:
    """Return every trial in the log, oldest first. docs/tuning.md describes the columns."""
    return build_trial_table(trial_log.read_entries())


def build_trial_table(entries: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    rows = [
        {**entry, **(entry["schedule"] if isinstance(entry.get("schedule"), dict) else {})}
        for entry in entries
    ]
    schedule_types = [
        schedule_type
        for schedule_type in SCHEDULE_TYPES
        if any(schedule_type._fields[0] in row for row in rows)
    ]
    setting_names = [
        name for schedule_type in schedule_types or SCHEDULE_TYPES[:1] for name in schedule_type._fields
    ]
    table = pd.DataFrame(rows, columns=[*_LEADING_COLUMNS, *setting_names, *_TRAILING_COLUMNS])
    for name in ("median_ms", "spread_ms", *_SHAPE_COLUMNS, *setting_names):
        numbers = pd.to_numeric(table[name], errors="coerce").astype(float)  # invalid values become NaN
        if any(schedule_type.__annotations__.get(name) is bool for schedule_type in SCHEDULE_TYPES):
            table[name] = numbers.where(numbers.isin([0, 1])).astype("boolean")
        elif name.endswith("_ms"):
            table[name] = numbers
        else:
            table[name] = numbers.where((numbers % 1 == 0) & (numbers.abs() < 2**53)).astype("Int64")
    table["gop_per_s"] = (
        2e-6 * table[_SHAPE_COLUMNS].astype(float).prod(axis=1, skipna=False) / table["median_ms"]
    )
    return table
