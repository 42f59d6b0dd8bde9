"""Builds the kernels' codec for a scheme. Each convention maps to a scale rule and its parameters.

`rules`, `Codec` and `SCALE_FORMATS` are re-exported for packages that do not import the kernels.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

import numpy as np

from workbench.schemes import Scheme
from workbench.schemes.elements import ElementFormat, FloatFormat, IntegerFormat
from workbench_kernels.codecs import rules as rules
from workbench_kernels.codecs.codec import Codec as Codec
from workbench_kernels.codecs.codec import Grid
from workbench_kernels.codecs.elements import CodeBook, Element, Integer, Minifloat
from workbench_kernels.codecs.scales import SCALE_FORMATS as SCALE_FORMATS
from workbench_kernels.codecs.scales import ScaleFormat

MXINT_UNIT = 2.0**-6  # MXINT8 elements have six fractional bits
_ROUNDINGS = {"toward_zero": "zero", "ties_away": "away"}
_GGML_ROUNDINGS = {"ggml": "away", "ggml_signed": "half_up", "ggml_minimum": "half_up"}

# Each factory takes the scheme and the element's lowest and highest level.
_RULES: dict[str, Callable[[Scheme, float, float], rules.ScaleRule]] = {
    "plain": lambda scheme, low, high: (
        rules.AbsMax(_get_span(scheme, low, high)) if scheme.symmetric else rules.ZeroPoint(high)
    ),
    "mxint": lambda scheme, low, high: rules.AbsMax(
        high * MXINT_UNIT if scheme.effective_scale_rule == "rceil" else 1.0
    ),
    "nvfp4": lambda scheme, low, high: rules.TwoLevel(high),
    "bitsandbytes": lambda scheme, low, high: rules.BitsAndBytes(),
    "ggml": lambda scheme, low, high: rules.Ggml(high),
    "ggml_signed": lambda scheme, low, high: rules.GgmlSigned(low),
    "ggml_minimum": lambda scheme, low, high: rules.GgmlMinimum(high),
    "k_quant": lambda scheme, low, high: rules.GgmlSubBlock(high),
    "signed_peak": lambda scheme, low, high: rules.SignedAbsMax(low),
    "bitnet": lambda scheme, low, high: rules.MeanMagnitude(1e-5),
    "mean": lambda scheme, low, high: rules.MeanMagnitude(0.0),
    "tilekernels": lambda scheme, low, high: _build_tilekernels_rule(scheme, high),
    "deepspeed": lambda scheme, low, high: (rules.DeepSpeed if scheme.symmetric else rules.DeepSpeedCentered)(
        2**scheme.bits
    ),
}
# Stochastic rounding is unbiased only if no value saturates and the codes are chosen with the stored scale.
_STOCHASTIC_RULES: dict[str, Callable[[Scheme, float, float], rules.ScaleRule]] = _RULES | {
    "plain": lambda scheme, low, high: (
        rules.AbsMax(_get_span(scheme, low, high)) if scheme.symmetric else rules.UnclippedZeroPoint(high)
    ),
    "ggml_minimum": lambda scheme, low, high: rules.UnclippedMinimum(high),
    "deepspeed": lambda scheme, low, high: (rules.DeepSpeed if scheme.symmetric else rules.DeepSpeedCentered)(
        2 * high
    ),
    **dict.fromkeys(
        ("ggml", "ggml_signed", "signed_peak", "bitnet", "mean"), lambda scheme, low, high: rules.AbsMax(high)
    ),
}


@lru_cache(maxsize=4096)
def get_codec(scheme: Scheme, fitted_element: ElementFormat | None = None) -> Codec:
    """Return the scheme's codec. With nested scales, it is that of the first pass, with float32 scales."""
    element = fitted_element or scheme.element
    levels = element.levels()
    # Fitted levels are fractions of the block's amax, and need not reach +-1.
    low, high = (-1.0, 1.0) if fitted_element else (float(levels[0]), float(levels[-1]))
    rounding = _ROUNDINGS.get(scheme.rounding, scheme.rounding)
    if rounding == "nearest":
        rounding = _GGML_ROUNDINGS.get(scheme.convention, rounding)
    rule = (_STOCHASTIC_RULES if rounding == "stochastic" else _RULES)[scheme.convention](scheme, low, high)
    scale_format = _build_scale_format(scheme, _get_amax_level(scheme, low, high))
    return make_codec(element, rule, scale_format, rounding, scheme.seed or 0)


