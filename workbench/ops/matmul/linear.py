"""`x @ weights.T` directly from quantized weights."""

from collections.abc import Callable
from typing import Any

import torch

from workbench.ops.arrays import Array, as_floats, as_tensor, as_torch_dtype, convert_result, is_numpy
from workbench.ops.backend import get_backend
from workbench.ops.blocks import Encoded, decode
from workbench.ops.devices import check_same_device
from workbench.ops.matmul.operands import WeightOperand
from workbench.ops.memory import empty
from workbench.ops.part_cache import PartCache
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.quantize import fake_quantize
from workbench.ops.seeds import pin_seed
from workbench.ops.tensors import QuantizedTensor
from workbench.ops.torch_ops import (
    call_linear_operator,
    from_operator_arguments,
    needs_operator,
    to_operator_arguments,
)
from workbench.ops.validation import exclude_from_compile
from workbench.schemes import SchemeLike, scheme

_INT8 = scheme("int8")
_MIN_PACKED_GROUP_SIZE = 8  # with smaller groups, a scale per output and group would be larger than the codes
_SLAB_ELEMENTS = 1 << 19


def linear(
    x: Array, q: QuantizedTensor, bias: Array | None = None, activations: SchemeLike | None = None
) -> Any:
    """Compute `x @ q.dequantize().T + bias` in x's dtype, accumulating in float32, without the dense matrix.

    `activations` is a scheme that quantizes x first; "int8" (one scale per row) runs on integer
    instructions. The first call prepacks `q`, and any change to `q.parts` makes the next call do so again.
    Gradients flow to x and bias, straight through any quantization of x.
    """
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor from quantize(), got {type(q).__name__}.")
    if needs_operator(x, bias) and isinstance(x, torch.Tensor):
        bias_tensor = bias if bias is None or isinstance(bias, torch.Tensor) else as_tensor(bias)
        scheme_name = None if activations is None else str(activations)
        return call_linear_operator(x, bias_tensor, scheme_name, *to_operator_arguments(q))
    return _run_linear(x, q, bias, activations)


def bind_linear(q: QuantizedTensor, activations: SchemeLike | None) -> Callable[[Any, Any], Any]:
    """Return `linear` as a function of x and bias, with less overhead per call.

    The function is valid until a part of `q` changes.
    """
    weights = get_direct_weights(q, activations)
    if weights is None:
        return lambda x, bias: linear(x, q, bias, activations)
    quantize_inputs, rotation = activations is not None, q.scheme.rotate

    def run_linear(x: Any, bias: Any) -> Any:
        result = None if needs_operator(x, bias) else weights.try_multiply(x, bias, quantize_inputs, rotation)
        return linear(x, q, bias, activations) if result is None else result

    return run_linear


def get_direct_weights(q: QuantizedTensor, activations: SchemeLike | None) -> WeightOperand | None:
    """Return the prepacked weights if their `try_multiply` supports `activations`."""
    if activations is not None and not (scheme(activations) == _INT8 and uses_integer_kernel(q)):
        return None
    weights = get_packed_weights(q)
    return weights if weights is not None and weights.supports_direct_calls else None


def uses_integer_kernel(q: QuantizedTensor) -> bool:
    """Return whether activations="int8" runs as one kernel that quantizes x and multiplies integers."""
    weights = get_packed_weights(q)
    return weights is not None and weights.fuses_int8_quantization


def _prepack_weights(q: QuantizedTensor, outdated: WeightOperand | None) -> WeightOperand | None:
    """Prepack `q`, or return None if the panel layouts cannot represent it."""
    if len(q.shape) != 2 or 0 in q.shape or q.scheme.bits > 8:
        return None
    if q.blocks.block_shape[1] < min(_MIN_PACKED_GROUP_SIZE, q.shape[1]):
        return None
    return get_backend(q.parts["codes"]).pack_weights(q, outdated)


prepacked_weights = PartCache(_prepack_weights)
get_packed_weights = prepacked_weights.get


