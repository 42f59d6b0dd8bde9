"""Storage formats of scales. They are run-time arguments, so changing the format compiles nothing."""

from dataclasses import dataclass, replace

import numpy as np

from workbench_kernels.codecs.elements import EXPONENT_MASK, decode_magnitude
from workbench_kernels.codecs.rounding import SIGN_MASK, extract_sign_bit
from workbench_kernels.lanes.argument_structs import Float32, Int32
from workbench_kernels.lanes.control import select_lazily
from workbench_kernels.lanes.values import F32, I32, Value, call_intrinsic, clamp, maximum, minimum, select

FLOAT32_MAX = float(np.finfo(np.float32).max)
_E8M0_MIN = 2.0**-127  # the value of code 0; e8m0 cannot represent zero
_QUOTIENT_ERROR = 2.0**-22  # relative error of a float32 scale: 448.00003 must not round up to 480


@dataclass(frozen=True)
class ScaleFormat:
    size: Int32  # in bytes
    dropped_bits: Int32  # float32 mantissa bits that the format lacks; 23 for e8m0
    smallest_normal: Float32
    max_value: Float32
    # e8m0 only: exponent = ((float bits + carry) >> 23) - headroom.
    carry: Int32 = 0
    headroom: Int32 = 0

    def with_power_rule(self, carry: int, headroom: int) -> "ScaleFormat":
        return replace(self, carry=carry, headroom=headroom)

    @property
    def is_power_of_two(self) -> Value:
        dropped_bits: Value = self.dropped_bits
        return dropped_bits.equals(23)

    def round(self, value: Value) -> Value:
        """Round a scale to nearest even, or for e8m0 by `carry` and `headroom`. Does not saturate."""

        def round_to_power_of_two() -> Value:
            exponent = clamp((abs(value).view(I32) + self.carry).unsigned_shift(23) - self.headroom, 0, 254)
            return select(abs(value) > _E8M0_MIN, _decode_e8m0(exponent), _E8M0_MIN)

        def round_to_nearest() -> Value:
            bits = value.view(I32)
            dropped_bits = self.dropped_bits
            dropped_mask = (1 << self.dropped_bits) - 1
            normal = (
                (bits + (dropped_mask >> 1) + ((bits >> dropped_bits) & minimum(dropped_bits, 1)))
                & ~dropped_mask
            ).view(F32)
            return select_lazily(self._has_narrow_exponent, lambda: round_subnormals(normal), lambda: normal)

        def round_subnormals(normal: Value) -> Value:
            subnormal = (abs(value) + self._subnormal_anchor) - self._subnormal_anchor
            return select(
                abs(value) < self.smallest_normal, call_intrinsic("copysign", subnormal, value), normal
            )

        return select_lazily(self.is_power_of_two, round_to_power_of_two, round_to_nearest)

    def encode(self, rounded: Value) -> Value:
        def encode_narrow() -> Value:
            magnitude, anchor = abs(rounded), self._subnormal_anchor
            normal = (magnitude.view(I32) - self._rebias) >> self.dropped_bits
            subnormal = (magnitude + anchor).view(I32) - anchor.view(I32)
            sign = extract_sign_bit(rounded).unsigned_shift(self._unused_bits)
            return select(magnitude < self.smallest_normal, subnormal, normal) | sign

        return select_lazily(
            self._has_narrow_exponent,
            encode_narrow,
            lambda: rounded.view(I32).unsigned_shift(self.dropped_bits),
        )

    def decode(self, code: Value) -> Value:
        """Decode stored scales. A code above `max_value`, such as a NaN's, fails `is_in_range`."""

        def decode_narrow() -> Value:
            sign = (code << self._unused_bits) & SIGN_MASK
            fields = (code ^ sign.unsigned_shift(self._unused_bits)) << self.dropped_bits
            return (decode_magnitude(fields, self.smallest_normal).view(I32) | sign).view(F32)

        def decode_wide() -> Value:
            return select_lazily(
                self.is_power_of_two,
                lambda: _decode_e8m0(code),
                lambda: (code << self.dropped_bits).view(F32),
            )

        return select_lazily(self._has_narrow_exponent, decode_narrow, decode_wide)

    def is_in_range(self, value: Value) -> Value:
        max_value: Value = self.max_value
        return abs(value) <= max_value

    @property
    def _unused_bits(self) -> Value:
        size: Value = self.size
        return 32 - 8 * size

    @property
    def _rebias(self) -> Value:
        smallest_normal: Value = self.smallest_normal
        return smallest_normal.view(I32) - (1 << 23)

    @property
    def _has_narrow_exponent(self) -> Value:
        """False for formats with float32's exponent range, whose codes are float32's top bits."""
        return self._rebias > 0

    @property
    def _subnormal_anchor(self) -> Value:
        smallest_normal: Value = self.smallest_normal
        dropped_bits: Value = self.dropped_bits
        return (smallest_normal.view(I32) + (dropped_bits << 23)).view(F32)


@dataclass(frozen=True)
class UpwardScaleFormat(ScaleFormat):
    """Rounds toward +infinity. A smaller scale would saturate amax, which biases stochastic rounding."""

    def round(self, value: Value) -> Value:
        nearest = super().round(value)
        binade = maximum(nearest.view(I32) & EXPONENT_MASK, self.smallest_normal.view(I32)).view(F32)
        spacing = binade * ((self.dropped_bits + (127 - 23)) << 23).view(F32)
        is_below = nearest < value - abs(value) * _QUOTIENT_ERROR
        return select(is_below & ~self.is_power_of_two, nearest + spacing, nearest)


def _decode_e8m0(exponent: Value) -> Value:
    return maximum((exponent << 23).view(F32), _E8M0_MIN)


SCALE_FORMATS = {
    "bf16": ScaleFormat(2, 16, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "f32": ScaleFormat(4, 0, 2.0**-126, FLOAT32_MAX),
    "f16": ScaleFormat(2, 13, 2.0**-14, 65504.0),
    "e4m3": ScaleFormat(1, 20, 2.0**-6, 448.0),
    "e8m0": ScaleFormat(1, 23, 2.0**-126, 2.0**127),
}
