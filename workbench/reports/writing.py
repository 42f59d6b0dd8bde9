"""`wb.report`, which selects a writer by the file's suffix."""

import os
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from workbench.reports.compose import compose_document
from workbench.reports.document import Kind
from workbench.reports.runs import group_into_runs, group_tables_by_kind
from workbench.reports.writers.data import DATA_WRITERS, list_data_outputs, write_data
from workbench.storage import FileType, PathLike, check_distinct_paths, check_output_file

# Each document format is the `writers` module with its lower-case name. The module defines
# `write(document, path)` and a `FILE_TYPE` for the overwrite check. Writers are imported lazily,
# since PDF needs reportlab.
FORMATS = {
    ".html": "HTML",
    ".htm": "HTML",
    ".pdf": "PDF",
    ".md": "Markdown",
    ".csv": "CSV",
    ".parquet": "Parquet",
}


def report(tables: Any, path: str | os.PathLike[str]) -> Path:
    """Write a report (.html, .pdf or .md), or the tables themselves (.parquet or .csv).

    Args:
        tables: one or several tables of the workbench's measurements, in any order. To compare runs or
            machines, a dict from each one's label to its tables.
        path: may be an earlier report of the same format, which is replaced once the new one is complete.
    """
    write_reports(tables, [Path(path).expanduser()])
    return Path(path).expanduser()


def write_reports(tables: Any, paths: list[Path], sources: Sequence[PathLike] = ()) -> list[Path]:
    """Write a report to each path and return the files written. Figures are drawn once for all formats."""
    for path in paths:
        check_format(path)
    runs, document = group_into_runs(tables), None
    output_paths = check_report_paths(paths, [kind for kind, _ in group_tables_by_kind(runs)], sources)
    for path in paths:
        if path.suffix.lower() in DATA_WRITERS:
            write_data(runs, path)
        else:
            document = document or compose_document(runs)
            _import_writer(path).write(document, path)
    return output_paths


def check_report_paths(
    paths: Sequence[Path], kinds: Sequence[Kind], sources: Sequence[PathLike] = ()
) -> list[Path]:
    """Return every file that reports of these kinds of table write, or raise if one cannot be written."""
    outputs: list[tuple[Path, FileType | None]] = []
    for path in dict.fromkeys(paths):
        check_format(path)
        if path.suffix.lower() in DATA_WRITERS:
            outputs += list_data_outputs(path, kinds)
        else:
            outputs.append((path, getattr(_import_writer(path), "FILE_TYPE", None)))
    check_distinct_paths(path for path, _ in outputs)
    for path, file_type in outputs:
        check_output_file(path, file_type, sources=sources)
    return [path for path, _ in outputs]


def _import_writer(path: Path) -> ModuleType:
    return import_module(f"workbench.reports.writers.{FORMATS[path.suffix.lower()].lower()}")


def check_format(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(
            f"Cannot write {path}: a report is a file whose name ends in one of {', '.join(FORMATS)}."
        )
