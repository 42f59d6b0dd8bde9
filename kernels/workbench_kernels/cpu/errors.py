"""The fused error sweep: all schemes process a tile while it is in cache, and only sums are stored."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.codecs.kernel_results import ERROR_COLUMNS, MeasurementMode
from workbench_kernels.codecs.statistics import AMAX, SUM
from workbench_kernels.cpu import reductions
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job, pack_job_header
from workbench_kernels.cpu.qparams import SourceTensor, TileQuantizer
from workbench_kernels.cpu.scale_search import search_ranges
from workbench_kernels.cpu.tile_iteration import VALUES_PER_SEGMENT, iterate_segments, iterate_vectors
from workbench_kernels.cpu.tiling import TilingPlan
from workbench_kernels.lanes.argument_structs import Address, Int64, get_layout, pack_structs
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.values import (
    F32,
    F64,
    I64,
    WIDTH,
    Value,
    constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
)

_MAX_CHUNKS = 64  # fixed, so that sums do not depend on the number of threads
_COMPARED_VALUES_PER_WORK_ITEM = 8 * VALUES_PER_SEGMENT


class Trial(NamedTuple):
    codec: Codec
    plan: TilingPlan
    source: SourceTensor


class _Totals(NamedTuple):
    totals: Address  # float64 [chunk][column]


_ADDRESS_LAYOUT = get_layout(_Totals)


class _JobFlags(NamedTuple):
    ranges_cached: Int64  # the previous job left this tile's ranges in scratch
    prefetches: Int64  # set for the last job, which prefetches the next tile for the first job


class ErrorMeasurement:
    """Prepared jobs that measure `trials`, reusable for any tensor that has the same trials."""

    def __init__(self, trials: Sequence[Trial], dtype: str, mode: MeasurementMode) -> None:
        self._step_count = max(trial.plan.tile_count for trial in trials)
        self._scratch_bytes = max(trial.plan.scratch_bytes for trial in trials)
        # The trial's index, and the job's bytes before and after the source address.
        self._jobs: list[tuple[int, bytes, bytes]] = []
        keys, previous_key = [(trial.plan.packed, trial.codec.rule.statistic) for trial in trials], None
        order = sorted(range(len(trials)), key=keys.__getitem__)
        for index in order:
            codec, plan, source = trials[index]
            kernel = get_kernel_address(
                _measure_errors, codec.variant, dtype, source.candidate_count > 0, mode
            )
            flags = _JobFlags(keys[index] == previous_key and not plan.tiling.per_tensor, index == order[-1])
            prefix = pack_structs(flags) + plan.packed
            suffix = pack_structs(source)[_ADDRESS_LAYOUT.size :] + codec.packed
            header = pack_job_header(
                kernel, plan.tile_count, len(prefix) + len(suffix) + 2 * _ADDRESS_LAYOUT.size
            )
            self._jobs.append((index, header + prefix, suffix))
            previous_key = keys[index]

    def run(self, values: int) -> NDArray[np.float64]:
        """Measure the tensor at address `values`, and return one row of ERROR_COLUMNS per trial."""
        totals = np.zeros((len(self._jobs), min(self._step_count, _MAX_CHUNKS), len(ERROR_COLUMNS)))
        source, start, stride = _ADDRESS_LAYOUT.pack(values), totals.ctypes.data, totals.strides[0]
        jobs = [
            prefix + source + suffix + _ADDRESS_LAYOUT.pack(start + row * stride)
            for row, prefix, suffix in self._jobs
        ]
        launch_jobs(b"".join(jobs), self._step_count, self._scratch_bytes, totals.shape[1])
        return _merge_chunks(totals)


class _CompareArguments(NamedTuple):
    original: Address
    dequantized: Address  # float32
    element_count: Int64
    totals: Address


def compare_tensors(original: int, dtype: str, dequantized: int, element_count: int) -> NDArray[np.float64]:
    """Return those ERROR_COLUMNS that can be computed from a tensor and its dequantized copy."""
    work_item_count = -(-element_count // _COMPARED_VALUES_PER_WORK_ITEM)
    totals = np.zeros((1, min(work_item_count, _MAX_CHUNKS), len(ERROR_COLUMNS)))
    arguments = pack_structs(_CompareArguments(original, dequantized, element_count, totals.ctypes.data))
    launch_jobs(
        pack_job(get_kernel_address(_compare_tensors, dtype), work_item_count, arguments),
        work_item_count,
        chunk_count=totals.shape[1],
    )
    row: NDArray[np.float64] = _merge_chunks(totals)[0]
    return row


def _merge_chunks(totals: NDArray[np.float64]) -> NDArray[np.float64]:
    if totals.shape[1] == 1:
        return totals[:, 0]
    merged: NDArray[np.float64] = totals.sum(axis=1)
    merged[:, 0] = np.bitwise_or.reduce(totals[..., 0].astype(np.int64), axis=1)
    merged[:, 1] = totals[..., 1].max(axis=1)
    return merged


class _ErrorAccumulators:
    """Error sums, with float32 partial accumulators per segment and float64 totals."""

    def __init__(self, mode: MeasurementMode) -> None:
        self._partial_type, self._detailed = F64 if mode.extended_range else F32, mode.detailed
        names = ERROR_COLUMNS[2:3] + ERROR_COLUMNS[4:] * mode.detailed
        self._partials = {name: Variable(self._make_zeros()) for name in names}
        self._totals = {name: Variable(constant(0.0, F64, 4)) for name in names}
        self._max_error = Variable(AMAX.get_initial_value(reductions.get_integer_lane_count()))

    def _make_zeros(self) -> Value:
        return constant(0.0, self._partial_type, WIDTH)

    def add_error(self, error: Value, count: Value | None) -> None:
        error = SUM.mask_tail(error, count)
        max_error = reduce_lanes(AMAX.term(error), AMAX.combine, self._max_error.value.lane_count)
        self._max_error.value = AMAX.combine(self._max_error.value, max_error)
        self._add_squares("squared_error", error)

    def add_values(self, x: Value, y: Value, count: Value | None) -> None:
        self.add_error(y - x, count)
        if self._detailed:
            error = SUM.mask_tail(y - x, count)
            self._add_squares("restored_square", SUM.mask_tail(y, count))
            self._partials["error"].value += reduce_lanes(error.to(self._partial_type), operator.add, WIDTH)
            self.count_lanes("flushed_values", y.equals(0.0) & x.not_equals(0.0), count)

    def _add_squares(self, name: str, values: Value) -> None:
        for part in values.to(self._partial_type).split(WIDTH):
            self._partials[name].value = multiply_add(part, part, self._partials[name].value)

    def count_lanes(self, name: str, mask: Value, count: Value | None) -> None:
        ones = SUM.mask_tail(select(mask, 1.0, 0.0), count)
        self._partials[name].value += reduce_lanes(ones, operator.add, WIDTH).to(self._partial_type)

    def flush_partials(self) -> None:
        for name, partial_sum in self._partials.items():
            self._totals[name].value += reduce_lanes(partial_sum.value, operator.add, 4).to(F64)
            partial_sum.value = self._make_zeros()

    def write_totals(self, task: Task, totals: Address, status: Value, flushed_blocks: Value) -> None:
        row = totals.view(F64) + task.chunk * len(ERROR_COLUMNS)
        row[0] = (row[0].to(I64) | status.to(I64)).to(F64)
        row[1] = maximum(row[1], reduce_lanes(self._max_error.value, AMAX.combine).view(F32).to(F64))
        row[ERROR_COLUMNS.index("flushed_blocks")] += flushed_blocks.to(F64)
        for name, total in self._totals.items():
            row[ERROR_COLUMNS.index(name)] += reduce_lanes(total.value, operator.add)


def _measure_errors(
    task: Task, variant: CodecVariant, dtype: str, search: bool, mode: MeasurementMode
) -> None:
    flags = task.arguments.read(_JobFlags)
    quantizer = TileQuantizer(task, variant, dtype, flags.ranges_cached)
    if search:
        search_ranges(quantizer)
    sums = _ErrorAccumulators(mode)
    quantizer.compute_all_qparams()
    status, flushed_blocks = quantizer.status, quantizer.flushed_blocks
    as_float32 = DenseArray(quantizer.source.values, "f32", quantizer.tile.tensor_element_count)
    for segment in iterate_segments(quantizer.tile):
        for step, scaled, qparams in quantizer.iterate_steps(segment):
            x = quantizer.load(step)
            quantizer.prefetch(step, flags.prefetches)
            if not any(mode):
                sums.add_error(
                    quantizer.codec.compute_error(x, scaled, qparams, step.positions), step.valid_lanes
                )
                continue
            y = quantizer.codec.round_trip(scaled, qparams, step.positions)
            sums.add_values(x, as_float32.saturate(y) if mode.extended_range else y, step.valid_lanes)
            if mode.detailed:
                sums.count_lanes(
                    "clipped_values", quantizer.codec.is_clipped(scaled, qparams), step.valid_lanes
                )
        sums.flush_partials()
    sums.write_totals(task, task.arguments.read(_Totals).totals, status, flushed_blocks)


def _compare_tensors(task: Task, dtype: str) -> None:
    arguments = task.arguments.read(_CompareArguments)
    sums = _ErrorAccumulators(MeasurementMode(detailed=True, extended_range=True))
    original = DenseArray(arguments.original, dtype, arguments.element_count)
    dequantized = DenseArray(arguments.dequantized, "f32", arguments.element_count)
    first = task.work_item * _COMPARED_VALUES_PER_WORK_ITEM
    for start in loop(
        first, minimum(first + _COMPARED_VALUES_PER_WORK_ITEM, arguments.element_count), VALUES_PER_SEGMENT
    ):
        for offset, count in iterate_vectors(minimum(VALUES_PER_SEGMENT, arguments.element_count - start)):
            sums.add_values(
                original.load(start + offset, count), dequantized.load(start + offset, count), count
            )
        sums.flush_partials()
    sums.write_totals(task, arguments.totals, constant(0), constant(0))
