"""Exact 8-bit convolution on the CPU: a GEMM over tiles of gathered patches, or a depthwise kernel."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import as_tensor, make_contiguous
from workbench.ops.cpu.panels import pack_panels
from workbench.ops.cpu.problems import CpuProblem
from workbench.ops.matmul.operands import Convolution, FilterOperand, pad_images
from workbench.ops.matmul.programs import ProgramCache, ScheduleSelector
from workbench.ops.memory import empty
from workbench_kernels.codecs.integer_epilogue import IntegerTerms
from workbench_kernels.cpu.gemm import convolution, macrokernel
from workbench_kernels.cpu.gemm.epilogues import IntegerOutput
from workbench_kernels.cpu.gemm.integers import IntegerMicrokernel, select_dot_method
from workbench_kernels.cpu.gemm.microkernel import Inputs, Weights
from workbench_kernels.lanes.values import WIDTH

_PATCH_TILE_BYTES = 96 << 10  # the patches share the L2 cache with the packed filters
_MAX_TILE_CHANNELS = 256
_MIN_PANEL_CHANNELS = 8  # a group with fewer outputs would leave most of a panel's lanes idle
_MULTIPLIES_PER_THREAD = 500_000  # enough to amortize waking a thread
# The NCHW kernel has the filters as its left operand, so input and weight terms swap roles.
_SWAPPED_TERMS = {
    "input_zero": "weight_zero",
    "weight_zero": "input_zero",
    "weight_zeros": "input_zeros",
    "biases": "row_biases",
    "multipliers": "row_multipliers",
}


class _ProgramKey(NamedTuple):
    """The properties of a call that its program depends on."""

    image_count: int
    padded_size: tuple[int, int]
    output_size: tuple[int, int]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    group_count: int
    method: str  # "NCHW", "NHWC" or "depthwise"
    has_signed_inputs: bool
    conversion: str
    has_row_terms: bool


class CpuFilters(FilterOperand):
    def __init__(self, codes: torch.Tensor) -> None:
        self._codes, self._shape = codes, tuple(codes.shape)
        self._offset = 128 * (codes.dtype is torch.int8)  # makes the codes unsigned
        self._programs = ProgramCache(partial(_build_program, self._shape, codes.dtype is torch.uint8))
        self._panels_by_group_count: dict[int, torch.Tensor] = {}
        self._taps_by_zero_point: dict[int, torch.Tensor] = {}

    def convolve(self, images: torch.Tensor, call: Convolution) -> torch.Tensor:
        method, terms, is_signed = self._select_method(call), call.terms, images.dtype is torch.int8
        uses_channels_last = method != "NCHW"
        switches_layout = uses_channels_last != call.channels_last
        if switches_layout:
            images = _switch_layout(images, call.channels_last)
        input_zero, weight_zero = terms.pop("input_zero"), terms.pop("weight_zero", 0) + self._offset
        images = pad_images(images, uses_channels_last, call.padding, input_zero)
        input_zero += 128 * is_signed
        if method == "NCHW":
            filters = self._codes
            terms |= {"input_zero": input_zero, "weight_zero": weight_zero - 128}
            terms = {_SWAPPED_TERMS.get(name, name): value for name, value in terms.items()}
        elif method == "NHWC":
            filters, filter_sums = self._get_panels(call.group_count), self._filter_sums
            terms |= {"input_zero": input_zero - 128, "weight_zero": weight_zero}
            terms["weight_sums"] = filter_sums.data_ptr()
        else:
            terms.pop("weight_zeros", None)
            filters = self._get_depthwise_taps(call.weight_zero_point)

        image_count, channel_count, size = images.shape[0], self._shape[0], call.output_size
        shape = (
            (image_count, *size, channel_count) if uses_channels_last else (image_count, channel_count, *size)
        )
        result = empty(shape, call.output_dtype)
        if image_count:
            has_row_terms = not terms.keys().isdisjoint(("input_zeros", "row_biases", "row_multipliers"))
            geometry = image_count, call.padded_size, size, call.stride, call.dilation, call.group_count
            key = _ProgramKey(*geometry, method, is_signed, call.conversion, has_row_terms)
            program, _offsets = self._programs.get(key)
            addresses = images.data_ptr(), filters.data_ptr(), result.data_ptr()
            program.run(convolution.CallArguments(*addresses, input_zero), IntegerTerms(**terms))
        return _switch_layout(result, uses_channels_last) if switches_layout else result

    def _select_method(self, call: Convolution) -> str:
        (out_channels, group_channels, _, _), group_count = self._shape, call.group_count
        if out_channels == group_count > 1 and group_channels == 1:
            is_cheap_to_transpose = call.output_dtype.itemsize == 1 and group_count > _MIN_PANEL_CHANNELS
            if call.channels_last or is_cheap_to_transpose:
                return "depthwise"
        if group_count > 1 and out_channels // group_count < _MIN_PANEL_CHANNELS:
            return "NCHW"
        return "NHWC" if call.channels_last else "NCHW"

    def _get_panels(self, group_count: int) -> torch.Tensor:
        """Return the filters packed for channels-last patches. Each group starts a new panel."""
        if group_count not in self._panels_by_group_count:
            rows = self._codes.permute(0, 2, 3, 1).reshape(group_count, self._shape[0] // group_count, -1)
            rows = torch.nn.functional.pad(rows, (0, 0, 0, -rows.shape[1] % WIDTH))
            self._panels_by_group_count.setdefault(group_count, pack_panels(rows.flatten(0, 1), self._offset))
        return self._panels_by_group_count[group_count]

    @cached_property
    def _filter_sums(self) -> torch.Tensor:
        """The sum of each filter's unsigned codes, modulo 2^32."""
        return (self._codes.view(torch.uint8) ^ self._offset).flatten(1).sum(1).int()

    def _get_depthwise_taps(self, zero_point: Any) -> torch.Tensor:
        """Return the filters minus their zero points, in the low 16 bits of int32 [tap][channel]."""
        is_scalar = isinstance(zero_point, int)
        if is_scalar and zero_point in self._taps_by_zero_point:
            return self._taps_by_zero_point[zero_point]
        zero_points = zero_point if is_scalar else as_tensor(zero_point).int().flatten()
        taps: torch.Tensor = (self._codes.flatten(1).T.int().contiguous() - zero_points) & 0xFFFF
        return self._taps_by_zero_point.setdefault(zero_point, taps) if is_scalar else taps


