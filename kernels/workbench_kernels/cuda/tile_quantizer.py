"""The first stage of every quantizing kernel: compute each block's qparams from a tile's values.

Errors are not reported to the host, since that would synchronize. A block with a NaN, an infinity or an
overflowing scale gets a NaN scale, and so dequantizes to NaN.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.codecs.elements import EXPONENT_MASK
from workbench_kernels.codecs.rules import BlockStatistics, QParams
from workbench_kernels.codecs.statistics import compute_amax_bits
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.memory import DevicePointer, SharedMemory
from workbench_kernels.cuda.ranges import BlockReductions
from workbench_kernels.cuda.tiling import (
    MAX_BLOCKS_PER_TILE,
    RUN_LENGTH,
    BlockGrid,
    BlockReference,
    Run,
    Tile,
    TileBlocks,
)
from workbench_kernels.lanes.argument_structs import Address, ArgumentReader, Float32
from workbench_kernels.lanes.control import Variable, if_else, if_then
from workbench_kernels.lanes.values import F32, Operand, Value, call_intrinsic, constant, select


class CastInput(NamedTuple):
    """The tensor to quantize and the outputs of earlier passes. A null address means an absent array."""

    values: Address
    tensor_scale: Float32 = 1.0
    stored_tensor_scale: Address = 0  # overrides `tensor_scale`
    totals: Address = 0  # from `reduce_blocks`, for blocks larger than a tile
    ranges: Address = 0  # float32 low and high, from `refine_ranges`
    external_scales: Address = 0  # float32 per block
    external_shifts: Address = 0

    def get_block_statistics(self, index: Value, low: Value, high: Value) -> BlockStatistics:
        external = (
            array.get(index, constant(0.0, F32)) for array in (self.external_scales, self.external_shifts)
        )
        return BlockStatistics(
            low, high, next(external), next(external), self.stored_tensor_scale.get(0, self.tensor_scale)
        )

    def get_refined_range(self, index: Value, *bounds: Value) -> list[Value]:
        return [self.ranges.get(2 * index + offset, bound) for offset, bound in enumerate(bounds)]


class BlockResult(NamedTuple):
    block: BlockReference
    qparams: QParams  # as stored
    is_finite: Value
    is_storable: Value  # the values are finite, and the qparams are representable
    flushes: Value


class QParamTables:
    """Shared-memory tables with one float32 per qparam and block of a tile."""

    def __init__(self, shared: SharedMemory) -> None:
        self._shared = shared
        self._tables: dict[int, DevicePointer] = {}

    def store(self, slot: Value, qparams: Sequence[Value | None]) -> None:
        self._count = len(qparams)
        for index, qparam in enumerate(qparams):
            if qparam is not None:
                self._tables[index] = self._shared.allocate(F32, MAX_BLOCKS_PER_TILE)
                self._tables[index][slot] = qparam

    def load(self, blocks: TileBlocks, run: Run) -> list[list[Value | None]]:
        """Return the qparams of each value's block."""
        entries = [
            [self._tables[index][slot] if index in self._tables else None for index in range(self._count)]
            for slot in blocks.get_slots(run)
        ]
        return entries * (RUN_LENGTH // len(entries))


class _Divisor(Value):
    """A divisor with its reciprocal: correctly rounded division in three instructions.

    The method is that of Brisebarre, Muller and Raina.
    """

    def __init__(self, divisor: Value, reciprocal: Value) -> None:
        super().__init__(divisor.ir)
        self._reciprocal = reciprocal

    def __rtruediv__(self, dividend: Operand) -> Value:
        assert isinstance(dividend, Value)
        quotient = dividend * self._reciprocal
        # This placement of the negations preserves the sign of zero.
        return call_intrinsic(
            "fma", call_intrinsic("fma", quotient, self, -dividend), -self._reciprocal, quotient
        )


class TileQuantizer:
    """Compute a tile's qparams from the BlockGrid, CastInput and Codec that follow in the arguments."""

    def __init__(
        self, arguments: ArgumentReader, shared: SharedMemory, tile: Tile, variant: CodecVariant
    ) -> None:
        self.blocks, self.source = TileBlocks(tile, arguments.read(BlockGrid)), arguments.read(CastInput)
        self.codec = Codec.read(arguments, variant)
        self._reductions = BlockReductions(shared, variant.rule.statistic)
        self._qparam_tables = QParamTables(shared)
        self._shares_divisors = variant.rule.divides and not tile.layout.straddles

    def iterate_qparams(self, values: Sequence[Sequence[Value]]) -> Iterator[BlockResult]:
        """Yield this thread's blocks. All threads must exhaust this before calling `normalize_run`."""
        codec, source, statistic = self.codec, self.source, self._reductions.statistic
        self._reductions.reduce(self.blocks, values)
        for reference in self.blocks.iterate_blocks():
            reductions = [Variable(reduced) for reduced in self._reductions[reference.slot]]
            with if_then(source.totals.is_non_null):
                for reduced, pointer in zip(
                    reductions,
                    statistic.get_global_pointers(source.totals, reference.global_index),
                    strict=True,
                ):
                    reduced.value = pointer[0]
            bounds = statistic.get_range([reduced.value for reduced in reductions])
            amax = compute_amax_bits(codec.rule.statistic, *bounds)
            block = source.get_block_statistics(
                reference.global_index, *source.get_refined_range(reference.global_index, *bounds)
            )
            qparams, is_finite = codec.rule.compute_qparams(block, codec.scale_format), amax < EXPONENT_MASK
            is_storable = is_finite & codec.can_store(qparams)
            scale = select(is_storable, qparams.scale * block.tensor_scale, math.nan)
            reciprocal = (
                self._compute_reciprocal(qparams.factor, amax.view(F32)) if self._shares_divisors else None
            )
            self._qparam_tables.store(reference.slot, [*qparams._replace(scale=scale), reciprocal])
            flushes = codec.flushes_to_zero(qparams, codec.get_scaled_amax(qparams, amax), block.tensor_scale)
            yield BlockResult(reference, qparams, is_finite, is_storable, flushes)
        ptx.synchronize_threads()

    def _compute_reciprocal(self, divisor: Value, amax: Value) -> Value:
        """Return 1 / divisor, or 0 if `_Divisor` could overflow, or flush a significant quotient."""
        smallest_level = self.codec.grid.smallest_level
        is_in_range = (divisor >= 2.0**-30) & (divisor <= 2.0**30) & (amax <= 2.0**90)
        return select(
            is_in_range & (smallest_level.equals(0.0) | (smallest_level >= 2.0**-64)), 1.0 / divisor, 0.0
        )

    def normalize_run(self, run: Run, values: Sequence[Value]) -> list[tuple[Value, QParams]]:
        """Return each value of the run in grid units, with its block's qparams."""
        entries, rule = self._qparam_tables.load(self.blocks, run), self.codec.rule
        value_qparams, reciprocal = [QParams._make(entry[:-1]) for entry in entries], entries[0][-1]
        if reciprocal is None:
            return [
                (rule.normalize(x, qparams), qparams)
                for x, qparams in zip(values, value_qparams, strict=True)
            ]
        results = [Variable(x) for x in values]
        for uses_reciprocal in if_else(reciprocal.not_equals(0.0)):
            qparams = (
                value_qparams[0]._replace(factor=_Divisor(value_qparams[0].factor, reciprocal))
                if uses_reciprocal
                else value_qparams[0]
            )
            for result, x in zip(results, values, strict=True):
                result.value = rule.normalize(x, qparams)
        return [(result.value, value_qparams[0]) for result in results]
