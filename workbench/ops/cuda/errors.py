"""Quantization error sums on the GPU. Only the reduced rows are copied to the host."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.blocks import Cast
from workbench.ops.cuda.casts import CudaCastLauncher, get_flat_layout, plan_tiling
from workbench.ops.cuda.streams import get_current_stream
from workbench_kernels.codecs.kernel_results import ERROR_COLUMNS, MeasurementMode
from workbench_kernels.cuda import errors
from workbench_kernels.cuda.warp_reductions import count_warps

_MAXIMUM_FIELD_COUNT = 2  # the leading fields are reduced by maximum, and the others by sum


def measure_errors(casts: Sequence[Cast], mode: MeasurementMode) -> NDArray[np.float64]:
    """Measure casts of one tensor, with one launch for those that share a kernel and a tiling."""
    launchers = [cast.launcher for cast in casts if isinstance(cast.launcher, CudaCastLauncher)]
    batches, is_full = defaultdict(list), any(mode)
    for index, launcher in enumerate(launchers):
        plan = launcher.plan_tiling()
        batches[plan.tile_grid, plan.layout, launcher.codec.variant].append(index)
    values, fields = launchers[0].values, errors.FULL_FIELDS if is_full else errors.BRIEF_FIELDS
    order = [index for indices in batches.values() for index in indices]
    jobs = [
        errors.pack_job(launcher.codec, launcher.plan_tiling(), launcher.source)
        for launcher in map(launchers.__getitem__, order)
    ]
    job_buffer = torch.frombuffer(bytearray(b"".join(jobs)), dtype=torch.uint8).to(values.device)
    job_index, results = 0, []
    for indices in batches.values():
        first = launchers[indices[0]]
        plan, job_address = first.plan_tiling(), job_buffer.data_ptr() + sum(map(len, jobs[:job_index]))
        partials = values.new_empty((len(indices), count_warps(plan), len(fields)), dtype=torch.float32)
        errors.measure_errors(
            get_current_stream(values),
            plan,
            first.codec.variant,
            values.data_ptr(),
            KERNEL_DTYPES[values.dtype],
            (job_address, len(jobs[job_index]), len(indices)),
            (partials.data_ptr(), partials[0].nbytes),
            is_full,
        )
        results.append(_reduce_partials(partials, fields))
        job_index += len(indices)
    return torch.cat(results).cpu().numpy()[np.argsort(order)]


def compare_tensors(original: torch.Tensor, dequantized: torch.Tensor) -> NDArray[np.float64]:
    plan = plan_tiling(get_flat_layout(original), 8, original, dequantized)
    partials = dequantized.new_empty((1, count_warps(plan), len(errors.FULL_FIELDS)))
    stream, dtype = get_current_stream(partials), KERNEL_DTYPES[original.dtype]
    errors.compare_tensors(
        stream, plan, original.data_ptr(), dtype, dequantized.data_ptr(), partials.data_ptr()
    )
    return _reduce_partials(partials, errors.FULL_FIELDS)[0].cpu().numpy()


def _reduce_partials(partials: torch.Tensor, fields: Sequence[str]) -> torch.Tensor:
    """Reduce [cast][warp][field] to [cast][column of ERROR_COLUMNS]."""
    sums = partials.sum(1, dtype=torch.float64)
    maxima = partials[..., :_MAXIMUM_FIELD_COUNT].amax(1).double()

    def compute_column(name: str) -> torch.Tensor:
        if name not in fields:
            return torch.zeros_like(sums[:, 0])
        index = fields.index(name)
        if index < _MAXIMUM_FIELD_COUNT:
            return maxima[:, index]
        if fields.count(name) == 1:
            return sums[:, index] / (errors.ERROR_GAIN if name == "error" else 1)
        # A sum of squares is accumulated at three gains. Take the highest gain that did not overflow.
        amplified, unscaled, attenuated = (
            sums[:, index + offset] / gain**2 for offset, gain in enumerate(errors.SQUARE_GAINS)
        )
        return amplified.where(amplified.isfinite(), unscaled.where(unscaled.isfinite(), attenuated))

    return torch.stack([compute_column(name) for name in ERROR_COLUMNS], 1)
