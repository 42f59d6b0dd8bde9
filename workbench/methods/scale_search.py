"""A scale search that weights each column's squared error by the mean square of its input."""

from workbench.methods.base import RoundingProblem, RoundingResult
from workbench.ops.quantize import quantize


def quantize_with_scale_search(problem: RoundingProblem) -> RoundingResult:
    importance = problem.compute_importance()
    quantized = quantize(
        problem.weight, problem.scheme, search=True, importance=importance, shared_amax=problem.shared_amax
    )
    return RoundingResult(quantized)
