"""Measure the tokens per second of 4-bit models, in alternating rounds.

    python -m tests.benchmarks.serving [MODEL ...]
    python -m tests.benchmarks.serving --peer torch [MODEL ...] [--only WORDS]

The first compares with llama.cpp on the same weights, and the second with the dense model and torchao.
"""

import argparse
import copy
import json
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numba
import torch
from torch import nn
from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig
from torchao.quantization import quantize_
from transformers.pytorch_utils import Conv1D

import workbench as wb
from tests.benchmarks.tables import format_markdown_row
from tests.models.packed_models import TEXT
from workbench.models.evaluation.throughput import measure_throughput
from workbench.models.loading.pretrained import load_model, load_tokenizer

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
SCHEME, GROUP_SIZE, BASELINE = "int4-g64-asym", 64, "dense bf16"
PROMPT_TOKENS = 128
MAX_KL = 1.0  # 4-bit quantization gives a quarter of this, and an incorrect kernel far more


def replace_conv1d_layers(model):
    """Replace Conv1D with Linear: torchao skips Conv1D, and torch's bfloat16 is faster in this layout."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(*layer.weight.shape)
            linear.weight, linear.bias = nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(name, linear)
    return model


def quantize_with_torchao(model):
    """Quantize every layer that torchao's kernel supports, including the head."""
    config = PrototypeInt4WeightOnlyConfig(GROUP_SIZE, set_inductor_config=False)
    quantize_(model, config, lambda layer, _: isinstance(layer, nn.Linear) and layer.out_features % 16 == 0)
    return model


def list_variants(name):
    """Return a model factory for each variant label."""

    def build_dense(dtype):
        return replace_conv1d_layers(load_model(name, dtype))

    def build_quantized(dtype, scheme=SCHEME, **options):
        return wb.quantize_model(load_model(name, dtype), scheme, head="int8", **options)

    return {
        BASELINE: lambda: build_dense(torch.bfloat16),
        "dense float32": lambda: build_dense(torch.float32),
        "torchao int4, bf16": lambda: quantize_with_torchao(build_dense(torch.bfloat16)),
        "ours int4, bf16": lambda: build_quantized(torch.bfloat16),
        "ours int4, bf16, fuse=False": lambda: build_quantized(torch.bfloat16, fuse=False),
        "ours int4, float32": lambda: build_quantized(torch.float32),
        "ours int4 x int8, bf16": lambda: build_quantized(torch.bfloat16, activations="int8"),
        "ours lloyd4 + hadamard, float32": lambda: build_quantized(torch.float32, "lloyd4 + hadamard"),
        "dense bf16, compiled": lambda: build_dense(torch.bfloat16),
        "ours int4, bf16, compiled": lambda: build_quantized(torch.bfloat16),
        "ours int4, float32, compiled": lambda: build_quantized(torch.float32),
    }


@torch.no_grad()
def compute_log_probabilities(model, tokens):
    return model(tokens).logits[0].float().log_softmax(-1)


def compare_with_torch(name, label_pattern, rounds):
    tokens = load_tokenizer(name)(TEXT, return_tensors="pt").input_ids
    expected = compute_log_probabilities(load_model(name), tokens)
    models = {
        label: build()
        for label, build in list_variants(name).items()
        if re.search(label_pattern, label) or label == BASELINE
    }
    losses, speeds = {}, {label: [] for label in models}
    for label, model in models.items():
        losses[label] = (
            (expected.exp() * (expected - compute_log_probabilities(model, tokens))).sum(-1).mean().item()
        )
        assert losses[label] < MAX_KL, f"{label} has a KL of {losses[label]} from the dense model"
    for _ in range(rounds):
        for label, model in models.items():
            speeds[label].append(measure_throughput(model, prefill_count=1, compiled="compiled" in label))
    print(f"\n{name}\n\n" + format_markdown_row(["Model", "KL", "Decode", "/ bf16", "Prefill", "/ bf16"]))
    print("|---" * 6 + "|")
    for label, samples in speeds.items():
        cells = [label, f"{losses[label]:.3f}"]
        for column in range(1 if "compiled" in label else 2):
            ratios = [
                sample[column] / baseline_sample[column]
                for sample, baseline_sample in zip(samples, speeds[BASELINE], strict=True)
            ]
            cells += [
                f"{statistics.median(s[column] for s in samples):,.0f}",
                f"{statistics.median(ratios):.2f}x",
            ]
        print(format_markdown_row([*cells, "-", "-"][:6]), flush=True)


