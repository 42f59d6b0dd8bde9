"""Assertions that compare GPU results with CPU results."""

from types import SimpleNamespace

import numpy as np
import torch

import workbench as wb
from tests.helpers import random_normal

# Replaces the launcher's cache. Otherwise the mma.sync fallback would mask an incorrect wgmma kernel.
ALL_KERNELS_VERIFIED = SimpleNamespace(read_entry=lambda name: b"passed")


def create_edge_case_matrix(rows, columns):
    """Return rows of varied magnitude, with exact ties, signed maxima, signed zeros and an all-zero row."""
    x = random_normal(rows, columns) * np.exp2(np.round(2 * random_normal(rows, 1, seed=1)))
    x[1], x[2], x[3], x[4] = np.round(4 * x[1]) / 4, 0, np.abs(x[3]), np.sign(x[4])
    x[3, ::3], x[3, ::7] = -0.0, 0.0
    return torch.from_numpy(x)


def assert_identical(actual, expected, label=""):
    assert actual.is_cuda, label
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    # A one-element tensor is contiguous at any stride, so it is cloned.
    flat = (
        tensor.cpu().flatten().clone(memory_format=torch.contiguous_format) for tensor in (actual, expected)
    )
    actual, expected = (tensor.view(torch.uint8).numpy() for tensor in flat)
    mismatches = np.flatnonzero(actual != expected)
    assert not mismatches.size, (
        f"{label}: {mismatches.size} of {actual.size} bytes differ, the first at {mismatches[0]}"
    )


def assert_same_parts(actual, expected):
    assert (actual.scheme, actual.shape) == (expected.scheme, expected.shape)
    for name, part in expected.parts.items():
        assert_identical(actual.parts[name], part, f"{name} of {expected}")


def assert_casts_agree(x, name, importance=None, **options):
    """Compare the quantized parts, `dequantize` and `fake_quantize` with the CPU, bit for bit."""
    scheme, on_gpu = wb.scheme(name, **options), x.cuda()
    expected, actual = (wb.quantize(tensor, scheme, importance=importance) for tensor in (x, on_gpu))
    assert_same_parts(actual, expected)
    dequantized = expected.dequantize(x.dtype)
    assert_identical(actual.dequantize(x.dtype), dequantized, f"values of {expected}")
    assert_identical(
        wb.fake_quantize(on_gpu, scheme, importance=importance), dequantized, f"round trip of {expected}"
    )


def assert_same_metrics(actual, expected):
    """Compare counts exactly, and sums within a tolerance, since the summation order differs."""
    assert list(actual.columns) == list(expected.columns)
    for name, column in expected.items():
        if column.dtype.kind == "f":
            # A mean error is a small difference of large sums.
            absolute_tolerance = (
                1e-5 * np.sqrt(expected["mse"].to_numpy()) if name == "bias" else 1e-4 * (name == "sqnr_db")
            )
            is_close = np.isclose(
                actual[name], column, 1e-5, np.nan_to_num(absolute_tolerance), equal_nan=True
            )
            assert is_close.all(), f"{name}: {actual[~is_close][['scheme', name]]} for {column[~is_close]}"
        else:
            assert actual[name].equals(column), f"{name}: {actual[name]} for {column}"


def assert_linear_agrees(x, q, bias=None, activations=None):
    """Compare with float64, within a few roundings of the sum of each output's absolute terms."""
    actual = wb.linear(x.cuda(), q.to("cuda"), None if bias is None else bias.cuda(), activations)
    inputs = (wb.fake_quantize(x.float(), activations, rotate=q.scheme.rotate) if activations else x).double()
    weights, shift = torch.as_tensor(q.dequantize()).double(), 0.0 if bias is None else bias.double()
    expected, magnitudes = inputs @ weights.T + shift, inputs.abs() @ weights.abs().T + abs(shift)
    assert (actual.is_cuda, actual.shape, actual.dtype) == (True, expected.shape, x.dtype)
    if q.scheme.rotate or "offsets" in q.parts or q.scheme.format == "q4_k":  # other terms are summed
        magnitudes += inputs.abs().sum(-1, keepdim=True) * weights.abs().amax(1)
    relative_tolerance = 2e-6 if x.dtype is torch.float32 else 4e-5  # 16-bit code book levels
    excess = (
        (actual.cpu() - expected).abs()
        - relative_tolerance * magnitudes
        - torch.finfo(x.dtype).eps * expected.abs()
    )
    assert (excess <= 1e-7).all(), f"{q} on {x.dtype} {tuple(x.shape)}, {activations}: {excess.max()}"
