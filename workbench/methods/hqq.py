"""Half-quadratic quantization (HQQ; Badri and Shaji, 2023), which needs no calibration data."""

import torch
from torch.nn import functional

from workbench.methods.base import RoundingProblem, RoundingResult
from workbench.methods.qparams import BlockQParams, transpose_padded
from workbench.ops.cpu.calibration import compute_update_sums
from workbench.ops.quantize import quantize

_ITERATIONS = 20
_PENALTY, _PENALTY_GROWTH = 10.0, 1.01


def quantize_hqq(problem: RoundingProblem) -> RoundingResult:
    """Run HQQ, and keep for each block the iteration with the minimum absolute error.

    HQQ optimizes a real-valued offset. If the scheme stores none, the same iteration optimizes the scale.
    """
    weight = problem.weight
    initial = quantize(weight, problem.scheme, shared_amax=problem.shared_amax)
    qparams, transposed = BlockQParams(initial), transpose_padded(weight)
    optimizes_scales = qparams.codec.rule.shift != "offset"
    current = qparams.scales if optimizes_scales else qparams.shifts
    best, min_error = current.clone(), torch.full_like(current, torch.inf)
    sums = transposed.new_empty(3, qparams.blocks.counts[1], transposed.shape[1])
    for iteration in range(_ITERATIONS):
        compute_update_sums(
            qparams.build_kernel_arguments(transposed),
            qparams.codec,
            sums.data_ptr(),
            _PENALTY * _PENALTY_GROWTH**iteration,
        )
        error, numerator, denominator = _sum_per_block(sums, qparams)
        improved = error < min_error
        if not improved.any():
            break
        best, min_error = torch.where(improved, current, best), torch.where(improved, error, min_error)
        step = numerator / denominator
        updated = qparams.round_to_storage(
            current * (1 + step) if optimizes_scales else current + step, optimizes_scales
        )
        torch.where(updated.isfinite(), updated, current, out=current)
    current.copy_(best)
    # Nested scales are rounded only now, which can increase the error beyond the initial one.
    optimized = qparams.requantize_scales(weight).encode(weight)
    return RoundingResult(min(initial, optimized, key=lambda q: float(weight.dist(q.dequantize(), 1))))


def _sum_per_block(sums: torch.Tensor, qparams: BlockQParams) -> torch.Tensor:
    """Reduce the kernel's sums, which are per row of each block, to one sum per block."""
    row_count, height = qparams.blocks.shape[0], qparams.blocks.block_shape[0]
    row_sums = sums[..., :row_count]
    if height > 1:
        row_sums = (
            functional.pad(row_sums, (0, -row_count % height)).view(*sums.shape[:2], -1, height).sum(-1)
        )
    return row_sums.mT
