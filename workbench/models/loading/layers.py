"""Find the weight matrices of a model, and determine which of them can be quantized."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize

from workbench.models.loading.adapters import (
    find_adapter_modules,
    find_parameter_targets,
    get_wrapped_layer,
    strip_wrapper_names,
)
from workbench.models.loading.fused_projections import group_fused_projections
from workbench.models.loading.parametrizations import compute_tensor, trace_parametrizations
from workbench.sources.quantized_checkpoints import build_already_quantized_error
from workbench.sources.roles import Role, infer_roles
from workbench.sources.tensors import TensorEntry

# Matched by class name, so that transformers' Conv1D is known without importing transformers.
_ROLES_BY_CLASS_NAME = {"Linear": Role.LINEAR, "Conv1D": Role.TRANSPOSED_LINEAR, "Conv2d": Role.CONVOLUTION}
_LINEAR_EQUIVALENTS = ("FalconLinear",)  # these override forward with equivalent code
_ADAPTER_REASON = "adapter weight, which stays dense"
_LAYER_NAME_PATTERN = re.compile(r"(?P<block>(?:.*?\.)??\d+)(?:\.(?P<kind>.+))?")
_EXPERT_INDEX_PATTERN = re.compile(r"(?<=experts)\.\d+")


@dataclass(frozen=True, eq=False)
class Layer:
    """A module's weight matrix. A module that is registered under several names is one layer."""

    name: str  # for `model.get_submodule`; for a bare parameter, its `state_dict` key
    module: nn.Module = field(repr=False)
    role: Role  # LINEAR, TRANSPOSED_LINEAR or CONVOLUTION if `skip_reason` is None
    shape: tuple[int, int]  # out x in
    dtype: torch.dtype
    block: str  # the enclosing indexed module, such as "model.layers.3"; empty if there is none
    kind: str  # its name within the block, such as "self_attn.v_proj"
    is_head: bool  # whether it is the output head, which a uniform scheme leaves dense
    tied_to: tuple[str, ...]  # the other layers that share this weight, such as an embedding
    skip_reason: str | None  # why it cannot be quantized
    fused_modules: tuple[Any, ...] = field(repr=False)  # vLLM's fused group that contains it, or empty

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def input_channel_count(self) -> int:
        """The number of input scales. A convolution has fewer input channels than columns."""
        return int(getattr(self.module, "in_channels", self.shape[1]))

    @property
    def weight(self) -> torch.Tensor:
        """The detached out x in matrix. It shares the module's memory, unless that is channels-last."""
        return self._as_matrix(compute_tensor(self.module, "weight"))

    @property
    def is_adapter(self) -> bool:
        return self.skip_reason == _ADAPTER_REASON

    def get_parametrization_inputs(self) -> list[torch.Tensor]:
        """Return the out x in inputs of the weight's parametrizations, in reverse order."""
        if not parametrize.is_parametrized(self.module, "weight"):
            return []
        *inputs, result = trace_parametrizations(self.module, "weight")
        return [self._as_matrix(x) for x in reversed(inputs) if x.shape == result.shape]

    def _as_matrix(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.detach().T if self.role is Role.TRANSPOSED_LINEAR else weight.detach().flatten(1)

    def to_module_layout(self, matrix: torch.Tensor) -> torch.Tensor:
        """Convert an out x in matrix to the shape of the module's weight."""
        if self.role is Role.TRANSPOSED_LINEAR:
            return matrix.T
        return matrix.reshape(compute_tensor(self.module, "weight").shape)

    def unfold_input(self, x: torch.Tensor) -> torch.Tensor:
        """Convert the module's input to the matrix that `weight` multiplies: one row per token or patch."""
        unfolded = extract_patches(x, self.module) if self.role is Role.CONVOLUTION else x
        return unfolded.reshape(-1, self.shape[1])


def extract_patches(x: torch.Tensor, conv: Any) -> torch.Tensor:
    """Apply a Conv2d's im2col. The result is (..., height, width, channels x kernel rows x columns)."""
    if any(padding := conv._reversed_padding_repeated_twice):
        x = functional.pad(x, padding, "constant" if conv.padding_mode == "zeros" else conv.padding_mode)
    height_axis = x.ndim - 2
    for axis, size, stride, dilation in zip(
        (0, 1), conv.kernel_size, conv.stride, conv.dilation, strict=True
    ):
        x = x.unfold(height_axis + axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(height_axis - 1, -3).flatten(-3)


def find_layers(model: nn.Module) -> list[Layer]:
    """Return every weight matrix in definition order, including those that cannot be quantized.

    Raises:
        ValueError: the model is already quantized, or its weights are not loaded.
    """
    weights = _collect_weights(model)
    names_by_memory: dict[Hashable, list[str]] = defaultdict(list)
    for name, (_, _, weight) in weights.items():
        names_by_memory[_get_memory_key(weight)].append(name)
    entries = {
        strip_wrapper_names(key): TensorEntry.from_tensor(weight) for _, key, weight in weights.values()
    }
    roles, adapter_modules = infer_roles(entries), find_adapter_modules(model)
    parameter_targets = find_parameter_targets(model)
    head = get_wrapped_layer(getattr(model, "get_output_embeddings", lambda: None)())
    attention_outputs = [m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
    fused_modules = {
        name: tuple(weights[member][0] for member in group)
        for group in group_fused_projections(name for name, (_, key, _) in weights.items() if name != key)
        for name in group
        if len(group) > 1
    }
    layers = []
    for name, (module, key, weight) in weights.items():
        role, skip_reason = (
            _classify_module(module, weight)
            if name != key
            else (Role.OTHER, _describe_bare_parameter(module))
        )
        if module in attention_outputs:
            skip_reason = "MultiheadAttention reads its weight without calling it"
        if module in parameter_targets:
            skip_reason = "an adapter's target_parameters need its dense weight"
        if module in adapter_modules:
            skip_reason = _ADAPTER_REASON
        shape = weight.shape[0], math.prod(weight.shape[1:])
        block, kind = parse_layer_name(name, type(module).__name__)
        layers.append(
            Layer(
                name=name,
                module=module,
                role=role,
                shape=shape[::-1] if role is Role.TRANSPOSED_LINEAR else shape,
                dtype=weight.dtype,
                block=block,
                kind=kind,
                is_head=module is head or roles[strip_wrapper_names(key)] is Role.HEAD,
                tied_to=tuple(other for other in names_by_memory[_get_memory_key(weight)] if other != name),
                skip_reason=skip_reason,
                fused_modules=fused_modules.get(name, ()),
            )
        )
    return layers


def parse_layer_name(name: str, default_kind: str = "layer") -> tuple[str, str]:
    """Return the `block` and `kind` of a layer. All experts of a block have the same kind."""
    name = strip_wrapper_names(name)
    match = _LAYER_NAME_PATTERN.fullmatch(name)
    if match is None:
        return "", name
    return match["block"], _EXPERT_INDEX_PATTERN.sub("", match["kind"] or default_kind)


def get_own_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return the module's direct parameters, buffers and tensor attributes, such as `weight_norm` sets."""
    attribute_tensors = [x for x in vars(module).values() if isinstance(x, torch.Tensor)]
    return [*module.parameters(recurse=False), *module.buffers(recurse=False), *attribute_tensors]


def select_body_layers(layers: list[Layer]) -> list[Layer]:
    """Return the layers that a uniform scheme covers: the quantizable ones, less the head if any remain."""
    quantizable = [layer for layer in layers if layer.skip_reason is None]
    return [layer for layer in quantizable if not layer.is_head] or quantizable


@contextlib.contextmanager
def prefix_errors_with_layer(layer_name: str) -> Iterator[None]:
    """Add `layer_name` to the message of any ValueError."""
    try:
        yield
    except ValueError as error:
        raise type(error)(f"In {layer_name}: {error}") from None


def _collect_weights(model: nn.Module) -> dict[str, tuple[nn.Module, str, torch.Tensor]]:
    """Map each layer's name to its module, its weight's state dict key and its weight."""
    weights = {}
    for path, module in model.named_modules():
        if "parametrizations" in path.split("."):
            continue
        if hasattr(module, "quantized_weight") or type(module).__module__.startswith("torch.ao.nn.quantized"):
            raise build_already_quantized_error(type(model).__name__, f"see {path or 'its type'}")
        tensors: dict[str, Any] = dict(module.named_parameters(recurse=False))
        is_wrapper = get_wrapped_layer(module) is not module  # its `weight` is the wrapped layer's
        if not is_wrapper and isinstance(computed := compute_tensor(module, "weight"), torch.Tensor):
            tensors = {k: v for k, v in tensors.items() if not k.startswith("weight_")} | {"weight": computed}
        for leaf, tensor in tensors.items():
            key = f"{path}.{leaf}".removeprefix(".")
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"{key} of {type(model).__name__} holds no data; load the weights first.")
            is_codes = leaf.startswith(("weight", "qweight")) and tensor.itemsize < 2
            if is_codes or leaf == "weight_packed" or type(tensor).__module__.startswith("torchao"):
                raise build_already_quantized_error(type(model).__name__, f"see {key}")
            if tensor.ndim >= 2 and (leaf == "weight" or sum(size > 1 for size in tensor.shape) >= 2):
                weights[path if leaf == "weight" else key] = module, key, tensor
    return weights


def _get_memory_key(weight: torch.Tensor) -> Hashable:
    return weight.device, weight.data_ptr() or id(weight), weight.shape, weight.stride()


def _describe_bare_parameter(module: nn.Module) -> str:
    return f"a parameter of {type(module).__name__}, not of a Linear, Conv1D or Conv2d"


def _classify_module(module: nn.Module, weight: torch.Tensor) -> tuple[Role, str | None]:
    """Return the module's role, and the reason why it cannot be quantized or None."""
    module_class = type(module)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return Role.EMBEDDING, Role.EMBEDDING.value
    base: Any = next(
        (
            base
            for base in module_class.__mro__
            if base.__name__ in _ROLES_BY_CLASS_NAME and _is_library_class(base)
        ),
        None,
    )
    if base is None:
        return Role.OTHER, f"{module_class.__name__} is not a Linear, Conv1D or Conv2d"
    role = _ROLES_BY_CLASS_NAME[base.__name__]
    overridden = [
        name
        for name in ("forward", "_conv_forward")
        if getattr(module_class, name, None) is not getattr(base, name, None)
    ]
    if overridden and module_class.__name__ not in _LINEAR_EQUIVALENTS:
        return role, f"{module_class.__name__} has a {overridden[0]} of its own"
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):  # accelerate only moves tensors
        return role, "its forward was replaced"
    if getattr(module, "groups", 1) != 1:
        return role, "grouped convolution"
    if not weight.is_floating_point():
        return role, f"its weight is {weight.dtype}"
    return role, None if weight.numel() else "its weight is empty"


def _is_library_class(base: type) -> bool:
    return base.__module__.startswith(("torch.nn.", "transformers."))