def _run_operator(
    x: torch.Tensor,
    bias: torch.Tensor | None,
    activations: SchemeLike | None,
    parts: list[torch.Tensor],
    scheme_name: str,
    shape: list[int],
    seed: torch.Tensor | None = None,
) -> Any:
    if activations is not None and seed is not None:
        activations = pin_seed(activations, seed)
    return _run_linear(x, from_operator_arguments(parts, scheme_name, shape), bias, activations)


torch.library.impl("workbench::linear", "default", _run_operator)
torch.library.impl("workbench::linear_no_grad", "default", _run_operator)


@exclude_from_compile
def _run_linear(x: Array, q: QuantizedTensor, bias: Array | None, activations: SchemeLike | None) -> Any:
    weights = get_packed_weights(q)
    if weights is not None and (
        activations is None or (activations == "int8" and weights.fuses_int8_quantization)
    ):
        result = weights.try_multiply(x, bias, activations is not None, q.scheme.rotate)
        if result is not None:
            return result
    values = as_floats(x)
    if len(q.shape) != 2 or values.shape[-1:] != q.shape[1:]:
        raise ValueError(
            f"Cannot apply weights of shape {q.shape} (out x in) to x of shape {tuple(values.shape)}."
        )
    float_bias = None if bias is None else as_floats(bias).float()
    if float_bias is not None and float_bias.shape != q.shape[:1]:
        raise ValueError(f"bias must have shape {q.shape[:1]}, got {tuple(float_bias.shape)}.")
    check_same_device(x=values, weights=q.parts["codes"], bias=float_bias)
    if values.numel() and q.shape[0]:
        result = _compute_output(values, q, weights, float_bias, activations)
    else:
        result = values.new_zeros((*values.shape[:-1], q.shape[0]))
        result.add_(0 if float_bias is None else float_bias)
    if is_numpy(x):
        return convert_result(result.to(as_torch_dtype(x.dtype)), True)
    return result if result.dtype is x.dtype else result.to(as_torch_dtype(x.dtype))


def _compute_output(
    values: torch.Tensor,
    q: QuantizedTensor,
    weights: WeightOperand | None,
    bias: torch.Tensor | None,
    activations: SchemeLike | None,
) -> torch.Tensor:
    # The rotation is orthonormal, so rotating the inputs cancels it, and spreads outliers before rounding.
    if q.scheme.rotate:
        rotated = empty(values.shape, torch.float32, values)
        values = apply_rotation(values, q.scheme.rotate, rotated, saturates=False)
    if activations is not None:
        input_scheme = scheme(activations)
        result = None if weights is None else weights.multiply_quantized(q, values, bias, input_scheme)
        if result is not None:
            return result
        values = fake_quantize(values.float(), input_scheme)
    return _multiply_by_slabs(values, q, bias) if weights is None else weights.multiply(q, values, bias)


def _multiply_by_slabs(values: torch.Tensor, q: QuantizedTensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Dequantize a few weight rows at a time, and multiply by each such slab."""
    (n, k), block_shape = q.blocks.shape, q.blocks.block_shape
    codes, scales, shifts = q.get_encoded_arrays()
    max_height, backend, results = max(1, _SLAB_ELEMENTS // k), get_backend(values), []
    # A slab is either a whole number of block rows, or lies within one block row.
    band_height = block_shape[0] * max(1, max_height // block_shape[0])
    for band_start in range(0, n, band_height):
        band_stop = min(band_start + band_height, n)
        for start in range(band_start, band_stop, max_height):
            stop, block_row = min(start + max_height, band_stop), start // block_shape[0]
            arrays = Encoded(
                codes[start:stop], scales[block_row:], None if shifts is None else shifts[block_row:]
            )
            slab = decode(arrays, q.codec, (stop - start, k), block_shape, tensor_scale=q.kernel_scale)
            results.append(backend.multiply_dense(values, slab, None if bias is None else bias[start:stop]))
    return torch.cat(results, dim=-1)
