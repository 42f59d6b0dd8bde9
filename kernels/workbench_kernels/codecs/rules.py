"""Scale rules, which compute a block's quantization parameters (qparams) from its range.

Each library's convention is one class. x / s and x * (1 / s) round differently, so each rule keeps the form
that its upstream implementation uses.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from workbench_kernels.codecs.elements import EXPONENT_MASK
from workbench_kernels.codecs.scales import FLOAT32_MAX, ScaleFormat
from workbench_kernels.lanes.argument_structs import Float32, Int32
from workbench_kernels.lanes.control import Variable, if_then
from workbench_kernels.lanes.values import (
    F32,
    F64,
    I32,
    Value,
    any_lane,
    call_intrinsic,
    clamp,
    maximum,
    minimum,
    select,
)


class BlockStatistics(NamedTuple):
    """The per-block inputs of a scale rule."""

    low: Value
    high: Value
    external_scale: Value  # supplied by the caller, for rules with `uses_external_scales`
    external_shift: Value
    tensor_scale: Value  # the second level, which multiplies every stored scale


class QParams(NamedTuple):
    """A block's quantization parameters.

    Quantization rounds (x - origin) / factor or (x - origin) * factor, as the rule's `divides` selects.
    Dequantization computes level * scale + offset, or (level - zero_point) * scale.
    """

    factor: Value
    scale: Value  # as stored, without the tensor scale
    origin: Value | None = None
    shift: Value | None = None  # as stored: the offset or the zero point


@dataclass(frozen=True)
class ScaleRule(ABC):
    statistic: ClassVar[str] = "peak"
    shift: ClassVar[str | None] = None  # "zero_point" or "offset"
    divides: ClassVar[bool] = False
    uses_external_scales: ClassVar[bool] = False

    @abstractmethod
    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams: ...

    def normalize(self, x: Value, qparams: QParams) -> Value:
        centered = x if qparams.origin is None else x - qparams.origin
        return centered / qparams.factor if self.divides else centered * qparams.factor


def _to_safe_divisor(scale: Value) -> Value:
    """Replace a zero scale by infinity, so that every value divides to zero."""
    return select(scale.equals(0.0), math.inf, scale)


def _compute_safe_reciprocal(scale: Value) -> Value:
    inverse = 1.0 / scale
    return select(abs(inverse) <= FLOAT32_MAX, inverse, 0.0)


@dataclass(frozen=True)
class AbsMax(ScaleRule):
    """Maps amax to `span`, and selects codes with the rounded scale. OCP MX formats use it too."""

    divides = True
    span: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        scale = scale_format.round(block.high / self.span)
        return QParams(_to_safe_divisor(scale * block.tensor_scale), scale)


@dataclass(frozen=True)
class SignedAbsMax(AbsMax):
    """Maps the signed value of largest magnitude to `span`, to use the longer side of the grid."""

    statistic = "signed_peak"


@dataclass(frozen=True)
class ZeroPoint(ScaleRule):
    """Divides the range, extended to include zero, into `steps` steps. Zero is exactly representable."""

    statistic, shift, divides = "range", "zero_point", True
    steps: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        # Halving first keeps the widest float32 ranges finite.
        scale = scale_format.round((block.high * 0.5 - block.low * 0.5) / (self.steps * 0.5))
        divisor = _to_safe_divisor(scale)
        return QParams(
            divisor, scale, shift=clamp(call_intrinsic("rint", -block.low / divisor), 0.0, self.steps)
        )


@dataclass(frozen=True)
class UnclippedZeroPoint(ZeroPoint):
    """Recomputes the scale after rounding the zero point, so that the levels cover both extremes."""

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        zero_point = super().compute_qparams(block, scale_format).shift
        assert zero_point is not None
        zero_point = select(block.low < 0.0, maximum(zero_point, 1.0), zero_point)
        zero_point = select(block.high > 0.0, minimum(zero_point, self.steps - 1.0), zero_point)
        below, above = maximum(zero_point, 1.0), maximum(self.steps - zero_point, 1.0)
        scale = scale_format.round(maximum(abs(block.low) / below, abs(block.high) / above))
        return QParams(_to_safe_divisor(scale), scale, shift=zero_point)


@dataclass(frozen=True)
class TwoLevel(ScaleRule):
    """NVFP4: block scales are relative to the tensor scale, and never subnormal."""

    span: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        scale = scale_format.round(
            maximum((block.high / self.span) / block.tensor_scale, scale_format.smallest_normal)
        )
        return QParams((1.0 / block.tensor_scale) / scale, scale)


@dataclass(frozen=True)
class BitsAndBytes(ScaleRule):
    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        scale = scale_format.round(block.high)
        return QParams(1.0 / maximum(scale, 1e-38), scale)


@dataclass(frozen=True)
class BitsAndBytesTail(ScaleRule):
    """The rule for bitsandbytes' partial last block, which divides and stores the clamped amax."""

    divides = True

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        scale = maximum(block.high, 1e-38)
        return QParams(scale, scale)


