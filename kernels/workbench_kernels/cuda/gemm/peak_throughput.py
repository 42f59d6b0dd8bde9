"""A microbenchmark of peak tensor-core throughput: `mma.sync` repeated on registers."""

from typing import NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.gemm.schedules import PANEL, ROW_TILE, STEP_BYTES
from workbench_kernels.cuda.launcher import CudaStream, get_device_properties, launch
from workbench_kernels.lanes.argument_structs import Address, Int32, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import F32, I32, constant

_THREADS, _CHAINS = 512, 8
_OPERAND_BITS = {"bf16": 16, "s8": 8, "b1": 1}


class _Arguments(NamedTuple):
    never_written: Address  # null at run time; prevents dead-code elimination
    repeats: Int32


def repeat_instruction(stream: CudaStream, operand_type: str, repeats: int) -> int:
    """Launch the microbenchmark, and return its number of multiplications."""
    thread_block_count = 2 * get_device_properties(stream.device).sm_count
    launch(
        stream,
        Kernel(_repeat, (operand_type,)),
        thread_block_count,
        _THREADS,
        pack_structs(_Arguments(0, repeats)),
    )
    k = 8 * STEP_BYTES // _OPERAND_BITS[operand_type]
    return thread_block_count * _THREADS // ptx.WARP_SIZE * repeats * _CHAINS * PANEL * ROW_TILE * k


def _repeat(context: KernelContext, operand_type: str) -> None:
    arguments, accumulator_type = context.arguments.read(_Arguments), F32 if operand_type == "bf16" else I32
    words = [(ptx.get_thread_index() + index) * 0x1234567 & 0x3F7F3F7F for index in range(4)]
    chains = [[Variable(constant(chain, accumulator_type)) for _ in range(4)] for chain in range(_CHAINS)]
    for _ in loop(ptx.constant_int32(0), arguments.repeats):
        for accumulators in chains:
            results = ptx.issue_mma(
                operand_type,
                operand_type,
                words,
                words[:2],
                [accumulator.value for accumulator in accumulators],
            )
            for accumulator, value in zip(accumulators, results, strict=True):
                accumulator.value = value
    with if_then(arguments.never_written.is_non_null):
        arguments.never_written.write(
            [accumulator.value for accumulators in chains for accumulator in accumulators]
        )
