"""Choose a scheme for each layer of a language model, and write the plan and a report."""

import argparse
from pathlib import Path

from workbench.cli.outputs import add_out_argument, check_outputs, write_outputs
from workbench.storage import PathLike, check_distinct_paths, check_output_file

_DEFAULT_PLAN_PATH = Path("plan.csv")
_METRICS_TEMPLATE = "{bits_per_value:7.3f} bits {file_megabytes:9,.1f} MB  KL {kl:<8.3g} ± {kl_se:<7.2g}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Find the plan of least KL within a size, or the smallest under a KL, and measure it."
    )
    parser.epilog = "example: workbench recommend HuggingFaceTB/SmolLM2-135M-Instruct --bits 4.5"
    parser.add_argument(
        "model", metavar="MODEL", help="a causal language model's hub name[@REVISION] or directory"
    )
    limit = parser.add_mutually_exclusive_group()
    limit.add_argument("--bits", type=float, metavar="N", help="the budget, in bits a value (default: 4.5)")
    limit.add_argument("--kl", type=float, metavar="N", help="a ceiling on the KL, in nats a token")
    parser.add_argument("--target", metavar="FORMAT", help="only what gguf or compressed-tensors can hold")
    add_out_argument(parser)
    parser.add_argument(
        "--plan",
        type=Path,
        metavar="FILE",
        help=f"the plan, .csv or .json (default: {_DEFAULT_PLAN_PATH}, or the next free name)",
    )
    parser.add_argument(
        "--export", type=Path, metavar="PATH", help="also write the model, in --target's format"
    )
    default_note = "(default: text that the model writes)"
    parser.add_argument("--text", type=Path, metavar="FILE", help=f"to score on {default_note}")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help=f"to calibrate on {default_note}")
    parser.add_argument("--tokens", type=int, metavar="N", help="how many tokens to score")
    parser.add_argument("--schemes", nargs="+", metavar="NAME", help="the schemes to choose from")
    parser.add_argument("--methods", nargs="+", metavar="NAME", help="the methods, such as rtn or awq+gptq")
    parser.add_argument(
        "--activations", metavar="NAME", help="a scheme for every layer's input, such as int8"
    )
    parser.add_argument(
        "--compare", nargs="*", metavar="NAME", help="the uniform schemes to measure beside it"
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the sampled text (default: 0)")


def run(options: argparse.Namespace) -> None:
    from workbench.models.plans.plan_table import PLAN_FILE, validate_plan_path

    sources = [path for path in (options.model, options.text, options.calibration) if path]
    output_paths = check_outputs(options, ["evaluation", "plan", "sensitivity"], sources)
    plan_path = validate_plan_path(options.plan or _find_unused_path(_DEFAULT_PLAN_PATH))
    check_output_file(plan_path, PLAN_FILE, sources=sources)
    output_paths.append(plan_path)
    if options.export:
        _check_export(options.export, options.target, sources)
        output_paths.append(options.export.expanduser())
    check_distinct_paths(output_paths)

    from workbench.models.export import export
    from workbench.models.inference.module_replacement import quantize_model
    from workbench.models.planning.recommendation import recommend
    from workbench.plot.model_quality import format_row_labels

    option_names = "kl target text calibration tokens schemes methods activations compare seed"
    plan = recommend(
        options.model, options.bits, **{name: getattr(options, name) for name in option_names.split()}
    )
    table = plan.comparison
    print(plan, f"\nScored on: {table['text'].iloc[0]}", sep="\n")
    for name, row in zip(format_row_labels(table), table.to_dict("records"), strict=True):
        speed = row.get("decode_tokens_per_s")
        print(f"{_METRICS_TEMPLATE.format_map(row)}  {f'{speed:6.1f} tokens/s  ' if speed else ''}{name}")
    print(f"Wrote {plan.save(plan_path)}")
    write_outputs(plan, options, sources)
    if options.export:
        quantized = quantize_model(options.model, plan)
        print(f"Wrote {export(quantized, options.export, options.target or 'safetensors')}")


def _find_unused_path(path: Path) -> Path:
    """Return `path` or its first unused numbered variant, since an existing plan may have been edited."""
    number, candidate = 1, path
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


def _check_export(path: Path, target: str | None, sources: list[PathLike]) -> None:
    from workbench.models.export.targets import NATIVE, validate_export_path

    if target is None and path.suffix != NATIVE.suffix:
        raise ValueError(f"--export {path} needs --target, unless it is a {NATIVE.suffix} file")
    validate_export_path(path, target or NATIVE.name, sources)
