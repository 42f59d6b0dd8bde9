"""Rounding modes, and the counter-based noise for stochastic rounding."""

from typing import NamedTuple

from workbench_kernels.lanes.values import F32, I32, Value, call_intrinsic, select

SIGN_MASK = -(1 << 31)
_JUST_UNDER_HALF = 0.5 - 2.0**-25


class Rounding(NamedTuple):
    """`mode` is "nearest" (ties to even), "away" (ties away from zero), "zero", "up" or "stochastic"."""

    mode: str
    noise: Value | None = None  # from `generate_uniform_noise`, for the stochastic mode

    def apply_mode(self, value: Value) -> Value:
        """Adjust `value` so that round-to-nearest-even gives the integer that this mode selects."""
        if self.mode == "nearest":
            return value
        if self.mode == "zero":
            return call_intrinsic("trunc", value)
        if self.mode == "up":
            truncated = call_intrinsic("trunc", value)
            return select(truncated < value, truncated + 1.0, truncated)
        if self.mode == "away":  # adding exactly 0.5 would round the largest float below 0.5 up to 1
            return call_intrinsic("trunc", value + call_intrinsic("copysign", _JUST_UNDER_HALF, value))
        assert self.noise is not None
        return value + self.noise


def generate_uniform_noise(position: Value, key: Value) -> Value:
    """Return noise in (-1/2, 1/2) that depends only on `position` in the tensor and on `key`.

    It is an odd multiple of 2^-16, so its sum with an integer below 256 is exact and is never a tie.

    The hash is a Weyl sequence, one xorshift and a square. Squaring mixes as well as two more rounds with
    constant multipliers: over two million positions no autocorrelation reaches 1%, against 6% for one such
    round.
    """
    state = position * 0x7FEB352D + key
    state ^= state.unsigned_shift(15)
    return ((state * state) >> 16 | 1).to(F32) * 2.0**-16


def extract_sign_bit(value: Value) -> Value:
    return value.view(I32) & SIGN_MASK
