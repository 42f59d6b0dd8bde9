"""Llama-family decoder layers with a fused forward pass.

With quantized weights, a small model spends much of its time on about forty torch calls per layer, for
norms, rotary embeddings and reshaping. A fused layer runs `FusedDecodeKernels` instead, but only on the CPU,
without gradients or tracers, and with no submodule hooked, patched or replaced. Otherwise it runs
transformers' forward, as it does if a comparison of the two before the first fused call finds a difference.
"""

from functools import cache, lru_cache, partial
from importlib import import_module
from inspect import isfunction
from types import ModuleType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.compiler import is_compiling, is_exporting
from torch.nn.modules import module as torch_module

from workbench.models.inference.fused_decode import FusedDecodeKernels, UnsupportedLayerError
from workbench.models.inference.fusion_check import matches_original
from workbench.models.inference.modules import QuantizedLinear
from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.validation import is_dense, is_transformed

_SOURCE_MODULE_NAMES = {
    f"{family}DecoderLayer": f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    for family in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_LEAF_CLASS_NAMES = ("QuantizedLinear", "Linear", "SiLU", "SiLUActivation")
_SUPPORTED_ARGUMENTS = {
    "attention_mask",
    "position_embeddings",
    "position_ids",
    "use_cache",
    "cache",
    "past_key_values",
}
# transformers wraps some of its functions with the `kernels` package.
_TRUSTED_PACKAGES = ("transformers.", "kernels.", "torch.", "workbench.")
_CACHE_MODULE_NAME, _RECORDER_MODULE_NAME = "transformers.cache_utils", "transformers.utils.output_capturing"

Layout = tuple[int, int, int, int, int]  # hidden_size, head_dim, head_count, kv_head_count, layer_index

# A compiled graph receives the layer's ID as a tensor input, so a cached graph is valid in any process.
_layers_by_id: WeakValueDictionary[int, "_FusedDecoderLayer"] = WeakValueDictionary()


def fuse_decoder_layers(model: nn.Module) -> None:
    layer: Any
    for layer in model.modules():
        source_module = _SOURCE_MODULE_NAMES.get(type(layer).__name__)
        if type(layer).__module__ != source_module or not any(
            isinstance(m, QuantizedLinear) for m in layer.modules()
        ):
            continue
        submodules = [
            (parent._modules, name, child)
            for parent in layer.modules()
            if not isinstance(parent, QuantizedLinear)
            for name, child in parent.named_children()
        ]
        if all(
            type(child).__module__ == source_module or type(child).__name__ in _LEAF_CLASS_NAMES
            for *_, child in submodules
        ):
            layer.__class__, layer._submodules = __getattr__(type(layer).__name__), submodules
            layer._register_id()


@cache
def __getattr__(name: str) -> Any:
    """Create a fused class on demand. As a module attribute, it can be found by pickle."""
    if name not in _SOURCE_MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    source_module = import_module(_SOURCE_MODULE_NAMES[name])
    return type(
        name,
        (_FusedDecoderLayer, getattr(source_module, name)),
        {"__module__": __name__, "_source_module": source_module},
    )


class _FusedDecoderLayer(nn.Module):
    _source_module: ModuleType  # the transformers module that defines the original class
    _submodules: list[tuple[dict[str, Any], str, nn.Module]]  # (parent._modules, name, child) when fused
    _kernels: FusedDecodeKernels | None = None
    _matches_original: bool | None = None  # None until compared; never pickled, as the release may change

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        x, position_embeddings = hidden_states, kwargs.get("position_embeddings")
        kv_cache, layout = _get_cache(kwargs), None
        has_supported_arguments = not args and all(name in _SUPPORTED_ARGUMENTS for name in kwargs)
        if (
            position_embeddings
            and has_supported_arguments
            and _is_fusable(x)
            and (kv_cache is None or type(kv_cache).__module__ == _CACHE_MODULE_NAME)
        ):
            layout = _resolve_layout(self, x.dtype)
        if not (
            position_embeddings and layout and _has_supported_shapes(x, *position_embeddings, *layout[:2])
        ):
            return super().forward(x, *args, **kwargs)
        return self._run_fused(x, layout, kwargs, is_compiling())

    def _run_fused(self, x: torch.Tensor, layout: Layout, kwargs: dict[str, Any], is_traced: bool) -> Any:
        _, head_dim, head_count, kv_head_count, layer_index = layout
        position_embeddings, kv_cache = kwargs["position_embeddings"], _get_cache(kwargs)
        if x.shape[:2] != (1, 1):
            attend = partial(self._attend, kv_cache, kwargs.get("attention_mask"))
            return self._kernels.forward_multiple_tokens(self, x, position_embeddings, attend)  # type: ignore[union-attr]
        if is_traced:
            qkv = torch.ops.workbench.decoder_layer_qkv(
                self._id_tensor, x, *position_embeddings, head_count + 2 * kv_head_count, head_dim
            )
        else:
            qkv = self._kernels.compute_qkv(x, *position_embeddings)  # type: ignore[union-attr]
        _, keys, values = qkv.split_with_sizes((head_count, kv_head_count, kv_head_count), 1)
        if kv_cache is not None:
            keys, values = kv_cache.update(keys, values, layer_index)
        operands = x, qkv, keys, values, kwargs.get("attention_mask")
        if is_traced:
            return torch.ops.workbench.decoder_layer_output(self._id_tensor, *operands)
        return self._kernels.compute_output(*operands)  # type: ignore[union-attr]

    def _attend(self, kv_cache: Any, mask: Any, queries: torch.Tensor, *keys_and_values: torch.Tensor) -> Any:
        attention: Any = self.self_attn
        keys, values = (
            keys_and_values if kv_cache is None else kv_cache.update(*keys_and_values, attention.layer_idx)
        )
        sdpa = self._source_module.ALL_ATTENTION_FUNCTIONS["sdpa"]
        return sdpa(attention, queries, keys, values, mask, scaling=attention.scaling)[0]

    def extra_repr(self) -> str:
        return "fused"

    def __getstate__(self) -> dict[str, Any]:
        transient_names = "_kernels", "_id_tensor", "_matches_original"
        return {name: value for name, value in vars(self).items() if name not in transient_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register_id()

    def _register_id(self) -> None:
        _layers_by_id[id(self)], self._id_tensor = self, torch.tensor([id(self)], device="cpu")

    def _get_kernels(self, dtype: torch.dtype) -> FusedDecodeKernels:
        kernels = self._kernels
        if kernels is None or not kernels.is_current(dtype):
            self._kernels = kernels = FusedDecodeKernels(self, dtype)
        return kernels


def _get_cache(kwargs: dict[str, Any]) -> Any:
    return kwargs.get("cache", kwargs.get("past_key_values"))


def _is_fusable(x: torch.Tensor) -> bool:
    is_recorded = is_exporting() if is_compiling() else is_transformed()
    if is_recorded or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if type(x) is not torch.Tensor or x.ndim != 3 or (is_compiling() and x.shape[:2] != (1, 1)):
        return False  # the compiler fuses the operators for multiple tokens itself
    return x.is_cpu and x.dtype in KERNEL_DTYPES and x.numel() > 0


def _has_supported_shapes(
    x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, hidden_size: int, head_dim: int
) -> bool:
    batch_size, token_count, feature_count = x.shape
    if feature_count != hidden_size or sines.shape != cosines.shape:
        return False
    if cosines.shape != (1, token_count, head_dim) and cosines.shape != (batch_size, token_count, head_dim):
        return False
    if not (is_compiling() or all(map(is_dense, (x, cosines, sines)))):
        return False
    return all(
        tensor.dtype is x.dtype and tensor.is_cpu and tensor.is_contiguous() for tensor in (x, cosines, sines)
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _resolve_layout(layer: _FusedDecoderLayer, dtype: torch.dtype) -> Layout | None:
    """Return the layer's `Layout`, or None if it must run the original forward."""
    if not _is_unmodified(layer):
        return None
    attention: Any = layer._modules["self_attn"]
    has_dropout = attention.training and attention.attention_dropout
    if has_dropout or attention.config._attn_implementation != "sdpa":
        return None
    if layer._matches_original is None:
        original_forward = super(_FusedDecoderLayer, type(layer)).forward
        layer._matches_original = matches_original(layer, original_forward, _forward_fused)
    try:
        return _get_kernel_layout(layer, dtype) if layer._matches_original else None
    except UnsupportedLayerError:
        return None


def _get_kernel_layout(layer: _FusedDecoderLayer, dtype: torch.dtype) -> Layout:
    kernels = layer._get_kernels(dtype)
    attention: Any = layer._modules["self_attn"]
    return (
        kernels.hidden_size,
        kernels.head_dim,
        kernels.head_count,
        kernels.kv_head_count,
        attention.layer_idx,
    )


def _forward_fused(layer: _FusedDecoderLayer, x: torch.Tensor, **kwargs: Any) -> Any:
    """Run the fused kernels unconditionally, on a copy of a decoder layer."""
    layer._kernels = None
    return layer._run_fused(x, _get_kernel_layout(layer, x.dtype), kwargs, False)


def _is_unmodified(layer: _FusedDecoderLayer) -> bool:
    """Return whether the code that the kernels replace is free of hooks, patches and replaced submodules."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    for siblings, name, submodule in layer._submodules:
        if (
            siblings.get(name) is not submodule
            or submodule._forward_pre_hooks
            or "forward" in submodule.__dict__
        ):
            return False
        if not _is_original(type(submodule).forward) or (
            submodule._forward_hooks and _has_user_hook(submodule)
        ):
            return False
    source_module, original_forward = layer._source_module, super(_FusedDecoderLayer, type(layer)).forward
    functions = (
        original_forward,
        source_module.apply_rotary_pos_emb,
        source_module.rotate_half,
        source_module.ALL_ATTENTION_FUNCTIONS["sdpa"],
    )
    return all(map(_is_original, functions))


def _has_user_hook(submodule: nn.Module) -> bool:
    """Ignore the recorder hooks that `output_hidden_states` leaves, which record nothing with SDPA."""
    return any(
        getattr(hook, "__module__", None) != _RECORDER_MODULE_NAME
        for hook in submodule._forward_hooks.values()
    )


@lru_cache
def _is_original(function: Any) -> bool:
    """Check the package named in the function's globals, since `functools.wraps` copies `__module__`."""
    module = function.__globals__.get("__name__", "") if isfunction(function) else type(function).__module__
    wrapped = getattr(function, "__wrapped__", None)
    return module.startswith(_TRUSTED_PACKAGES) and (wrapped is None or _is_original(wrapped))


def _run_qkv_operator(
    layer_id: torch.Tensor, x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor, *_: int
) -> Any:
    return _layers_by_id[layer_id.tolist()[0]]._get_kernels(x.dtype).compute_qkv(x, cosines, sines)


def _run_output_operator(layer_id: torch.Tensor, x: torch.Tensor, *operands: Any) -> Any:
    return _layers_by_id[layer_id.tolist()[0]]._kernels.compute_output(x, *operands)  # type: ignore[union-attr]


for _name, _schema, _kernel, _fake in (
    (
        "workbench::decoder_layer_qkv",
        "Tensor cosines, Tensor sines, int head_count, int head_dim",
        _run_qkv_operator,
        lambda layer_id, x, cosines, sines, head_count, head_dim: x.new_empty(1, head_count, 1, head_dim),
    ),
    (
        "workbench::decoder_layer_output",
        "Tensor qkv, Tensor keys, Tensor values, Tensor? mask",
        _run_output_operator,
        lambda layer_id, x, *_: torch.empty_like(x),
    ),
):
    torch.library.define(
        _name, f"(Tensor layer_id, Tensor x, {_schema}) -> Tensor", tags=torch.Tag.needs_exact_strides
    )
    torch.library.impl(_name, "cpu", _kernel)
    torch.library.register_fake(_name, _fake)
