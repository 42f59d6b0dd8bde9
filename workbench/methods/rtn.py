"""Round to nearest (RTN): the scheme's own scales and rounding mode, with no calibration."""

from workbench.methods.base import RoundingProblem, RoundingResult
from workbench.ops.quantize import quantize


def quantize_rtn(problem: RoundingProblem) -> RoundingResult:
    return RoundingResult(quantize(problem.weight, problem.scheme, shared_amax=problem.shared_amax))
