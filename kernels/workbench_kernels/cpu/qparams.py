"""The first stage of every quantization kernel: computing the qparams of each block of a tile."""

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.codecs.elements import EXPONENT_MASK
from workbench_kernels.codecs.kernel_results import Status
from workbench_kernels.codecs.rules import BlockStatistics, QParams
from workbench_kernels.codecs.statistics import AMAX, compute_amax_bits
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.ranges import Ranges, find_ranges
from workbench_kernels.cpu.tile_iteration import Segment, Step, iterate_vectors
from workbench_kernels.cpu.tiling import Tile
from workbench_kernels.lanes.argument_structs import Address, Float32, Int64
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import CACHE_LINE_BYTES, Pointer
from workbench_kernels.lanes.values import F32, I32, WIDTH, Operand, Value, constant, reduce_lanes, select


class SourceTensor(NamedTuple):
    """A tensor to quantize, with its precomputed statistics and search options."""

    values: Address
    tensor_scale: Float32 = 1.0
    low: Float32 = 0.0  # the tensor's range, for a per-tensor tiling
    high: Float32 = 0.0
    external_scales: Address = 0  # float32, one per block
    external_shifts: Address = 0
    importance: Address = 0  # float32, one per column: weights of the squared errors in a scale search
    clipping_candidates: Address = 0  # from `build_clipping_candidates`
    candidate_count: Int64 = 0


