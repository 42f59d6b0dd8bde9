"""Block statistics for the scale rules, defined as reductions over a block's values."""

import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from workbench_kernels.codecs.rounding import SIGN_MASK
from workbench_kernels.codecs.scales import FLOAT32_MAX
from workbench_kernels.lanes.values import (
    F32,
    I16,
    I32,
    WIDTH,
    ElementType,
    Value,
    call_intrinsic,
    constant,
    mask_first_lanes,
    select,
)

Combine = Callable[[Value, Value], Value]


class Reduction(NamedTuple):
    """Maps each value with `term`, and folds the terms with `combine`, starting from `identity`."""

    term: Callable[[Value], Value]
    combine: Combine
    identity: int
    element_type: ElementType = I32

    def get_initial_value(self, lane_count: int = WIDTH) -> Value:
        return constant(self.identity, self.element_type, lane_count)

    def mask_tail(self, term: Value, count: Value | None) -> Value:
        return term if count is None else select(mask_first_lanes(count), term, self.get_initial_value())

    def to_bfloat16_reduction(self) -> "Reduction":
        """Return this integer reduction for raw bfloat16, which doubles the lanes per instruction."""

        def compute_term(halves: Value) -> Value:
            return (halves & 0x7FFF) if self is AMAX else halves

        return Reduction(compute_term, self.combine, self.identity >> 16, I16)

    def widen_result(self, total: Value) -> Value:
        if self.element_type != I16:
            return total
        return self.combine(total.view(I32) << 16, total.view(I32) & -(1 << 16))


def _view_as_int32(x: Value) -> Value:
    return x.view(I32)


# Comparing float bits as integers is as fast as a float comparison, and propagates NaN.
AMAX = Reduction(lambda x: _view_as_int32(x) & ~SIGN_MASK, partial(call_intrinsic, "smax"), 0)
# The result's sign bit is set if no value is positive.
MAX_POSITIVE = Reduction(_view_as_int32, partial(call_intrinsic, "smax"), SIGN_MASK)
# The result's sign bit is clear if no value is negative.
MIN_NEGATIVE = Reduction(_view_as_int32, partial(call_intrinsic, "umax"), 0)
# Valid only if all values have the same sign.
MIN_MAGNITUDE = Reduction(_view_as_int32, partial(call_intrinsic, "umin"), -1)
MAGNITUDE_SUM = Reduction(abs, operator.add, 0, F32)
SUM = Reduction(lambda x: x, operator.add, 0, F32)

_RANGE = [MIN_NEGATIVE, MAX_POSITIVE]
REDUCTIONS = {
    "peak": [AMAX],  # high is amax
    "signed_peak": _RANGE,  # high is the first value of largest magnitude
    "range": _RANGE,  # the minimum and maximum, extended to include zero
    "extremes": [*_RANGE, MIN_MAGNITUDE],  # the minimum and maximum
    "mean": [AMAX, MAGNITUDE_SUM],  # high is the mean magnitude; low is -amax
}


def compute_range(statistic: str, totals: list[Value]) -> tuple[Value, Value]:
    """Return (low, high) from the statistic's reductions. A NaN or infinity propagates to one of them."""
    if statistic in ("peak", "mean"):
        return -totals[0].view(F32), totals[-1].view(F32)
    negative, positive = totals[0].view(I32), totals[1].view(I32)
    fallback = totals[2].view(I32) if statistic == "extremes" else 0
    return select(negative < 0, negative, fallback).view(F32), select(positive < 0, fallback, positive).view(
        F32
    )


def is_finite(low: Value, high: Value) -> Value:
    return (abs(low) <= FLOAT32_MAX) & (abs(high) <= FLOAT32_MAX)


def compute_amax_bits(statistic: str, low: Value, high: Value) -> Value:
    """Return the bit pattern of a block's amax."""
    # Here low is -amax. High is redundant or, for "mean", a sum that can overflow on finite input.
    if statistic in ("peak", "mean"):
        return AMAX.term(low)
    return AMAX.combine(AMAX.term(low), AMAX.term(high))
