"""The low and high bound of each block, as defined by a scale rule's statistic."""

from typing import NamedTuple

from workbench_kernels.codecs.rounding import SIGN_MASK
from workbench_kernels.codecs.statistics import REDUCTIONS, compute_range
from workbench_kernels.cpu import reductions
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.tiling import Tile
from workbench_kernels.lanes.control import if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import F32, I32, WIDTH, Value, any_lane, constant, minimum, select


class Ranges(NamedTuple):
    low: Pointer
    high: Pointer


def find_ranges(tile: Tile, source: DenseArray, statistic: str, ranges: Ranges) -> None:
    """Fill `ranges`, and zero-pad their last vector."""
    tables = [*ranges, tile.allocate_table()][: len(REDUCTIONS[statistic])]
    reductions.reduce_blocks(tile, source, REDUCTIONS[statistic], tables)
    for table in tables:
        table.store(tile.block_count, constant(0.0, F32, WIDTH))
    for first in loop(0, tile.block_count, WIDTH):
        low, high = compute_range(statistic, [table.load(first) for table in tables])
        ranges.low.store(first, low)
        ranges.high.store(first, select(-low > high, low, high) if statistic == "signed_peak" else high)
        if statistic == "signed_peak":
            _break_ties(tile, source, first, high.equals(-low), ranges.high)
        elif statistic == "extremes":  # of +0 and -0, gguf-py's minimum is the last to occur
            _break_ties(tile, source, first, low.view(I32).equals(SIGN_MASK), ranges.low, backwards=True)
    if statistic == "mean":
        _divide_by_counts(tile, ranges.high)


def _break_ties(
    tile: Tile, source: DenseArray, first: Value, is_tied: Value, extrema: Pointer, backwards: bool = False
) -> None:
    with if_then(any_lane(is_tied)):
        tie_flags = is_tied.to(I32)
        for block in loop(first, minimum(first + WIDTH, tile.block_count)):
            with if_then(tie_flags.extract_lane(block - first) < 0):
                extrema[block] = reductions.find_first_with_magnitude(
                    tile, source, block, extrema[block], backwards
                )


def _divide_by_counts(tile: Tile, sums: Pointer) -> None:
    width = tile.tiling.block_columns
    for band in loop(0, tile.band_count):
        row = sums + band * tile.blocks_per_row
        for block in loop(0, tile.blocks_per_row):
            row[block] /= (tile.count_band_rows(band) * minimum(width, tile.column_count - block * width)).to(
                F32
            )
