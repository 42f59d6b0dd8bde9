"""Matrix transposition in registers, for tensors that are stored transposed."""

from typing import NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import MIN_NONTEMPORAL_BYTES
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import if_else, loop
from workbench_kernels.lanes.memory import allocate_stack_array
from workbench_kernels.lanes.values import I8, I16, I32, Value, ceil_divide, minimum, shuffle

_BLOCK_SIZE = 8
_TILE_SIZE = 128
_PITCH = _TILE_SIZE + 16


class _Arguments(NamedTuple):
    source: Address
    source_stride: Int64
    target: Address
    rows: Int64
    columns: Int64
    target_stride: Int64


def transpose(
    source: int, source_stride: int, target: int, rows: int, columns: int, item_bytes: int, padding: int = 0
) -> None:
    """Set target[c][r] = source[r * source_stride + c]. Target rows end in `padding` unwritten items."""
    work_item_count = -(-rows // _TILE_SIZE) * -(-columns // _TILE_SIZE)
    arguments = pack_structs(_Arguments(source, source_stride, target, rows, columns, rows + padding))
    launch_jobs(
        pack_job(get_kernel_address(_transpose, item_bytes), work_item_count, arguments), work_item_count
    )


def transpose_8x8(rows: list[Value]) -> list[Value]:
    """Transpose an 8 x 8 block with shuffles that are single instructions on 32-bit lanes."""
    for distance, first, second in (
        (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
        (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
        (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
    ):
        rows = [
            shuffle(rows[row & ~distance], rows[row | distance], second if row & distance else first)
            for row in range(_BLOCK_SIZE)
        ]
    return [rows[row] for row in (0, 2, 1, 3, 4, 6, 5, 7)]


def _transpose(task: Task, item_bytes: int) -> None:
    arguments, element_type = task.arguments.read(_Arguments), {1: I8, 2: I16, 4: I32}[item_bytes]
    source, target = arguments.source.view(element_type), arguments.target.view(element_type)
    tiles_per_column = ceil_divide(arguments.rows, _TILE_SIZE)
    top = task.work_item % tiles_per_column * _TILE_SIZE
    left = task.work_item // tiles_per_column * _TILE_SIZE
    bottom, right = minimum(top + _TILE_SIZE, arguments.rows), minimum(left + _TILE_SIZE, arguments.columns)
    # Power-of-two strides cause cache set conflicts, so the tile is buffered and accessed in contiguous runs.
    buffer = allocate_stack_array(element_type, _TILE_SIZE * _PITCH)
    for row in loop(top, bottom, _BLOCK_SIZE):
        for column in loop(left, right, _BLOCK_SIZE):
            source_block = source + row * arguments.source_stride + column
            buffer_block = buffer + (column - left) * _PITCH + (row - top)
            for is_full in if_else((row + _BLOCK_SIZE <= bottom) & (column + _BLOCK_SIZE <= right)):
                if is_full:
                    # The runs are too short for the hardware prefetcher.
                    for row_offset in range(2 * _BLOCK_SIZE, 3 * _BLOCK_SIZE):
                        source_block.prefetch(arguments.source_stride * row_offset)
                    block = transpose_8x8(
                        [
                            source_block.load(arguments.source_stride * r, _BLOCK_SIZE)
                            for r in range(_BLOCK_SIZE)
                        ]
                    )
                    for index, values in enumerate(block):
                        buffer_block.store(index * _PITCH, values)
                    continue
                for r in loop(0, minimum(bottom - row, _BLOCK_SIZE)):
                    for c in loop(0, minimum(right - column, _BLOCK_SIZE)):
                        buffer_block[c * _PITCH + r] = source_block[r * arguments.source_stride + c]
    is_large = arguments.rows * arguments.columns * item_bytes >= MIN_NONTEMPORAL_BYTES
    for column in loop(left, right):
        buffer_row = buffer + (column - left) * _PITCH
        target_row = target + column * arguments.target_stride + top
        target_row.view(I8).copy_nontemporal(buffer_row.view(I8), (bottom - top) * item_bytes, is_large)
