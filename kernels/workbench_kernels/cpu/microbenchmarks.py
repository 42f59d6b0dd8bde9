"""Microbenchmarks that saturate one resource, to measure peak bandwidth and compute throughput."""

from typing import NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.gemm.microkernel import Microkernel
from workbench_kernels.cpu.gemm.schedules import get_max_accumulators
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.primitives import map_registers, pin_register
from workbench_kernels.lanes.values import I32, WIDTH, constant

BYTES_PER_WORK_ITEM = 1 << 20
_STREAM_COUNT = 4
_ITERATION_COUNT = 20_000


class _MemoryArguments(NamedTuple):
    start: Address


class _RepeatArguments(NamedTuple):
    count: Int64


def stream_memory(start: int, size: int, writes: bool) -> None:
    """Read or write `size` bytes, a multiple of BYTES_PER_WORK_ITEM, from the 64-byte aligned `start`."""
    work_item_count = size // BYTES_PER_WORK_ITEM
    launch_jobs(
        pack_job(
            get_kernel_address(_stream_memory, writes), work_item_count, pack_structs(_MemoryArguments(start))
        ),
        work_item_count,
    )


def _stream_memory(task: Task, writes: bool) -> None:
    start = (task.arguments.read(_MemoryArguments).start + task.work_item * BYTES_PER_WORK_ITEM).view(I32)
    checksum, length = Variable(constant(1, I32, WIDTH)), BYTES_PER_WORK_ITEM // 4 // _STREAM_COUNT
    for offset in loop(0, length, WIDTH):
        for stream in range(_STREAM_COUNT):  # one stream does not keep enough requests in flight
            if writes:
                start.store_nontemporal(offset + stream * length, checksum.value)
            else:
                start.prefetch(offset + stream * length + 16 * WIDTH)
                checksum.value ^= start.load(offset + stream * length)
    task.scratch.view(I32).store(0, checksum.value)


def repeat_step(microkernel: Microkernel, work_item_count: int) -> int:
    """Repeat the microkernel's accumulation on registers only, and return the number of lane steps."""
    launch_jobs(
        pack_job(
            get_kernel_address(_repeat_step, microkernel),
            work_item_count,
            pack_structs(_RepeatArguments(_ITERATION_COUNT)),
        ),
        work_item_count,
    )
    return (
        work_item_count
        * _ITERATION_COUNT
        * _get_accumulator_count()
        * WIDTH
        * (1 + microkernel.uses_winograd)
    )


def _get_accumulator_count() -> int:
    return get_max_accumulators() - 1  # without a tile's operand reuse, the operands need more registers


def _repeat_step(task: Task, microkernel: Microkernel) -> None:
    iteration_count, element_type = task.arguments.read(_RepeatArguments).count, microkernel.partial_type
    accumulators = [Variable(constant(0, element_type, WIDTH)) for _ in range(_get_accumulator_count())]
    operand = Variable(constant(0, I32, WIDTH))
    units = [pin_register(constant(0, I32)).splat() for _ in range(2)]
    for _ in loop(0, iteration_count):
        for accumulator in accumulators:
            # Without pinning, LLVM hoists the multiplication out of the loop.
            operand.value = map_registers(pin_register, operand.value)
            if microkernel.uses_winograd:
                accumulator.value = microkernel.accumulate_winograd(
                    accumulator.value, [operand.value] * 2, units
                )
            else:
                accumulator.value = microkernel.accumulate(accumulator.value, operand.value, units[0])
    for accumulator in accumulators:
        map_registers(pin_register, accumulator.value.view(I32))
