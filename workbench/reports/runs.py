"""Grouping of a report's tables into runs. A run is one source measured on one machine."""

import ast
import re
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PureWindowsPath
from typing import Any

import pandas as pd

from workbench.plot.formatting import truncate_name
from workbench.reports.document import Kind
from workbench.reports.kinds import KINDS, detect_table_kind

RUN_COLUMN = "run"  # the run label in a combined table; `attrs["runs"]` then has each run's attrs
_MAX_PART_COUNT = 8
_STRING_LITERAL_PATTERN = re.compile(r"""(['"])(?:\\.|(?!\1)[^\\])*\1""")


@dataclass
class Run:
    tables: list[tuple[Kind, pd.DataFrame]] = field(default_factory=list)

    def get_attr_values(self, key: str, kind: Kind | None = None) -> list[Any]:
        """Return the distinct values of `attrs[key]` over the run's tables."""
        values = [
            table.attrs[key]
            for table_kind, table in self.tables
            if key in table.attrs and kind in (None, table_kind)
        ]
        values = [_strip_directories(value) for value in values] if key == "call" else values
        return [value for index, value in enumerate(values) if value not in values[:index]]

    def list_tensors(self) -> list[str]:
        return [name for _, table in self.tables if "tensor" in table for name in table["tensor"].unique()]

    def get_skipped_tensors(self, kind: Kind | None = None) -> dict[str, str]:
        """Return the skip reason of each tensor that none of the run's sweeps measured."""
        swept = set(self.list_tensors())
        reasons = (item for left_out in self.get_attr_values("left_out", kind) for item in left_out.items())
        return {name: reason for name, reason in reasons if name not in swept}

    def merge_tables(self, kind: Kind) -> pd.DataFrame | None:
        """Concatenate the tables of `kind` and merge their attrs, dropping duplicate rows."""
        tables = [table for table_kind, table in self.tables if table_kind is kind]
        if not tables:
            return None
        merged = tables[0].copy() if len(tables) == 1 else pd.concat(tables).drop_duplicates()
        merged.attrs = {key: value for table in reversed(tables) for key, value in table.attrs.items()}
        for key, separator in (("source", ", "), ("revision", ", "), ("call", "\n")):
            if merged.attrs.get(key):
                merged.attrs[key] = separator.join(filter(None, self.get_attr_values(key, kind)))
        if "left_out" in merged.attrs:
            merged.attrs["left_out"] = self.get_skipped_tensors(kind)
        if "restored" in merged.attrs:
            merged.attrs["restored"] = dict(ChainMap(*self.get_attr_values("restored", kind)))
        planned_row_count = max(len(table) + table.attrs.get("unfinished_rows", 0) for table in tables)
        if merged.attrs.pop("unfinished_rows", 0) and planned_row_count > len(merged):
            merged.attrs["unfinished_rows"] = planned_row_count - len(merged)
        return merged.reset_index(drop=True)

    def accepts_table(self, kind: Kind, table: pd.DataFrame) -> bool:
        return not any(
            table_kind is kind and kind.clash and kind.clash(other, table)
            for table_kind, other in self.tables
        )


def group_into_runs(tables: Any) -> dict[str, Run]:
    """Group tables into runs, by label. Unlabelled tables form one run unless they conflict."""
    labelled: dict[str, Run] = {}
    unlabelled: list[Run] = []
    for label, table in _flatten_tables(tables, None):
        kind = detect_table_kind(table)
        if label is not None:
            run = labelled.setdefault(label, Run())
            if not run.accepts_table(kind, table):
                raise ValueError(
                    f"tables[{label!r}] must be one run, but has conflicting tables of {kind.name}; "
                    "give each its own label"
                )
        else:
            compatible_runs = [run for run in unlabelled if run.accepts_table(kind, table)]
            same_machine = [
                run for run in compatible_runs if table.attrs.get("machine") in run.get_attr_values("machine")
            ]
            if not compatible_runs:
                unlabelled.append(Run())
            run = (same_machine or compatible_runs or unlabelled[-1:])[0]
        run.tables.append((kind, table))
    if not labelled and not unlabelled:
        raise ValueError(
            "tables must contain at least one table, such as one from wb.sweep or wb.benchmark, "
            f"got {tables!r}"
        )
    return labelled | dict(zip(_generate_labels(unlabelled, set(labelled)), unlabelled, strict=True))


