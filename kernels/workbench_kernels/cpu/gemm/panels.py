"""Prepacking of weights into the panel layout that every GEMM reads.

A panel is 16 output columns. Each 32-bit lane holds consecutive codes of one column along k, so one vector
load feeds 16 accumulators and no horizontal sum is needed:

    panel 0:  word 0 of columns 0..15 | word 1 of columns 0..15 | ...
    panel 1:  word 0 of columns 16..31 | ...

Padding along n and k is zero.
"""

from typing import NamedTuple

from workbench_kernels.cpu.compiler import KernelBody, Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.transpose import transpose_8x8
from workbench_kernels.lanes.argument_structs import Address, Int32, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    I8,
    I32,
    WIDTH,
    Value,
    ceil_divide,
    clamp,
    concatenate,
    constant,
    mask_first_lanes,
    minimum,
    select,
    shuffle,
)

_BYTES_PER_WORK_ITEM = 1 << 17


class SourceCodes(NamedTuple):
    codes: Address
    stride: Int64  # bytes between source rows
    n: Int64
    k_bytes: Int64  # per output column
    xor_mask: Int32  # applied to each byte; converts signed codes to unsigned


class _Target(NamedTuple):
    panels: Address
    work_item_size: Int64  # panels or words per work item


def pack_from_rows(source: SourceCodes, panels: int) -> None:
    """Pack a source of shape (n, k_bytes) into `panels`."""
    _launch_kernel(_pack_from_rows, source, panels, -(-source.n // WIDTH), WIDTH * source.k_bytes)


def pack_from_columns(source: SourceCodes, panels: int) -> None:
    """Pack a source of 8-bit codes with shape (k_bytes, n) into `panels`."""
    _launch_kernel(_pack_from_columns, source, panels, -(-source.k_bytes // 4), 4 * source.n)


def _launch_kernel(
    body: KernelBody, source: SourceCodes, panels: int, unit_count: int, unit_bytes: int
) -> None:
    if unit_count and unit_bytes:
        work_item_size = max(8 if body is _pack_from_columns else 1, _BYTES_PER_WORK_ITEM // unit_bytes)
        work_item_count = -(-unit_count // work_item_size)
        launch_jobs(
            pack_job(
                get_kernel_address(body),
                work_item_count,
                pack_structs(source, _Target(panels, work_item_size)),
            ),
            work_item_count,
        )


def interleave_rows(rows: Value) -> Value:
    """Reorder four rows of WIDTH bytes so that each word holds one column's four."""
    return shuffle(rows, rows, [i % 4 * WIDTH + i // 4 for i in range(4 * WIDTH)])


def _load_bytes(source: SourceCodes, start: Pointer, count: Value | None, lane_count: int) -> Value:
    xor_mask: Value = source.xor_mask.to(I8)
    if count is None:
        return start.load(0, lane_count) ^ xor_mask
    valid_count = clamp(count, 0, lane_count)
    return select(
        mask_first_lanes(valid_count, lane_count),
        start.load_partial(0, valid_count, lane_count) ^ xor_mask,
        0,
    )


def _pack_from_rows(task: Task) -> None:
    source, target = task.arguments.read(SourceCodes), task.arguments.read(_Target)
    words, first = ceil_divide(source.k_bytes, 4), task.work_item * target.work_item_size
    for panel in loop(first, minimum(first + target.work_item_size, ceil_divide(source.n, WIDTH))):
        for half in loop(0, WIDTH, 8):
            first_row = panel * WIDTH + half
            destination = target.panels.view(I32) + panel * words * WIDTH + half
            for word in loop(0, words, 8):
                remaining_bytes = source.k_bytes - 4 * word
                for is_full in if_else((first_row + 8 <= source.n) & (remaining_bytes >= 32)):
                    counts = [
                        None if is_full else select(first_row + row < source.n, remaining_bytes, 0)
                        for row in range(8)
                    ]
                    starts = [source.codes + (first_row + row) * source.stride + 4 * word for row in range(8)]
                    rows = [
                        _load_bytes(source, *pair, 32).view(I32) for pair in zip(starts, counts, strict=True)
                    ]
                    for index, column in enumerate(transpose_8x8(rows)):
                        with if_then(word + index < words):
                            destination.store((word + index) * WIDTH, column)


def _pack_from_columns(task: Task) -> None:
    source, target = task.arguments.read(SourceCodes), task.arguments.read(_Target)
    words, first = ceil_divide(source.k_bytes, 4), task.work_item * target.work_item_size
    for first_column in loop(0, source.n, WIDTH):
        for word in loop(first, minimum(first + target.work_item_size, words)):
            rows = Variable(constant(0, I8, 4 * WIDTH))
            for is_full in if_else((first_column + WIDTH <= source.n) & (4 * word + 4 <= source.k_bytes)):
                k_indices = [4 * word + row for row in range(4)]
                counts = [
                    None if is_full else select(k < source.k_bytes, source.n - first_column, 0)
                    for k in k_indices
                ]
                starts = [source.codes + k * source.stride + first_column for k in k_indices]
                rows.value = concatenate(
                    [_load_bytes(source, *pair, WIDTH) for pair in zip(starts, counts, strict=True)]
                )
            interleaved = interleave_rows(rows.value)
            target.panels.view(I32).store(first_column * words + word * WIDTH, interleaved.view(I32))
