"""Stochastic rounding: unbiased, uncorrelated and repeatable."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import assert_same_bits, random_normal
from workbench.ops.seeds import pin_seed
from workbench.schemes import PRESETS

ELEMENTS = ["int8", "int3", "e4m3", "e2m1", "e5m6", "codebook[-4,-1,0,0.5,4]", "nf4"]
ELEMENTS += [str(wb.scheme("codebook", levels=np.arange(-20, 21) ** 3))]
parametrize_elements = pytest.mark.parametrize("name", ELEMENTS, ids=lambda name: name[:16])


def round_with_unit_scale(values, name, seed=0):
    """Round `values` stochastically, with the highest level appended so that the scale is 1."""
    x = np.append(values, wb.scheme(name).levels()[-1]).astype(np.float32)
    return wb.fake_quantize(x, name, group="tensor", scale="f32", rounding="stochastic", seed=seed)[:-1]


@pytest.mark.parametrize(
    ("name", "value", "tolerance"),
    [("int8", 0.3, 0.002), ("int8", -0.3, 0.002), ("int8", 2, 0), ("e4m3", 1.03125, 0.0003)],
)
def test_mean_of_rounded_copies_equals_the_value(name, value, tolerance):
    assert abs(round_with_unit_scale(np.full(10**6, value), name).mean(dtype=float) - value) <= tolerance


@parametrize_elements
def test_rounding_is_unbiased_between_adjacent_levels(name):
    levels = wb.scheme(name).levels()
    levels = levels[levels >= -levels[-1]]
    low, gap = levels[:-1, None], np.diff(levels)[:, None]
    for fraction in (0.05, 0.5, 0.8):
        x = np.repeat(low + fraction * gap, 2000, axis=1)
        rounded_up = (round_with_unit_scale(x, name).reshape(x.shape) - low) / gap
        assert np.isin(rounded_up, [0, 1]).all()
        assert abs(rounded_up.mean(axis=1) - fraction).max() < 5.5 * np.sqrt(fraction * (1 - fraction) / 2000)


@parametrize_elements
def test_values_on_the_grid_are_unchanged(name):
    levels = wb.scheme(name).levels()
    x = np.resize(levels[levels >= -levels[-1]], 10**6)
    assert np.array_equal(round_with_unit_scale(x, name), x)


@pytest.mark.parametrize("name", ["int2-g32", "int4-g32", "int4-g32-asym", "e2m1-g32"])
def test_rounding_preserves_tensor_mean(name):
    x = random_normal(1024, 1024)
    error = wb.fake_quantize(x, name, rounding="stochastic", seed=0) - x
    assert abs(error.mean(dtype=float)) < 4 * error.std() / 1024


def test_noise_is_uncorrelated_across_lags_and_seeds():
    """Check all lags, which covers adjacent elements and rows of any length."""
    samples = [round_with_unit_scale(np.full(1 << 20, 0.3), "int8", seed) for seed in (0, 1, 2, 2**63)]
    samples = [(sample - sample.mean()) / sample.std() for sample in samples]
    autocorrelation = np.fft.irfft(abs(np.fft.rfft(samples[0])) ** 2)[1:] / len(samples[0])
    assert abs(autocorrelation).max() < 0.01
    assert abs(np.corrcoef(samples) - np.eye(len(samples))).max() < 0.005


@pytest.mark.parametrize("name", ["int3-g7", "int4-tensor", "e4m3-32x32"])
def test_fixed_seed_is_deterministic(name, on_one_thread):
    x, scheme = random_normal(301, 203), wb.scheme(name, rounding="stochastic", seed=5)
    dequantized = wb.fake_quantize(x, scheme)
    assert_same_bits(on_one_thread(wb.fake_quantize, x, scheme), dequantized)
    assert_same_bits(wb.quantize(x, scheme).dequantize(), dequantized)
    assert not np.array_equal(wb.fake_quantize(x, scheme, seed=6), dequantized)


def test_unseeded_rounding_accumulates_small_updates():
    torch.manual_seed(0)
    x = torch.zeros(4096)
    for _ in range(100):
        x += 0.05
        x[-1] = 127  # makes the scale 1
        x = wb.fake_quantize(x, "int8-stochastic")
    # Each value is binomial(100, 0.05).
    assert x[:-1].mean() == pytest.approx(5, abs=0.15)
    assert x[:-1].var() == pytest.approx(4.75, rel=0.1)


UNSEEDED_CALLS = {
    "quantize": lambda x: wb.quantize(x, "int3-stochastic").dequantize(),
    "fake_quantize": lambda x: wb.fake_quantize(x, "nvfp4", rounding="stochastic"),
    "autograd": lambda x: wb.fake_quantize(x.clone().requires_grad_(), "int3-stochastic").detach(),
    "activations": lambda x: wb.linear(x, wb.quantize(x, "int8"), activations="int3-stochastic"),
    "hqq": lambda x: wb.calibrate_weight(x, "int3-stochastic", "hqq").dequantize(),
    "gptq": lambda x: wb.calibrate_weight(x, "int3-stochastic", "gptq", x).dequantize(),
}


@pytest.mark.parametrize("name", UNSEEDED_CALLS)
def test_unseeded_calls_follow_torch_generator(name):
    x, call = torch.as_tensor(random_normal(16, 64)), UNSEEDED_CALLS[name]
    torch.manual_seed(1)
    first, second = call(x), call(x)
    torch.manual_seed(1)
    assert torch.equal(call(x), first)
    assert not torch.equal(first, second)


def test_pinned_seed_reproduces_the_unseeded_call():
    x = random_normal(16, 64)
    torch.manual_seed(1)
    expected = wb.fake_quantize(x, "int3-stochastic")
    torch.manual_seed(1)
    pinned = pin_seed("int3-stochastic")
    state = torch.get_rng_state()
    assert_same_bits(wb.fake_quantize(x, str(pinned)), expected)
    assert [pin_seed(pinned), pin_seed("int3")] == [pinned, wb.scheme("int3")]
    assert torch.equal(torch.get_rng_state(), state)


def test_version_1_pickles_load_and_explicit_seeds_keep_their_bits():
    """Release 0.2.0 pickled these, quantized from the same values."""
    x = np.linspace(-1, 1, 64, dtype=np.float32)
    unseeded, seeded, nearest = pickle.loads(Path(__file__).with_name("version_1.pickle").read_bytes())
    for q, name, seed in (
        (unseeded, "int4-f32-stochastic", 0),
        (seeded, "int4-f32-stochastic-seed7", 7),
        (nearest, "int4-f32", 0),
    ):
        assert q.scheme == wb.scheme(name)
        assert_same_bits(wb.fake_quantize(x, name, seed=seed), q.dequantize())
    assert wb.scheme(str(wb.scheme("int4-stochastic", seed=0))).seed == 0


SATURATION_PRONE_SCHEMES = [
    *PRESETS,
    *(
        "int8",
        "int4-g32-e4m3",
        "int4-g32-f16",
        "int3-g32-e8m0-floor",
        "e2m1-g32-e4m3",
        "mxfp4-even",
        "mxfp8-ceil",
    ),
    *("int2-g32-asym", "int4-g32-asym-e4m3", "int4-g32-asym-e8m0", "deepspeed_int4-asym", "nvfp4-1level"),
    *("nf4-2level", "nf4-e4m3", "lloyd2-g32", "int3-g32-search", "codebook[-4,-1,0,2]-g32"),
    *("codebook[-4,-1,0,2]-g32-e8m0-ceil", "tilekernels_e2m1-e8m0", "mxfp4-had32"),
]


@pytest.mark.parametrize("name", SATURATION_PRONE_SCHEMES)
def test_each_value_is_unbiased_including_block_extremes(name):
    values = random_normal(1, 256) * np.repeat(np.float32([1, 3, 0.3, 1, 2, 1, 1, 1]), 32)
    values[0, :32], values[0, 32:64], values[0, 96:128] = 7.9, -abs(values[0, 32:64]), values[0, 96:128] + 5
    x = np.repeat(values, 4096, axis=0)
    scheme = wb.scheme(name, rounding="stochastic", seed=1)
    result = wb.fake_quantize(x, scheme)
    assert_same_bits(wb.quantize(x, scheme).dequantize(), result)
    errors = result.astype(float) - x
    # A value very near a level may round the same way in all 4096 draws; the second term covers that.
    tolerance = 5 * errors.std(0) / 64 + 10 * abs(errors).max() / 4096 + 1e-6 * abs(values[0])
    assert (abs(errors.mean(0)) <= tolerance).all()


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4-g32", "int4-g32-asym", "q4_0", "q4_1", "q4_k"])
@pytest.mark.parametrize("value", [7.9, -7.9, 1e-3, 0])
def test_constant_tensor_keeps_its_mean(name, value):
    result = wb.fake_quantize(np.full((1024, 256), value, np.float32), name, rounding="stochastic", seed=0)
    assert result.mean(dtype=float) == pytest.approx(value, rel=2e-3)


def test_scale_below_the_smallest_subnormal_rounds_up():
    result = wb.fake_quantize(np.full((1024, 256), 1e-3, np.float32), "int4-g32-e4m3-stochastic-seed0")
    assert result.mean(dtype=float) == pytest.approx(1e-3, rel=0.01)
