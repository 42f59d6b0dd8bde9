"""Partition a matrix into tiles, one per thread block, that are held in registers.

A run is eight consecutive values of a row: 16 bytes of bfloat16, and an integer number of bytes at any code
width. Each thread holds four runs, and adjacent threads hold adjacent runs. A tile consists of complete scale
blocks if they fit. A band is one row of scale blocks.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import MAX_THREADS
from workbench_kernels.lanes.argument_structs import Int32, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import I32, I64, Value, constant, maximum, minimum

RUN_LENGTH, RUNS_PER_THREAD = 8, 4
MAX_BLOCKS_PER_TILE = 1024
_DEFAULT_RUN_COUNT, _MAX_RUN_COUNT = 256 * RUNS_PER_THREAD, MAX_THREADS * RUNS_PER_THREAD
_TALL_TILE_COLUMNS = 256


class TileGrid(NamedTuple):
    """The tile geometry. `_reciprocal` fields are fixed-point multipliers for `_divide`."""

    rows: Int64
    columns: Int64
    tile_rows: Int32
    tile_columns: Int32
    row_stride: Int32  # `columns` if a tile has several rows, else 0
    tiles_across: Int32
    runs_across: Int32  # may be more than the tile's columns need
    runs_across_reciprocal: Int32


class BlockGrid(NamedTuple):
    """The geometry of the scale blocks relative to the tiles."""

    block_rows: Int64
    block_columns: Int64
    bands: Int64
    blocks_across: Int64
    fits_in_tile: Int32  # no block crosses a tile boundary
    height: Int32  # the block's dimensions, clamped to the tile's
    width: Int32
    height_reciprocal: Int32
    width_reciprocal: Int32
    tile_bands: Int32
    tile_blocks_across: Int32
    tile_blocks_across_reciprocal: Int32
    lanes: Int32  # this many adjacent threads always hold runs of the same block
    is_stacked: Int32  # a thread's runs cover the same columns, in one band


class Layout(NamedTuple):
    """The compile-time properties of a tiling."""

    is_aligned: bool  # every run is complete, and aligned to its size
    straddles: bool  # a run may cross from one block into the next
    is_flat: bool  # the matrix is one row, which saves about a third of a cast's instructions

    def get_launch_bounds(self, dtype: str) -> tuple[int, int]:
        """Maximize the resident blocks per SM, since loads overlap arithmetic only across thread blocks."""
        return MAX_THREADS, 2 if self.is_aligned and not self.straddles and dtype != "f32" else 1


class LaunchPlan(NamedTuple):
    tile_grid: TileGrid
    block_grid: BlockGrid
    packed: bytes
    layout: Layout
    tile_count: int
    thread_count: int


def _compute_reciprocal(divisor: int) -> int:
    return (1 << 30) // divisor + 1


def _to_int64(count: Value) -> Value:
    return count.to(I64, unsigned=True)


def _divide(dividend: Value, reciprocal: Value) -> Value:
    """Divide by a fixed-point reciprocal. The result is exact while dividend * divisor < 2^30."""
    return ptx.multiply_high(dividend << 2, reciprocal)


@lru_cache(maxsize=4096)
def plan_launch(
    shape: tuple[int, int], block: tuple[int, int], bits: int = 8, is_pointer_aligned: bool = True
) -> LaunchPlan:
    """Choose the tiling for blocks no larger than `shape`. `is_pointer_aligned` refers to 16 bytes."""
    (rows, columns), (block_rows, block_columns) = shape, block
    if columns * bits % 8 == 0:  # flattening to one row avoids partial runs at row ends
        if block == shape:
            rows, columns = block_rows, block_columns = 1, rows * columns
        elif (
            block_rows == 1
            and columns % block_columns == 0
            and math.lcm(block_columns, RUN_LENGTH) <= 8 * _DEFAULT_RUN_COUNT
        ):
            rows, columns = 1, rows * columns
    row_runs, blocks_across = -(-columns // RUN_LENGTH), -(-columns // block_columns)
    # A unit is the minimum number of runs that covers complete blocks.
    unit_runs = min(math.lcm(block_columns, RUN_LENGTH) // RUN_LENGTH, row_runs)
    fits_in_tile = unit_runs * block_rows <= _MAX_RUN_COUNT
    if fits_in_tile:
        run_capacity = _DEFAULT_RUN_COUNT if unit_runs * block_rows <= _DEFAULT_RUN_COUNT else _MAX_RUN_COUNT
        unit_count = min(
            run_capacity // (unit_runs * block_rows),
            MAX_BLOCKS_PER_TILE // -(-unit_runs * RUN_LENGTH // block_columns),
        )
        tile_runs = min(row_runs, unit_runs * unit_count)
        if rows > block_rows:  # balance the tile widths, since every band has a last tile
            tile_runs = unit_runs * -(-row_runs // (unit_runs * -(-row_runs // tile_runs)))
    else:
        run_capacity = _DEFAULT_RUN_COUNT
        tile_runs = min(row_runs, _DEFAULT_RUN_COUNT if block_rows == 1 else _TALL_TILE_COLUMNS // RUN_LENGTH)
    tile_runs = min(tile_runs, row_runs)
    tile_blocks_across = min(blocks_across, -(-tile_runs * RUN_LENGTH // block_columns) + (not fits_in_tile))
    straddles = block_columns % RUN_LENGTH > 0 and blocks_across > 1

    runs_across = tile_runs
    if blocks_across == 1 and block_rows == 1:  # pad with idle threads, to reduce by shuffle
        runs_across += -tile_runs % min(ptx.WARP_SIZE, 1 << max(0, tile_runs.bit_length() - 4))
    if fits_in_tile:
        max_bands = min(MAX_BLOCKS_PER_TILE // tile_blocks_across, -(-rows // block_rows))
        tile_bands = max(1, min(run_capacity // (runs_across * block_rows), max_bands))
        tile_rows = tile_bands * block_rows
    else:
        tile_rows = min(rows, run_capacity // runs_across)
        tile_bands = min(-(-rows // block_rows), -(-tile_rows // block_rows) + (block_rows > 1))
    thread_count = -(-tile_rows * runs_across // (RUNS_PER_THREAD * ptx.WARP_SIZE)) * ptx.WARP_SIZE
    tiles_across = -(-row_runs // tile_runs)
    height, width = min(block_rows, tile_rows), min(block_columns, tile_runs * RUN_LENGTH)
    lane_count = math.gcd(ptx.WARP_SIZE, runs_across, block_columns // RUN_LENGTH * (blocks_across > 1))
    assert tile_bands * tile_blocks_across <= MAX_BLOCKS_PER_TILE
    if (row_stride := columns * (tile_rows > 1)) >= 1 << 31:
        raise ValueError(f"On a GPU, multi-row blocks need under 2^31 columns, got {columns:,} columns.")
    tile_grid = TileGrid(
        rows,
        columns,
        tile_rows,
        tile_runs * RUN_LENGTH,
        row_stride,
        tiles_across,
        runs_across,
        _compute_reciprocal(runs_across),
    )
    block_grid = BlockGrid(
        *(block_rows, block_columns, -(-rows // block_rows), blocks_across, fits_in_tile),
        *(height, width, _compute_reciprocal(height), _compute_reciprocal(width)),
        *(tile_bands, tile_blocks_across, _compute_reciprocal(tile_blocks_across)),
        lanes=1 if straddles else lane_count,
        is_stacked=tile_bands == 1 and thread_count % runs_across == 0,
    )
    is_aligned = is_pointer_aligned and columns % RUN_LENGTH == 0
    layout = Layout(is_aligned, straddles, is_flat=rows == 1 and is_aligned and not straddles)
    return LaunchPlan(
        tile_grid,
        block_grid,
        pack_structs(tile_grid, block_grid),
        layout,
        tiles_across * -(-rows // tile_rows),
        thread_count,
    )


class Run:
    """Eight values of a tile. Past the tile's edge it repeats the nearest values, which preserves ranges."""

    def __init__(self, tile: "Tile", index: Value) -> None:
        row = (
            ptx.constant_int32(0) if tile.layout.is_flat else _divide(index, tile.grid.runs_across_reciprocal)
        )
        column = (index - row * tile.grid.runs_across) * RUN_LENGTH
        self.is_valid: Value = (row < tile.rows) & (column < tile.columns)
        self.row, self.column = minimum(row, tile.rows - 1), minimum(column, (tile.columns - 1) & -RUN_LENGTH)
        self.offset: Value = (
            tile.start + _to_int64(self.row) * _to_int64(tile.grid.row_stride) + _to_int64(self.column)
        )
        self.count: Value | None = None if tile.layout.is_aligned else tile.columns - self.column
        self.offsets = [
            ptx.constant_int32(i) if self.count is None else minimum(self.count - 1, i)
            for i in range(RUN_LENGTH)
        ]

    @property
    def positions(self) -> list[Value]:
        """The values' flat indices in the tensor, modulo 2^32."""
        return [self.offset.to(I32) + offset for offset in self.offsets]

    def contains(self, index: int) -> Value:
        return self.is_valid if self.count is None else self.is_valid & (self.count > index)


