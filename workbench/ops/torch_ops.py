"""The torch operators for autograd and `torch.compile`: their schemas, output shapes and gradients.

A quantized tensor is passed as its parts, its scheme's name and its shape. `linear` and `fake_quantize`
register their own implementations, and bypass the dispatcher unless autograd or a tracer is active.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from workbench.ops.rows import dequantize_rows
from workbench.ops.seeds import trace_seed
from workbench.ops.snapshots import move_to_torch_storage
from workbench.ops.tensors import QuantizedTensor, get_part_layout
from workbench.ops.validation import is_transformed
from workbench.schemes import Scheme, scheme

_WEIGHTS_SCHEMA = "Tensor[] parts, str scheme, SymInt[] shape"
_SEED_SCHEMA = "Tensor? seed=None"
_LINEAR_OPERATORS = ("workbench::linear", "workbench::linear_no_grad")
for _name in _LINEAR_OPERATORS:
    torch.library.define(
        _name, f"(Tensor x, Tensor? bias, str? activations, {_WEIGHTS_SCHEMA}, {_SEED_SCHEMA}) -> Tensor"
    )
torch.library.define("workbench::dequantize", f"({_WEIGHTS_SCHEMA}) -> Tensor")
torch.library.define("workbench::rows", f"(Tensor indices, {_WEIGHTS_SCHEMA}) -> Tensor")
torch.library.define(
    "workbench::fake_quantize",
    f"(Tensor x, Tensor? importance, str scheme, str options, {_SEED_SCHEMA}) -> Tensor",
)


def needs_gradient(x: object) -> bool:
    return getattr(x, "requires_grad", False) and torch.is_grad_enabled()


def needs_operator(x: object, bias: object) -> bool:
    """Return whether autograd or a tracer must record the call, which a direct kernel launch would hide."""
    if torch.is_grad_enabled() and (
        getattr(x, "requires_grad", False) or getattr(bias, "requires_grad", False)
    ):
        return True
    return is_compiling() or is_transformed()


def is_differentiated_by_transform() -> bool:
    """Return whether forward-mode autograd or `torch.func` is active. Both ignore registered gradients."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def to_operator_arguments(q: QuantizedTensor) -> tuple[list[torch.Tensor], str, tuple[int, ...]]:
    return list(q.sorted_parts), str(q.scheme), q.shape


def specialize_constant(option: Any) -> Any:
    """Specialize the traced graph on `option`, which the tracer makes symbolic if it varies between calls."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import, unless tracing

    if isinstance(option, tuple | list):
        return [specialize_constant(item) for item in option]
    return guard_scalar(option) if isinstance(option, int | float) else option


def from_operator_arguments(
    parts: Sequence[torch.Tensor], scheme_name: str, shape: Sequence[int]
) -> QuantizedTensor:
    """Wrap parts as a quantized tensor without copying. float8 parts may be passed as uint8."""
    shape_tuple = tuple(shape)
    parsed_scheme, part_names, float8_dtypes = _describe_parts(scheme_name, shape_tuple)
    typed_parts = list(parts)
    for index, dtype in float8_dtypes:
        if parts[index].dtype is torch.uint8:
            move_to_torch_storage(parts[index])  # impossible once the view aliases it
            typed_parts[index] = parts[index].view(dtype)
    return QuantizedTensor.wrap_unchecked(parsed_scheme, shape_tuple, part_names, typed_parts)


@lru_cache(maxsize=4096)
def _describe_parts(
    scheme_name: str, shape: tuple[int, ...]
) -> tuple[Scheme, list[str], list[tuple[int, torch.dtype]]]:
    """Return the scheme, its sorted part names, and the index and dtype of each float8 part."""
    layout = get_part_layout(scheme(scheme_name), shape)
    dtypes = enumerate(dtype for _, (_, dtype) in sorted(layout.items()))
    float8_dtypes = [
        (index, dtype) for index, dtype in dtypes if dtype.is_floating_point and dtype.itemsize == 1
    ]
    return scheme(scheme_name), sorted(layout), float8_dtypes


def call_linear_operator(x: torch.Tensor, bias: torch.Tensor | None, activations: str | None, *q: Any) -> Any:
    """Call `linear` through the dispatcher. The differentiable operator has twice the call overhead."""
    if is_differentiated_by_transform():
        return _call_linear_with_tangent(x, bias, activations, *q)
    has_gradient = needs_gradient(x) or needs_gradient(bias) or torch.compiler.is_exporting()
    operator = torch.ops.workbench.linear if has_gradient else torch.ops.workbench.linear_no_grad
    return operator(x, bias, activations, *q, trace_seed(activations))


def _call_linear_with_tangent(
    x: torch.Tensor, bias: torch.Tensor | None, activations: str | None, *q: Any
) -> Any:
    """Return the kernel's result minus a zero whose derivatives come from the dense weights."""
    detached_bias = None if bias is None else bias.detach()
    result = torch.ops.workbench.linear_no_grad(
        x.detach(), detached_bias, activations, *q, trace_seed(activations)
    )
    dtype = torch.promote_types(x.dtype, torch.float32)
    zero = (x.detach() - x).to(dtype) @ torch.ops.workbench.dequantize(*q).to(dtype).T
    return result - (zero if bias is None else zero + (bias.detach() - bias)).to(result.dtype)