@dataclass(frozen=True)
class DoubleQuantized(ScaleRule):
    """Selects codes with the exact amax, and dequantizes with the quantized amax."""

    uses_external_scales = True

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return QParams(1.0 / maximum(block.external_shift, 1e-38), block.external_scale)


@dataclass(frozen=True)
class TileKernels(ScaleRule):
    span: Float32
    min_amax: Float32
    rounds_up: Int32 = 0  # round up to a power of two, although the scale is stored as float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        amax = maximum(block.high, self.min_amax)
        exact_scale, rounds_up = amax / self.span, self.rounds_up.not_equals(0)
        power = ((exact_scale.view(I32) + ((1 << 23) - 1)) & EXPONENT_MASK).view(F32)
        scale = scale_format.round(select(rounds_up, power, exact_scale))
        is_power = scale_format.is_power_of_two | rounds_up
        return QParams(select(is_power, 1.0, self.span) / select(is_power, scale, amax), scale)


@dataclass(frozen=True)
class TileKernelsE5m6(TileKernels):
    """Reproduces upstream's rounding on float32's low 17 bits, which is incorrect for e5m6 subnormals."""

    def normalize(self, x: Value, qparams: QParams) -> Value:
        scaled = x * qparams.factor
        result, is_subnormal = Variable(scaled), abs(scaled) < 2.0**-14
        with if_then(any_lane(is_subnormal)):
            steps = minimum(abs(scaled) * 2.0**20, 64.0).to(I32)
            carry = ((scaled.view(I32) & 0x1FFFF) + (steps & 1) + 0xFFFF) >> 17
            rounded = call_intrinsic("copysign", (steps + carry).to(F32) * 2.0**-20, scaled)
            result.value = select(is_subnormal, rounded, scaled)
        return result.value


@dataclass(frozen=True)
class Ggml(ScaleRule):
    """Selects codes with the exact scale, and dequantizes with the rounded scale."""

    span: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        exact_scale = block.high / self.span
        return QParams(_compute_safe_reciprocal(exact_scale), scale_format.round(exact_scale))


@dataclass(frozen=True)
class GgmlSigned(Ggml):
    statistic = "signed_peak"


@dataclass(frozen=True)
class GgmlMinimum(ScaleRule):
    statistic, shift = "extremes", "offset"
    steps: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        exact_scale = (block.high - block.low) / self.steps
        return QParams(
            _compute_safe_reciprocal(exact_scale),
            scale_format.round(exact_scale),
            block.low,
            scale_format.round(block.low),
        )


@dataclass(frozen=True)
class GgmlSubBlock(GgmlMinimum):
    """The first level of a K-quant, whose offsets cannot be positive."""

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return super().compute_qparams(block._replace(low=minimum(block.low, 0.0)), scale_format)


@dataclass(frozen=True)
class UnclippedMinimum(GgmlMinimum):
    """For scales that round up: rounds the offset down, and selects codes with the rounded qparams."""

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        offset = -scale_format.round(-block.low)
        scale = scale_format.round(maximum(block.high - offset, 0.0) / self.steps)
        return QParams(_compute_safe_reciprocal(scale), scale, offset, offset)


