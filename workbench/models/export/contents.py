"""Extract the layers, tensors and tokenizer of a quantized model, for all export formats."""

from typing import Any, NamedTuple

import torch
from torch import nn

from workbench import schemes
from workbench.methods.layer_config import LayerConfig
from workbench.models.inference.modules import QuantizedLayer
from workbench.models.loading.layers import Layer
from workbench.models.loading.pretrained import load_tokenizer
from workbench.ops.bitstream import unpack_rows
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import Scheme
from workbench.sources.roles import Role


class LayerSpec(NamedTuple):
    """The properties that determine whether an export format supports a layer."""

    scheme: Scheme
    shape: tuple[int, ...]
    activations: Scheme | None
    has_input_scales: bool
    role: Role

    @staticmethod
    def from_module(layer: QuantizedLayer) -> "LayerSpec":
        weight = layer.quantized_weight
        activations = None if weight.activations is None else schemes.scheme(weight.activations)
        scheme, has_input_scales = schemes.scheme(weight.scheme_name), weight.input_scales is not None
        return LayerSpec(scheme, weight.shape, activations, has_input_scales, layer.role)

    @staticmethod
    def from_choice(layer: Layer, layer_choice: LayerConfig) -> "LayerSpec":
        return LayerSpec(
            layer_choice.stored_scheme,
            layer.shape,
            layer_choice.activations,
            layer_choice.scales_inputs,
            layer.role,
        )

    @property
    def unsupported_transform_reason(self) -> str | None:
        """Why a format without input transforms cannot store this layer, or None if it can."""
        if self.scheme.rotate:
            return "it does not support a Hadamard rotation"
        return "it does not support the input scales of AWQ or SmoothQuant" if self.has_input_scales else None


def find_quantized_layers(model: nn.Module) -> dict[str, QuantizedLayer]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}


def get_cpu_quantized_tensor(layer: QuantizedLayer) -> QuantizedTensor:

    return layer.quantized_weight.tensor.to("cpu")


def unpack_weight_codes(q: QuantizedTensor) -> torch.Tensor:
    """Return the codes with one byte per element."""
    return unpack_rows(q.parts["codes"], q.scheme.bits, q.shape[1])


def get_dense_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the state dict without the quantized weights. Tied entries are the same object."""
    state = {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if "quantized_weight" not in key.split(".")
    }
    if non_tensor_keys := [key for key, value in state.items() if not isinstance(value, torch.Tensor)]:
        raise ValueError(
            f"The state dict entry {non_tensor_keys[0]} must be a tensor to be exported, "
            f"got {type(state[non_tensor_keys[0]]).__name__}."
        )
    return state


def downcast_losslessly(tensor: torch.Tensor, model: nn.Module) -> torch.Tensor:
    """Convert to the checkpoint's dtype, or to 16 bits if that is unknown, provided no value changes."""
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype is torch.float32:
        checkpoint_dtype = getattr(model, "checkpoint_dtype", None)
        for dtype in (checkpoint_dtype,) if checkpoint_dtype else (torch.bfloat16, torch.float16):
            if dtype.itemsize == 2 and torch.equal(downcast := tensor.to(dtype), tensor):
                return downcast
    return tensor


def find_tokenizer(model: nn.Module, override: Any) -> Any:
    """Return `override` (a tokenizer or its name), or else the checkpoint's tokenizer, or else None."""
    if override is not None:
        return load_tokenizer(model, override)
    try:
        return load_tokenizer(model)
    except ValueError:
        return None
