"""Extract the bundled sample from two small language models. Needs transformers and the hub.

Run it as `python data/make_sample.py`; it rewrites the two safetensors files in its directory.
"""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from workbench.sources import load

FORMAT_VERSION = "1"
TOKEN_COUNT = 64
TEXT = (
    "The harbour pilot checked the tide table twice before dawn. At 5:40 the water would stand 3.2 metres "
    'over the bar, barely enough for a loaded grain ship. "Slow ahead," she said, and the tugs took up the '
    "strain. Nobody on the bridge spoke until the last green buoy had slid past and the open sea lay ahead."
)

# short name -> hub name, the prefix of its layers, and the rows kept of each layer
MODELS = {
    "smollm2": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "model",
        {
            "layers.0.self_attn.q_proj": 128,
            "layers.11.mlp.down_proj": 128,
            "layers.15.self_attn.v_proj": 192,
            "layers.20.self_attn.o_proj": 128,
            "layers.28.mlp.gate_proj": 128,
        },
    ),
    "distilgpt2": (
        "distilbert/distilgpt2",
        "transformer",
        {"h.0.attn.c_attn": 64, "h.1.mlp.c_proj": 32, "h.4.mlp.c_fc": 64},
    ),
}


def select_rows(weight: torch.Tensor, row_count: int) -> torch.Tensor:
    """Select `row_count` evenly spaced rows, replacing the nearest one by the row that has the amax."""
    rows = torch.arange(row_count) * len(weight) // row_count
    outlier_row = weight.abs().amax(1).argmax()
    rows[(rows - outlier_row).abs().argmin()] = outlier_row
    return weight[rows].contiguous()


def record_inputs(hub_name: str, layers: list[str]) -> dict[str, torch.Tensor]:
    """Record each layer's input (tokens x in_features) while the float32 model processes `TEXT`."""
    inputs = {}

    def record_input(layer: str, _: torch.nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        inputs[layer] = arguments[0][0].bfloat16()

    model = AutoModelForCausalLM.from_pretrained(hub_name, dtype=torch.float32)
    for layer in layers:
        model.get_submodule(layer).register_forward_pre_hook(partial(record_input, layer))
    tokens = AutoTokenizer.from_pretrained(hub_name)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :TOKEN_COUNT])
    return inputs


def main() -> None:
    weights, activations = {}, {}
    for short_name, (hub_name, prefix, row_counts) in MODELS.items():
        checkpoint = load(hub_name)
        inputs = record_inputs(hub_name, [f"{prefix}.{layer}" for layer in row_counts])
        for layer, row_count in row_counts.items():
            weights[f"{short_name}.{layer}"] = select_rows(checkpoint[f"{prefix}.{layer}.weight"], row_count)
            activations[f"{short_name}.{layer}"] = inputs[f"{prefix}.{layer}"]
    for name, tensors in (("weights", weights), ("activations", activations)):
        save_file(
            tensors, Path(__file__).with_name(f"{name}.safetensors"), {"format_version": FORMAT_VERSION}
        )


if __name__ == "__main__":
    main()
