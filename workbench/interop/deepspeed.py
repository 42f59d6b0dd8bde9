"""DeepSpeed's quantizer. `groups` is the number of equal-sized groups in the flattened tensor."""

from enum import Enum
from functools import lru_cache
from typing import Any, TypeVar

import torch

from workbench.ops.arrays import Array, as_floats, as_tensor, convert_result, is_numpy, make_contiguous
from workbench.ops.blocks import Cast, Encoded, Matrix, decode
from workbench.ops.codecs import Codec, get_codec, make_codec, reverse_code_order, rules
from workbench.ops.devices import check_same_device
from workbench.ops.memory import empty
from workbench.ops.seeds import draw_seed
from workbench.ops.validation import exclude_from_compile
from workbench.schemes import scheme
from workbench.schemes.elements import IntegerFormat
from workbench.schemes.scheme import validate_choice, validate_integer

ArrayT = TypeVar("ArrayT", bound=Array)
_MAX_SAFE_AMAX = 2.0**125  # below it no range or scale can overflow float32


class QuantizationType(Enum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType.Symmetric, QuantizationType.Asymmetric


def ds_quantize_fp32(vals: ArrayT, groups: int, bits: int) -> ArrayT:
    """Fake-quantize `vals` in place and return it, as all `ds_*` functions do."""
    return _fake_quantize(vals, torch.float32, groups, bits, Symmetric, None)


def ds_quantize_fp16(vals: ArrayT, groups: int, bits: int) -> ArrayT:
    return _fake_quantize(vals, torch.float16, groups, bits, Symmetric, None)


def ds_quantize_asym_fp32(vals: ArrayT, groups: int, bits: int) -> ArrayT:
    return _fake_quantize(vals, torch.float32, groups, bits, Asymmetric, None)


def ds_quantize_asym_fp16(vals: ArrayT, groups: int, bits: int) -> ArrayT:
    return _fake_quantize(vals, torch.float16, groups, bits, Asymmetric, None)


def ds_sr_quantize_fp32(vals: ArrayT, groups: int, bits: int, seed: int | None = None) -> ArrayT:
    """Fake-quantize with stochastic rounding. Without `seed`, each call draws one from torch's generator."""
    return _fake_quantize(vals, torch.float32, groups, bits, Symmetric, _resolve_seed(vals, seed))


def ds_sr_quantize_fp16(vals: ArrayT, groups: int, bits: int, seed: int | None = None) -> ArrayT:
    return _fake_quantize(vals, torch.float16, groups, bits, Symmetric, _resolve_seed(vals, seed))


def ds_sr_quantize_asym_fp32(vals: ArrayT, groups: int, bits: int, seed: int | None = None) -> ArrayT:
    return _fake_quantize(vals, torch.float32, groups, bits, Asymmetric, _resolve_seed(vals, seed))


def ds_sr_quantize_asym_fp16(vals: ArrayT, groups: int, bits: int, seed: int | None = None) -> ArrayT:
    return _fake_quantize(vals, torch.float16, groups, bits, Asymmetric, _resolve_seed(vals, seed))


@exclude_from_compile
def quantize(vals: Array, groups: int, bits: int, type: QuantizationType) -> tuple[Any, Any]:
    """Return int8 data (last axis halved at 4 bits) and a float32 row per group: step, then any center."""
    values, codec = as_floats(vals), _build_packed_codec(bits, type)
    if not values.ndim or values.shape[-1] * bits % 8:
        raise ValueError(
            f"The last axis of vals must fill whole bytes at {bits} bits, got shape {tuple(values.shape)}."
        )
    shape, block = _get_group_layout(values.numel(), groups, bits)
    codes, steps, centers = Cast(Matrix(values.view(shape)), codec, block).encode()
    data = codes.view(torch.int8).view(*values.shape[:-1], values.shape[-1] * bits // 8)
    params = steps.view(-1, 1)
    if centers is not None:
        params = empty((groups, 2), torch.float32, steps)
        params[:, 0], params[:, 1] = steps.view(-1), centers.view(-1)
    return convert_result(data, is_numpy(vals)), convert_result(params, is_numpy(vals))


def dequantize(data: Array, params: Array, groups: int, bits: int, type: QuantizationType) -> Any:
    """Dequantize the result of `quantize` to float16."""
    return _dequantize(data, params, groups, bits, type, torch.float16)


def dequantize_fp32(data: Array, params: Array, groups: int, bits: int, type: QuantizationType) -> Any:
    return _dequantize(data, params, groups, bits, type, torch.float32)


@exclude_from_compile
def _dequantize(
    data: Array, params: Array, groups: int, bits: int, type: QuantizationType, dtype: torch.dtype
) -> Any:
    codes, qparams, codec = as_tensor(data), as_tensor(params), _build_packed_codec(bits, type)
    check_same_device(data=codes, params=qparams)
    if codes.dtype is not torch.int8 or not codes.ndim:
        raise ValueError(
            f"data must be int8 with at least one axis, got {codes.dtype} of shape {tuple(codes.shape)}."
        )
    shape, block = _get_group_layout(codes.numel() * 8 // bits, groups, bits)
    expected_shape = groups, 1 if type is Symmetric else 2
    if (qparams.dtype, qparams.shape) != (torch.float32, expected_shape):
        raise ValueError(
            f"params must be float32 of shape {expected_shape}, "
            f"got {qparams.dtype} of shape {tuple(qparams.shape)}."
        )
    centers = None if type is Symmetric else make_contiguous(qparams[:, 1])
    values = decode(
        Encoded(make_contiguous(codes), make_contiguous(qparams[:, 0]), centers), codec, shape, block, dtype
    )
    return convert_result(values.view(*codes.shape[:-1], codes.shape[-1] * 8 // bits), is_numpy(data))


@exclude_from_compile
def _fake_quantize(
    vals: ArrayT, dtype: torch.dtype, groups: int, bits: int, type: QuantizationType, seed: int | None
) -> ArrayT:
    target: Any = vals
    tensor = as_tensor(vals)
    if tensor.dtype is not dtype:
        raise ValueError(f"vals must have dtype {dtype}, got {tensor.dtype}.")
    if is_numpy(vals) and not target.flags.writeable:
        raise ValueError("vals is modified in place and must be writable, got a read-only array.")
    codec = _build_fake_quantize_codec(validate_integer("bits", bits, 1, 16), type, seed)
    shape, block = _get_group_layout(tensor.numel(), groups)
    matrix = Matrix(make_contiguous(tensor).view(shape))
    # The kernel detects an error only after writing, so input that it may reject is not modified in place.
    is_safe = not matrix.backend.is_synchronous or (
        matrix.extrema.is_finite and matrix.extrema.amax < _MAX_SAFE_AMAX
    )
    result = Cast(matrix, codec, block).fake_quantize(in_place=is_safe).view(tensor.shape)
    if is_numpy(vals):
        if result.data_ptr() != target.ctypes.data:
            target[...] = result.numpy()
    elif result.data_ptr() != target.data_ptr():
        target.detach().copy_(result)
    else:
        torch.autograd.graph.increment_version(target)
    return vals


def _resolve_seed(vals: Array, seed: int | None) -> int:
    return draw_seed(vals) if seed is None else validate_integer("seed", seed, 0, 2**64 - 1)


def _get_group_layout(
    element_count: int, groups: int, bits: int = 8
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the matrix and block shapes. Rows are byte-aligned, so unaligned groups share one row."""
    groups = validate_integer("groups", groups, 1, 2**62)
    if element_count % groups or not element_count:
        raise ValueError(
            f"groups must divide {element_count} elements into equal, non-empty groups, got {groups}."
        )
    group_size = element_count // groups
    return (1, element_count) if group_size * bits % 8 else (groups, group_size), (1, group_size)


@lru_cache(maxsize=256)
def _build_fake_quantize_codec(bits: int, type: QuantizationType, seed: int | None) -> Codec:
    rule = (rules.DeepSpeedFake if type is Symmetric else rules.DeepSpeedFakeMinimum)(2**bits)
    element = IntegerFormat.signed(bits) if type is Symmetric else IntegerFormat.unsigned(bits)
    if seed is not None:
        return make_codec(element, rule, rounding="stochastic", seed=seed)
    if type is Symmetric:
        return make_codec(element, rule)
    # Upstream does not clamp here, so the maximum has a level of its own.
    return make_codec(IntegerFormat(bits + 1, 0, 2**bits), rule, rounding="away")


def _build_packed_codec(bits: int, type: QuantizationType) -> Codec:
    validate_choice("bits", validate_integer("bits", bits, 4, 8), (4, 8))
    validate_choice("type", type, tuple(QuantizationType))
    return reverse_code_order(get_codec(scheme(f"deepspeed_int{bits}", symmetric=type is Symmetric)))
