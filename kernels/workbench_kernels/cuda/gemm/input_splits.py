"""Split inputs into bfloat16 terms for `ScaledMicrokernel`, padding each group to a multiple of a step."""

from typing import NamedTuple

from workbench_kernels.codecs.scales import FLOAT32_MAX
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.gemm.floats import split_into_bfloat16
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.tiling import RUN_LENGTH
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import if_then
from workbench_kernels.lanes.values import I64, minimum, select

SPLIT_COUNTS = {"bf16": 1, "f16": 2, "f32": 3}
_THREADS = 256


class SplitArguments(NamedTuple):
    values: Address
    terms: Address  # [term][row][padded_depth]
    rows: Int64
    depth: Int64
    group: Int64
    padded_depth: Int64
    padded_group: Int64


def split_inputs(stream: CudaStream, arguments: SplitArguments, dtype: str) -> None:
    run_count = arguments.rows * arguments.padded_depth // RUN_LENGTH
    launch(
        stream, Kernel(_split_inputs, (dtype,)), -(-run_count // _THREADS), _THREADS, pack_structs(arguments)
    )


def _split_inputs(context: KernelContext, dtype: str) -> None:
    arguments, term_count = context.arguments.read(SplitArguments), SPLIT_COUNTS[dtype]
    offset = (ptx.get_block_index().to(I64) * _THREADS + ptx.get_thread_index().to(I64)) * RUN_LENGTH
    term_size = arguments.rows * arguments.padded_depth
    with if_then(offset < term_size):
        row, padded_column = offset // arguments.padded_depth, offset % arguments.padded_depth
        group_start = padded_column // arguments.padded_group * arguments.group
        first = group_start + padded_column % arguments.padded_group
        end = minimum(group_start + arguments.group, arguments.depth)
        source, start = DenseTensor(arguments.values, dtype), row * arguments.depth
        values = [
            select(first + i < end, source[start + minimum(first + i, end - 1)], 0.0)
            for i in range(RUN_LENGTH)
        ]
        # An infinity minus its leading term would be NaN.
        finite = [select(abs(x) <= FLOAT32_MAX, x, 0.0) for x in values]
        pairs = [
            [
                ptx.truncate_to_bf16x2(*values[i : i + 2]),
                *split_into_bfloat16(finite[i], finite[i + 1], term_count)[1:],
            ]
            for i in range(0, RUN_LENGTH, 2)
        ]
        for term, words in enumerate(zip(*pairs, strict=True)):
            (arguments.terms + (term_size * term + offset) * 2).write(words)
