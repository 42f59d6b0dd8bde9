"""Conversion between quantized tensors and torch's float8 and float4 dtypes, with torchao's scale layout."""

import math
from typing import NamedTuple, Unpack

import torch

from workbench import schemes
from workbench.ops.arrays import Array, as_number, as_tensor, is_numpy, make_contiguous
from workbench.ops.bitstream import pack_bits, unpack_bits
from workbench.ops.snapshots import move_to_torch_storage
from workbench.ops.tensors import QuantizedTensor, get_part_layout
from workbench.ops.validation import exclude_from_compile
from workbench.schemes import Options, Scheme, SchemeLike
from workbench.schemes.elements import ElementFormat, FloatFormat

_DTYPES: dict[ElementFormat, torch.dtype] = {
    FloatFormat.standard(4, 3): torch.float8_e4m3fn,
    FloatFormat.standard(5, 2): torch.float8_e5m2,
    FloatFormat.standard(2, 1): torch.float4_e2m1fn_x2,
    # Torch has no 6-bit type, so torchao keeps each code in the low bits of a byte.
    FloatFormat.standard(2, 3): torch.uint8,
    FloatFormat.standard(3, 2): torch.uint8,
}


class ScaledTensor(NamedTuple):
    """A value is its element times its block's scale, times any `tensor_scale`."""

    elements: torch.Tensor
    scales: torch.Tensor
    tensor_scale: torch.Tensor | None = None


@exclude_from_compile
def to_torch(q: QuantizedTensor) -> ScaledTensor:
    """Return views of q's parts. 6-bit elements are unpacked into a copy."""
    dtype, codes = _get_element_dtype(q.scheme), q.parts["codes"]
    _validate_last_axis(q.scheme, q.shape)
    q.validate_parts()
    for part in q.sorted_parts:
        move_to_torch_storage(part)  # so that the views do not slow down `linear`
    if q.scheme.bits == 6:
        elements = unpack_bits(codes, 6, q.shape)
    else:
        elements = codes.view(*q.shape[:-1], codes.shape[1]).view(dtype)
    scales = q.parts["scales"]
    return ScaledTensor(
        elements, scales.view(_get_scale_shape(q.scheme, q.shape)), q.parts.get("tensor_scale")
    )


@exclude_from_compile
def from_torch(
    elements: Array,
    scales: Array,
    tensor_scale: Array | float | None = None,
    *,
    scheme: SchemeLike,
    **options: Unpack[Options],
) -> QuantizedTensor:
    """Invert `to_torch`, sharing memory likewise. uint8 is accepted in place of any one-byte dtype."""
    parsed_scheme, codes, block_scales = (
        schemes.scheme(scheme, **options),
        as_tensor(elements),
        as_tensor(scales),
    )
    dtype = _get_element_dtype(parsed_scheme)
    if codes.dtype not in (dtype, torch.uint8) or not codes.ndim:
        raise ValueError(
            f"elements of {parsed_scheme} must be {dtype} with at least one axis, "
            f"got {codes.dtype} of shape {tuple(codes.shape)}."
        )
    shape = *codes.shape[:-1], codes.shape[-1] * (2 if parsed_scheme.bits == 4 else 1)
    _validate_last_axis(parsed_scheme, shape)
    layout = get_part_layout(parsed_scheme, shape)
    (block_counts, scale_dtype), expected_shape = layout["scales"], _get_scale_shape(parsed_scheme, shape)
    if block_scales.dtype is torch.uint8 and scale_dtype.itemsize == 1:
        block_scales = block_scales.view(scale_dtype)
    is_shape_valid = (
        block_scales.shape in (expected_shape, block_counts)
        or block_scales.numel() == math.prod(block_counts) == 1
    )
    if block_scales.dtype is not scale_dtype or not is_shape_valid:
        raise ValueError(
            f"{parsed_scheme} of shape {shape} requires {scale_dtype} scales of shape {expected_shape}, "
            f"got {block_scales.dtype} of shape {tuple(block_scales.shape)}."
        )
    codes = make_contiguous(codes.view(torch.uint8))
    parts = {
        "codes": (pack_bits(codes, 6) if parsed_scheme.bits == 6 else codes).view(layout["codes"][0]),
        "scales": make_contiguous(block_scales).view(block_counts),
    }
    if tensor_scale is not None:
        parts["tensor_scale"] = torch.tensor(
            as_number("tensor_scale", tensor_scale), dtype=torch.float32, device=codes.device
        )
        if not parts["tensor_scale"].isfinite():
            raise ValueError(f"tensor_scale must be a finite float32, got {tensor_scale}.")
    return QuantizedTensor(parsed_scheme, shape, parts, is_numpy(elements))


def _get_element_dtype(scheme: Scheme) -> torch.dtype:
    if scheme.element not in _DTYPES or scheme.rotate:
        raise ValueError(
            f"scheme must be standard e4m3, e5m2, e2m1, e2m3 or e3m2 without rotation, got {scheme}."
        )
    return _DTYPES[scheme.element]


def _validate_last_axis(scheme: Scheme, shape: tuple[int, ...]) -> None:
    if not shape or shape[-1] * scheme.bits % 8:
        raise ValueError(f"The last axis must fill whole bytes at {scheme.bits} bits, got shape {shape}.")


def _get_scale_shape(scheme: Scheme, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return torchao's scale shape: blocks within a row keep the tensor's leading axes."""
    block_counts = get_part_layout(scheme, shape)["scales"][0]
    return (*shape[:-1], block_counts[1]) if scheme.block[0] == 1 else block_counts
