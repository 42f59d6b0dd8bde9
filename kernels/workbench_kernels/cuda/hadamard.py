"""The block Hadamard transform, with the same summation order as cpu/hadamard.py."""

from typing import NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import MAX_THREADS, Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.lanes.argument_structs import Address, Int32, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import F32, I32, I64, Value, call_intrinsic, minimum, select

_VALUES_PER_THREAD = 8  # at a stride of WARP_SIZE


class _Arguments(NamedTuple):
    source: Address
    target: Address
    columns: Int64
    tiles_across: Int32
    size: Int32


def rotate(
    stream: CudaStream,
    source: int,
    source_dtype: str,
    target: int,
    target_dtype: str,
    shape: tuple[int, int],
    size: int,
    saturates: bool,
) -> None:
    rows, columns = (1, shape[0] * shape[1]) if shape[1] % size == 0 else shape
    thread_count = min(MAX_THREADS, max(ptx.WARP_SIZE, size // _VALUES_PER_THREAD, 128 * (columns > 512)))
    tiles_across = -(-columns // (thread_count * _VALUES_PER_THREAD))
    kernel = Kernel(_rotate, (source_dtype, target_dtype, saturates))
    launch(
        stream,
        kernel,
        rows * tiles_across,
        thread_count,
        pack_structs(_Arguments(source, target, columns, tiles_across, size)),
    )


def _rotate(context: KernelContext, source_dtype: str, target_dtype: str, saturates: bool) -> None:
    arguments = context.arguments.read(_Arguments)
    staging = context.shared.allocate(F32, MAX_THREADS * _VALUES_PER_THREAD)
    row = ptx.get_block_index() // arguments.tiles_across
    tile_index = ptx.get_block_index() % arguments.tiles_across
    first_column = tile_index.to(I64) * (ptx.get_thread_count() * _VALUES_PER_THREAD).to(I64)
    start = row.to(I64) * arguments.columns + first_column
    length = minimum(
        arguments.columns - first_column, (ptx.get_thread_count() * _VALUES_PER_THREAD).to(I64)
    ).to(I32)
    columns = [
        ptx.get_thread_index() // ptx.WARP_SIZE * (ptx.WARP_SIZE * _VALUES_PER_THREAD)
        + ptx.get_thread_index() % ptx.WARP_SIZE
        + ptx.WARP_SIZE * i
        for i in range(_VALUES_PER_THREAD)
    ]
    # A row's remainder splits into powers of two: the highest bit in which a column differs from `length`.
    sizes = [minimum(_get_highest_bit(column ^ length), arguments.size) for column in columns]
    source = DenseTensor(arguments.source, source_dtype)
    values = [source[start + minimum(column, length - 1).to(I64)] for column in columns]
    values = [x * (1.0 / call_intrinsic("sqrt", size.to(F32))) for x, size in zip(values, sizes, strict=True)]

    def apply_butterflies(operands: list[Value], partners: list[Value], distance: Value | int) -> list[Value]:
        return [
            select(size > distance, select((column & distance).equals(0), x, -x) + partner, x)
            for x, partner, column, size in zip(operands, partners, columns, sizes, strict=True)
        ]

    for distance in (1, 2, 4, 8, 16):
        values = apply_butterflies(values, [ptx.shuffle_xor(x, distance) for x in values], distance)
    for step in (1, 2, 4):
        values = apply_butterflies(
            values, [values[index ^ step] for index in range(_VALUES_PER_THREAD)], step * ptx.WARP_SIZE
        )
    results = [Variable(x) for x in values]
    next_distance = Variable(ptx.constant_int32(ptx.WARP_SIZE * _VALUES_PER_THREAD))
    for warp_distance in loop(next_distance.value, arguments.size, next_index=lambda: next_distance.value):
        for column, result in zip(columns, results, strict=True):
            staging[column] = result.value
        ptx.synchronize_threads()
        combined = apply_butterflies(
            [result.value for result in results],
            [staging[column ^ warp_distance] for column in columns],
            warp_distance,
        )
        for result, x in zip(results, combined, strict=True):
            result.value = x
        ptx.synchronize_threads()
        next_distance.value = warp_distance * 2
    for column, result in zip(columns, results, strict=True):
        with if_then(column < length):
            DenseTensor(arguments.target, target_dtype, saturates)[start + column.to(I64)] = result.value


def _get_highest_bit(value: Value) -> Value:
    return (value.to(F32).view(I32) & -(1 << 23)).view(F32).to(I32)