def _switch_layout(images: torch.Tensor, channels_last: bool) -> torch.Tensor:
    """Permute NHWC to NCHW or back. Strided images stay a view, which padding copies anyway."""
    permuted = images.permute((0, 3, 1, 2) if channels_last else (0, 2, 3, 1))
    return make_contiguous(permuted) if images.is_contiguous() else permuted


def _build_program(
    filter_shape: tuple[int, ...], has_unsigned_filters: bool, selector: ScheduleSelector, key: _ProgramKey
) -> tuple[convolution.Program, NDArray[np.int64]]:
    """Return the program, and the offset table that it points to."""
    geometry, offsets = _build_geometry(filter_shape, key)
    pixel_count, channel_count = geometry.pixels_per_image, geometry.channels_per_group
    k, epilogue = math.prod(filter_shape[1:]), IntegerOutput(key.conversion, key.has_row_terms)
    multiply_count = key.image_count * filter_shape[0] * math.prod(key.output_size) * (k + WIDTH)
    thread_count = min(numba.config.NUMBA_NUM_THREADS, 1 + multiply_count // _MULTIPLIES_PER_THREAD)
    if key.method == "depthwise":
        # The kernel reads the tile once for each vector of channels, so the tile must stay in cache.
        tile_pixels = max(1, min(_PATCH_TILE_BYTES // (4 * channel_count), -(-pixel_count // thread_count)))
        geometry = geometry._replace(tile_pixels=tile_pixels, tile_channels=channel_count)
        return convolution.build_depthwise_program(geometry, epilogue, thread_count), offsets

    channels_last = key.method == "NHWC"
    max_pixels = min(max(_PATCH_TILE_BYTES // k, 64), 192 if channels_last else 2048)
    tile_pixels = _balance_tile_size(pixel_count, max_pixels)
    tile_channels = _balance_tile_size(channel_count, channel_count if channels_last else _MAX_TILE_CHANNELS)
    pixel_tile_count = geometry.group_count * geometry.image_count * -(-pixel_count // tile_pixels)
    if thread_count > 1 and pixel_tile_count < 2 * thread_count:
        max_channels = max(32, channel_count * pixel_tile_count // (2 * thread_count))
        tile_channels = _balance_tile_size(channel_count, min(tile_channels, max_channels))
    m, n = (tile_pixels, tile_channels) if channels_last else (tile_channels, tile_pixels)
    is_left_unsigned = not key.has_signed_inputs if channels_last else has_unsigned_filters
    microkernel, word_count = IntegerMicrokernel(8, select_dot_method(8), is_left_unsigned), -(-k // 4)
    schedule = selector(CpuProblem("int_matmul", m, n, k, word_count, microkernel.costs))
    gemm = macrokernel.build_program(
        microkernel,
        epilogue,
        Inputs(m, geometry.column_stride if geometry.in_place else k, word_count, max_span_words=word_count),
        Weights(0, n, k, word_count, k, word_count),
        b"",
        schedule._replace(piece_rows=m, piece_panels=-(-n // WIDTH)),
    )
    geometry = geometry._replace(tile_pixels=tile_pixels, tile_channels=tile_channels)
    return convolution.build_program(geometry, channels_last, gemm, thread_count), offsets


def _balance_tile_size(total: int, max_size: int) -> int:
    """Return the size of near-equal tiles of about `max_size` or less, in pairs of vectors if several."""
    tile_count = -(-total // max_size)
    return min(total, -(-total // (tile_count * 2 * WIDTH)) * 2 * WIDTH)


def _build_geometry(
    filter_shape: tuple[int, ...], key: _ProgramKey
) -> tuple[convolution.Geometry, NDArray[np.int64]]:
    """Return the geometry without tile sizes, and the offset of each contiguous run within a patch."""
    (out_channels, group_channels, *kernel_size), (height, width) = filter_shape, key.padded_size
    channels_last, group_count = key.method != "NCHW", key.group_count
    in_channels = group_channels * group_count
    pixel_stride, channel_stride = (in_channels, 1) if channels_last else (1, height * width)
    tap_rows, tap_columns = (
        np.arange(size) * dilation for size, dilation in zip(kernel_size, key.dilation, strict=True)
    )
    run_offsets = (tap_rows[:, None] * width + tap_columns) * pixel_stride
    run_bytes = group_channels if channels_last else 1
    if not channels_last:
        run_offsets = np.arange(group_channels)[:, None, None] * channel_stride + run_offsets
    elif key.method == "depthwise":
        group_count = 1
    elif group_count == 1 == key.dilation[1]:  # each row of the kernel is one run
        run_offsets, run_bytes = run_offsets[:, 0], kernel_size[1] * group_channels
    offsets = np.pad(run_offsets.ravel().astype(np.int64), (0, 3))

    image_count, pixel_count = key.image_count, math.prod(key.output_size)
    is_pointwise = kernel_size == [1, 1] and key.stride == (1, 1)  # so an image is one row of pixels
    if is_pointwise and channels_last:
        image_count, pixel_count = 1, image_count * pixel_count
    geometry = convolution.Geometry(
        image_count=image_count,
        image_stride=in_channels * height * width,
        group_count=group_count,
        group_stride=group_channels * channel_stride,
        channels_per_group=out_channels // group_count,
        pixels_per_image=pixel_count,
        output_width=pixel_count if is_pointwise else key.output_size[1],
        row_stride=key.stride[0] * width * pixel_stride,
        column_stride=key.stride[1] * pixel_stride,
        offsets=offsets.ctypes.data,
        run_count=run_offsets.size,
        run_bytes=run_bytes,
        tile_pixels=0,
        tile_channels=0,
        in_place=is_pointwise and channels_last,
        xor_mask=128 * key.has_signed_inputs,
    )
    return geometry, offsets
