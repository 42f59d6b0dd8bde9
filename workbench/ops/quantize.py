"""Quantization and fake quantization with a scheme."""

import ast
from typing import Any, Unpack

import torch
from torch.compiler import is_compiling

from workbench import schemes
from workbench.ops.arrays import Array, as_dtype, as_tensor, convert_result, is_numpy, validate_result_dtype
from workbench.ops.blocks import Matrix
from workbench.ops.families import get_format_family
from workbench.ops.memory import empty
from workbench.ops.preprocessing import apply_rotation, prepare_cast
from workbench.ops.seeds import pin_seed
from workbench.ops.tensors import QuantizedTensor, get_part_layout
from workbench.ops.torch_ops import call_fake_quantize_operator, needs_gradient, specialize_constant
from workbench.ops.validation import exclude_from_compile, is_transformed
from workbench.schemes import Options, Scheme, SchemeLike

_FLOAT32_MAX = torch.finfo(torch.float32).max


@exclude_from_compile
def quantize(
    x: Array,
    scheme: SchemeLike,
    *,
    importance: Array | None = None,
    shared_amax: float = 0.0,
    **options: Unpack[Options],
) -> QuantizedTensor:
    """Quantize and pack `x` with a scheme, or with a format name and the options of `scheme`.

    `importance` weights each column's squared error in a scale search. NVFP4's tensor scale covers the
    larger of `shared_amax` and the amax of `x`, so tensors that are given their joint amax share one scale.
    """
    if not 0 <= shared_amax <= _FLOAT32_MAX:
        raise ValueError(f"shared_amax must be a non-negative finite float32, got {shared_amax}.")
    parsed_scheme, matrix = schemes.scheme(scheme, **options), Matrix(x)
    cast, parts = prepare_cast(matrix, parsed_scheme, importance, shared_amax)
    parts |= get_format_family(parsed_scheme).pack_parts(cast.encode())
    shape = tuple(matrix.values.shape)
    return QuantizedTensor(
        parsed_scheme,
        shape,
        {name: parts[name] for name in get_part_layout(parsed_scheme, shape)},
        is_numpy(x),
    )


def fake_quantize(
    x: Array, scheme: SchemeLike, *, importance: Array | None = None, **options: Unpack[Options]
) -> Any:
    """Compute `quantize(x, scheme).dequantize(x.dtype)` in one pass, without packing.

    The gradient is the straight-through estimator: that of the identity.
    """
    if is_compiling() and isinstance(x, torch.Tensor):  # a scheme cannot be built while tracing
        constant_options = {
            name: specialize_constant(value) for name, value in options.items() if value is not None
        }
        return call_fake_quantize_operator(x, importance, str(scheme), repr(constant_options))  # type: ignore[arg-type]
    parsed_scheme = schemes.scheme(scheme, **options)
    if needs_gradient(x) or (is_transformed() and isinstance(x, torch.Tensor)):
        is_converted = importance is None or isinstance(importance, torch.Tensor)
        importance_tensor: Any = importance if is_converted else as_tensor(importance)
        return call_fake_quantize_operator(x, importance_tensor, str(parsed_scheme), "{}")  # type: ignore[arg-type]
    return _fake_quantize(x, parsed_scheme, importance)


def _run_fake_quantize_operator(
    x: torch.Tensor,
    importance: torch.Tensor | None,
    name: str,
    options: str,
    seed: torch.Tensor | None = None,
) -> Any:
    parsed_scheme = schemes.scheme(name, **ast.literal_eval(options))
    return _fake_quantize(x, parsed_scheme if seed is None else pin_seed(parsed_scheme, seed), importance)


torch.library.impl("workbench::fake_quantize", "default", _run_fake_quantize_operator)


@exclude_from_compile
def _fake_quantize(x: Array, scheme: Scheme, importance: Array | None) -> Any:
    matrix = Matrix(x)
    result = prepare_cast(matrix, scheme, importance).cast.fake_quantize(in_place=scheme.rotate > 0)
    if scheme.rotate:
        result = apply_rotation(result, scheme.rotate, empty(result.shape, matrix.values.dtype, result))
    return convert_result(as_dtype(result, validate_result_dtype(x.dtype)), is_numpy(x))
