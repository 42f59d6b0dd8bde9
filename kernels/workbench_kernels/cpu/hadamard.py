"""The orthonormal block Walsh-Hadamard transform along rows, which is its own inverse."""

from typing import NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import ITEM_BYTES, DenseArray, should_store_nontemporal
from workbench_kernels.cpu.launcher import get_kernel_address, run_work_items
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes.argument_structs import Address, Int64, get_layout
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import Pointer, allocate_stack_array
from workbench_kernels.lanes.values import (
    F32,
    WIDTH,
    Value,
    call_intrinsic,
    constant,
    constant_vector,
    minimum,
    multiply_add,
    select,
    shuffle,
)

MAX_TRANSFORM_SIZE = 4096
_VALUES_PER_WORK_ITEM = 2 * MAX_TRANSFORM_SIZE


class _Arguments(NamedTuple):
    source: Address
    target: Address
    rows: Int64
    columns: Int64
    size: Int64
    saturates: Int64
    nontemporal: Int64


_ARGUMENTS_LAYOUT = get_layout(_Arguments)


def apply_hadamard(
    source: int,
    source_dtype: str,
    target: int,
    target_dtype: str,
    shape: tuple[int, int],
    size: int,
    saturates: bool,
) -> None:
    """Transform runs of `size` values, a power of two. A row's tail uses the largest powers that fit."""
    rows, columns = (1, shape[0] * shape[1]) if shape[1] % size == 0 else shape
    work_item_count = rows * -(-columns // _VALUES_PER_WORK_ITEM)
    nontemporal = target != source and should_store_nontemporal(
        target, rows * columns * ITEM_BYTES[target_dtype], columns
    )
    arguments = _ARGUMENTS_LAYOUT.pack(source, target, rows, columns, size, saturates, nontemporal)
    run_work_items(
        get_kernel_address(_apply_hadamard, source_dtype, target_dtype), work_item_count, arguments
    )


def _apply_hadamard(task: Task, source_dtype: str, target_dtype: str) -> None:
    arguments = task.arguments.read(_Arguments)
    element_count = arguments.rows * arguments.columns
    work_items_per_row = (arguments.columns + _VALUES_PER_WORK_ITEM - 1) // _VALUES_PER_WORK_ITEM
    source = DenseArray(arguments.source, source_dtype, element_count)
    target = DenseArray(arguments.target, target_dtype, element_count, arguments.nontemporal)
    column = task.work_item % work_items_per_row * _VALUES_PER_WORK_ITEM
    end = task.work_item // work_items_per_row * arguments.columns + minimum(
        column + _VALUES_PER_WORK_ITEM, arguments.columns
    )
    position = Variable(task.work_item // work_items_per_row * arguments.columns + column)
    size = Variable(arguments.size)
    buffer = allocate_stack_array(F32, _VALUES_PER_WORK_ITEM + WIDTH)
    for start in loop(position.value, end, next_index=lambda: position.value):
        length = (end - start) & -size.value
        normalization = 1.0 / call_intrinsic("sqrt", size.value.to(F32))
        for is_wide in if_else(size.value >= WIDTH):
            for offset, count in iterate_vectors(length):
                x = source.load(start + offset, count) * normalization
                buffer.store(offset, _butterfly_within_vector(x, constant(WIDTH) if is_wide else size.value))
        _butterfly_across_vectors(buffer, length, size.value)
        for offset, count in iterate_vectors(length):
            value = buffer.load(offset)
            source.start.prefetch(start + offset + _VALUES_PER_WORK_ITEM, level=2)
            target.store(
                start + offset, select(arguments.saturates > 0, target.saturate(value), value), count
            )
        position.value, size.value = start + length, size.value >> 1


def _butterfly_within_vector(x: Value, size: Value) -> Value:
    result = Variable(x)
    for distance in (1, 2, 4, 8):
        with if_then(size > distance):
            signs = constant_vector([-1.0 if lane & distance else 1.0 for lane in range(WIDTH)], F32)
            x = result.value
            result.value = multiply_add(x, signs, shuffle(x, x, [lane ^ distance for lane in range(WIDTH)]))
    return result.value


def _butterfly_across_vectors(buffer: Pointer, length: Value, size: Value) -> None:
    next_distance = Variable(0)
    for distance in loop(WIDTH, size, next_index=lambda: next_distance.value):
        for index in loop(0, length >> 1, WIDTH):
            offset = index + (index & -distance)
            a, b = buffer.load(offset), buffer.load(offset + distance)
            buffer.store(offset, a + b)
            buffer.store(offset + distance, a - b)
        next_distance.value = distance * 2
