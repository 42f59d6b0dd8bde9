"""The fused error sweep: each tile is loaded into registers once and quantized under every scheme."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.codecs.kernel_results import Status
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.arguments import GlobalArgumentReader
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor, saturate
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.tile_quantizer import CastInput, TileQuantizer
from workbench_kernels.cuda.tiling import LaunchPlan, Layout, Tile, TileGrid
from workbench_kernels.cuda.warp_reductions import reduce_warp_amax, reduce_warp_sum, write_row
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.values import F32, Value, constant, maximum, multiply_add, select

# A square can overflow or underflow float32, so it is accumulated at each of these gains, as in Blue's norm,
# and the first finite sum is used. ERROR_GAIN only keeps the sum of signed errors finite.
SQUARE_GAINS, ERROR_GAIN = (2.0**90, 1.0, 2.0**-70), 2.0**-10
BRIEF_FIELDS = "status", "max_error", "flushed_blocks", "squared_error"
FULL_FIELDS = (
    *BRIEF_FIELDS[:3],
    *(["squared_error"] * 3 + ["restored_square"] * 3),
    *("error", "flushed_values", "clipped_values"),
)


class _SweepArguments(NamedTuple):
    values: Address
    jobs: Address
    job_bytes: Int64
    job_count: Int64
    rows: Address
    row_bytes: Int64  # of one job's rows


def pack_job(codec: Codec, plan: LaunchPlan, source: CastInput) -> bytes:
    return pack_structs(plan.block_grid, source) + codec.packed


def measure_errors(
    stream: CudaStream,
    plan: LaunchPlan,
    variant: CodecVariant,
    values: int,
    dtype: str,
    jobs: tuple[int, int, int],
    rows: tuple[int, int],
    is_full: bool,
) -> None:
    """Write one row of error fields per job and warp. All jobs share the plan's tile grid and layout.

    `jobs` is (address, bytes per job, job count), and `rows` is (address, bytes per job).
    """
    kernel = Kernel(_measure_errors, (plan.layout, dtype, variant, is_full))
    launch(
        stream,
        kernel,
        plan.tile_count,
        plan.thread_count,
        pack_structs(_SweepArguments(values, *jobs, *rows), plan.tile_grid),
    )


class _CompareArguments(NamedTuple):
    original: Address
    restored: Address  # float32
    rows: Address


def compare_tensors(
    stream: CudaStream, plan: LaunchPlan, original: int, dtype: str, restored: int, rows: int
) -> None:
    """Write the FULL_FIELDS that can be computed from a tensor and its dequantized copy alone."""
    arguments = pack_structs(_CompareArguments(original, restored, rows), plan.tile_grid)
    launch(
        stream, Kernel(_compare_tensors, (plan.layout, dtype)), plan.tile_count, plan.thread_count, arguments
    )


class _ErrorAccumulator:
    """One thread's error sums. Terms whose `is_valid` is false contribute nothing."""

    def __init__(self, is_full: bool) -> None:
        self._gains = SQUARE_GAINS if is_full else (1.0,)
        self._fields = FULL_FIELDS if is_full else BRIEF_FIELDS
        self._sums = [constant(0.0, F32)] * len(self._fields)

    def add_error(self, error: Value, is_valid: Value) -> None:
        error = select(is_valid, error, 0.0)
        self._sums[1] = maximum(abs(error), self._sums[1])
        self._add_square("squared_error", error)

    def add(self, x: Value, y: Value, is_valid: Value) -> None:
        self.add_error(y - x, is_valid)
        self._add_square("restored_square", select(is_valid, y, 0.0))
        self._sums[self._fields.index("error")] += select(is_valid, (y - x) * ERROR_GAIN, 0.0)
        self.add_count("flushed_values", is_valid & y.equals(0.0) & x.not_equals(0.0))

    def add_count(self, name: str, condition: Value) -> None:
        self._sums[self._fields.index(name)] += select(condition, 1.0, 0.0)

    def _add_square(self, name: str, value: Value) -> None:
        for index, gain in enumerate(self._gains, self._fields.index(name)):
            term = value if gain == 1 else value * gain
            self._sums[index] = multiply_add(term, term, self._sums[index])

    def reduce_warp(self, status: Value, flushed_blocks: Value) -> Sequence[Value]:
        status, flushed_blocks = ptx.reduce_warp("max", status), ptx.reduce_warp("add", flushed_blocks)
        return [
            status.to(F32),
            reduce_warp_amax(self._sums[1]),
            flushed_blocks.to(F32),
            *map(reduce_warp_sum, self._sums[3:]),
        ]


def _measure_errors(
    context: KernelContext, layout: Layout, dtype: str, variant: CodecVariant, is_full: bool
) -> None:
    arguments, tile = context.arguments.read(_SweepArguments), Tile(context.arguments.read(TileGrid), layout)
    values = [DenseTensor(arguments.values, dtype).load(run) for run in tile.runs]
    for job_index in loop(0, arguments.job_count):
        quantizer = TileQuantizer(
            GlobalArgumentReader(arguments.jobs + job_index * arguments.job_bytes),
            context.shared,
            tile,
            variant,
        )
        codec, accumulator = quantizer.codec, _ErrorAccumulator(is_full)
        status, flushed_blocks = Variable(ptx.constant_int32(0)), Variable(ptx.constant_int32(0))
        for result in quantizer.iterate_qparams(values):
            status.value = select(result.is_storable, status.value, int(Status.SCALE_OVERFLOW))
            flushed_blocks.value += select(result.block.starts_in_tile, result.flushes, 0)
        for run, run_values in zip(tile.runs, values, strict=True):
            for value_index, (normalized, qparams) in enumerate(quantizer.normalize_run(run, run_values)):
                x = run_values[value_index]
                position = run.positions[value_index]
                is_valid = run.contains(value_index)
                if is_full:
                    accumulator.add(x, saturate(codec.round_trip(normalized, qparams, position)), is_valid)
                    accumulator.add_count("clipped_values", is_valid & codec.is_clipped(normalized, qparams))
                else:
                    accumulator.add_error(codec.compute_error(x, normalized, qparams, position), is_valid)
        write_row(
            arguments.rows + job_index * arguments.row_bytes,
            accumulator.reduce_warp(status.value, flushed_blocks.value),
        )


def _compare_tensors(context: KernelContext, layout: Layout, dtype: str) -> None:
    arguments = context.arguments.read(_CompareArguments)
    tile = Tile(context.arguments.read(TileGrid), layout)
    accumulator = _ErrorAccumulator(is_full=True)
    for run in tile.runs:
        value_pairs = zip(
            DenseTensor(arguments.original, dtype).load(run),
            DenseTensor(arguments.restored, "f32").load(run),
            strict=True,
        )
        for value_index, (x, y) in enumerate(value_pairs):
            accumulator.add(x, y, run.contains(value_index))
    write_row(arguments.rows, accumulator.reduce_warp(ptx.constant_int32(0), ptx.constant_int32(0)))
