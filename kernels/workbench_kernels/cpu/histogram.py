"""A histogram of codes, weighted by their contribution to a tensor's squared error."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.qparams import SourceTensor, TileQuantizer
from workbench_kernels.cpu.tile_iteration import VALUES_PER_STEP, iterate_segments
from workbench_kernels.cpu.tiling import TilingPlan
from workbench_kernels.lanes.argument_structs import Address, pack_structs
from workbench_kernels.lanes.control import loop
from workbench_kernels.lanes.memory import allocate_stack_array
from workbench_kernels.lanes.values import F64, I32, I64

_MAX_CHUNKS = 16


class _Results(NamedTuple):
    weights: Address  # float64 [chunk][code]


def compute_code_weights(
    codec: Codec, plan: TilingPlan, source: SourceTensor, dtype: str
) -> NDArray[np.float64]:
    """Return, for each code, the sum of the squared scales of the values that round to it."""
    weights = np.zeros((min(plan.tile_count, _MAX_CHUNKS), 1 << codec.grid.bits))
    arguments = (
        plan.packed + pack_structs(source) + codec.packed + pack_structs(_Results(weights.ctypes.data))
    )
    kernel = get_kernel_address(_accumulate_code_weights, codec.variant, dtype)
    launch_jobs(
        pack_job(kernel, plan.tile_count, arguments), plan.tile_count, plan.scratch_bytes, len(weights)
    )
    totals: NDArray[np.float64] = weights.sum(axis=0)
    return totals


def _accumulate_code_weights(task: Task, variant: CodecVariant, dtype: str) -> None:
    quantizer = TileQuantizer(task, variant, dtype)
    bin_count = 1 << quantizer.codec.grid.bits
    weights = task.arguments.read(_Results).weights.view(F64) + task.chunk * bin_count.to(I64)
    quantizer.compute_all_qparams()
    codes, squares = allocate_stack_array(I32, VALUES_PER_STEP), allocate_stack_array(F64, VALUES_PER_STEP)
    for segment in iterate_segments(quantizer.tile):
        for step, scaled, qparams in quantizer.iterate_steps(segment, round_trip=False):
            quantizer.prefetch(step)
            codes.store(
                0, quantizer.codec.round_to_grid(scaled, qparams, step.positions).code & bin_count - 1
            )
            squares.store(0, qparams.scale.to(F64) * qparams.scale.to(F64))
            for lane in range(step.lane_count) if step.valid_lanes is None else loop(0, step.valid_lanes):
                weights[codes[lane]] += squares[lane]
