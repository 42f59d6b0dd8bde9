"""GPTQ (Frantar et al., 2022), with the columns in descending order of importance."""

import torch

from workbench.methods.base import RoundingProblem, RoundingResult
from workbench.methods.moments import CholeskyFactor
from workbench.methods.qparams import BlockQParams, transpose_padded
from workbench.ops.cpu.calibration import solve_gptq
from workbench.ops.memory import empty
from workbench.ops.quantize import quantize
from workbench.ops.tensors import QuantizedTensor


def quantize_gptq(problem: RoundingProblem) -> RoundingResult:
    """Search for the scales first and keep them fixed, so that the column order needs no storage."""
    weight, factor = problem.weight, problem.get_cholesky_factor()
    # The cost of the part of a column's error that later columns cannot compensate for.
    importance = torch.empty_like(weight[0]).index_copy_(0, factor.order, factor.upper.diagonal().square())
    initial = quantize(
        weight, problem.scheme, search=True, importance=importance, shared_amax=problem.shared_amax
    )
    return RoundingResult(round_with_error_feedback(weight, initial, factor), factor.damping)


def round_with_error_feedback(
    weight: torch.Tensor, initial: QuantizedTensor, factor: CholeskyFactor
) -> QuantizedTensor:
    """Return `initial` with the codes that GPTQ selects for its qparams."""
    qparams, transposed = BlockQParams(initial), transpose_padded(weight)
    dequantized = empty(transposed.shape, torch.float32)
    addresses = factor.upper.data_ptr(), factor.order.data_ptr(), dequantized.data_ptr()
    solve_gptq(qparams.build_kernel_arguments(transposed), qparams.codec, *addresses)
    return qparams.encode(dequantized.T[: len(weight)], on_grid=True)
