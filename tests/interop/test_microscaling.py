"""MX and NVFP4, against torchao and gfloat."""

import gfloat
import numpy as np
import pytest
import torch
from gfloat import formats
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import workbench as wb
from tests.vectors import assert_same_bytes, load_vectors, make_gaussian, view_as_bits
from workbench.interop import from_torch, to_torch

PRESETS = {"e4m3": "mxfp8", "e5m2": "mxfp8_e5m2", "e2m3": "mxfp6", "e3m2": "mxfp6_e3m2", "e2m1": "mxfp4"}
TORCHAO_TYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m3": "fp6_e2m3",
    "e3m2": "fp6_e3m2",
    "e2m1": torch.float4_e2m1fn_x2,
}
GFLOAT_FORMATS = {
    "mxfp8": formats.format_info_mxfp8_e4m3,
    "mxfp8_e5m2": formats.format_info_mxfp8_e5m2,
    "mxfp6": formats.format_info_mxfp6_e2m3,
    "mxfp6_e3m2": formats.format_info_mxfp6_e3m2,
    "mxfp4": formats.format_info_mxfp4_e2m1,
    "mxint8": formats.format_info_mxint8,
}
RULES = ["floor", "ceil", "even", "rceil"]
SUBNORMAL_ROW, ABOVE_MAX_LEVEL_ROW = 4, 7


@pytest.mark.parametrize("element", PRESETS)
@pytest.mark.parametrize("rule", RULES)
def test_mx_matches_torchao_vectors(element, rule):
    vectors, scheme = load_vectors("torchao_mx"), wb.scheme(PRESETS[element], scale_rule=rule)
    x, (codes, scales, y) = (
        vectors[f"{element}_x"],
        (vectors[f"{element}_{rule}_{key}"] for key in ("q", "scale", "y")),
    )
    assert_same_bytes(from_torch(codes, scales, scheme=scheme).dequantize(), y)
    q = wb.quantize(x, scheme)
    converted, dequantized = to_torch(q), q.dequantize()
    differing_rows = [SUBNORMAL_ROW] + [ABOVE_MAX_LEVEL_ROW] * (rule == "rceil")
    rows = [row for row in range(len(x)) if row not in differing_rows]
    for actual, expected in ((converted.elements, codes), (converted.scales, scales), (dequantized, y)):
        assert_same_bytes(view_as_bits(actual)[rows], expected[rows])

    # Scale byte 0 means 2^-127, and torchao divides by something else. We follow the standard.
    assert_same_bytes(converted.scales[SUBNORMAL_ROW], scales[SUBNORMAL_ROW])
    factors = converted.scales.double().repeat_interleave(32, dim=1)
    standard = gfloat.round_ndarray(GFLOAT_FORMATS[PRESETS[element]].etype, (x / factors).numpy(), sat=True)
    assert torch.equal(dequantized, (torch.from_numpy(standard) * factors).float())
    if rule == "rceil":  # torchao's float32 logarithm can miss a ratio just above a power of two
        ratios = x.view(len(x), -1, 32).abs().amax(2) / float(scheme.levels()[-1])
        exact = ratios.double().log2().ceil().clamp(min=-127) + 127
        assert torch.equal(view_as_bits(converted.scales), exact.to(torch.uint8))


@pytest.mark.parametrize(("prefix", "levels"), [("one", 1), ("two", 2)])
def test_nvfp4_matches_torchao_vectors(prefix, levels):
    vectors = load_vectors("torchao_nvfp4")
    q = wb.quantize(vectors["x"], "nvfp4", scale_levels=levels)
    elements, scales, tensor_scale = to_torch(q)
    assert_same_bytes(elements, vectors[f"{prefix}_q"])
    assert_same_bytes(scales, vectors[f"{prefix}_scale"])
    assert_same_bytes(q.dequantize(), vectors[f"{prefix}_y"])
    assert tensor_scale == vectors.get(f"{prefix}_global")


def test_nvfp4_edge_cases_differ_from_torchao():
    """torchao returns NaN for a zero tensor, and with one level it clips beyond the e4m3 scale range."""
    assert not wb.quantize(torch.zeros(2, 16), "nvfp4").dequantize().any()
    with pytest.raises(wb.ScaleOverflowError):
        wb.quantize(torch.full((2, 16), 1e4), "nvfp4-1level")


@pytest.mark.parametrize("element", PRESETS)
@pytest.mark.parametrize("rule", RULES)
def test_mx_equals_torchao(element, rule):
    x, scheme = make_gaussian(2, 20, 96), wb.scheme(PRESETS[element], scale_rule=rule)
    torchao_tensor = MXTensor.to_mx(x, TORCHAO_TYPES[element], 32, ScaleCalculationMode(rule))
    converted = to_torch(wb.quantize(x, scheme))
    assert converted.scales.dtype is torchao_tensor.scale.dtype
    assert_same_bytes(converted.elements, torchao_tensor.qdata)
    assert_same_bytes(converted.scales, torchao_tensor.scale)
    q = from_torch(torchao_tensor.qdata, torchao_tensor.scale, scheme=scheme)
    assert_same_bytes(q.dequantize(), torchao_tensor.dequantize(torch.float32))


def test_nvfp4_equals_torchao():
    x = make_gaussian(40, 96) * 30
    torchao_tensor = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
    parts = torchao_tensor.qdata, torchao_tensor.scale, torchao_tensor.per_tensor_scale
    for actual, expected in zip(to_torch(wb.quantize(x, "nvfp4")), parts, strict=True):
        assert_same_bytes(actual, expected)
    assert_same_bytes(
        from_torch(*parts, scheme="nvfp4").dequantize(), torchao_tensor.dequantize(torch.float32)
    )


@pytest.mark.parametrize("preset", GFLOAT_FORMATS)
def test_mx_equals_gfloat(preset):
    x = (make_gaussian(12, 32) * torch.logspace(-30, 30, 12)[:, None]).numpy()
    x[0, :4] = [-1.999, 1.999, 1.5 / 64, 2.5 / 64]
    expected = [
        gfloat.quantize_block(GFLOAT_FORMATS[preset], row.astype(float), gfloat.compute_scale_amax)
        for row in x
    ]
    np.testing.assert_array_equal(wb.quantize(x, preset).dequantize(), expected)
