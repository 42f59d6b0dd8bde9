"""A GEMM's schedule, and the work partition and scratch layout derived from it."""

from typing import NamedTuple

from workbench_kernels.cpu.gemm.microkernel import Inputs, Microkernel, Weights
from workbench_kernels.lanes.argument_structs import Int64
from workbench_kernels.lanes.memory import CACHE_LINE_BYTES
from workbench_kernels.lanes.values import (
    WIDTH,
)

PANELS_PER_STRIP = 4  # so that even 8-bit outputs are written a full cache line at a time


class Schedule(NamedTuple):
    """Tuning parameters, which affect only a GEMM's speed. The field names are keys of the tuning log.

    `tile_rows` and `tile_panels` size the register tile; `piece_rows` and `piece_panels` size a work item.
    """

    tile_rows: int
    tile_panels: int
    unroll: int
    staged: bool  # decode each k block of weights once for all rows, instead of once per register tile
    block_words: int
    piece_rows: int
    piece_panels: int
    rows_outer: bool  # the loop order of the work items
    threads: int  # the maximum thread count


class RegisterTile(NamedTuple):
    rows: int
    panels: int
    unroll: int
    staged: bool

    @property
    def strip_panels(self) -> int:
        """The number of panels whose accumulators one pass of the epilogue processes."""
        return _round_up(PANELS_PER_STRIP, self.panels)


class Blocking(NamedTuple):
    work_item_rows: Int64
    work_item_panels: Int64
    m_block_count: Int64
    n_block_count: Int64
    rows_outer: Int64
    block_words: Int64
    pitch: Int64  # 32-bit units between packed rows
    # Byte offsets in scratch.
    packed_rows_offset: Int64
    accumulators_offset: Int64
    stage_offset: Int64
    row_metadata_offset: Int64
    row_buffer_offset: Int64


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def plan_blocks(
    microkernel: Microkernel, inputs: Inputs, weights: Weights, schedule: Schedule
) -> tuple[Blocking, int]:
    """Return the blocking for `schedule`, and its scratch size in bytes."""
    m, n, word_count, group_count = inputs.m, weights.n, weights.word_count, weights.group_count
    work_item_rows = _round_up(min(m, schedule.piece_rows), schedule.tile_rows)
    work_item_panels = _round_up(schedule.piece_panels, schedule.tile_panels)
    max_words = max(word_count, inputs.word_count)
    requested_words = min(schedule.block_words, max_words) if microkernel.supports_k_blocking else max_words
    block_words = _round_up(requested_words, microkernel.words_per_read)
    pitch = block_words * microkernel.operands_per_word
    pitch += WIDTH * (pitch % 512 == 0)  # a power-of-two pitch would cause cache set conflicts
    regions = [
        CACHE_LINE_BYTES,  # identifies the rows that are currently packed
        4 * -(-max_words // block_words) * work_item_rows * pitch,
        CACHE_LINE_BYTES * work_item_rows * RegisterTile(*schedule[:4]).strip_panels,
        CACHE_LINE_BYTES
        * block_words
        * microkernel.operands_per_word
        * schedule.tile_panels
        * schedule.staged,
        4 * work_item_rows * (2 + group_count * microkernel.needs_group_sums),
        4 * (WIDTH * word_count + 4 * WIDTH),
    ]
    starts = [
        sum(_round_up(size, CACHE_LINE_BYTES) for size in regions[:count])
        for count in range(1, len(regions) + 1)
    ]
    counts = -(-m // work_item_rows), -(-n // (work_item_panels * WIDTH))
    blocking = Blocking(
        work_item_rows, work_item_panels, *counts, schedule.rows_outer, block_words, pitch, *starts[:-1]
    )
    return blocking, starts[-1]
