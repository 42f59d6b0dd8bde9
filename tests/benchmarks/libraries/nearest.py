"""The workbench's round-to-nearest cast, as the baseline for stochastic rounding."""

from tests.benchmarks.libraries.ours import build_cast_cases
from tests.benchmarks.workloads import StochasticCast

CASES = {StochasticCast: build_cast_cases}