def run_llama_cpp(path, prompt, flash_attention):
    """Return the decode and prefill throughput, and the log-probabilities that follow `prompt`."""
    arguments = {"path": str(path), "prompt": prompt[0].tolist(), "flash_attention": flash_attention}
    request = json.dumps(arguments | {"thread_count": numba.get_num_threads()})
    command = [sys.executable, "-m", "tests.benchmarks.llama_cpp_speed"]
    decode, prefill, logits = json.loads(subprocess.check_output(command, input=request, text=True))
    return decode, prefill, torch.tensor(logits).log_softmax(-1)


def run_workbench(model, prompt):
    return *measure_throughput(model, PROMPT_TOKENS), compute_log_probabilities(model, prompt)[-1]


def compare_with_llama_cpp(name, round_count):
    """Both run q4_0 with a q8_0 head. Each ratio is to the faster of llama.cpp's settings in that round."""
    torch.set_num_threads(numba.get_num_threads())
    prompt = load_tokenizer(name)(TEXT * 4, return_tensors="pt").input_ids[:, :PROMPT_TOKENS]

    def quantize(dtype, activations=None):
        return wb.quantize_model(load_model(name, dtype), "q4_0", head="q8_0", activations=activations)

    quantized = quantize(torch.float32)
    expected = compute_log_probabilities(quantized, prompt)[-1]
    with tempfile.TemporaryDirectory() as directory:
        path = wb.export(quantized, Path(directory, "model.gguf"))
        peers = {
            "llama.cpp": partial(run_llama_cpp, path, prompt, False),
            "llama.cpp, flash attention": partial(run_llama_cpp, path, prompt, True),
        }
        runners = peers | {
            "ours, float32": partial(run_workbench, quantized, prompt),
            "ours, float32, int8-g32 activations": partial(
                run_workbench, quantize(torch.float32, "int8-g32"), prompt
            ),
            "ours, bfloat16, int8 activations": partial(
                run_workbench, quantize(torch.bfloat16, "int8"), prompt
            ),
        }
        rounds = [{label: run() for label, run in runners.items()} for _ in range(round_count)]
    print(f"\n{name}, {numba.get_num_threads()} threads\n")
    print(
        format_markdown_row(["Runtime", "Decode", "/ llama.cpp", "Prefill", "/ llama.cpp"]),
        "|---" * 5 + "|",
        sep="\n",
    )
    for label in runners:
        kl = (expected.exp() * (expected - rounds[0][label][2])).sum().item()
        assert kl < MAX_KL, f"{label} has a KL of {kl} from the quantized model"
        cells = [label]
        for column in (0, 1):
            speeds = [results[label][column] for results in rounds]
            ratios = [
                results[label][column] / max(results[peer][column] for peer in peers) for results in rounds
            ]
            cells += [f"{statistics.median(speeds):,.0f}", f"{statistics.median(ratios):.2f}x"]
        print(format_markdown_row(cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--peer", choices=["llama.cpp", "torch"], default="llama.cpp")
    parser.add_argument("--only", default="", help="a pattern for the variants to time beside dense bf16")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.peer == "torch":
        for model_name in arguments.models or MODELS:
            compare_with_torch(model_name, arguments.only, arguments.rounds)
    else:
        for model_name in arguments.models or MODELS[:1]:  # GPT-2 has no GGUF export
            compare_with_llama_cpp(model_name, arguments.rounds)
