"""Write a report from saved tables, or compare runs."""

import argparse
from pathlib import Path

from workbench.cli.outputs import add_out_argument, write_outputs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Write a report from tables that were saved as Parquet or CSV."
    parser.epilog = "example: workbench report --run laptop a*.parquet --run server b*.parquet --out both.pdf"
    parser.add_argument("tables", nargs="*", type=Path, metavar="TABLE", help="a .parquet or .csv file")
    parser.add_argument(
        "--run",
        dest="runs",
        nargs="+",
        action="append",
        default=[],
        metavar=("LABEL", "TABLE"),
        help="one of the runs to compare, and its tables; may be repeated",
    )
    add_out_argument(parser)


def run(options: argparse.Namespace) -> None:
    from workbench.reports import read_table
    from workbench.reports.kinds import detect_table_kind

    def read_validated_table(path: str | Path) -> object:
        table = read_table(path)
        try:
            detect_table_kind(table)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        return table

    if not (options.tables or options.runs) or any(len(run_arguments) < 2 for run_arguments in options.runs):
        raise ValueError(
            "expected at least one TABLE, and for each --run a label and then its tables, "
            f"got TABLE={list(map(str, options.tables))} and --run={options.runs}"
        )
    sources = [*options.tables, *(file for _, *files in options.runs for file in files)]
    labelled = [{label: list(map(read_validated_table, files))} for label, *files in options.runs]
    write_outputs([*labelled, *map(read_validated_table, options.tables)], options, sources)