def make_codec(
    element: ElementFormat,
    rule: rules.ScaleRule,
    scale_format: ScaleFormat = SCALE_FORMATS["f32"],
    rounding: str = "nearest",
    seed: int = 0,
) -> Codec:
    levels = element.levels().tolist()
    mask, largest_code = (1 << element.bits) - 1, len(levels) - 1
    kernel_element: Element
    if isinstance(element, IntegerFormat):
        kernel_element = Integer(element.low, element.high, (element.low < 0) << element.bits - 1)
        largest_code = mask
    elif isinstance(element, FloatFormat):
        kernel_element = Minifloat.from_format(
            element.exponent_bits, element.mantissa_bits, element.bias, levels[-1]
        )
        mask, largest_code = mask >> 1, largest_code // 2
    else:
        kernel_element = CodeBook.from_levels(levels, rounding == "stochastic")
    grid = Grid(
        bits=element.bits,
        smallest_level=min(map(abs, filter(None, levels))) if 0 in levels and any(levels) else 0.0,
        lower_clip_threshold=1.5 * levels[0] - 0.5 * levels[1],
        upper_clip_threshold=1.5 * levels[-1] - 0.5 * levels[-2],
        magnitude_mask=mask,
        largest_code=largest_code,
        noise_key=_hash_seed(seed),
    )
    return Codec(kernel_element, rule, scale_format, grid, rounding)


def replace_seed(codec: Codec, seed: int) -> Codec:
    return replace(codec, grid=codec.grid._replace(noise_key=_hash_seed(seed)))


def _hash_seed(seed: int) -> int:
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4], signed=True)


def reverse_code_order(codec: Codec) -> Codec:
    """Return `codec` with 4-bit or 12-bit codes packed most significant first, as some libraries do."""
    return replace(codec, grid=codec.grid._replace(high_nibble_first=1))


def _build_tilekernels_rule(scheme: Scheme, max_level: float) -> rules.ScaleRule:
    rule = rules.TileKernelsE5m6 if (scheme.bits, scheme.rounding) == (12, "nearest") else rules.TileKernels
    return rule(max_level, 6 * 2.0**-126 if scheme.bits == 4 else 1e-4)


def _get_span(scheme: Scheme, low: float, high: float) -> float:
    """Return the level that a block's amax is mapped to."""
    if scheme.effective_scale_rule not in (None, "rceil"):
        return 1.0  # these rules use the exponent of the amax itself
    if isinstance(scheme.element, IntegerFormat) and scheme.rounding != "stochastic":
        # Half a step less than |low|: uses the full signed range, with an error of at most half a step.
        return (high - low) / 2
    return _get_amax_level(scheme, low, high)


def _get_amax_level(scheme: Scheme, low: float, high: float) -> float:
    """Return the largest level magnitude; for stochastic rounding, the largest that both signs reach."""
    return min(-low, high) if scheme.rounding == "stochastic" and low < 0 < high else max(-low, high)


def _build_scale_format(scheme: Scheme, largest_level: float) -> ScaleFormat:
    if (scale_rule := scheme.effective_scale_rule) is None:
        return SCALE_FORMATS["f32" if scheme.convention == "k_quant" else scheme.scale]
    element = scheme.element
    mantissa_bits = element.mantissa_bits if isinstance(element, FloatFormat) else max(element.bits - 2, 0)
    if isinstance(element, IntegerFormat):
        largest_level = element.high * (MXINT_UNIT if scheme.convention == "mxint" else 1)
    carry = {"floor": 0, "even": 1 << 22 - mantissa_bits}.get(scale_rule, (1 << 23) - 1)
    headroom = 0 if scale_rule == "rceil" else math.floor(np.log2(largest_level))
    return SCALE_FORMATS["e8m0"].with_power_rule(carry, headroom)
