"""Statistics of a whole tensor, in one pass."""

import math
from typing import NamedTuple

import numpy as np

from workbench_kernels.codecs.kernel_results import TensorStatistics
from workbench_kernels.codecs.statistics import REDUCTIONS, compute_range, is_finite
from workbench_kernels.cpu import reductions
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import Variable
from workbench_kernels.lanes.values import F64, Value, constant, minimum, multiply_add, reduce_lanes, select

_VALUES_PER_WORK_ITEM = 1 << 16


class _Arguments(NamedTuple):
    values: Address
    element_count: Int64
    totals: Address  # float64 [work item][field of TensorStatistics], with sums in place of means


def compute_statistics(values: int, dtype: str, element_count: int, means: bool = True) -> TensorStatistics:
    """Return the statistics of a nonempty tensor. If `means` is false, the means are skipped and are 0."""
    work_item_count = -(-element_count // _VALUES_PER_WORK_ITEM)
    totals = np.empty((work_item_count, len(TensorStatistics._fields)))
    arguments = pack_structs(_Arguments(values, element_count, totals.ctypes.data))
    launch_jobs(
        pack_job(get_kernel_address(_compute_statistics, dtype, means), work_item_count, arguments),
        work_item_count,
    )
    magnitude, square = totals[:, 2:].sum(axis=0).tolist()
    return TensorStatistics(
        float(totals[:, 0].min()),
        float(totals[:, 1].max()),
        magnitude / element_count,
        square / element_count,
    )


def _compute_statistics(task: Task, dtype: str, means: bool) -> None:
    arguments = task.arguments.read(_Arguments)
    values = DenseArray(arguments.values, dtype, arguments.element_count)
    first = task.work_item * _VALUES_PER_WORK_ITEM
    lane_count = reductions.get_integer_lane_count()
    extremes = [
        (reduction, Variable(reduction.get_initial_value(lane_count))) for reduction in REDUCTIONS["extremes"]
    ]
    magnitude, square = (Variable(constant(0.0, F64, 8)) for _ in range(2))
    for offset, count in iterate_vectors(minimum(_VALUES_PER_WORK_ITEM, arguments.element_count - first)):
        x = values.load(first + offset, count)
        values.start.prefetch(first + offset + reductions.PREFETCH_VALUES, level=2)
        for reduction, total in extremes:
            term = reduce_lanes(reduction.mask_tail(reduction.term(x), count), reduction.combine, lane_count)
            total.value = reduction.combine(total.value, term)
        if means:
            first_half, second_half = abs(x).to(F64).split(8)
            magnitude.value += first_half + second_half
            square.value += multiply_add(first_half, first_half, second_half * second_half)
    low, high = compute_range(
        "extremes", [reduce_lanes(total.value, reduction.combine) for reduction, total in extremes]
    )
    sums = [reduce_lanes(total.value, Value.__add__) for total in (magnitude, square)]
    row = arguments.totals.view(F64) + task.work_item * len(TensorStatistics._fields)
    for field, value in enumerate([select(is_finite(low, high), low, math.nan), high, *sums]):
        row[field] = value.to(F64)
