"""Per-block reductions over a tile: amax, range or sum."""

from collections.abc import Callable, Sequence
from functools import partial

from workbench_kernels.codecs.statistics import Combine, Reduction
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.cpu.tiling import Tile
from workbench_kernels.lanes import target
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import interleave
from workbench_kernels.lanes.values import I32, WIDTH, Value, constant, minimum, reduce_lanes

TermLoader = Callable[[Value, Value | None], list[Value]]
PREFETCH_VALUES = 4096  # the prefetch distance of single-pass kernels
_BLOCKS_PER_BATCH = 4  # blocks reduced together, to amortize the cross-lane shuffles


def get_integer_lane_count() -> int:
    """Return the width for order-independent reductions: one register, to limit register pressure."""
    return max(8, target.get_register_lane_count())


def reduce_blocks(
    tile: Tile, source: DenseArray, reductions: Sequence[Reduction], tables: Sequence[Pointer]
) -> None:
    load_terms = partial(_load_terms, source.load, reductions)
    columns = [tile.allocate_table() for _ in reductions]
    for is_single_row in if_else(tile.tiling.block_rows.equals(1)):
        if (
            is_single_row
            and source.dtype == "bf16"
            and all(reduction.element_type == I32 for reduction in reductions)
        ):
            bfloat16_reductions = [reduction.to_bfloat16_reduction() for reduction in reductions]
            load_bfloat16_terms = partial(_load_terms, source.load_raw, bfloat16_reductions)
            _reduce_bands(tile, load_bfloat16_terms, tile.get_row_offset, bfloat16_reductions, tables)
        elif is_single_row:
            _reduce_bands(tile, load_terms, tile.get_row_offset, reductions, tables)
        else:
            _reduce_band_rows(tile, load_terms, reductions, columns)
            reduce_columns(tile, columns, reductions, tables)


def _load_terms(
    load: Callable[[Value, Value | None], Value],
    reductions: Sequence[Reduction],
    offset: Value,
    count: Value | None,
) -> list[Value]:
    values = load(offset, count)
    return [reduction.term(values) for reduction in reductions]


def reduce_columns(
    tile: Tile, columns: Sequence[Pointer], reductions: Sequence[Reduction], tables: Sequence[Pointer]
) -> None:
    """Complete a reduction whose input has one term per column of each band."""

    def load_terms(offset: Value, count: Value | None) -> list[Value]:
        return [
            terms.view(reduction.element_type).load(offset)
            for terms, reduction in zip(columns, reductions, strict=True)
        ]

    for is_single_column in if_else(tile.tiling.block_columns.equals(1)):
        if is_single_column:
            for table, terms in zip(tables, columns, strict=True):
                table.copy_from(terms, tile.block_count)
        else:
            _reduce_bands(tile, load_terms, lambda band: band * tile.column_count, reductions, tables)


def _reduce_band_rows(
    tile: Tile, load_terms: TermLoader, reductions: Sequence[Reduction], columns: Sequence[Pointer]
) -> None:
    for band in loop(0, tile.band_count):
        totals = [
            terms.view(reduction.element_type) + band * tile.column_count
            for terms, reduction in zip(columns, reductions, strict=True)
        ]
        for offset in loop(0, tile.column_count, WIDTH):
            for total, reduction in zip(totals, reductions, strict=True):
                total.store(offset, reduction.get_initial_value())
        for row in loop(0, tile.count_band_rows(band)):
            start = tile.get_row_offset(band * tile.tiling.block_rows + row)
            for offset, count in iterate_vectors(tile.column_count):
                for total, reduction, term in zip(
                    totals, reductions, load_terms(start + offset, count), strict=True
                ):
                    total.store(offset, reduction.combine(total.load(offset), term))


def _reduce_bands(
    tile: Tile,
    load_terms: TermLoader,
    get_band_offset: Callable[[Value], Value],
    reductions: Sequence[Reduction],
    tables: Sequence[Pointer],
) -> None:
    width = tile.tiling.block_columns
    batched_block_count = (tile.column_count // width) & -_BLOCKS_PER_BATCH

    def reduce_batch(band: Value, first: Value, block_count: int, length: Value) -> None:
        starts = [get_band_offset(band) + (first + run) * width for run in range(block_count)]
        # Float sums keep all 16 lanes, so that the summation order is the same on every CPU.
        lane_counts = [
            get_integer_lane_count() if reduction.element_type == I32 else WIDTH for reduction in reductions
        ]
        totals = [
            [
                Variable(reduction.get_initial_value(lane_count))
                for reduction, lane_count in zip(reductions, lane_counts, strict=True)
            ]
            for _ in starts
        ]
        for offset, count in iterate_vectors(length):
            for start, row in zip(starts, totals, strict=True):
                for total, reduction, term in zip(
                    row, reductions, load_terms(start + offset, count), strict=True
                ):
                    total.value = reduction.combine(
                        total.value,
                        reduce_lanes(
                            reduction.mask_tail(term, count), reduction.combine, total.value.lane_count
                        ),
                    )
        for table, reduction, column in zip(tables, reductions, zip(*totals, strict=True), strict=True):
            table.store(
                band * tile.blocks_per_row + first,
                _reduce_each_vector(
                    [reduction.widen_result(total.value) for total in column], reduction.combine
                ),
            )

    for band in loop(0, tile.band_count):
        for first in loop(0, batched_block_count, _BLOCKS_PER_BATCH):
            reduce_batch(band, first, _BLOCKS_PER_BATCH, width)
        for first in loop(batched_block_count, tile.blocks_per_row):
            reduce_batch(band, first, 1, minimum(width, tile.column_count - first * width))


def _reduce_each_vector(totals: list[Value], combine: Combine) -> Value:
    """Reduce one or four vectors. Lane i of the result combines all lanes of totals[i]."""
    if len(totals) == 1:  # a float sum must use the same order inside and outside a batch
        return (
            _reduce_each_vector(totals * 4, combine)[0]
            if totals[0].is_float
            else reduce_lanes(totals[0], combine)
        )
    a, b, c, d = totals
    pairs = combine(*interleave(a, b)), combine(*interleave(c, d))
    return reduce_lanes(combine(*interleave(*pairs, unit=2)), combine, 4)


def find_first_with_magnitude(
    tile: Tile, source: DenseArray, block: Value, magnitude: Value, backwards: bool
) -> Value:
    """Return the first value of `block` that has this magnitude, or the last if `backwards` is set."""
    band, column = block // tile.blocks_per_row, block % tile.blocks_per_row * tile.tiling.block_columns
    length, result = minimum(tile.tiling.block_columns, tile.column_count - column), Variable(magnitude)
    element_count, index = tile.count_band_rows(band) * length, Variable(0)
    for step in loop(0, element_count, next_index=lambda: index.value):
        offset = element_count - 1 - step if backwards else step
        start = tile.get_row_offset(band * tile.tiling.block_rows + offset // length)
        x = source.load(start + column + offset % length, constant(1))[0]
        index.value = step + 1
        with if_then(abs(x).equals(magnitude)):
            result.value, index.value = x, element_count
    return result.value
