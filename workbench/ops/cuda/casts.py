"""Blockwise casts on the GPU. Intermediate results stay in device memory, so no cast synchronizes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import KERNEL_DTYPES, get_matrix_shape
from workbench.ops.backend import CastLauncher, Scale
from workbench.ops.blocks import BlockLayout, Cast, Encoded, Matrix
from workbench.ops.cuda.streams import get_current_stream
from workbench.ops.devices import get_address
from workbench.ops.snapshots import get_read_address
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.kernel_results import TensorStatistics
from workbench_kernels.cuda import casts, hadamard, ordered_reductions, ranges, tensor_statistics, tiling
from workbench_kernels.cuda.tile_quantizer import CastInput
from workbench_kernels.cuda.warp_reductions import count_warps


def get_flat_layout(tensor: torch.Tensor) -> BlockLayout:
    """View a tensor as one row that is one block."""
    shape = 1, tensor.numel()
    return BlockLayout(shape, shape, (1, 1))


def plan_tiling(blocks: BlockLayout, bits: int, *arrays: torch.Tensor) -> tiling.LaunchPlan:
    is_aligned = not any(get_read_address(array) % 16 for array in arrays)
    return tiling.plan_launch(blocks.shape, blocks.block_shape, bits, is_aligned)


def _to_scale_arguments(scale: Scale) -> tuple[float, int]:
    """Return the immediate factor and the address of the device-side factor, which is 0 if there is none."""
    return (1.0, get_read_address(scale)) if isinstance(scale, torch.Tensor) else (scale, 0)


class CudaCastLauncher(CastLauncher):
    """Takes the attributes of a `Cast`. The status is always 0, since reading it would synchronize."""

    def __init__(
        self,
        values: torch.Tensor,
        codec: Codec,
        blocks: BlockLayout,
        tensor_scale: Scale = 1.0,
        given_qparams: Sequence[torch.Tensor] = (),
        clipping_candidates: NDArray[np.float32] | None = None,
        importance: torch.Tensor | None = None,
        uses_tensor_statistics: bool = False,
    ) -> None:
        self.values, self.codec, self._blocks = values, codec, blocks
        self._tensor_scale, self._given_qparams = tensor_scale, given_qparams
        self._candidates, self._importance = clipping_candidates, importance
        self._uses_tensor_statistics, self._dtype = uses_tensor_statistics, KERNEL_DTYPES[values.dtype]

    def plan_tiling(self, bits: int = 8) -> tiling.LaunchPlan:
        return plan_tiling(self._blocks, bits, self.values)

    @cached_property
    def source(self) -> CastInput:
        """The kernel's input. If a tile cannot compute its blocks' ranges, earlier launches do."""
        qparams, statistic = self._given_qparams, self.codec.rule.statistic
        addresses = (qparams[0].data_ptr(), qparams[-1].data_ptr()) if qparams else ()
        source = CastInput(self.values.data_ptr(), *_to_scale_arguments(self._tensor_scale), 0, 0, *addresses)
        needs_refinement = statistic == "mean" or self._candidates is not None
        fits_in_tile = all(
            self.plan_tiling(bits).block_grid.fits_in_tile for bits in (8, self.codec.grid.bits)
        )
        if qparams or (fits_in_tile and not needs_refinement):
            return source
        self._reductions = _reduce_blocks(self.values, self._blocks, statistic)
        source = source._replace(totals=self._reductions.data_ptr())
        if not needs_refinement:
            return source
        self._ranges = self._refine_ranges(source)
        return source._replace(ranges=self._ranges.data_ptr())

    def _refine_ranges(self, source: CastInput) -> torch.Tensor:
        """Compute each block's mean or searched range, with the same rounding as the CPU."""
        if self._uses_tensor_statistics:
            mean_magnitude = _compute_device_statistics(self.values).mean_magnitude
            return torch.stack([-self._reductions[0, 0].double(), mean_magnitude]).float()
        refined = self.values.new_empty((len(self._reductions), 2), dtype=torch.float32)
        ordered_reductions.refine_ranges(
            get_current_stream(self.values),
            self.codec,
            source,
            self._dtype,
            self._blocks.shape,
            self._blocks.block_shape,
            refined.data_ptr(),
            self._candidates,
            get_address(self._importance),
        )
        return refined

    def encode(
        self,
        codes: torch.Tensor | None,
        scales: torch.Tensor | None,
        shifts: torch.Tensor | None,
        error_flag: torch.Tensor | None = None,
    ) -> int:
        buffers = casts.QuantizedBuffers(*map(get_address, (codes, scales, shifts)))
        buffers = buffers._replace(error_flag=get_address(error_flag))
        plan = self.plan_tiling(self.codec.grid.bits)
        casts.quantize(get_current_stream(self.values), self.codec, plan, self.source, self._dtype, buffers)
        return 0

    def fake_quantize(self, result: torch.Tensor) -> int:
        stream, plan = get_current_stream(self.values), self.plan_tiling()
        casts.fake_quantize(stream, self.codec, plan, self.source, self._dtype, result.data_ptr())
        return 0


