"""Find the fastest schedule of a product on this machine."""

import argparse
import json
from collections import Counter


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Search for a product's fastest schedule, which later calls on this machine then use."
    )
    parser.epilog = (
        "example: workbench tune linear --shape 16 4096 4096 --scheme int4-g128 --activations int8"
    )
    parser.add_argument("operation", choices=["linear", "int_matmul", "bit_matmul"])
    parser.add_argument(
        "--shape", nargs=3, type=int, required=True, metavar=("M", "N", "K"), help="rows, outputs and depth"
    )
    parser.add_argument("--scheme", metavar="NAME", help="of linear's weights (default: int4-g128)")
    parser.add_argument("--activations", metavar="NAME", help="a scheme for linear's inputs, such as int8")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="of linear's inputs")
    parser.add_argument(
        "--space",
        nargs="+",
        type=_parse_space_entry,
        metavar="NAME=A,B",
        help="search only these, such as unroll=1,2,4",
    )
    parser.add_argument(
        "--search", choices=["sample", "grid"], default="sample", help="(default: %(default)s)"
    )
    parser.add_argument("--seconds", type=float, help="the budget (default: 30 for sample, none for grid)")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or like cuda:1 (default: %(default)s)")
    parser.add_argument("--cold", action="store_true", help="time with the weights in main memory")


def _parse_space_entry(text: str) -> tuple[str, object]:
    name, _, values = text.partition("=")
    try:
        return name, json.loads(f"[{values.lower()}]")
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected NAME=VALUES, such as unroll=1,4 or staged=true, got {text!r}"
        ) from None


def run(options: argparse.Namespace) -> None:
    from workbench.ops.matmul import trial_log
    from workbench.tuning import tune

    arguments = {name: value for name, value in vars(options).items() if name != "run"}
    arguments["space"] = options.space and dict(options.space)
    trials = tune(**arguments)
    search_trials, final_trials = (trials[trials["stage"] == stage] for stage in ("search", "final"))
    best_trial = trials.iloc[-1]
    status_counts = ", ".join(
        f"{count} {status}" for status, count in Counter(search_trials["status"]).items()
    )
    print(f"Candidates for {best_trial['operation']}: {status_counts}. The finalists:")
    finalists = (
        final_trials.sort_values("median_ms")
        .loc[:, "candidate":"operation"]
        .drop(columns=["status", "operation"])
    )
    print(finalists.to_string(index=False, float_format="{:.4g}".format))
    speedup = final_trials["median_ms"].iloc[0] / best_trial["median_ms"]
    print(
        f"Chose {best_trial['candidate']}, {speedup:.2f}x the default, "
        f"for shapes near {best_trial['shape_class']}."
    )
    print(f"The trials are in {trial_log.get_path()}")
