"""Element formats: rounding a scaled value to a grid point, and decoding a code."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from workbench_kernels.codecs.rounding import SIGN_MASK, Rounding, extract_sign_bit
from workbench_kernels.lanes import target
from workbench_kernels.lanes.argument_structs import Float32, Int32, LargeTable, SmallTable
from workbench_kernels.lanes.control import prevent_if_conversion, select_lazily
from workbench_kernels.lanes.lookup_tables import look_up
from workbench_kernels.lanes.values import (
    F16,
    F32,
    I16,
    I32,
    Value,
    call_intrinsic,
    clamp,
    constant,
    maximum,
    minimum,
    multiply_add,
    select,
)

EXPONENT_MASK = 0x7F800000
# Floats near 1.5 * 2^23 are 1 apart, so adding it rounds to even and leaves the integer in the low bits.
_MAGIC_BIAS, _MAGIC_BIAS_BITS = 1.5 * 2.0**23, 0x4B400000


class GridPoint(NamedTuple):
    """A rounded value. LLVM eliminates the fields that a kernel does not use."""

    code: Value  # bits above the format's width are undefined
    value: Value
    # For symmetric grids: a cheaper |value|, which may break an exact tie in the other direction.
    magnitude: Value | None = None


@dataclass(frozen=True)
class Element(ABC):
    @abstractmethod
    def round_to_grid(self, value: Value, rounding: Rounding) -> GridPoint:
        """Round a float32 to the grid, saturating at both bounds."""

    @abstractmethod
    def decode(self, code: Value) -> Value: ...


@dataclass(frozen=True)
class Integer(Element):
    """Integers from `low` to `high`, in two's complement."""

    low: Float32
    high: Float32
    sign_bit: Int32  # 0 for unsigned codes

    def round_to_grid(self, value: Value, rounding: Rounding) -> GridPoint:
        return self._round_and_clamp(value, rounding, self.low, self.high)

    def round_with_zero_point(self, zero_point: Value, value: Value, rounding: Rounding) -> GridPoint:
        """Round, then add the zero point to the code. The returned value excludes the zero point."""
        point = self._round_and_clamp(value, rounding, self.low - zero_point, self.high - zero_point)
        return GridPoint(point.code + zero_point.to(I32), point.value)

    def _round_and_clamp(self, value: Value, rounding: Rounding, low: Value, high: Value) -> GridPoint:
        if rounding.mode == "half_up":  # as in ggml: subtract the lowest level, add 0.5, truncate
            value = call_intrinsic("trunc", value + (0.5 - low)) + low
        else:
            value = rounding.apply_mode(value)
        shifted = clamp(value, low, high) + _MAGIC_BIAS
        return GridPoint(shifted.view(I32), shifted - _MAGIC_BIAS)

    def decode(self, code: Value) -> Value:
        bias: Value = self.sign_bit | _MAGIC_BIAS_BITS
        return (code ^ bias).view(F32) - bias.view(F32)


@dataclass(frozen=True)
class Minifloat(Element):
    """A float with sign, exponent and mantissa fields, including subnormals."""

    max_value: Float32
    smallest_normal: Float32
    dropped_bits: Int32  # float32 mantissa bits that the format lacks
    sign_distance: Int32  # bit distance from the code's sign bit to float32's

    @staticmethod
    def from_format(exponent_bits: int, mantissa_bits: int, bias: int, max_value: float) -> "Minifloat":
        return Minifloat(max_value, 2.0 ** (1 - bias), 23 - mantissa_bits, 31 - exponent_bits - mantissa_bits)

    def round_to_grid(self, value: Value, rounding: Rounding) -> GridPoint:
        min_normal_bits, dropped_bits = self.smallest_normal.view(I32), self.dropped_bits
        magnitude = minimum(abs(value), self.max_value)
        binade = maximum(magnitude.view(I32) & EXPONENT_MASK, min_normal_bits)
        step = binade - ((23 - dropped_bits) << 23)
        if rounding.noise is not None:  # abs: a negative sum would round to half steps
            magnitude = abs(multiply_add(rounding.noise, step.view(F32), magnitude))
        elif rounding.mode != "nearest":
            magnitude = rounding.apply_mode(magnitude * ((254 << 23) - step).view(F32)) * step.view(F32)
        # The anchor's ULP is one step of this binade, so the float addition performs the rounding. Its
        # mantissa starts at the binade's first code, so the sum's low bits hold the complete code.
        anchor_offset = (dropped_bits << 23) - (min_normal_bits >> dropped_bits)
        anchor = (binade + binade.unsigned_shift(dropped_bits) + anchor_offset).view(F32)
        total, sign = magnitude + anchor, extract_sign_bit(value)
        code = total.view(I32) | sign.unsigned_shift(self.sign_distance)
        binade_anchor = (binade + (dropped_bits << 23)).view(F32)
        rounded_magnitude = (magnitude + binade_anchor) - binade_anchor if rounding.noise is None else None
        return GridPoint(code, ((total - anchor).view(I32) | sign).view(F32), rounded_magnitude)

    def decode(self, code: Value) -> Value:
        if code.lane_count == 1 or not target.has_float16_conversion():
            return self._decode_fields(code)
        gain: Value = self.smallest_normal * 2.0**14
        fits_float16 = (self._spare_exponent_bits >= 0) & (self.max_value <= gain * 65504.0)
        return select_lazily(
            fits_float16,
            lambda: self.decode_as_float16(code.to(I16)) * gain,
            lambda: prevent_if_conversion(self._decode_fields(code)),
        )

    def decode_as_float16(self, halves: Value, byte: int = 0) -> Value:
        """Decode the codes that start at `byte` of each 16-bit lane with the hardware's float16 conversion.

        This requires at most five exponent bits, and returns value / (smallest_normal * 2^14).
        """
        spare_bits = self._spare_exponent_bits.to(I16)
        aligned: Value = halves << (self.sign_distance - 16 - 8 * byte).to(I16)
        fields: Value = (constant(-1, I16) << (self.dropped_bits - 13).to(I16)) & constant(
            0x7FFF, I16
        ) >> spare_bits
        return (aligned >> spare_bits & (fields | -(1 << 15))).view(F16).to(F32)

    @property
    def _spare_exponent_bits(self) -> Value:
        spare_bits: Value = self.sign_distance - self.dropped_bits - 3
        return spare_bits

    def _decode_fields(self, code: Value) -> Value:
        aligned: Value = code << self.sign_distance
        fields = (aligned & ~SIGN_MASK).unsigned_shift(self.sign_distance - self.dropped_bits)
        magnitude = decode_magnitude(fields, self.smallest_normal)
        return (magnitude.view(I32) | (aligned & SIGN_MASK)).view(F32)


