"""The `--out` option of the commands that write reports."""

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from workbench.storage import PathLike

_DEFAULT_REPORT_PATH = Path("report.html")


def add_out_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        action="append",
        metavar="FILE",
        help="a report (.html, .pdf, .md) or tables (.parquet, .csv); "
        f"repeatable (default: {_DEFAULT_REPORT_PATH})",
    )


def get_report_paths(options: argparse.Namespace) -> list[Path]:
    return [path.expanduser() for path in options.out or [_DEFAULT_REPORT_PATH]]


def check_outputs(
    options: argparse.Namespace, kind_names: Collection[str], sources: Sequence[PathLike]
) -> list[Path]:
    """Validate and return every file that reports of these kinds of table will write, before measuring."""
    from workbench.reports.kinds import KINDS
    from workbench.reports.writing import check_report_paths

    return check_report_paths(
        get_report_paths(options), [kind for kind in KINDS if kind.name in kind_names], sources
    )


def write_outputs(tables: Any, options: argparse.Namespace, sources: Sequence[PathLike]) -> None:
    from workbench.reports.writing import write_reports

    for path in write_reports(tables, get_report_paths(options), sources):
        print(f"Wrote {path}")
