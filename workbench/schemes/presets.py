"""The format table. A format name determines the element format and the default of every option."""

import re
from functools import cache
from typing import NamedTuple

from workbench.schemes.elements import CodeBookFormat, ElementFormat, FittedFormat, FloatFormat, IntegerFormat

FULL_AXIS = -1  # a block dimension that spans the whole axis


class Format(NamedTuple):
    family: str
    element: ElementFormat
    block: tuple[int, int] = (1, FULL_AXIS)
    scale: str = "bf16"
    convention: str = "plain"  # selects the rule that computes a block's qparams; see ops/codecs.py
    symmetric: bool = True
    scale_rule: str | None = None
    scale_levels: int = 1
    search: bool = False
    adjustable: tuple[str, ...] = ()  # the options accepted in addition to the common ones


def _build_mx_format(element: ElementFormat, convention: str = "plain") -> Format:
    return Format("MX", element, (1, 32), "e8m0", convention, scale_rule="floor")


def _build_gguf_format(
    element: ElementFormat, convention: str, symmetric: bool = True, search: bool = False
) -> Format:
    return Format("GGUF", element, (1, 32), "f16", convention, symmetric, search=search)


def _build_tilekernels_format(element: FloatFormat, group: int) -> Format:
    return Format("float", element, (1, group), "f32", "tilekernels", adjustable=("scale",))


def _build_deepspeed_format(bits: int) -> Format:
    return Format(
        "int", IntegerFormat.signed(bits), scale="f32", convention="deepspeed", adjustable=("symmetric",)
    )


_float, _signed, _unsigned = FloatFormat.standard, IntegerFormat.signed, IntegerFormat.unsigned
_NF4 = CodeBookFormat((
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
))  # fmt: skip
_IQ4_NL = CodeBookFormat((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

PRESETS = {
    "mxfp4": _build_mx_format(_float(2, 1)),
    "mxfp6": _build_mx_format(_float(2, 3)),
    "mxfp6_e3m2": _build_mx_format(_float(3, 2)),
    "mxfp8": _build_mx_format(_float(4, 3)),
    "mxfp8_e5m2": _build_mx_format(_float(5, 2)),
    "mxint8": _build_mx_format(_signed(8), "mxint"),
    "nvfp4": Format(
        "NVFP4", _float(2, 1), (1, 16), "e4m3", "nvfp4", scale_levels=2, adjustable=("scale_levels",)
    ),
    "nf4": Format("code book", _NF4, (1, 64), "f32", "bitsandbytes", adjustable=("scale", "scale_levels")),
    "q8_0": _build_gguf_format(IntegerFormat(8, -127, 127), "ggml"),
    "q4_0": _build_gguf_format(_signed(4), "ggml_signed"),
    "q4_1": _build_gguf_format(_unsigned(4), "ggml_minimum", symmetric=False),
    "q5_0": _build_gguf_format(_signed(5), "ggml_signed"),
    "q5_1": _build_gguf_format(_unsigned(5), "ggml_minimum", symmetric=False),
    "iq4_nl": _build_gguf_format(_IQ4_NL, "signed_peak", search=True),
    "q4_k": _build_gguf_format(_unsigned(4), "k_quant", symmetric=False, search=True)._replace(
        scale_levels=2
    ),
    "ternary": Format(
        "low-bit", IntegerFormat(2, -1, 1), (FULL_AXIS, FULL_AXIS), "f32", "bitnet", adjustable=("scale",)
    ),
    "binary": Format("low-bit", CodeBookFormat((-1, 1)), convention="mean", adjustable=("scale",)),
    "tilekernels_e4m3": _build_tilekernels_format(_float(4, 3), 128),
    "tilekernels_e2m1": _build_tilekernels_format(_float(2, 1), 32),
    "tilekernels_e5m6": _build_tilekernels_format(_float(5, 6), FULL_AXIS),
    "deepspeed_int4": _build_deepspeed_format(4),
    "deepspeed_int8": _build_deepspeed_format(8),
}

SUPPORTED_FORMATS = (
    "int2 to int8; eXmY with X of at least 1 and 3 to 8 bits in all (such as e4m3 or e2m1), and e5m6; "
    f"lloyd1 to lloyd8; codebook, with levels=; {', '.join(PRESETS)}"
)


@cache
def find_format(name: str) -> Format:
    if name in PRESETS:
        return PRESETS[name]
    if match := re.fullmatch("int([2-8])", name):
        return Format("int", _signed(int(match[1])), adjustable=("scale", "symmetric"))
    if match := re.fullmatch("lloyd([1-8])", name):
        return Format("code book", FittedFormat(int(match[1])), adjustable=("scale",))
    if name == "codebook":
        return Format("code book", CodeBookFormat(()), adjustable=("scale", "levels"))
    if match := re.fullmatch("e([1-7])m([0-6])", name):
        element = _float(int(match[1]), int(match[2]))
        if 3 <= element.bits <= 8 or name == "e5m6":
            return Format("float", element, adjustable=("scale", "bias", "specials"))
    raise ValueError(f"Unknown format {name!r}. The formats are: {SUPPORTED_FORMATS}.")