class Tile:
    """The calling thread block's submatrix, as traced values."""

    def __init__(self, tile_grid: TileGrid, layout: Layout) -> None:
        if layout.is_flat:
            tile_grid = tile_grid._replace(rows=constant(1), tile_rows=ptx.constant_int32(1))
        self.grid, self.layout = tile_grid, layout
        tile_index = ptx.get_block_index()
        self.down = ptx.constant_int32(0) if layout.is_flat else tile_index // tile_grid.tiles_across
        self.across = tile_index - self.down * tile_grid.tiles_across
        self.first_row = _to_int64(self.down) * _to_int64(tile_grid.tile_rows)
        self.first_column = _to_int64(self.across) * _to_int64(tile_grid.tile_columns)
        self.rows = minimum(tile_grid.rows - self.first_row, tile_grid.tile_rows.to(I64)).to(I32)
        self.columns = minimum(tile_grid.columns - self.first_column, tile_grid.tile_columns.to(I64)).to(I32)
        self.start: Value = self.first_row * tile_grid.columns + self.first_column
        self.runs = [
            Run(self, ptx.get_thread_index() + ptx.get_thread_count() * index)
            for index in range(RUNS_PER_THREAD)
        ]


class BlockReference(NamedTuple):
    """A scale block that overlaps a tile."""

    slot: Value  # in the tile's tables
    global_index: Value  # in the matrix's row-major array of scales
    starts_in_tile: Value