@dataclass(frozen=True)
class MeanMagnitude(ScaleRule):
    """BitNet: the scale is the mean magnitude."""

    statistic = "mean"
    min_mean: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        factor = 1.0 / maximum(block.high, self.min_mean)
        return QParams(minimum(factor, FLOAT32_MAX), scale_format.round(1.0 / factor))


@dataclass(frozen=True)
class DeepSpeed(ScaleRule):
    """Divides the range into `levels` steps, so the maximum saturates. `DeepSpeedFake` pads the range."""

    levels: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        factor = self._compute_factor(block.high)
        return QParams(factor, scale_format.round(1.0 / factor))

    def _compute_factor(self, half_range: Value) -> Value:
        return select(half_range > 0.0, minimum((self.levels * 0.5) / half_range, FLOAT32_MAX), 1.0)


@dataclass(frozen=True)
class DeepSpeedCentered(DeepSpeed):
    statistic, shift = "extremes", "offset"

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        high, low = block.high * 0.5, block.low * 0.5
        factor, center = self._compute_factor(high - low), scale_format.round(high + low)
        return QParams(factor, scale_format.round(1.0 / factor), center, center)


_DEEPSPEED_PADDING = 1e-5  # float64 upstream, so the sum and the division are float64 too


@dataclass(frozen=True)
class DeepSpeedFake(ScaleRule):
    levels: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        factor = (self.levels.to(F64) / (block.high.to(F64) * 2.0 + _DEEPSPEED_PADDING)).to(F32)
        return QParams(factor, 1.0 / factor)


@dataclass(frozen=True)
class DeepSpeedFakeMinimum(ScaleRule):
    statistic, shift = "extremes", "offset"
    levels: Float32

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        step = (((block.high - block.low).to(F64) + _DEEPSPEED_PADDING) / self.levels.to(F64)).to(F32)
        return QParams(1.0 / step, step, block.low, block.low)


@dataclass(frozen=True)
class ExternalScale(ScaleRule):
    """Multiplies by the reciprocal of the caller's scale."""

    uses_external_scales = True

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return QParams(_compute_safe_reciprocal(block.external_scale), block.external_scale)


@dataclass(frozen=True)
class ExternalScaleAndOffset(ExternalScale):
    shift = "offset"

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return (
            super()
            .compute_qparams(block, scale_format)
            ._replace(origin=block.external_shift, shift=block.external_shift)
        )


@dataclass(frozen=True)
class OnnxAffine(ScaleRule):
    """round(x / s) + z"""

    uses_external_scales, shift, divides = True, "zero_point", True

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return QParams(block.external_scale, block.external_scale, shift=block.external_shift)


@dataclass(frozen=True)
class EagerAffine(ScaleRule):
    """round(x / s + z). This rule and the torch rules only encode; `OnnxAffine` decodes for all of them."""

    uses_external_scales = True

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return QParams(block.external_scale, block.external_scale, origin=block.external_shift)

    def normalize(self, x: Value, qparams: QParams) -> Value:
        assert qparams.origin is not None
        return x / qparams.factor + qparams.origin


@dataclass(frozen=True)
class TorchAffine(ScaleRule):
    """round(x * (1 / s) + z), with a fused multiply-add in torch's per-tensor kernel only."""

    uses_external_scales = True
    fused: ClassVar[bool] = True

    def compute_qparams(self, block: BlockStatistics, scale_format: ScaleFormat) -> QParams:
        return QParams(1.0 / block.external_scale, block.external_scale, origin=block.external_shift)

    def normalize(self, x: Value, qparams: QParams) -> Value:
        assert qparams.origin is not None
        return (
            call_intrinsic("fma", x, qparams.factor, qparams.origin)
            if self.fused
            else x * qparams.factor + qparams.origin
        )


@dataclass(frozen=True)
class TorchChannelAffine(TorchAffine):
    fused = False
