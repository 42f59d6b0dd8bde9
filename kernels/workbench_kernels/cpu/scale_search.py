"""Scale search: evaluate clipping candidates for each block, and keep the one with the least squared error.

It changes only the ranges passed to the scale rule, so it works with every rule and measures the exact error.
"""

from workbench_kernels.codecs.clipping_candidates import scale_range
from workbench_kernels.codecs.statistics import SUM
from workbench_kernels.cpu import reductions
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.qparams import TileQuantizer
from workbench_kernels.cpu.ranges import Ranges
from workbench_kernels.cpu.tile_iteration import iterate_segments
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import F32, WIDTH, select


def search_ranges(quantizer: TileQuantizer) -> None:
    """Set `quantizer.selected_ranges` to each block's best candidate."""
    tile = quantizer.tile
    best, trial = (Ranges(tile.allocate_table(), tile.allocate_table()) for _ in range(2))
    min_errors, errors, column_errors = (tile.allocate_table() for _ in range(3))
    for candidate in loop(0, quantizer.source.candidate_count):
        low_factor, high_factor, is_relative = (
            quantizer.source.clipping_candidates.view(F32)[candidate * 3 + i] for i in range(3)
        )
        for first in loop(0, tile.block_count, WIDTH):
            low, high = (
                select(is_relative > 0.0, best_bound.load(first), initial_bound.load(first))
                for best_bound, initial_bound in zip(best, quantizer.ranges, strict=True)
            )
            low, high = scale_range(quantizer.codec.rule, low, high, low_factor, high_factor)
            trial.low.store(first, low)
            trial.high.store(first, high)
            quantizer.compute_qparams(first, None, low, high)
        _sum_errors(quantizer, column_errors)
        reductions.reduce_columns(tile, [column_errors], [SUM], [errors])
        for first in loop(0, tile.block_count, WIDTH):
            is_storable = quantizer.codec.can_store(
                quantizer.compute_qparams(first, None, *(bound.load(first) for bound in trial))
            )
            is_better = candidate.equals(0) | is_storable & (errors.load(first) < min_errors.load(first))
            for best_table, trial_table in zip((min_errors, *best), (errors, *trial), strict=True):
                best_table.store(first, select(is_better, trial_table.load(first), best_table.load(first)))
    quantizer.selected_ranges = best


def _sum_errors(quantizer: TileQuantizer, column_errors: Pointer) -> None:
    tile = quantizer.tile
    importance = DenseArray(quantizer.source.importance, "f32", tile.tiling.columns)
    column_errors.clear(tile.band_count * tile.column_count + WIDTH)
    for segment in iterate_segments(tile):
        sums = column_errors + segment.band * tile.column_count + segment.column
        for step, scaled, qparams in quantizer.iterate_steps(segment):
            error = quantizer.codec.compute_error(quantizer.load(step), scaled, qparams, step.positions)
            squared = Variable(SUM.mask_tail(error * error, step.valid_lanes))
            with if_then(quantizer.source.importance.address.not_equals(0)):
                squared.value *= importance.load(
                    tile.first_column + segment.column + step.offset, step.valid_lanes, step.lane_count
                )
            sums.store(step.offset, sums.load(step.offset, step.lane_count) + squared.value)
