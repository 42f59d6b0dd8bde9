"""DeepSpeed's kernels need CUDA, so the references are its formulas in NumPy."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.vectors import assert_same_bytes, make_gaussian
from workbench.interop import deepspeed
from workbench.interop.deepspeed import Asymmetric, Symmetric

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}
GROUP_LAYOUTS = [((16, 64), 8), ((6, 14), 12), ((3, 40_002), 3), ((4, 5000), 1)]


def fake_quantize_reference(x, groups, bits, symmetric):
    """Return the fake-quantized values and each group's step."""
    rows = x.float().numpy().reshape(groups, -1)
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    if symmetric:
        inverse_step = np.float32(2**bits / (2 * np.maximum(-low, high).astype(float) + 1e-5))
        y, step = (
            np.rint(rows * inverse_step).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) * (1 / inverse_step),
            1 / inverse_step,
        )
    else:
        step = np.float32(((high - low).astype(float) + 1e-5) / 2**bits)
        y = np.float32(np.floor(((rows - low) * (1 / step)).astype(float) + 0.5)) * step + low
    return torch.from_numpy(y).view(x.shape).to(x.dtype), torch.from_numpy(step)


def quantize_reference(x, groups, bits, quantization_type):
    rows = x.float().numpy().reshape(groups, -1)
    low, high = rows.min(1, keepdims=True), rows.max(1, keepdims=True)
    span = 2 * np.maximum(-low, high) if quantization_type is Symmetric else high - low
    center = np.zeros_like(low) if quantization_type is Symmetric else (high + low) / 2
    inverse_step = 2**bits / np.where(span > 0, span, 2**bits)
    q = np.rint((rows - center) * inverse_step).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).astype(np.int8)
    data = q.ravel() if bits == 8 else q.ravel()[::2] << 4 | q.ravel()[1::2] & 15
    params = np.hstack([1 / inverse_step, center][: 1 if quantization_type is Symmetric else 2])
    return data.reshape(*x.shape[:-1], -1), params, (q * (1 / inverse_step) + center).reshape(x.shape)


@pytest.mark.parametrize("suffix", DTYPES)
@pytest.mark.parametrize("mode", ["", "asym_"])
@pytest.mark.parametrize(("shape", "groups"), GROUP_LAYOUTS)
def test_nearest_fake_quantizers_match_reference(suffix, mode, shape, groups):
    for bits in (1, 4, 8, 12):
        x = make_gaussian(*shape, dtype=DTYPES[suffix])
        expected, _ = fake_quantize_reference(x, groups, bits, not mode)
        assert getattr(deepspeed, f"ds_quantize_{mode}{suffix}")(x, groups, bits) is x
        assert torch.equal(x, expected)


@pytest.mark.parametrize("suffix", DTYPES)
@pytest.mark.parametrize("mode", ["", "asym_"])
def test_stochastic_fake_quantizers_are_unbiased_and_stay_on_the_grid(suffix, mode):
    x = torch.tensor([-0.7, 1.0, 0.3, -0.3], dtype=DTYPES[suffix]).repeat(100_000)
    _, step = fake_quantize_reference(x, 1, 4, not mode)
    y = getattr(deepspeed, f"ds_sr_quantize_{mode}{suffix}")(x.clone(), 1, 4, seed=1).float().view(-1, 4)
    levels = (y - (x.min() if mode else 0)) / step
    torch.testing.assert_close(levels, levels.round(), rtol=0, atol=0.01)
    assert levels[:, 1].round().unique().tolist() == [15 if mode else 7]
    assert levels[:, 2].round().unique().tolist() == ([9, 10] if mode else [2, 3])
    torch.testing.assert_close(y[:, 2:].mean(0), x[2:4].float(), rtol=0, atol=1e-3)


def test_stochastic_calls_differ_and_can_be_repeated():
    def run_quantizer(**options):
        return deepspeed.ds_sr_quantize_fp32(make_gaussian(8, 64), 8, 4, **options)

    with torch.random.fork_rng():
        torch.manual_seed(3)
        first, second = run_quantizer(), run_quantizer()
        torch.manual_seed(3)
        assert torch.equal(run_quantizer(), first)
    assert not torch.equal(first, second)
    assert torch.equal(run_quantizer(seed=5), run_quantizer(seed=5))
    assert not torch.equal(run_quantizer(seed=5), run_quantizer(seed=6))


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2], lambda x: x.numpy(), lambda x: x.numpy()[::-1]]
)
def test_views_are_modified_in_place(view):
    vals = view(make_gaussian(16, 32))
    expected, _ = fake_quantize_reference(torch.from_numpy(np.asarray(vals).copy()), 4, 4, True)
    assert deepspeed.ds_quantize_fp32(vals, 4, 4) is vals
    np.testing.assert_array_equal(vals, expected)