def decode_magnitude(fields: Value, smallest_normal: Value) -> Value:
    """Decode exponent and mantissa fields that are already aligned with float32's."""
    as_normal = (fields + (smallest_normal.view(I32) - (1 << 23))).view(F32)
    # A zero exponent field has no implicit leading 1. This form avoids float32 subnormals, which are slow on
    # Intel.
    return minimum(as_normal + (as_normal - smallest_normal), as_normal)


@dataclass(frozen=True)
class CodeBook(Element):
    """Up to 16 ascending levels. The code is the level's index, and ties round to the lower level."""

    tree_depth: ClassVar[int] = 4
    levels: SmallTable
    # Decision thresholds, as a binary search tree whose depth d starts at index 2^d. They are the midpoints
    # or, for stochastic rounding, the inner levels, because that mode needs the two levels around a value.
    edges: SmallTable
    max_code: Int32

    @staticmethod
    def from_levels(levels: Sequence[float], stochastic: bool = False) -> "CodeBook":
        code_book_class = CodeBook if len(levels) <= 16 else LargeCodeBook
        size, values = 1 << code_book_class.tree_depth, np.asarray(levels, np.float32)
        edges = np.full(size, np.inf, np.float32)
        thresholds = values[1:-1] if stochastic else (values[:-1] + values[1:]) / 2
        edges[1 : 1 + len(thresholds)] = thresholds
        tree = np.concatenate(
            [edges[:1], *(edges[size >> d + 1 :: size >> d] for d in range(code_book_class.tree_depth))]
        )
        return code_book_class(
            np.pad(values, (0, size - len(values)), "edge").tobytes(), tree.tobytes(), len(values) - 1
        )

    def round_to_grid(self, value: Value, rounding: Rounding) -> GridPoint:
        code = constant(0, I32, value.lane_count)
        for depth in range(self.tree_depth):
            is_above = value > look_up(self.edges + (1 << depth), code, 1 << depth)
            code = code + code - is_above.to(I32)
        if rounding.noise is not None:
            low, high = self.decode(code), look_up(self.levels + 1, code, 1 << self.tree_depth)
            rounds_up = (rounding.noise + 0.5) * (high - low) < value - low
            return GridPoint(code - rounds_up.to(I32), select(rounds_up, high, low))
        nearest = self.decode(code)
        if rounding.mode == "nearest":
            return GridPoint(code, nearest)
        neighbor_code = clamp(code + select(value > nearest, constant(1, I32), -1), 0, self.max_code)
        neighbor = self.decode(neighbor_code)
        if rounding.mode == "up":
            use_neighbor = nearest < value
        elif rounding.mode == "zero":
            use_neighbor = (abs(nearest) > abs(value)) & (abs(neighbor) < abs(nearest))
        else:
            use_neighbor = value.equals((nearest + neighbor) * 0.5) & (abs(neighbor) > abs(nearest))
        return GridPoint(select(use_neighbor, neighbor_code, code), select(use_neighbor, neighbor, nearest))

    def decode(self, code: Value) -> Value:
        return look_up(self.levels, code, 1 << self.tree_depth)


@dataclass(frozen=True)
class LargeCodeBook(CodeBook):
    """Up to 256 levels, which do not fit in a register."""

    tree_depth: ClassVar[int] = 8
    levels: LargeTable
    edges: LargeTable