class TileQuantizer:
    """Reads a tile, a source and a codec from the task's arguments, and computes each block's qparams.

    The qparams come from `selected_ranges`, which are the blocks' own ranges unless a search replaces them.
    """

    def __init__(
        self, task: Task, variant: CodecVariant, dtype: str, ranges_cached: Value | None = None
    ) -> None:
        self.tile = tile = Tile(task)
        self.source = task.arguments.read(SourceTensor)
        self.codec = Codec.read(task.arguments, variant)
        self.values = DenseArray(self.source.values, dtype, tile.tensor_element_count)
        self.ranges = Ranges(tile.allocate_table(), tile.allocate_table())
        # Bit patterns, accumulated over all inputs, all stored qparams, and all blocks whose scale
        # underflowed.
        self._input_amax, self._stored_amax, self._underflow_bits = (
            Variable(AMAX.get_initial_value()) for _ in range(3)
        )
        self._flushed_counts = Variable(constant(0, I32, WIDTH))
        self.tables = [tile.allocate_table() for _ in QParams._fields]
        self._is_table_used: list[bool] = []
        with if_then(constant(0).equals(0) if ranges_cached is None else ranges_cached.equals(0)):
            self._find_ranges()
        self.selected_ranges = self.ranges

    def _find_ranges(self) -> None:
        # External scales need no ranges, but computing them detects NaN and infinity.
        for is_per_tensor in if_else(self.tile.is_per_tensor):
            if not is_per_tensor:
                find_ranges(self.tile, self.values, self.codec.rule.statistic, self.ranges)
                continue
            for first in loop(0, self.tile.block_count, WIDTH):
                self.ranges.low.store(first, self.source.low.splat())
                self.ranges.high.store(first, self.source.high.splat())

    def compute_qparams(self, first: Value, count: Value | None, low: Value, high: Value) -> QParams:
        """Compute the qparams of one vector of blocks, and store them in the tables for `iterate_steps`."""

        def load_external(array: Pointer) -> Value:
            start: Pointer = array.view(F32) + self.tile.first_block
            if not self.codec.rule.uses_external_scales:
                return constant(0.0, F32, WIDTH)
            return start.load_partial(first, count)

        source = self.source
        block = BlockStatistics(
            low,
            high,
            load_external(source.external_scales),
            load_external(source.external_shifts),
            source.tensor_scale,
        )
        qparams = self.codec.rule.compute_qparams(block, self.codec.scale_format)
        for table, value in zip(
            self.tables, qparams._replace(scale=qparams.scale * block.tensor_scale), strict=True
        ):
            if value is not None:
                table.store(first, value)
        self._is_table_used = [value is not None for value in qparams]
        return qparams

    def iterate_final_qparams(self) -> Iterator[tuple[Value, QParams]]:
        """Compute all qparams, yielding each vector of them with its first block's index in the tile."""
        block_count = self.tile.block_count
        vectors = (
            iterate_vectors(block_count)
            if self.codec.rule.uses_external_scales
            else ((first, None) for first in loop(0, block_count, WIDTH))
        )
        for first, count in vectors:
            qparams = self.compute_qparams(
                first, count, self.selected_ranges.low.load(first), self.selected_ranges.high.load(first)
            )
            self._update_status(first, qparams)
            yield first, qparams

    def compute_all_qparams(self) -> None:
        for _ in self.iterate_final_qparams():
            pass

    def _update_status(self, first: Value, qparams: QParams) -> None:
        """Accumulate the status of a vector of blocks. Lanes past the last block are zero, so set no flag."""
        amax = compute_amax_bits(self.codec.rule.statistic, *(bound.load(first) for bound in self.ranges))
        stored_amax, scaled_amax = AMAX.term(qparams.scale), self.codec.get_scaled_amax(qparams, amax)
        if self.codec.rule.shift == "offset" and qparams.shift is not None:
            self._stored_amax.value = AMAX.combine(self._stored_amax.value, AMAX.term(qparams.shift))
        self._input_amax.value = AMAX.combine(self._input_amax.value, amax)
        self._stored_amax.value = AMAX.combine(self._stored_amax.value, stored_amax)
        self._underflow_bits.value |= select(stored_amax.equals(0), scaled_amax, 0)
        self._flushed_counts.value += self.codec.flushes_to_zero(
            qparams, scaled_amax, self.source.tensor_scale
        )

    def iterate_steps(
        self, segment: Segment, round_trip: bool = True
    ) -> Iterator[tuple[Step, Value, QParams]]:
        """Yield each step of the segment with its normalized values and its blocks' qparams."""

        def normalize(step: Step) -> Value:
            return self.codec.rule.normalize(self.load(step), QParams._make(step.qparams))

        tables = [
            table if is_used else None
            for table, is_used in zip(self.tables, self._is_table_used, strict=True)
        ]
        for step, scaled in segment.iterate_steps(tables, normalize, pipelined=round_trip):
            yield step, scaled, QParams._make(step.qparams)

    def load(self, step: Step) -> Value:
        return self.values.load(step.tensor_offset, step.valid_lanes, step.lane_count)

    def prefetch(self, step: Step, tiles_ahead: Operand = 1) -> None:
        """Prefetch the next tile while the current one, already in cache, is processed."""
        tiling = self.tile.tiling
        next_tile = (
            self.values.start + step.tensor_offset + tiling.tile_rows * tiling.tile_columns * tiles_ahead
        )
        for line in range(0, step.lane_count, CACHE_LINE_BYTES // next_tile.item_bytes):
            next_tile.prefetch(line)

    @property
    def status(self) -> Value:
        input_amax, stored_amax, underflow_bits = (
            reduce_lanes(variable.value, AMAX.combine)
            for variable in (self._input_amax, self._stored_amax, self._underflow_bits)
        )
        conditions = {
            Status.NON_FINITE: input_amax >= EXPONENT_MASK,
            Status.SCALE_OVERFLOW: ~self.codec.scale_format.is_in_range(stored_amax.view(F32)),
            Status.SCALE_UNDERFLOW: underflow_bits > 0,
        }
        return reduce(operator.or_, (select(is_set, int(flag), 0) for flag, is_set in conditions.items()))

    @property
    def output_bound(self) -> Value:
        """An upper bound on the magnitude of the dequantized values."""
        stored_amax = reduce_lanes(self._stored_amax.value, AMAX.combine).view(F32)
        return self.codec.grid.compute_output_bound(stored_amax, self.source.tensor_scale)

    @property
    def flushed_blocks(self) -> Value:
        return reduce_lanes(self._flushed_counts.value, operator.add)