class TileBlocks:
    """The scale blocks that overlap a tile."""

    def __init__(self, tile: Tile, block_grid: BlockGrid) -> None:
        if tile.layout.is_flat:
            block_grid = block_grid._replace(
                block_rows=constant(1), height=ptx.constant_int32(1), tile_bands=ptx.constant_int32(1)
            )
        self.tile, self.grid = tile, block_grid
        self.count: Value = block_grid.tile_bands * block_grid.tile_blocks_across
        self._down = _Axis(
            tile.down,
            tile.first_row,
            block_grid.block_rows,
            block_grid.height,
            block_grid.tile_bands,
            block_grid.fits_in_tile,
        )
        self._across = _Axis(
            *(tile.across, tile.first_column, block_grid.block_columns),
            *(block_grid.width, block_grid.tile_blocks_across, block_grid.fits_in_tile),
        )

    def get_slots(self, run: Run) -> list[Value]:
        """Return one table slot per value if runs straddle blocks, and otherwise one slot for the run."""
        offsets = run.offsets if self.tile.layout.straddles else run.offsets[:1]
        start = self._get_block_row(run.row) * self.grid.tile_blocks_across
        return [start + self._get_block_column(run.column + offset) for offset in offsets]

    def _get_block_row(self, row: Value) -> Value:
        if self.tile.layout.is_flat:
            return ptx.constant_int32(0)
        return _divide(row + self._down.phase, self.grid.height_reciprocal)

    def _get_block_column(self, column: Value) -> Value:
        return _divide(column + self._across.phase, self.grid.width_reciprocal)

    def iterate_slots(self) -> Iterator[Value]:
        """Yield the table slots that are assigned to this thread."""
        return loop(ptx.get_thread_index(), self.count, ptx.get_thread_count())

    def iterate_blocks(self) -> Iterator[BlockReference]:
        """Yield the blocks that are assigned to this thread."""
        block_grid, tile = self.grid, self.tile
        last_band = self._get_block_row(tile.rows - 1)
        last_block_column = self._get_block_column(tile.columns - 1)
        for slot in self.iterate_slots():
            band = (
                ptx.constant_int32(0)
                if tile.layout.is_flat
                else _divide(slot, block_grid.tile_blocks_across_reciprocal)
            )
            block_column = slot - band * block_grid.tile_blocks_across
            with if_then((band <= last_band) & (block_column <= last_block_column)):
                index = (self._down.first + _to_int64(band)) * block_grid.blocks_across
                starts_in_tile = (self._down.is_block_start | (band > 0)) & (
                    self._across.is_block_start | (block_column > 0)
                )
                yield BlockReference(
                    slot, index + self._across.first + _to_int64(block_column), starts_in_tile
                )


class _Axis:
    """A tile's start in block coordinates, along one axis."""

    def __init__(
        self,
        tile_index: Value,
        start: Value,
        block_size: Value,
        clamped_size: Value,
        blocks_per_tile: Value,
        fits_in_tile: Value,
    ):
        first = Variable(_to_int64(tile_index) * _to_int64(blocks_per_tile))
        offset_in_block = Variable(constant(0))
        with if_then(fits_in_tile.equals(0)):
            first.value = start // block_size
            offset_in_block.value = start - first.value * block_size
        self.first, self.is_block_start = first.value, offset_in_block.value.equals(0)
        # Relative to the block's end, the only boundary of a larger block that can fall inside the tile.
        self.phase = maximum(offset_in_block.value - block_size + clamped_size.to(I64), 0).to(I32)
