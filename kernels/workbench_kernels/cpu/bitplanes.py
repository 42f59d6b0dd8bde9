"""Bit-plane packing of byte codes, with the first column in the most significant bit of each word."""

from typing import NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_else, loop
from workbench_kernels.lanes.values import I8, I16, Value, any_lane, constant, maximum, minimum, shuffle

_VALUES_PER_WORK_ITEM = 1 << 17


class _Arguments(NamedTuple):
    codes: Address
    planes: Address  # [row][plane][plane_bytes]
    rows: Int64
    bits: Int64
    plane_bytes: Int64  # a multiple of the word size and of 4
    columns: Int64
    rows_per_work_item: Int64


def split_bit_planes(
    codes: int, planes: int, rows: int, bits: int, plane_bytes: int, columns: int, word_bits: int
) -> bool:
    """Split `codes` into `planes`, and return whether every code fits in `bits` bits."""
    rows_per_work_item = max(1, _VALUES_PER_WORK_ITEM // columns)
    work_item_count = -(-rows // rows_per_work_item)
    arguments = _Arguments(codes, planes, rows, bits, plane_bytes, columns, rows_per_work_item)
    return not launch_jobs(
        pack_job(get_kernel_address(_split_bit_planes, word_bits), work_item_count, pack_structs(arguments)),
        work_item_count,
    )


def _split_bit_planes(task: Task, word_bits: int) -> Value:
    arguments, lane_count = task.arguments.read(_Arguments), max(word_bits, 32)
    first_row = task.work_item * arguments.rows_per_work_item
    combined_bits = Variable(constant(0, I8, lane_count))
    for row in loop(first_row, minimum(first_row + arguments.rows_per_work_item, arguments.rows)):
        source = arguments.codes + row * arguments.columns
        for byte in loop(0, arguments.plane_bytes, lane_count // 8):
            codes, remaining = Variable(combined_bits.value), maximum(arguments.columns - 8 * byte, 0)
            for is_full in if_else(remaining >= lane_count):
                codes.value = (
                    source.load(8 * byte, lane_count)
                    if is_full
                    else source.load_partial(8 * byte, remaining, lane_count)
                )
            combined_bits.value |= codes.value
            ordered = shuffle(codes.value, codes.value, [lane ^ word_bits - 1 for lane in range(lane_count)])
            for plane in loop(0, arguments.bits):
                top_bits = (ordered.view(I16) << (7 - plane).to(I16)).view(I8) < 0
                arguments.planes.store(
                    (row * arguments.bits + plane) * arguments.plane_bytes + byte, top_bits.view(I8)
                )
    return any_lane((combined_bits.value & (-1 << arguments.bits).to(I8)).not_equals(0)).to(I8, unsigned=True)
