"""The codec: an element format, a scale rule, a scale format and a rounding mode."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from workbench_kernels.codecs.elements import Element, GridPoint, Integer
from workbench_kernels.codecs.rounding import Rounding, generate_uniform_noise
from workbench_kernels.codecs.rules import QParams, ScaleRule
from workbench_kernels.codecs.scales import ScaleFormat, UpwardScaleFormat
from workbench_kernels.codecs.statistics import AMAX
from workbench_kernels.lanes.argument_structs import ArgumentReader, Float32, Int32, pack_structs
from workbench_kernels.lanes.values import F32, I32, Value, call_intrinsic, select


class Grid(NamedTuple):
    """Properties of the quantization grid that every element format has."""

    bits: Int32
    smallest_level: Float32  # the smallest nonzero magnitude
    lower_clip_threshold: Float32  # half a step beyond the outermost levels
    upper_clip_threshold: Float32
    magnitude_mask: Int32  # a code is valid if code & magnitude_mask <= largest_code
    largest_code: Int32
    noise_key: Int32 = 0
    high_nibble_first: Int32 = 0

    def compute_output_bound(self, max_stored: Value, tensor_scale: Value) -> Value:
        """Return a bound on dequantized magnitudes, given the largest stored scale or offset."""
        level_range: Value = abs(self.lower_clip_threshold) + abs(self.upper_clip_threshold)
        return max_stored * (abs(tensor_scale) * level_range + 1.0)


class CodecVariant(NamedTuple):
    """The part of a codec that is fixed at compile time."""

    element: type[Element]
    rule: type[ScaleRule]
    rounding: str
    has_wide_codes: bool  # codes of more than eight bits


@dataclass(frozen=True)
class Codec:
    element: Element
    rule: ScaleRule
    scale_format: ScaleFormat
    grid: Grid
    rounding: str = "nearest"

    @cached_property
    def variant(self) -> CodecVariant:
        return CodecVariant(type(self.element), type(self.rule), self.rounding, self.grid.bits > 8)

    @cached_property
    def packed(self) -> bytes:
        return pack_structs(self.grid, self.scale_format, self.element, self.rule)

    @staticmethod
    def read(arguments: ArgumentReader, variant: CodecVariant) -> "Codec":
        grid = arguments.read(Grid)
        scale_format = arguments.read(
            UpwardScaleFormat if variant.rounding in ("stochastic", "up") else ScaleFormat
        )
        element, rule = arguments.read(variant.element), arguments.read(variant.rule)
        return Codec(element, rule, scale_format, grid, variant.rounding)

    def round_to_grid(self, scaled: Value, qparams: QParams, position: Value) -> GridPoint:
        """Quantize the output of `rule.normalize`. The result's value is the level minus any zero point."""
        noise = (
            generate_uniform_noise(position, self.grid.noise_key) if self.rounding == "stochastic" else None
        )
        rounding = Rounding(self.rounding, noise)
        if self.rule.shift == "zero_point":
            assert isinstance(self.element, Integer)
            assert qparams.shift is not None
            return self.element.round_with_zero_point(qparams.shift, scaled, rounding)
        return self.element.round_to_grid(scaled, rounding)

    def round_trip(self, scaled: Value, qparams: QParams, position: Value) -> Value:
        level = self.round_to_grid(scaled, qparams, position).value
        return dequantize_level(
            "offset" if self.rule.shift == "offset" else None, level, qparams.scale, qparams.shift
        )

    def compute_error(self, x: Value, scaled: Value, qparams: QParams, position: Value) -> Value:
        """Return the round-trip error of `x`, up to its sign."""
        magnitude = self.round_to_grid(scaled, qparams, position).magnitude
        if magnitude is None or qparams.shift is not None:
            return self.round_trip(scaled, qparams, position) - x
        return magnitude * qparams.scale - abs(x)

    def can_store(self, qparams: QParams) -> Value:
        is_in_range = self.scale_format.is_in_range
        if self.rule.shift == "offset" and qparams.shift is not None:
            return is_in_range(qparams.scale) & is_in_range(qparams.shift)
        return is_in_range(qparams.scale)

    def get_scaled_amax(self, qparams: QParams, amax: Value) -> Value:
        """Return the bits of `amax`, or zero if a nonzero offset represents the block at any scale."""
        if self.rule.shift == "offset" and qparams.shift is not None:
            return select(qparams.shift.equals(0.0), amax, 0)
        return amax

    def flushes_to_zero(self, qparams: QParams, scaled_amax: Value, tensor_scale: Value) -> Value:
        """Return 1 for a nonzero block that dequantizes to all zeros, and 0 otherwise."""
        scale_bits = AMAX.term(qparams.scale)
        half_step = scale_bits.view(F32) * (tensor_scale * self.grid.smallest_level * 0.5)
        is_flushed = select(scale_bits.equals(0), scaled_amax, half_step.view(I32)) >= scaled_amax
        return select(is_flushed, call_intrinsic("umin", scaled_amax, 1), 0)

    def is_clipped(self, scaled: Value, qparams: QParams) -> Value:
        if self.rule.shift == "zero_point":
            assert qparams.shift is not None
            scaled = scaled + qparams.shift
        is_outside: Value = (scaled < self.grid.lower_clip_threshold) | (
            scaled > self.grid.upper_clip_threshold
        )
        return is_outside


def dequantize_level(shift_kind: str | None, level: Value, scale: Value, shift: Value | None) -> Value:
    """Apply the scale and any zero point or offset to an element's level."""
    if shift is None or shift_kind is None:
        return level * scale
    return (level - shift) * scale if shift_kind == "zero_point" else level * scale + shift
