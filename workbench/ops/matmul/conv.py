"""Exact 8-bit convolution."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from workbench.ops.arrays import Array, as_tensor, convert_result, is_numpy
from workbench.ops.backend import get_backend
from workbench.ops.devices import check_same_device
from workbench.ops.matmul.integer import Epilogue, EpilogueBuilder, EpilogueTerm, check_accumulator_range
from workbench.ops.matmul.operands import Convolution
from workbench.ops.validation import exclude_from_compile

Sizes: TypeAlias = int | Sequence[int]


class PackedFilters:
    """The weight of `int_conv2d`, from `prepack_conv2d`. It is a copy, so the original may change.

    The packed form for each layout is built on first use, and cached.
    """

    def __init__(self, weight: Array) -> None:
        self.codes = _validate_byte_images(weight, "weight").clone(memory_format=torch.contiguous_format)
        self.shape, self.dtype = tuple(self.codes.shape), self.codes.dtype
        if 0 in self.shape:
            raise ValueError(f"weight must have no empty axis, got shape {self.shape}.")
        self.operand = get_backend(self.codes).pack_filters(self.codes)

    def __repr__(self) -> str:
        return f"PackedFilters({' x '.join(map(str, self.shape))}, {self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedFilters, (self.codes,)


@exclude_from_compile
def prepack_conv2d(weight: Array) -> PackedFilters:
    """Pack a uint8 or int8 convolution weight once, for many calls of `int_conv2d`."""
    return weight if isinstance(weight, PackedFilters) else PackedFilters(weight)


@exclude_from_compile
def int_conv2d(
    x: Array,
    weight: Array | PackedFilters,
    *,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    layout: str = "NCHW",
    x_zero_point: EpilogueTerm = 0,
    weight_zero_point: EpilogueTerm = 0,
    bias: EpilogueTerm = 0,
    epilogue: Epilogue | None = None,
) -> Any:
    """Compute conv2d(x - x_zero_point, weight - weight_zero_point) + bias exactly.

    The result is int32, or the epilogue's output. `x` and the result are in `layout`, "NCHW" or "NHWC". In
    both, `weight` is (out_channels, in_channels / groups, height, width). Each is uint8 or int8. `padding`
    is one number, (rows, columns) or ONNX's (top, left, bottom, right), and is filled with `x_zero_point`.
    `weight_zero_point`, `bias` and multipliers may have shape (out_channels,). Filters that could overflow
    int32 raise `SumOverflowError`.
    """
    images = _validate_byte_images(x, "x")
    filters = weight if isinstance(weight, PackedFilters) else PackedFilters(weight)
    check_same_device(x=images, weight=filters.codes)
    if layout not in ("NCHW", "NHWC"):
        raise ValueError(f'layout must be "NCHW" or "NHWC", got {layout!r}.')
    out_channels, group_channels, *kernel_size = filters.shape
    in_channels, height, width = (images.shape[layout.index(axis)] for axis in "CHW")
    if not isinstance(groups, numbers.Integral) or groups < 1 or out_channels % groups:
        raise ValueError(f"groups must be an integer that divides {out_channels} outputs, got {groups!r}.")
    if in_channels != group_channels * groups:
        raise ValueError(
            f"x of shape {tuple(images.shape)} has {in_channels} channels as {layout}, but a weight of shape "
            f"{filters.shape} with groups={groups} takes {group_channels * groups}."
        )
    stride, dilation = _validate_sizes("stride", stride, 1, 2), _validate_sizes("dilation", dilation, 1, 2)
    top, left, bottom, right = padding = _validate_sizes("padding", padding, 0, 4)
    padded_size = top + height + bottom, left + width + right
    extent = (kernel_size[0] - 1) * dilation[0] + 1, (kernel_size[1] - 1) * dilation[1] + 1
    if extent[0] > padded_size[0] or extent[1] > padded_size[1]:
        raise ValueError(f"The kernel spans {extent} pixels, but the padded image has only {padded_size}.")

    builder = EpilogueBuilder(1, out_channels, images.device)
    x_bound = builder.add_zero_point("x_zero_point", x_zero_point, images.dtype, "input_zero")
    weight_bound = builder.add_zero_point(
        "weight_zero_point", weight_zero_point, filters.dtype, "weight_zero", column_field="weight_zeros"
    )
    bias_bound = max(map(abs, builder.add_integers("bias", bias, "constant", "", "biases")))
    k = group_channels * kernel_size[0] * kernel_size[1]
    check_accumulator_range(k, x_bound * weight_bound, bias_bound, epilogue)
    conversion, output_dtype = builder.add_conversion(epilogue, images.dtype)

    call = Convolution(
        layout == "NHWC",
        stride,
        dilation,
        padding,
        int(groups),
        extent,
        padded_size,
        ((padded_size[0] - extent[0]) // stride[0] + 1, (padded_size[1] - extent[1]) // stride[1] + 1),
        builder.fields,
        weight_zero_point,
        conversion,
        output_dtype,
    )
    return convert_result(filters.operand.convolve(images, call), is_numpy(x))


def _validate_byte_images(x: Array, name: str) -> torch.Tensor:
    tensor = as_tensor(x)
    if tensor.dtype not in (torch.uint8, torch.int8):
        raise TypeError(f"{name} must be uint8 or int8, got {tensor.dtype}.")
    if tensor.ndim != 4:
        raise ValueError(f"{name} must have four axes, got shape {tuple(tensor.shape)}.")
    return tensor


def _validate_sizes(name: str, value: Sizes, minimum: int, length: int) -> tuple[int, ...]:
    """Broadcast one, two or `length` integers to a tuple of `length`."""
    if type(value) is int and value >= minimum:
        return (value,) * length
    sizes = np.atleast_1d(value)
    if (
        sizes.ndim > 1
        or sizes.size not in (1, 2, length)
        or sizes.dtype.kind not in "iu"
        or sizes.min() < minimum
    ):
        lengths = "one or two" if length == 2 else "one, two or four"
        raise ValueError(f"{name} must be {lengths} integers of at least {minimum}, got {value!r}.")
    return tuple(sizes.tolist()) * (length // sizes.size)
