import numpy as np
import pytest
import torch

import workbench as wb
from tests.methods.layers import compute_output_error, make_layer
from workbench.methods.layer_config import parse_layer_config


def make_heavy_tailed():
    return torch.from_numpy(np.random.default_rng(0).standard_t(5, (40, 128)).astype(np.float32)) * 0.3


def compute_reference_hqq_error(weight, group):
    """Run the paper's iteration on real-valued zero points, and sum each group's minimum error."""
    w = weight.double().numpy().reshape(-1, group)
    low = w.min(1, keepdims=True)
    scale, best, penalty = (w.max(1, keepdims=True) - low) / 15, np.inf, 10.0
    zero = -low / scale
    for _ in range(20):
        codes = np.clip(np.round(w / scale + zero), 0, 15)
        error = w - (codes - zero) * scale
        best = np.minimum(best, np.abs(error).sum(1))
        with np.errstate(divide="ignore"):
            outliers = np.sign(error) * np.maximum(np.abs(error) - np.abs(error) ** -0.3 / penalty, 0)
        zero, penalty = (codes - (w - outliers) / scale).mean(1, keepdims=True), penalty * 1.01
    return best.sum()


def test_hqq_error_reduction_matches_reference():
    weight = make_heavy_tailed()
    baseline = float((wb.fake_quantize(weight, "q4_1-g64") - weight).abs().sum())
    hqq_error = float((wb.calibrate_weight(weight, "q4_1-g64", "hqq").dequantize() - weight).abs().sum())
    assert baseline - hqq_error == pytest.approx(baseline - compute_reference_hqq_error(weight, 64), rel=0.05)


@pytest.mark.parametrize("scheme", ["int4-g32-asym", "int3-16x24", "nvfp4", "nf4-2level"])
def test_hqq_optimizes_scales_of_schemes_without_offsets(scheme):
    weight = make_heavy_tailed()
    baseline = (wb.fake_quantize(weight, scheme) - weight).abs().sum()
    assert (wb.calibrate_weight(weight, scheme, "hqq").dequantize() - weight).abs().sum() < baseline


def test_search_weights_each_column_by_its_inputs():
    weight, x, _ = make_layer()
    expected = wb.fake_quantize(weight, "int4-g32-search", importance=x.square().mean(0))
    assert torch.equal(wb.calibrate_weight(weight, "int4-g32", "search", x).dequantize(), expected)


@pytest.mark.parametrize("method", ["awq", "hadamard+search", "awq+gptq", "smoothquant+hadamard+gptq"])
def test_composed_methods_reduce_output_error(method):
    weight, x, held_out = make_layer()
    result = wb.calibrate_weight(weight, "int4-g32", method, x)
    assert compute_output_error(weight, result.dequantize(), held_out) < compute_output_error(
        weight, wb.fake_quantize(weight, "int4-g32"), held_out
    )
    scaled = held_out if result.input_scales is None else held_out * result.input_scales
    torch.testing.assert_close(
        wb.linear(scaled, result.weight), held_out @ result.dequantize().T, atol=1e-3, rtol=0
    )
    input_scale_bytes = 0 if result.input_scales is None else result.input_scales.nbytes
    assert (
        parse_layer_config("int4-g32", method).compute_stored_bytes(weight.shape, 80, 32)
        == result.weight.nbytes + input_scale_bytes
    )


def test_smoothquant_equalizes_input_and_weight_amax():
    weight, x, _ = make_layer()
    scales = wb.calibrate_weight(weight, "int8", "smoothquant", x).input_scales
    ratios = (x * scales).abs().amax(0) / (weight / scales).abs().amax(0)
    torch.testing.assert_close(ratios, ratios.mean().expand(80))


@pytest.mark.parametrize("method", ["awq", "smoothquant"])
def test_zero_channels_get_finite_scales(method):
    weight, x, _ = make_layer()
    x[:, 5], weight[:, 9] = 0, 0
    for inputs in (x, torch.zeros_like(x)):
        assert wb.calibrate_weight(weight, "int4-g32", method, inputs).dequantize().isfinite().all()


@pytest.mark.parametrize(("method", "max_error_ratio"), [("awq", 1.5), ("smoothquant", 2.5)])
def test_scaling_preserves_channels_that_are_zero_in_a_small_sample(method, max_error_ratio):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(40, 64, generator=generator), torch.randn(504, 64, generator=generator).relu()
    assert not x[:4].any(0).all()
    scaled = wb.calibrate_weight(weight, "int4-g32", method, x[:4]).dequantize()
    baseline = wb.fake_quantize(weight, "int4-g32")
    assert compute_output_error(weight, scaled, x[4:]) < max_error_ratio * compute_output_error(
        weight, baseline, x[4:]
    )


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("int4-g64+GPTQ + awq", "int4-g64 + awq+gptq"),
        ("W4A8 + gptq", "int4-g128 + gptq, int8-row activations"),
        ("codebook[-1,0,1e+3] + hqq", "codebook[-1,0,1000]-row + hqq"),
        ("Dense", "dense"),
    ],
)
def test_layer_config_round_trips_through_its_name(text, name):
    assert str(parse_layer_config(text)) == name
    assert parse_layer_config(name) == parse_layer_config(text)


@pytest.mark.parametrize(("method", "message"), [("gtpq", "Unknown method"), ("gptq+hqq", "only one of")])
def test_parse_layer_config_rejects_invalid_methods(method, message):
    with pytest.raises(ValueError, match=message):
        parse_layer_config("int4", method)
