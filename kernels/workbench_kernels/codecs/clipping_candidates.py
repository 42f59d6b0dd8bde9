"""Clipping candidates for the scale search. Each costs one pass, and the first is the identity."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from workbench_kernels.codecs.rules import GgmlSubBlock, ScaleRule, SignedAbsMax
from workbench_kernels.lanes.values import F32, Value, constant

FactorPairs = list[tuple[float, float]]  # multipliers for the low and high bound of a range


def _build_symmetric_pairs(*factors: float) -> FactorPairs:
    return [(factor, factor) for factor in factors]


_SHRINK_FACTORS = _build_symmetric_pairs(
    1, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7, 0.64, 0.57, 0.5, 0.42, 0.34, 0.26, 0.18, 0.1
)
_EXPAND_FACTORS = _build_symmetric_pairs(1.04, 1.09, 1.15, 1.22, 1.3, 1.4, 1.5, 1.65, 1.8, 2)
_ENDPOINT_FACTORS = (1.06, 1, 0.94, 0.88)
_ENDPOINT_DIRECTIONS = ((-1, 0), (1, 0), (0, -1), (0, 1))

# Each is (coarse, fine). Coarse candidates scale the block's own range, and fine ones the best range so far.
_SYMMETRIC_CANDIDATES = (
    _SHRINK_FACTORS + _EXPAND_FACTORS,
    _build_symmetric_pairs(0.98, 1.02, 0.99, 1.01, 0.995, 1.005),
)
_ASYMMETRIC_CANDIDATES = (
    _SHRINK_FACTORS + [(low, high) for low in _ENDPOINT_FACTORS for high in _ENDPOINT_FACTORS if low != high],
    [(1 + step * low, 1 + step * high) for step in (0.1, 0.03, 0.015) for low, high in _ENDPOINT_DIRECTIONS],
)
# IQ4_NL and Q4_K always search, with 4-bit codes in blocks of 32, where a few candidates are nearly as
# accurate. These were selected greedily on real weights. A negative factor mirrors IQ4_NL's asymmetric grid.
_REDUCED_CANDIDATES: dict[type[ScaleRule], tuple[FactorPairs, FactorPairs]] = {
    SignedAbsMax: (_build_symmetric_pairs(1, 0.95, 0.9, -1.1, 1.05), []),
    GgmlSubBlock: (
        [
            *((1, 1), (0.94, 1.02), (1.02, 0.96), (0.96, 0.98), (0.98, 1.1), (0.98, 0.96)),
            *((0.98, 1.02), (1.02, 0.94), (1.1, 1), (0.94, 1), (1.02, 0.98)),
        ],
        [(0.98, 0.99), (1.01, 1), (1.01, 1.02), (0.99, 0.99), (1, 0.99)],
    ),
}


@cache
def build_clipping_candidates(rule: type[ScaleRule], weighted: bool) -> NDArray[np.float32]:
    """Return rows of (low factor, high factor, 1 if they apply to the best range so far and else 0)."""
    coarse, fine = _SYMMETRIC_CANDIDATES if rule.shift is None else _ASYMMETRIC_CANDIDATES
    if rule in _REDUCED_CANDIDATES:
        reduced_coarse, reduced_fine = _REDUCED_CANDIDATES[rule]
        # Importance weights can favor clipping a large value, which only the full lists try.
        coarse, fine = reduced_coarse + coarse * weighted, fine * weighted + reduced_fine
    return np.array([(*factors, 0) for factors in coarse] + [(*factors, 1) for factors in fine], np.float32)


def scale_range(
    rule: ScaleRule, low: Value, high: Value, low_factor: Value, high_factor: Value
) -> tuple[Value, Value]:
    center = low * 0.5 + high * 0.5 if rule.shift == "offset" else constant(0.0, F32)
    return low + (low - center) * (low_factor - 1.0), high + (high - center) * (high_factor - 1.0)