def call_fake_quantize_operator(
    x: torch.Tensor, importance: torch.Tensor | None, scheme_name: str, options: str
) -> Any:
    operator, seed = torch.ops.workbench.fake_quantize, trace_seed(scheme_name + options)
    if is_differentiated_by_transform():
        importance = None if importance is None else importance.detach()
        return operator(x.detach(), importance, scheme_name, options, seed) - (x.detach() - x)
    return operator(x, importance, scheme_name, options, seed)


def _map_over_batch(operator: Any, info: Any, batch_axes: Any, *arguments: Any) -> tuple[torch.Tensor, int]:
    """Implement `torch.vmap` with one call per sample, since a scale may span a whole tensor."""

    def select_sample(index: int) -> list[Any]:
        pairs = zip(arguments, batch_axes, strict=True)
        return [value.select(axis, index) if isinstance(axis, int) else value for value, axis in pairs]

    if any(axis is not None for axes in batch_axes if isinstance(axes, list) for axis in axes):
        raise ValueError("torch.vmap cannot map over the parts of a quantized tensor.")
    return torch.stack([operator(*select_sample(index)) for index in range(info.batch_size)]), 0


def _dequantize(parts: list[torch.Tensor], scheme_name: str, shape: list[int]) -> torch.Tensor:
    return from_operator_arguments(parts, scheme_name, shape).decode(torch.float32)


def _dequantize_rows(indices: torch.Tensor, *q: Any) -> torch.Tensor:
    return dequantize_rows(from_operator_arguments(*q), indices)


def _save_linear_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.weights = inputs[3:6]


def _compute_linear_gradients(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    """Differentiate as if the activations were not quantized. Autograd casts to each input's dtype."""
    wide_gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        x_gradient = wide_gradient @ torch.ops.workbench.dequantize(*ctx.weights).to(wide_gradient.dtype)
    if ctx.needs_input_grad[1]:
        bias_gradient = wide_gradient.sum_to_size(wide_gradient.shape[-1:])
    return (x_gradient, bias_gradient, None, [None] * len(ctx.weights[0]), None, None, None)[
        : len(ctx.needs_input_grad)
    ]


torch.library.impl("workbench::dequantize", "default", _dequantize)
torch.library.impl("workbench::rows", "default", _dequantize_rows)
torch.library.register_fake(
    "workbench::rows",
    lambda indices, parts, scheme_name, shape: indices.new_empty(
        (*indices.shape, shape[1]), dtype=torch.float32
    ),
)
torch.library.register_fake(
    "workbench::dequantize", lambda parts, scheme_name, shape: parts[0].new_empty(shape, dtype=torch.float32)
)
for _name in _LINEAR_OPERATORS:
    torch.library.register_fake(
        _name,
        lambda x, bias, activations, parts, scheme_name, shape, *_: x.new_empty((*x.shape[:-1], shape[0])),
    )
torch.library.register_fake("workbench::fake_quantize", lambda x, *_: x.new_empty(x.shape))
torch.library.register_autograd(
    "workbench::linear", _compute_linear_gradients, setup_context=_save_linear_context
)
torch.library.register_autograd(
    "workbench::fake_quantize", lambda ctx, gradient: (gradient, *[None] * (len(ctx.needs_input_grad) - 1))
)
for _name in ("linear_no_grad", "fake_quantize", "rows"):
    torch.library.register_vmap(
        f"workbench::{_name}", partial(_map_over_batch, getattr(torch.ops.workbench, _name))
    )