def test_autograd_detects_in_place_modification():
    weight = torch.nn.Parameter(make_gaussian(4, 8))
    loss = weight.square().sum()
    deepspeed.ds_quantize_fp32(weight, 4, 4)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("last_values", "error"),
    [
        ([0, np.nan], wb.NonFiniteError),
        ([0, np.inf], wb.NonFiniteError),
        ([-3e38, 3e38], wb.ScaleOverflowError),
    ],
)
def test_rejected_input_is_not_modified(last_values, error):
    x = make_gaussian(64, 1024)
    x[-1, -2:] = torch.tensor(last_values)
    original = x.clone()
    with pytest.raises(error):
        deepspeed.ds_quantize_asym_fp32(x, 64, 8)
    assert_same_bytes(x, original)


def test_fake_quantizers_handle_large_offsets_and_magnitudes():
    x = 20_000 + make_gaussian(2, 24)
    assert (deepspeed.ds_quantize_asym_fp32(x.clone(), 2, 8) - x).abs().max() < 0.02
    huge = torch.tensor([3e38, -3e38, 0, 1e38])
    assert torch.equal(
        deepspeed.ds_quantize_fp32(huge.clone(), 1, 8), fake_quantize_reference(huge, 1, 8, True)[0]
    )


@pytest.mark.parametrize("quantization_type", deepspeed.QuantizationType)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("shape", "groups"), [*GROUP_LAYOUTS, ((30, 1001, 2), 60)])
def test_packed_quantizer_matches_reference(quantization_type, bits, shape, groups):
    x = (make_gaussian(*shape) + 3 * (quantization_type is Asymmetric)).half()
    if groups > 2:
        x.view(groups, -1)[1], x.view(groups, -1)[2] = 0, 0.37
    expected = quantize_reference(x, groups, bits, quantization_type)
    data, params = deepspeed.quantize(x, groups, bits, quantization_type)
    y = deepspeed.dequantize_fp32(data, params, groups, bits, quantization_type)
    for actual, expected_array in zip((data, params, y), expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected_array, strict=True)
    assert_same_bytes(
        deepspeed.dequantize(data.numpy(), params.numpy(), groups, bits, quantization_type), y.half()
    )
    preset = wb.quantize(x.view(groups, -1), f"deepspeed_int{bits}", symmetric=quantization_type is Symmetric)
    assert_same_bytes(preset.dequantize().view(shape), y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, *_: deepspeed.ds_quantize_fp32(x, 5, 8), "must divide 24 elements .*, got 5"),
        (lambda x, *_: deepspeed.ds_quantize_fp32(x, 0, 8), "groups must be"),
        (lambda x, *_: deepspeed.ds_quantize_fp32(x, 2, 17), "bits must be"),
        (lambda x, *_: deepspeed.ds_quantize_fp16(x, 2, 8), "must have dtype torch.float16"),
        (lambda x, *_: deepspeed.ds_sr_quantize_fp32(x, 2, 8, seed=-1), "seed must be"),
        (lambda x, *_: deepspeed.ds_quantize_fp32(np.broadcast_to(x, x.shape), 2, 8), "read-only"),
        (lambda x, *_: deepspeed.quantize(x, 2, 6, Symmetric), "bits must be one of 4, 8, got 6"),
        (lambda x, *_: deepspeed.quantize(x, 2, 8, "Symmetric"), "type must be one of"),
        (lambda x, *_: deepspeed.quantize(x.T, 2, 4, Symmetric), "whole bytes"),
        (lambda x, data, params: deepspeed.dequantize(data, params, 2, 8, Asymmetric), r"shape \(2, 2\)"),
        (lambda x, data, params: deepspeed.dequantize(data, params, 4, 8, Symmetric), r"shape \(4, 1\)"),
        (lambda x, data, params: deepspeed.dequantize(x, params, 2, 8, Symmetric), "must be int8"),
    ],
)
def test_deepspeed_rejects_invalid_arguments(call, message):
    x = make_gaussian(3, 8)
    with pytest.raises(ValueError, match=message):
        call(x, *deepspeed.quantize(x, 2, 8, Symmetric))
    assert torch.equal(x, make_gaussian(3, 8))
