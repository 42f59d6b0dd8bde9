"""Map schemes to ggml block types, and encode their blocks."""

import torch

from workbench.interop.gguf import BLOCK_TYPES, to_bytes
from workbench.models.export.contents import LayerSpec, unpack_weight_codes
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import Scheme, scheme
from workbench.schemes.elements import FloatFormat

BLOCK_SIZES = {name: block.values for name, block in BLOCK_TYPES.items()} | {"mxfp4": 32}
_EQUIVALENT_TYPES = {"int4": "q4_0", "int5": "q5_0", "int8": "q8_0"}


def get_ggml_type_name(weight_scheme: Scheme) -> str | None:
    """Return the ggml type that represents the same values in the same number of bits, or None."""
    if weight_scheme.block != (1, 32):
        return None
    if weight_scheme.element == FloatFormat.standard(2, 1) and weight_scheme.scale == "e8m0":
        return "mxfp4"
    if (
        weight_scheme.symmetric
        and weight_scheme.scale in ("bf16", "f16")
        and weight_scheme.format in _EQUIVALENT_TYPES
    ):
        return _EQUIVALENT_TYPES[weight_scheme.format]
    return weight_scheme.format if weight_scheme.format in BLOCK_TYPES else None


def explain_unsupported_layer(layer: LayerSpec) -> str | None:
    if reason := layer.unsupported_transform_reason:
        return reason
    if (name := get_ggml_type_name(layer.scheme)) is None:
        return f"it supports {', '.join(BLOCK_SIZES)}, but not {layer.scheme}"
    if layer.shape[1] % BLOCK_SIZES[name]:
        return f"{name} requires in_features to be a multiple of {BLOCK_SIZES[name]}, not {layer.shape[1]}"
    return (
        "llama.cpp quantizes activations itself, and accepts no scheme for them"
        if layer.activations
        else None
    )


def encode_blocks(q: QuantizedTensor) -> torch.Tensor:
    """Return the ggml blocks as uint8, with one row per output channel."""
    name = get_ggml_type_name(q.scheme)
    assert name is not None
    if name == "mxfp4":  # the exponent, then values i and i + 16 in each byte
        low, high = unpack_weight_codes(q).reshape(q.shape[0], -1, 2, 16).unbind(2)
        return torch.cat([q.parts["scales"].view(torch.uint8)[..., None], low | high << 4], -1).flatten(1)
    if name != q.scheme.format:
        q = QuantizedTensor(
            scheme(name), q.shape, {**q.parts, "scales": _convert_to_float16(q.parts["scales"])}
        )
    blocks: torch.Tensor = to_bytes(q)
    return blocks


def _convert_to_float16(scales: torch.Tensor) -> torch.Tensor:
    """Convert scales, exactly for bfloat16 from 2^-17 up. Scales far below the layer's largest may round."""
    float16_scales = scales.half()
    if not (float16_scales.float() - scales.float()).abs().max() <= scales.float().abs().max() * 2**-11:
        raise ValueError("its scales are beyond the range of float16, in which gguf stores them")
    return float16_scales