def split_incomparable_runs(runs: Mapping[str, Run]) -> dict[str, Run]:
    """Replace each run whose schemes were measured on different tensors by one run for each set."""
    result: dict[str, Run] = {}
    for label, run in runs.items():
        if len(parts := _split_run(run)) == 1:
            result[label] = run
        else:
            prefix = f"{label}, " if len(runs) > 1 else ""
            result |= {
                prefix + name: part for name, part in zip(_generate_labels(parts, set()), parts, strict=True)
            }
    return result


def _split_run(run: Run) -> list[Run]:
    """Split a run by its kinds' partitions. Tables of kinds without one go to the first part."""
    parts: dict[object, Run] = defaultdict(Run)
    for kind in KINDS:
        tables = [table for table_kind, table in run.tables if table_kind is kind]
        if not (kind.partition and tables):
            continue
        if len(tables) == 1 and tables[0].attrs.get("unfinished_rows"):
            return [run]  # its chapter excludes the tensor at which the sweep was interrupted
        indices = kind.partition(pd.concat(tables, keys=range(len(tables))))
        if indices.nunique() > _MAX_PART_COUNT:
            raise ValueError(
                f"Schemes can be compared only on the same tensors, and the table of {kind.name} has "
                f"{indices.nunique()} sets of tensors with different schemes. "
                f"The limit is {_MAX_PART_COUNT}: filter it by whole schemes or whole tensors."
            )
        for position, table in enumerate(tables):
            for index, rows in table.groupby(indices.loc[[position]].to_numpy(), sort=False):
                rows.attrs = table.attrs
                parts[index].tables.append((kind, rows))
    if len(parts) < 2:
        return [run]
    next(iter(parts.values())).tables += [(kind, table) for kind, table in run.tables if not kind.partition]
    return list(parts.values())


def group_tables_by_kind(runs: Mapping[str, Run]) -> Iterator[tuple[Kind, dict[str, pd.DataFrame]]]:
    for kind in KINDS:
        if tables := {
            label: table for label, run in runs.items() if (table := run.merge_tables(kind)) is not None
        }:
            yield kind, tables


def _flatten_tables(container: Any, label: str | None) -> Iterator[tuple[str | None, Any]]:
    if isinstance(container, pd.DataFrame) and RUN_COLUMN in container and len(container):
        for name, rows in container.groupby(container[RUN_COLUMN].fillna("").astype(str), sort=False):
            table = rows.drop(columns=RUN_COLUMN)
            table.attrs = (
                container.attrs["runs"].get(name, {}) if "runs" in container.attrs else container.attrs
            )
            yield str(name) if label is None else f"{label}, {name}", table
    elif hasattr(container, "report_tables"):
        yield from _flatten_tables(container.report_tables(), label)
    elif isinstance(container, Mapping) and label is None:
        for name, tables in container.items():
            yield from _flatten_tables(tables, str(name))
    elif isinstance(container, Iterable) and not isinstance(container, pd.DataFrame | str | bytes):
        for item in container:
            yield from _flatten_tables(item, label)
    else:
        yield label, container


def _generate_labels(runs: list[Run], used_labels: set[str]) -> list[str]:
    """Label the runs by the first of source, processor and tensors that is unique, or else by number."""
    machines: list[dict[str, str]] = [next(iter(run.get_attr_values("machine")), {}) for run in runs]
    candidates = (
        [", ".join(run.get_attr_values("source")) for run in runs],
        [machine.get("Processor", "").partition(" (")[0] for machine in machines],
        [_describe_tensors(run.list_tensors()) for run in runs],
    )
    for labels in candidates:
        if len(set(labels) - used_labels - {""}) == len(runs):
            return labels
    numbered = (f"run {number}" for number in range(1, len(runs) + len(used_labels) + 1))
    return [label for label in numbered if label not in used_labels][: len(runs)]


def _describe_tensors(names: list[str]) -> str:
    other_count = len(set(names)) - 1
    return truncate_name(names[0], 30) + f" (+{other_count:,} more)" * (other_count > 0) if names else ""


def _strip_directories(call: str) -> str:
    """Reduce each absolute path in `call` to its file name, since reports are shared."""

    def strip_directory(match: re.Match[str]) -> str:
        with suppress(SyntaxError, ValueError):
            if (path := PureWindowsPath(ast.literal_eval(match[0]))).anchor:  # parses / and \
                return repr(path.name)
        return match[0]

    return _STRING_LITERAL_PATTERN.sub(strip_directory, call)
