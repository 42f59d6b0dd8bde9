"""Compare GGUF files with `llama-quantize` and GPTQ with llm-compressor, and time `recommend`.

    python -m tests.benchmarks.quality gguf [--model NAME] TEXT:TOKENS ...
    python -m tests.benchmarks.quality recommend [--model NAME] [TEXT:TOKENS ...]
    python -m tests.benchmarks.quality gptq [--model NAME]

`gguf` needs llama.cpp's programs on PATH.
llm-compressor pins an older transformers, so install it in an environment of its own, with this package.
"""

import argparse
import resource
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import torch

import workbench as wb
from tests.benchmarks.gguf_quality import measure_gguf
from workbench.methods.layer import apply_method
from workbench.methods.layer_config import parse_layer_config
from workbench.models.calibration.observers import collect_moments
from workbench.models.data import sampling
from workbench.models.data.datasets import CALIBRATION, load_batch
from workbench.models.loading.layers import select_body_layers
from workbench.models.loading.reference_model import ReferenceModel

GROUP = 64


def parse_text(argument):
    path, _, token_count = argument.rpartition(":")
    return Path(path), int(token_count)


def measure_recommend(model, texts):
    with tempfile.TemporaryDirectory() as directory:
        sampling.get_text_cache_directory = lambda: Path(directory)  # so that the time includes sampling
        start = time.perf_counter()
        plan = wb.recommend(model, bits=4.5, progress=False)
        seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{seconds:.0f} s, {peak * 1024 / 1e9:.2f} GB at most", plan, sep="\n")
    print(plan.comparison.filter(regex="scheme|method|bits|bytes|^kl|top1|_per_s").to_string(), flush=True)
    for path, token_count in texts:
        table = wb.evaluate(model, [plan], path, tokens=token_count, progress=False)
        print(table[["scheme", "bits_per_value", "kl", "kl_se", "text"]].to_string(), flush=True)


def quantize_with_llm_compressor(weights, hessians):
    """Run GPTQ in its fastest form, on a batch of same-shape layers, in activation order like ours."""
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils import calculate_qparams
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    arguments = QuantizationArgs(
        num_bits=4, symmetric=False, strategy="group", group_size=GROUP, actorder="weight"
    )
    ranges = weights.flatten(0, 1).unflatten(1, (-1, GROUP)).aminmax(dim=-1)
    scales, zero_points = (x.unflatten(0, weights.shape[:2]) for x in calculate_qparams(*ranges, arguments))
    return quantize_weight(weights, hessians, scales, zero_points, None, arguments)[0]


@torch.no_grad()
def measure_gptq(model):
    """Time GPTQ from Hessian to quantized weight, alternating the libraries on each decoder layer."""
    reference_model, layer_config = ReferenceModel(model), parse_layer_config(f"int4-g{GROUP}-asym + gptq")
    layers, pending_by_shape = select_body_layers(list(reference_model.layers.values())), defaultdict(list)
    remaining_counts, seconds, errors = Counter(layer.block for layer in layers), Counter(), defaultdict(list)
    wb.calibrate_weight(
        torch.randn(16, GROUP), layer_config, inputs=torch.randn(8, GROUP)
    )  # loads the kernels

    def run_timed(library, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[library] += time.perf_counter() - start
        return result

    def record_error(library, layer, dequantized):
        x = held_out_inputs[f"{layer.name}.weight"]
        errors[library].append(
            float((x @ layer.weight.T).norm() / (x @ (dequantized - layer.weight).T).norm())
        )

    def process_layer(layer, moments):
        pending_by_shape[layer.shape].append((layer, moments.compute_hessian()))
        record_error(
            "workbench",
            layer,
            run_timed("workbench", apply_method, layer.weight, layer_config, moments).dequantize(),
        )
        remaining_counts[layer.block] -= 1
        while pending_by_shape and not remaining_counts[layer.block]:
            same_shape_layers, hessians = zip(*pending_by_shape.popitem()[1], strict=True)
            stacks = (
                torch.stack([batch_layer.weight for batch_layer in same_shape_layers]),
                torch.stack(hessians),
            )
            for batch_layer, dequantized in zip(
                same_shape_layers,
                run_timed("llm-compressor", quantize_with_llm_compressor, *stacks),
                strict=True,
            ):
                record_error("llm-compressor", batch_layer, dequantized)

    held_out_inputs = wb.capture(reference_model.original, tokens=512, progress=False)
    collect_moments(
        reference_model,
        load_batch(reference_model, None, CALIBRATION, tokens=4096),
        layers,
        True,
        process_layer,
    )
    for library, elapsed in seconds.items():
        sqnr_db = 20 * torch.tensor(errors[library]).log10().mean()
        print(
            f"{library}: {elapsed:.2f} s for {len(errors[library])} layers, {sqnr_db:.2f} dB on unseen text"
        )
    print(f"Speed-up: {seconds['llm-compressor'] / seconds['workbench']:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", choices=["gguf", "recommend", "gptq"])
    parser.add_argument(
        "texts", nargs="*", type=parse_text, metavar="TEXT:TOKENS", help="files to score the plan on"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_intermixed_args()
    if options.work == "gptq":
        measure_gptq(options.model)
    elif options.work == "gguf":
        if not options.texts:
            parser.error("gguf needs at least one TEXT:TOKENS")
        measure_gguf(options.model, options.texts)
    else:
        measure_recommend(options.model, options.texts)
