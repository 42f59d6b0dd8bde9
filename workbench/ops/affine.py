"""Affine quantization to uint8 or int8, with scales and zero points that the caller supplies."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from workbench.ops.arrays import (
    KERNEL_DTYPES,
    Array,
    as_floats,
    as_number,
    as_tensor,
    as_torch_dtype,
    convert_result,
    is_numpy,
    make_contiguous,
)
from workbench.ops.backend import AffineQParams, get_backend
from workbench.ops.blocks import check_status
from workbench.ops.codecs import make_codec
from workbench.ops.devices import can_read_values
from workbench.ops.memory import empty_like
from workbench.ops.validation import exclude_from_compile
from workbench.schemes.elements import IntegerFormat
from workbench_kernels.codecs import rules
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.scales import FLOAT32_MAX

Number: TypeAlias = float | Array
_ELEMENTS = {torch.uint8: IntegerFormat.unsigned(8), torch.int8: IntegerFormat.signed(8)}
_RULES: dict[str, tuple[rules.ScaleRule, rules.ScaleRule]] = {  # per tensor, and per channel
    "eager": (rules.EagerAffine(), rules.EagerAffine()),
    "torch": (rules.TorchAffine(), rules.TorchChannelAffine()),
    "onnx": (rules.OnnxAffine(), rules.OnnxAffine()),
}
_MIN_SCALE = 2.0**-126


@exclude_from_compile
def quantize_per_tensor(
    x: Array, scale: Number, zero_point: Number, dtype: Any = torch.uint8, rule: str = "eager"
) -> Any:
    """Quantize `x` to uint8 or int8 codes in float32 arithmetic, rounding to even and clamping.

    The rules differ by one code at ties: "eager" is round(x / scale + zero_point), "torch" is
    `torch.quantize_per_tensor` and "onnx" is QuantizeLinear, round(x / scale) + zero_point.
    """
    values, (dtype, codec) = as_floats(x), _get_codec(dtype, rule, False)
    return _quantize(x, values, dtype, codec, _validate_tensor_qparams(scale, zero_point, dtype))


@exclude_from_compile
def dequantize_per_tensor(q: Array, scale: Number, zero_point: Number, dtype: Any = torch.float32) -> Any:
    """Compute (q - zero_point) * scale."""
    codes = _validate_codes(q)
    return _dequantize(q, codes, dtype, _validate_tensor_qparams(scale, zero_point, codes.dtype))


@exclude_from_compile
def quantize_per_channel(
    x: Array,
    scales: Array | Sequence[float],
    zero_points: Array | Sequence[int],
    axis: int,
    dtype: Any = torch.uint8,
    rule: str = "eager",
) -> Any:
    """Quantize as `quantize_per_tensor` does, with a scale and zero point for each index along `axis`."""
    values, (dtype, codec) = as_floats(x), _get_codec(dtype, rule, True)
    qparams = _validate_channel_qparams(values.shape, axis, scales, zero_points, dtype)
    return _quantize(x, values, dtype, codec, qparams)


@exclude_from_compile
def dequantize_per_channel(
    q: Array,
    scales: Array | Sequence[float],
    zero_points: Array | Sequence[int],
    axis: int,
    dtype: Any = torch.float32,
) -> Any:
    """Compute (q - zero_point) * scale, with a scale and zero point for each index along `axis`."""
    codes = _validate_codes(q)
    qparams = _validate_channel_qparams(codes.shape, axis, scales, zero_points, codes.dtype)
    return _dequantize(q, codes, dtype, qparams)


def _quantize(
    x: Array, values: torch.Tensor, dtype: torch.dtype, codec: Codec, qparams: AffineQParams
) -> Any:
    codes = empty_like(values, dtype)
    if status := get_backend(values).quantize_affine(values, codes, codec, qparams):
        check_status(status, codec)
    return codes if values is x else convert_result(codes, is_numpy(x))


def _dequantize(q: Array, codes: torch.Tensor, dtype: Any, qparams: AffineQParams) -> Any:
    dtype = as_torch_dtype(dtype)
    if dtype not in KERNEL_DTYPES:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {dtype}.")
    values, codec = empty_like(codes, dtype), _get_codec(codes.dtype, "onnx", False)[1]
    get_backend(codes).dequantize_affine(codes, values, codec, qparams)
    return values if codes is q else convert_result(values, is_numpy(q))


@cache
def _get_codec(dtype: Any, rule: str, per_channel: bool) -> tuple[torch.dtype, Codec]:
    dtype = as_torch_dtype(dtype)
    if dtype not in _ELEMENTS:
        raise ValueError(f"dtype must be uint8 or int8, not {dtype}.")
    if rule not in _RULES:
        raise ValueError(f"rule must be one of {', '.join(map(repr, _RULES))}, not {rule!r}.")
    return dtype, make_codec(_ELEMENTS[dtype], _RULES[rule][per_channel])


def _validate_codes(q: Array) -> torch.Tensor:
    codes = as_tensor(q)
    if codes.dtype not in _ELEMENTS:
        raise ValueError(f"Codes must be uint8 or int8, but q is {codes.dtype}.")
    return make_contiguous(codes)


def _is_captured(value: Any) -> bool:
    """Return whether `value` belongs to a graph capture, which prevents validating it."""
    return isinstance(value, torch.Tensor) and not can_read_values(value)


def _validate_tensor_qparams(scale: Any, zero_point: Any, dtype: torch.dtype) -> AffineQParams:
    if type(scale) is float and type(zero_point) is int:
        return _validate_scalars(scale, zero_point, dtype)
    if _is_captured(scale) or _is_captured(zero_point):
        return AffineQParams(scale, zero_point)
    return _validate_scalars(as_number("scale", scale), as_number("zero_point", zero_point), dtype)


@lru_cache(maxsize=1024)
def _validate_scalars(scale: float, zero_point: float, dtype: torch.dtype) -> AffineQParams:
    element = _ELEMENTS[dtype]
    if not _MIN_SCALE <= scale <= FLOAT32_MAX:
        raise ValueError(f"scale must be a positive, normal float32, not {scale}.")
    if not element.low <= zero_point <= element.high or zero_point % 1:
        raise ValueError(
            f"A {dtype} zero point must be an integer from {element.low} to {element.high}, not {zero_point}."
        )
    return AffineQParams(scale, zero_point)


def _validate_channel_qparams(
    shape: Sequence[int], axis: int, scales: Any, zero_points: Any, dtype: torch.dtype
) -> AffineQParams:
    axis = normalize_axis_index(axis, len(shape))
    if _is_captured(scales) or _is_captured(zero_points):
        return AffineQParams(scales, zero_points, axis)
    host_scales = _to_channel_array("scales", scales, shape[axis])
    host_zero_points = _to_channel_array("zero_points", zero_points, shape[axis])
    if shape[axis]:  # if any value is invalid, one of these is
        _validate_scalars(float(host_scales.min()), float(host_zero_points.min()), dtype)
        _validate_scalars(float(host_scales.max()), float(host_zero_points.max()), dtype)
        _validate_scalars(1.0, float(host_zero_points[np.argmax(host_zero_points % 1)]), dtype)
    return AffineQParams(scales, zero_points, axis, (host_scales, host_zero_points))


def _to_channel_array(name: str, values: Any, channel_count: int) -> NDArray[np.float64]:
    if isinstance(values, torch.Tensor | np.ndarray):
        values = as_tensor(values).cpu().double()
    array = np.asarray(values, np.float64)
    if array.shape != (channel_count,):
        raise ValueError(
            f"{name} must have one value per channel, shape ({channel_count},), not {array.shape}."
        )
    return array
