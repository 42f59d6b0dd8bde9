"""Iteration over a tile in vectors, each with the qparams of its block."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from workbench_kernels.cpu.tiling import RECIPROCAL_BITS, Tile
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import Pointer, allocate_stack_array
from workbench_kernels.lanes.values import (
    F32,
    I32,
    WIDTH,
    Value,
    concatenate,
    constant,
    constant_vector,
    maximum,
    minimum,
)

VALUES_PER_SEGMENT = 1024  # a segment's codes are buffered in the L1 cache
VALUES_PER_STEP = 2 * WIDTH


def iterate_vectors(length: Value) -> Iterator[tuple[Value, Value | None]]:
    """Yield (offset, None) per full vector, then (offset, count) for a partial one, traced separately."""
    full_length = length & -WIDTH
    for offset in loop(0, full_length, WIDTH):
        yield offset, None
    with if_then(full_length < length):
        yield full_length, length - full_length


class Step(NamedTuple):
    offset: Value  # within the segment
    tensor_offset: Value
    valid_lanes: Value | None  # None if all lanes are valid
    lane_count: int
    qparams: list[Value | None]  # one entry per table

    @property
    def positions(self) -> Value:
        return self.tensor_offset.to(I32) + constant_vector(range(self.lane_count), I32)


class Segment:
    """Up to VALUES_PER_SEGMENT values of one row of a tile."""

    def __init__(self, tile: Tile, row: Value, band: Value, column: Value) -> None:
        self.tile, self.row, self.band, self.column = tile, row, band, column
        self.length = minimum(tile.column_count - column, VALUES_PER_SEGMENT)
        self.tensor_offset = tile.get_row_offset(row) + column

    def iterate_steps(
        self, tables: Sequence[Pointer | None], first_stage: Callable[[Step], Value], pipelined: bool = False
    ) -> Iterator[tuple[Step, Value]]:
        """Yield each step with its result of `first_stage`. Each table has one entry per block of the tile.

        A codec is one long dependency chain, which fills the CPU's instruction scheduler. So each step
        processes two vectors and, if `pipelined` is set for the longest chains, `first_stage` runs one step
        ahead.
        """
        band_tables = [table + self.band * self.tile.blocks_per_row for table in tables if table]
        full_length = self.length & -VALUES_PER_STEP
        for is_aligned in if_else(self.tile.tiling.reciprocal >= 0):
            load_qparams = (
                self._make_broadcast_loader(band_tables)
                if is_aligned
                else self._make_per_column_loader(band_tables)
            )
            build_step = partial(self._build_step, tables, load_qparams)
            with if_then(full_length > 0):
                next_result = Variable(first_stage(build_step(constant(0)))) if pipelined else None
                for offset in loop(0, full_length, VALUES_PER_STEP):
                    step = build_step(offset)
                    result = next_result.value if next_result else first_stage(step)
                    if next_result:
                        next_result.value = first_stage(
                            build_step(minimum(offset + VALUES_PER_STEP, full_length - VALUES_PER_STEP))
                        )
                    yield step, result
            for offset in loop(full_length, self.length, WIDTH):
                step = build_step(offset, minimum(self.length - offset, WIDTH))
                yield step, first_stage(step)

    def _build_step(
        self,
        tables: Sequence[Pointer | None],
        load_qparams: Callable[[Value], list[Value]],
        offset: Value,
        valid_lanes: Value | None = None,
    ) -> Step:
        lane_count = VALUES_PER_STEP if valid_lanes is None else WIDTH
        loaded = [load_qparams(offset + start) for start in range(0, lane_count, WIDTH)]
        qparams = (concatenate(vectors) for vectors in zip(*loaded, strict=True))
        table_values = [next(qparams) if table else None for table in tables]
        return Step(offset, self.tensor_offset + offset, valid_lanes, lane_count, table_values)

    def _make_broadcast_loader(self, tables: list[Pointer]) -> Callable[[Value], list[Value]]:
        def load_qparams(offset: Value) -> list[Value]:
            block = ((self.column + offset) * self.tile.tiling.reciprocal) >> RECIPROCAL_BITS
            return [table[block].splat() for table in tables]

        return load_qparams

    def _make_per_column_loader(self, tables: list[Pointer]) -> Callable[[Value], list[Value]]:
        """Expand the qparams to one entry per column, for vectors that cross block boundaries."""
        width = self.tile.tiling.block_columns
        buffers = [allocate_stack_array(F32, VALUES_PER_SEGMENT + WIDTH) for _ in tables]
        sources = [Variable((table + self.column).address) for table in tables]
        with if_then(width > 1):
            block = Variable(self.column // width)
            for start in loop(block.value * width - self.column, self.length, width):
                qparams = [table[block.value].splat() for table in tables]
                for column in loop(maximum(start, 0), minimum(start + width, self.length), WIDTH):
                    for buffer, value in zip(buffers, qparams, strict=True):
                        buffer.store(column, value)
                block.value += 1
            for source, buffer in zip(sources, buffers, strict=True):
                source.value = buffer.address
        starts = [Pointer.from_address(source.value, F32) for source in sources]
        return lambda offset: [start.load(offset) for start in starts]


def iterate_segments(tile: Tile) -> Iterator[Segment]:
    for band in loop(0, tile.band_count):
        first = band * tile.tiling.block_rows
        for row in loop(first, first + tile.count_band_rows(band)):
            for column in loop(0, tile.column_count, VALUES_PER_SEGMENT):
                yield Segment(tile, row, band, column)
