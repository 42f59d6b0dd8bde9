"""Time the workbench and other libraries, and evaluate the performance targets."""

import argparse
import csv
import os
import sys
from contextlib import closing
from pathlib import Path

from tests.benchmarks import tables
from tests.benchmarks.runner import AVX2_SETTINGS, CAPPED_LIBRARIES, LIBRARIES, OURS, Runner
from tests.benchmarks.workloads import WORKLOADS


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks", description=__doc__)
    parser.add_argument("filters", nargs="*", help="run the workloads whose names contain any of these")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES)
    parser.add_argument("--avx2", action="store_true", help="limit the workbench and torch's kernels to AVX2")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--out", type=Path, default=Path("build"), help="directory for bench.md and bench.csv"
    )
    arguments = parser.parse_args()
    arguments.libraries = arguments.libraries or (CAPPED_LIBRARIES if arguments.avx2 else LIBRARIES)
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error(
            f"--threads and --rounds must be at least 1, got {arguments.threads} and {arguments.rounds}"
        )
    for name_filter in arguments.filters:
        if not any(name_filter in name for name in WORKLOADS):
            parser.error(
                "\n  ".join([f"no workload name contains {name_filter!r}; the names are:", *WORKLOADS])
            )
    return arguments


def main():
    arguments = parse_arguments()
    if arguments.avx2:
        os.environ.update(AVX2_SETTINGS)  # for the libraries' processes
    workloads = [
        workload
        for name, workload in WORKLOADS.items()
        if any(name_filter in name for name_filter in arguments.filters or [""])
    ]
    arguments.out.mkdir(parents=True, exist_ok=True)
    with (
        closing(Runner(arguments.libraries, arguments.threads, arguments.rounds)) as runner,
        (arguments.out / "bench.md").open("w", encoding="utf-8") as markdown_file,
        (arguments.out / "bench.csv").open("w", encoding="utf-8", newline="") as csv_file,
    ):

        def write_line(line):
            for file in (sys.stdout, markdown_file):
                print(line, file=file, flush=True)

        write_line(f"{arguments.threads} threads; the median of {arguments.rounds} alternating rounds.\n")
        write_line(tables.format_markdown_row(tables.COLUMNS))
        write_line(tables.format_markdown_row(["---"] * len(tables.COLUMNS)))
        writer = csv.writer(csv_file)
        writer.writerow(tables.CSV_COLUMNS)
        notes, has_wrong_result = [], False
        for workload in workloads:
            results, limits = runner.measure(workload)
            write_line(tables.format_markdown_row(tables.build_summary_row(workload, results, limits)))
            writer.writerows(tables.build_csv_rows(workload, results))
            notes += tables.list_notes(workload, results)
            has_wrong_result |= any(result.library == OURS and result.status == "wrong" for result in results)
        write_line("\n".join(["", *dict.fromkeys(notes)]))
    return int(has_wrong_result)


if __name__ == "__main__":
    sys.exit(main())
