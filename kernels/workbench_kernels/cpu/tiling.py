"""Partitioning of a matrix into cache-sized tiles of complete scale blocks.

A band is one row of blocks. A tile is either several complete bands or part of one, so its scales are always
contiguous in the row-major array of scales.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.lanes.argument_structs import Int64, pack_structs
from workbench_kernels.lanes.memory import CACHE_LINE_BYTES, Pointer
from workbench_kernels.lanes.values import F32, WIDTH, Value, ceil_divide, minimum

VALUES_PER_TILE = 8192
_VALUES_PER_2D_BLOCK_TILE = 1 << 19  # 2-D blocks are read in long rows, then reread from L2 or L3
_TABLE_COUNT = 20
RECIPROCAL_BITS = 44
_MAX_RECIPROCAL_WIDTH = 1 << 20


class Tiling(NamedTuple):
    rows: Int64
    columns: Int64
    block_rows: Int64
    block_columns: Int64
    tile_rows: Int64
    tile_columns: Int64
    tiles_per_row: Int64
    blocks_per_row: Int64
    # ceil(2^RECIPROCAL_BITS / block_columns), or 0 for one block per tile row; -1 if a vector can cross
    # blocks.
    reciprocal: Int64
    per_tensor: Int64  # one scale covers the tensor, and the blocks only partition the work
    table_bytes: Int64


class TilingPlan(NamedTuple):
    tiling: Tiling
    packed: bytes
    tile_count: int
    scratch_bytes: int


@lru_cache(maxsize=4096)
def plan_tiling(
    shape: tuple[int, int],
    block: tuple[int, int],
    bits: int = 8,
    per_tensor: bool = False,
    by_column: bool = False,
) -> TilingPlan:
    """Choose tiles for a `block` no larger than `shape`. `by_column` sizes tables for per-column entries."""
    (rows, columns), (block_rows, block_columns) = shape, block
    can_flatten = columns * bits % 8 == 0 and not by_column
    if per_tensor:
        rows, columns = (1, rows * columns) if can_flatten else shape
        block_rows, block_columns = 1, min(columns, VALUES_PER_TILE)
    elif (
        can_flatten and block_rows == 1 and columns % block_columns == 0 and block_columns <= VALUES_PER_TILE
    ):
        # Flattening avoids partial vectors at row ends, but would make vectors cross long unaligned blocks.
        straddles = block_columns == columns > 4 * WIDTH and columns % WIDTH
        rows, columns = shape if straddles else (1, rows * columns)

    values_per_tile = VALUES_PER_TILE if block_rows == 1 else _VALUES_PER_2D_BLOCK_TILE
    alignment = math.lcm(block_columns, WIDTH)  # so that tiles start on byte and vector boundaries
    split_count = max(1, columns * block_rows // values_per_tile)
    tile_columns = min(columns, alignment * -(-columns // (split_count * alignment)))
    band_count = max(1, VALUES_PER_TILE // (block_rows * columns)) if tile_columns == columns else 1
    band_count = min(band_count, -(-rows // block_rows))
    tiles_per_row, blocks_per_row = -(-columns // tile_columns), -(-columns // block_columns)

    reciprocal = -1
    if blocks_per_row == 1 or tile_columns == block_columns:
        reciprocal = 0
    elif block_columns % WIDTH == 0 and block_columns <= _MAX_RECIPROCAL_WIDTH:
        reciprocal = -(-(1 << RECIPROCAL_BITS) // block_columns)

    entries = tile_columns if by_column or block_rows > 1 else -(-tile_columns // block_columns)
    # An odd number of cache lines avoids cache set conflicts between the tables.
    table_bytes = (4 * (band_count * entries + 2 * WIDTH) // CACHE_LINE_BYTES + 1 | 1) * CACHE_LINE_BYTES
    tiling = Tiling(
        *(rows, columns, block_rows, block_columns, band_count * block_rows, tile_columns),
        *(tiles_per_row, blocks_per_row, reciprocal, per_tensor, table_bytes),
    )
    return TilingPlan(
        tiling, pack_structs(tiling), tiles_per_row * -(-rows // tiling.tile_rows), _TABLE_COUNT * table_bytes
    )


class Tile:
    """The submatrix of one work item, as traced values."""

    def __init__(self, task: Task) -> None:
        self.tiling = tiling = task.arguments.read(Tiling)
        self.tensor_element_count: Value = tiling.rows * tiling.columns
        self.first_row: Value = task.work_item // tiling.tiles_per_row * tiling.tile_rows
        self.first_column: Value = task.work_item % tiling.tiles_per_row * tiling.tile_columns
        self.row_count = minimum(tiling.tile_rows, tiling.rows - self.first_row)
        self.column_count = minimum(tiling.tile_columns, tiling.columns - self.first_column)
        self.band_count = ceil_divide(self.row_count, tiling.block_rows)
        self.blocks_per_row = ceil_divide(self.column_count, tiling.block_columns)
        self.block_count = self.band_count * self.blocks_per_row
        first_band = self.first_row // tiling.block_rows
        self.first_block: Value = (
            first_band * tiling.blocks_per_row + self.first_column // tiling.block_columns
        )
        self.is_per_tensor: Value = tiling.per_tensor.not_equals(0)
        self._free_tables: list[Pointer] = [
            task.scratch + tiling.table_bytes * index for index in range(_TABLE_COUNT)
        ]

    def get_row_offset(self, row: Value) -> Value:
        """Return the tensor offset of the first value in the tile's `row`."""
        start: Value = (self.first_row + row) * self.tiling.columns + self.first_column
        return start

    def count_band_rows(self, band: Value) -> Value:
        return minimum(self.tiling.block_rows, self.row_count - band * self.tiling.block_rows)

    def allocate_table(self) -> Pointer:
        """Reserve scratch for one float per block (per column with `by_column`), plus two vectors."""
        return self._free_tables.pop(0).view(F32)
