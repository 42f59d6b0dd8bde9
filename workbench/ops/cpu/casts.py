"""Blockwise casts, tensor statistics and the Hadamard transform on the CPU."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import KERNEL_DTYPES, get_matrix_shape
from workbench.ops.backend import CastLauncher, Scale
from workbench.ops.blocks import BlockLayout, Cast, Encoded, Matrix
from workbench.ops.cpu.copying import MAX_SHORT_ROW_LENGTH, unpack_short_rows
from workbench.ops.devices import get_address
from workbench.ops.memory import empty
from workbench.ops.snapshots import get_read_address
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.kernel_results import TensorStatistics
from workbench_kernels.cpu import casts, hadamard, histogram, tensor_statistics, tiling
from workbench_kernels.cpu.packing import repack_rows
from workbench_kernels.cpu.qparams import SourceTensor

_MIN_SHORT_ROW_COUNT = 2048


class CpuCastLauncher(CastLauncher):
    """Contains addresses of the cast's arrays, so it is valid only while the cast is alive."""

    def __init__(self, cast: Cast) -> None:
        matrix, candidates = cast.matrix, cast.clipping_candidates
        self._codec, self._blocks, self._dtype = cast.codec, cast.blocks, matrix.kernel_dtype
        self._is_per_tensor, self._searches = cast.uses_tensor_statistics, candidates is not None
        value_range = _compute_range(matrix, cast.codec.rule.statistic) if self._is_per_tensor else ()
        self.source = SourceTensor(matrix.values.data_ptr(), cast.tensor_scale, *value_range)
        if qparams := cast.given_qparams:
            self.source = self.source._replace(
                external_scales=qparams[0].data_ptr(), external_shifts=qparams[-1].data_ptr()
            )
        if candidates is not None:
            self.source = self.source._replace(
                importance=get_address(cast.importance),
                clipping_candidates=candidates.ctypes.data,
                candidate_count=len(candidates),
            )

    def plan_tiling(self, bits: int = 8) -> tiling.TilingPlan:
        shape, block_shape, _ = self._blocks
        return tiling.plan_tiling(shape, block_shape, bits, self._is_per_tensor, self._searches)

    def encode(self, codes: torch.Tensor | None, scales: torch.Tensor, shifts: torch.Tensor | None) -> int:
        codec, shape = self._codec, self._blocks.shape
        if codes is None or not _prefers_byte_codes(self._blocks, codec):
            return self._quantize(codec, codes, scales, shifts)
        byte_codes = empty(shape, torch.uint8)
        status = self._quantize(_widen_to_bytes(codec), byte_codes, scales, shifts)
        repack_rows(byte_codes.data_ptr(), codes.data_ptr(), *shape, codec.grid.bits, True)
        return status

    def _quantize(self, codec: Codec, *arrays: torch.Tensor | None) -> int:
        addresses = casts.QuantizedArrays(*map(get_address, arrays))
        return casts.quantize(codec, self.plan_tiling(codec.grid.bits), self.source, self._dtype, addresses)

    def fake_quantize(self, result: torch.Tensor) -> int:
        return casts.fake_quantize(
            self._codec, self.plan_tiling(), self.source, self._dtype, result.data_ptr()
        )


def get_launcher(cast: Cast) -> CpuCastLauncher:
    assert isinstance(cast.launcher, CpuCastLauncher)
    return cast.launcher


def _compute_range(matrix: Matrix, statistic: str) -> tuple[float, float]:
    """Compute the two statistics of a whole tensor from which a scale rule derives its scale."""
    if statistic == "mean":
        return -matrix.statistics.amax, matrix.statistics.mean_magnitude
    extrema = matrix.extrema
    if statistic == "peak":
        return -extrema.amax, extrema.amax
    if statistic == "range":
        return min(extrema.low, 0), max(extrema.high, 0)
    return extrema.low, extrema.high


def decode(
    encoded: Encoded, codec: Codec, blocks: BlockLayout, tensor_scale: Scale, result: torch.Tensor
) -> int:
    codes, scales, shifts = encoded
    if _prefers_byte_codes(blocks, codec):
        codes, codec = unpack_short_rows(codes, codec.grid.bits, blocks.shape[1]), _widen_to_bytes(codec)
    plan = tiling.plan_tiling(blocks.shape, blocks.block_shape, codec.grid.bits, blocks.counts == (1, 1))
    shift_address = 0 if shifts is None else get_read_address(shifts)
    arrays = casts.QuantizedArrays(
        get_read_address(codes), get_read_address(scales), shift_address, tensor_scale
    )
    return casts.dequantize(codec, plan, arrays, KERNEL_DTYPES[result.dtype], result.data_ptr())


def _prefers_byte_codes(blocks: BlockLayout, codec: Codec) -> bool:
    """Return whether to cast with one code per byte, and to pack or unpack in a separate pass.

    Short rows are fast only when merged into one row, which is impossible if they end inside a byte.
    """
    (row_count, column_count), bits = blocks.shape, codec.grid.bits
    if column_count * bits % 8 == 0 or bits > 8 or codec.grid.high_nibble_first:
        return False
    has_short_rows = column_count <= MAX_SHORT_ROW_LENGTH and row_count >= _MIN_SHORT_ROW_COUNT
    return has_short_rows and blocks.counts in ((row_count, 1), (1, 1))


def _widen_to_bytes(codec: Codec) -> Codec:
    return replace(codec, grid=codec.grid._replace(bits=8))


def compute_statistics(matrix: Matrix) -> TensorStatistics:
    address = matrix.values.data_ptr()
    return tensor_statistics.compute_statistics(address, matrix.kernel_dtype, matrix.element_count)


def compute_extrema(matrix: Matrix) -> TensorStatistics:
    address = matrix.values.data_ptr()
    return tensor_statistics.compute_statistics(address, matrix.kernel_dtype, matrix.element_count, False)


def compute_code_weights(cast: Cast) -> NDArray[np.float64]:
    launcher, dtype = get_launcher(cast), cast.matrix.kernel_dtype
    return histogram.compute_code_weights(cast.codec, launcher.plan_tiling(), launcher.source, dtype)


def apply_hadamard(source: torch.Tensor, target: torch.Tensor, size: int, saturates: bool) -> None:
    hadamard.apply_hadamard(
        source.data_ptr(),
        KERNEL_DTYPES[source.dtype],
        target.data_ptr(),
        KERNEL_DTYPES[target.dtype],
        get_matrix_shape(source.shape),
        size,
        saturates,
    )
