"""Block ranges that depend on a float sum: the mean magnitude, and the clipping search.

A float sum depends on its order, and a one-bit difference could select another scale. So sixteen threads
emulate the lanes of a CPU vector, and sum a block in exactly the CPU's order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench_kernels.codecs.clipping_candidates import scale_range
from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.ranges import Statistic
from workbench_kernels.cuda.tile_quantizer import CastInput
from workbench_kernels.lanes.argument_structs import Address, Int32, Int64, LargeTable, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import F32, I32, I64, WIDTH, Value, constant, minimum, select

_THREADS = 128
_CPU_REDUCTION_ORDER = 2, 1, 8, 4


class _Arguments(NamedTuple):
    ranges: Address
    importance: Address  # float32 per column, or null
    rows: Int64
    columns: Int64
    block_rows: Int64
    block_columns: Int64
    blocks_across: Int64
    blocks: Int64
    candidate_count: Int32
    candidates: LargeTable


def refine_ranges(
    stream: CudaStream,
    codec: Codec,
    source: CastInput,
    dtype: str,
    shape: tuple[int, int],
    block: tuple[int, int],
    ranges: int,
    candidates: NDArray[np.float32] | None,
    importance: int,
) -> None:
    """Compute each block's (low, high) from `source.totals`. With `candidates=None`, skip the search."""
    blocks_down, blocks_across = (
        -(-size // block_size) for size, block_size in zip(shape, block, strict=True)
    )
    table = (0, b"") if candidates is None else (len(candidates), candidates.tobytes())
    arguments = _Arguments(
        ranges, importance, *shape, *block, blocks_across, blocks_down * blocks_across, *table
    )
    kernel = Kernel(_refine_ranges, (dtype, codec.variant))
    launch(
        stream,
        kernel,
        -(-blocks_down * blocks_across * WIDTH // _THREADS),
        _THREADS,
        pack_structs(arguments, source) + codec.packed,
    )


def _refine_ranges(context: KernelContext, dtype: str, variant: CodecVariant) -> None:
    arguments, source = context.arguments.read(_Arguments), context.arguments.read(CastInput)
    codec, values = Codec.read(context.arguments, variant), DenseTensor(source.values, dtype)
    ptx.synchronize_threads()
    unclamped_index = ptx.get_block_index().to(I64) * (_THREADS // WIDTH) + (
        ptx.get_thread_index() // WIDTH
    ).to(I64)
    index, lane = minimum(unclamped_index, arguments.blocks - 1), (ptx.get_thread_index() % WIDTH).to(I64)
    top = index // arguments.blocks_across * arguments.block_rows
    left = index % arguments.blocks_across * arguments.block_columns
    bottom = minimum(top + arguments.block_rows, arguments.rows)
    right = minimum(left + arguments.block_columns, arguments.columns)
    zero = constant(0.0, F32)

    def sum_block(term: Callable[[Value, Value], Value]) -> Value:
        """Sum `term(offset, column)` over the block, in the CPU's order."""
        lane_sum = Variable(zero)
        for column in loop(left + lane, right, WIDTH):
            column_sum = Variable(zero)
            for row in loop(top, bottom):
                column_sum.value += term(row * arguments.columns + column, column)
            lane_sum.value += column_sum.value
        for distance in _CPU_REDUCTION_ORDER:
            lane_sum.value += ptx.shuffle_xor(lane_sum.value, distance)
        return lane_sum.value

    statistic = Statistic(variant.rule.statistic)
    low, high = statistic.get_range(
        [pointer[0] for pointer in statistic.get_global_pointers(source.totals, index)]
    )
    if variant.rule.statistic == "mean":
        high = sum_block(lambda offset, _: abs(values[offset])) / ((bottom - top) * (right - left)).to(F32)
    block = source.get_block_statistics(index, low, high)

    def evaluate_range(low: Value, high: Value) -> tuple[Value, Value]:
        """Return the block's squared error under this range, and whether its qparams are storable."""
        stored_qparams = codec.rule.compute_qparams(block._replace(low=low, high=high), codec.scale_format)
        qparams = stored_qparams._replace(scale=stored_qparams.scale * block.tensor_scale)

        def compute_squared_error(offset: Value, column: Value) -> Value:
            x = values[offset]
            error = codec.compute_error(x, codec.rule.normalize(x, qparams), qparams, offset.to(I32))
            weighted: Value = error * error * arguments.importance.get(column, constant(1.0, F32))
            return weighted

        return sum_block(compute_squared_error), codec.can_store(stored_qparams)

    best_range, min_error = (Variable(low), Variable(high)), Variable(zero)
    for candidate in loop(ptx.constant_int32(0), arguments.candidate_count):
        low_factor, high_factor, relative = (
            arguments.candidates[candidate * 3 + field] for field in range(3)
        )
        start = (
            select(relative > 0.0, current.value, bound)
            for current, bound in zip(best_range, (low, high), strict=True)
        )
        trial_range = scale_range(codec.rule, next(start), next(start), low_factor, high_factor)
        error, is_storable = evaluate_range(*trial_range)
        is_better = candidate.equals(0) | is_storable & (error < min_error.value)
        for current, proposed in zip((min_error, *best_range), (error, *trial_range), strict=True):
            current.value = select(is_better, proposed, current.value)
    with if_then(unclamped_index.equals(index) & lane.equals(0)):
        (arguments.ranges.view(F32) + 2 * index).write([bound.value for bound in best_range])
