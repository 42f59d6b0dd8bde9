"""Measure error and speed, and write a report."""

import argparse
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.cli.outputs import add_out_argument, check_outputs, write_outputs

if TYPE_CHECKING:
    import pandas as pd


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Measure the error of a grid of schemes, time the best, and write a report."
    parser.epilog = (
        "example: workbench sweep distilbert/distilgpt2 --formats int nf4 --bits 3 4 --groups 32 row"
    )
    parser.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="hub name, folder, or safetensors, torch, NumPy, GGUF, ONNX or CSV file, here or as "
        "hf://owner/model/file; owner/model@REVISION pins a hub revision (default: a sample)",
    )
    add_out_argument(parser)
    parser.add_argument("--formats", nargs="+", metavar="NAME", help="int, fp, or names such as e4m3 and nf4")
    parser.add_argument("--bits", nargs="+", type=int, metavar="N", help="bit widths for int and fp")
    parser.add_argument("--groups", nargs="+", type=_parse_group, metavar="N", help="group sizes, or 'row'")
    parser.add_argument("--schemes", nargs="+", metavar="NAME", help="whole schemes, such as int4-g128-asym")
    parser.add_argument("--no-benchmark", action="store_true", help="measure error only")
    parser.add_argument(
        "--store", type=Path, metavar="FOLDER", help="keep rows here; a rerun measures only what is missing"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="spread the tensors over the Dask cluster at tcp://HOST:PORT"
    )
    parser.add_argument("--device", metavar="NAME", help="where to measure: cpu (default) or cuda")


def _parse_group(text: str) -> int:
    try:
        return -1 if text == "row" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"a group size must be an integer or 'row', got {text!r}") from None


def run(options: argparse.Namespace) -> None:
    sources = [options.source] if options.source else []
    check_outputs(options, ["errors"] if options.no_benchmark else ["errors", "speeds"], sources)

    from workbench.plot.formatting import format_count, format_decibels
    from workbench.reports import findings, speeds
    from workbench.sweeps.summary import select_best_per_bit_budget, select_schemes_to_benchmark, summarize

    errors = _run_sweep(options)
    tables, summary, warnings = [errors], summarize(errors), list(findings.describe_sweep_warnings(errors))
    if not options.no_benchmark:
        from workbench.timing import benchmark

        tables.append(
            benchmark(
                select_schemes_to_benchmark(summary), store=options.store, device=options.device or "cpu"
            )
        )
        warnings += speeds.describe_benchmark_warnings(tables[-1])

    print(f"The best scheme at each size for {errors.attrs['source']}:")
    for best in select_best_per_bit_budget(summary).to_dict("records"):
        print(
            f"  {best['bits_per_value']:6.3f} bits  {format_decibels(best['sqnr_db']):>8}  {best['scheme']}"
        )
    for reason, count in Counter(errors.attrs["left_out"].values()).items():
        print(f"Left out {format_count(count, 'tensor')}: {reason}")
    for warning in warnings:
        print(warning.headline, warning.detail)
    write_outputs(tables, options, sources)


def _run_sweep(options: argparse.Namespace) -> "pd.DataFrame":
    from workbench.jobs.executors import connect_dask_executor
    from workbench.sweeps import Sweep

    grid = options.formats, options.bits, options.groups, options.schemes
    with connect_dask_executor(options.scheduler) if options.scheduler else nullcontext() as executor:
        sweep = Sweep(options.source, *grid, store=options.store, executor=executor, device=options.device)
        try:
            errors = sweep.finish()
        except KeyboardInterrupt:
            progress_note = f"Stopped at {sweep.finished_rows:,} of {sweep.total_rows:,} rows"
            store_note = f"which are in {options.store}" if options.store else "which --store would have kept"
            print(f"{progress_note}, {store_note}.", file=sys.stderr)
            raise
    if sweep.reused_rows:
        print(f"Took {sweep.reused_rows:,} of {sweep.total_rows:,} rows from {options.store}")
    return errors
