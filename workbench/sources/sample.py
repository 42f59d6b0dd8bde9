"""The bundled sample: rows of pretrained weights, and the captured inputs of their layers."""

from workbench.sources.files import read_file
from workbench.sources.tensors import Tensors
from workbench.storage import get_bundled_directory


def load_sample_weights() -> Tensors:
    """Load eight weights, out x in, sliced from SmolLM2-135M-Instruct and distilgpt2."""
    return Tensors("sample", read_file(get_bundled_directory("data") / "weights.safetensors").entries)


def sample_activations() -> Tensors:
    """Load the input of each sample weight, tokens x in, under the weight's name."""
    return Tensors(
        "sample activations", read_file(get_bundled_directory("data") / "activations.safetensors").entries
    )