def build_cast_launcher(cast: Cast) -> CudaCastLauncher:
    return CudaCastLauncher(
        cast.matrix.values,
        cast.codec,
        cast.blocks,
        cast.tensor_scale,
        cast.given_qparams,
        cast.clipping_candidates,
        cast.importance,
        cast.uses_tensor_statistics,
    )


def decode(
    encoded: Encoded, codec: Codec, blocks: BlockLayout, tensor_scale: Scale, result: torch.Tensor
) -> int:
    codes, scales, shifts = encoded
    shift_address = 0 if shifts is None else get_read_address(shifts)
    buffers = casts.QuantizedBuffers(
        get_read_address(codes), get_read_address(scales), shift_address, *_to_scale_arguments(tensor_scale)
    )
    stream, plan = get_current_stream(result), plan_tiling(blocks, codec.grid.bits, codes)
    casts.dequantize(stream, codec, plan, buffers, KERNEL_DTYPES[result.dtype], result.data_ptr())
    return 0


def compute_code_weights(cast: Cast) -> NDArray[np.float64]:
    (row_count, column_count), (block_height, block_width), _ = cast.blocks
    packed, scales, _ = cast.encode()
    # Three bytes hold two 12-bit codes.
    triples = torch.nn.functional.pad(packed, (0, -packed.shape[1] % 3)).view(row_count, -1, 3)
    first, middle, last = triples.int().unbind(2)
    codes = torch.stack([first | (middle & 15) << 8, middle >> 4 | last << 4], 2).view(row_count, -1)
    squares = scales.double().square().repeat_interleave(block_height, 0)[:row_count]
    weights = squares.repeat_interleave(block_width, 1)[:, :column_count]
    return torch.bincount(codes[:, :column_count].flatten(), weights.flatten(), 1 << 12).cpu().numpy()


def apply_hadamard(source: torch.Tensor, target: torch.Tensor, size: int, saturates: bool) -> None:
    hadamard.rotate(
        get_current_stream(source),
        source.data_ptr(),
        KERNEL_DTYPES[source.dtype],
        target.data_ptr(),
        KERNEL_DTYPES[target.dtype],
        get_matrix_shape(source.shape),
        size,
        saturates,
    )


def _reduce_blocks(values: torch.Tensor, blocks: BlockLayout, statistic: str) -> torch.Tensor:
    result = values.new_zeros((math.prod(blocks.counts), ranges.REDUCTION_BYTES // 4), dtype=torch.float32)
    stream, plan, dtype = (
        get_current_stream(values),
        plan_tiling(blocks, 8, values),
        KERNEL_DTYPES[values.dtype],
    )
    ranges.reduce_blocks(stream, plan, values.data_ptr(), dtype, statistic, result.data_ptr())
    return result


def compute_amax(values: torch.Tensor) -> torch.Tensor:
    """Compute the maximum magnitude of a non-empty tensor, as one float32 on the GPU."""
    return _reduce_blocks(values, get_flat_layout(values), "peak")[0, 0]


class _DeviceStatistics(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor
    mean_magnitude: torch.Tensor
    mean_square: torch.Tensor


def _compute_device_statistics(values: torch.Tensor) -> _DeviceStatistics:
    stream, plan = get_current_stream(values), plan_tiling(get_flat_layout(values), 8, values)
    partials = values.new_empty((count_warps(plan), len(tensor_statistics.FIELDS)), dtype=torch.float32)
    dtype = KERNEL_DTYPES[values.dtype]
    tensor_statistics.compute_statistics(stream, plan, values.data_ptr(), dtype, partials.data_ptr())
    low, high, unit, coarse, fine, square, *_ = partials.double().unbind(1)
    magnitude_sum, square_sum = ((coarse + fine) * unit).sum(), (square * unit * unit).sum()
    return _DeviceStatistics(
        low.min(), high.max(), magnitude_sum / values.numel(), square_sum / values.numel()
    )


def compute_statistics(matrix: Matrix) -> TensorStatistics:
    low, high, mean_magnitude, mean_square = torch.stack(_compute_device_statistics(matrix.values)).tolist()
    return TensorStatistics(low if math.isfinite(high - low) else math.nan, high, mean_magnitude, mean_square)
