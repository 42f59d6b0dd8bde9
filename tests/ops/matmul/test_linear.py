"""`linear` against the float64 product of the dequantized operands."""

import pickle

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import REPRESENTATIVE_SCHEMES, random_normal
from tests.ops.matmul.checks import assert_linear_matches_reference
from tests.vectors import make_gaussian
from workbench.ops.matmul import linear as linear_module

EXTRA_SCHEMES = ["int2-g9", "int6-g20-asym", "int4-g3", "e2m2-g32", "e4m3-16x32", "lloyd6-g32", "e5m6-8x16"]


@pytest.mark.parametrize("name", [*REPRESENTATIVE_SCHEMES, *EXTRA_SCHEMES])
def test_linear_matches_reference_for_every_scheme(name):
    for k in (256, 144 if wb.scheme(name).rotate else 141):
        q = wb.quantize(make_gaussian(37, k), name)
        assert_linear_matches_reference(make_gaussian(2, k, seed=1), q, make_gaussian(37, seed=2))


@pytest.mark.parametrize(
    "name",
    ["int4-g32", "int3-g24-asym", "q8_0", "q4_k", "ternary", "nvfp4", "iq4_nl", "nf4", "int4-g32-had16"],
)
def test_linear_matches_reference_with_int8_activations(name):
    q = wb.quantize(make_gaussian(37, 272), name)
    assert_linear_matches_reference(make_gaussian(2, 272, seed=1), q, make_gaussian(37, seed=2), "int8")


@pytest.mark.parametrize("activations", ["e4m3", "mxfp8", "mxfp4", wb.scheme("int8", group=32)])
def test_linear_matches_reference_with_other_activation_schemes(activations):
    assert_linear_matches_reference(
        make_gaussian(2, 96, seed=1), wb.quantize(make_gaussian(37, 96), "int4-g32"), None, activations
    )


@pytest.mark.parametrize("name", ["int2", "int4", "int8", "e2m1"])
def test_extreme_int8_activations_do_not_overflow_partial_sums(name):
    signs = torch.tensor([[1.0], [-1.0]]).repeat(1, 4100)
    q, x = wb.quantize(signs, name), wb.quantize(signs, "int8").dequantize()
    expected = x.double() @ q.dequantize().double().T
    torch.testing.assert_close(wb.linear(signs, q, activations="int8").double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["int2", "int2-g20-asym", "int3-asym", "int4-g32", "nvfp4", "nf4", "q4_1"])
def test_linear_does_not_round_weights_for_few_bfloat16_rows(name):
    q, x = wb.quantize(make_gaussian(37, 333), name), make_gaussian(4, 333, dtype=torch.bfloat16, seed=1)
    expected = x.double() @ q.dequantize().double().T
    torch.testing.assert_close(wb.linear(x, q).double(), expected, rtol=2**-8, atol=1e-4)


def test_linear_returns_bias_for_zero_rows_and_propagates_nan():
    q, x, bias = wb.quantize(make_gaussian(37, 96), "int4-g32"), torch.zeros(2, 96), make_gaussian(37)
    assert torch.equal(wb.linear(x, q, bias, "int8")[0], bias)
    x[1, 95] = torch.nan
    assert wb.linear(x, q).isnan().tolist() == [[False] * 37, [True] * 37]
    with pytest.raises(wb.NonFiniteError):
        wb.linear(x, q, activations="int8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_linear_accepts_any_float_dtype_and_leading_dimensions(dtype):
    q, bias = wb.quantize(make_gaussian(37, 100), "int4-g32"), make_gaussian(74, dtype=dtype)[::2]
    for x in (
        make_gaussian(2, 100),
        make_gaussian(100, 2).T,
        make_gaussian(1, 2, 1, 100),
        make_gaussian(2, 3, 5, 200)[..., ::2],
    ):
        assert_linear_matches_reference(x.to(dtype), q, bias)
    assert_linear_matches_reference(make_gaussian(2, 100, dtype=dtype), q, bias, "int8")


def test_linear_returns_vector_for_vector_input():
    assert_linear_matches_reference(
        make_gaussian(100, seed=1), wb.quantize(make_gaussian(37, 100), "int4-g32")
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, "bfloat16", ">f4"])
def test_linear_returns_numpy_for_numpy_input(dtype):
    pytest.importorskip("ml_dtypes")  # which names bfloat16
    q, x = (
        wb.quantize(make_gaussian(37, 100).numpy(), "int4-g32"),
        make_gaussian(2, 100).numpy().astype(dtype),
    )
    actual, expected = wb.linear(x, q, np.ones(37)), x.astype(np.float64) @ q.dequantize().T + 1
    assert actual.dtype == np.dtype(dtype).newbyteorder("=")
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=2**-7, atol=1e-4)


@pytest.mark.parametrize(
    ("leading_shape", "n", "k"), [((0,), 5, 32), ((2, 0), 5, 32), ((2,), 0, 32), ((2,), 5, 0)]
)
def test_linear_returns_bias_for_empty_shapes(leading_shape, n, k):
    q, bias = wb.quantize(make_gaussian(n, k), "int4-g32"), make_gaussian(n)
    for activations in (None, "int8"):
        actual = wb.linear(make_gaussian(*leading_shape, k), q, bias, activations)
        assert torch.equal(actual, bias.expand(*leading_shape, n))


@pytest.mark.parametrize("name", ["int4-g32", "int8", "int8-asym", "nf4"])
@pytest.mark.parametrize("m", [2, 30])
def test_linear_keeps_float32_accuracy_for_long_positive_sums(name, m):
    """Positive inputs expose a zero point that is subtracted only after accumulation."""
    for weights in (make_gaussian(32, 16384), make_gaussian(32, 16384).abs()):
        q, x = wb.quantize(weights, name), make_gaussian(m, 16384, seed=1).abs() + 1
        expected = x.double() @ q.dequantize().double().T
        assert (wb.linear(x, q) - expected).norm() <= 1e-6 * expected.norm()


@pytest.mark.parametrize("block", [(1, 4), (3, 4), (16, 4), (-1, 4)])
def test_linear_decodes_unpackable_weights_in_slabs(block, monkeypatch):
    monkeypatch.setattr(linear_module, "_SLAB_ELEMENTS", 7 * 50)
    q = wb.quantize(make_gaussian(37, 50), "int4-asym", block=block)
    assert_linear_matches_reference(make_gaussian(2, 50, seed=1), q, make_gaussian(37, seed=2))


@pytest.mark.parametrize("name", ["int4-g32", "int8", "nvfp4"])
def test_prepacking_does_not_change_serialized_tensor(name, tmp_path):
    load_file = pytest.importorskip("safetensors.torch").load_file
    q, x = wb.quantize(make_gaussian(37, 96), name), make_gaussian(2, 96)
    q.save(tmp_path / "before")
    size, expected = len(pickle.dumps(q)), wb.linear(x, q)
    q.save(tmp_path / "after")
    torch.testing.assert_close(load_file(tmp_path / "after"), load_file(tmp_path / "before"), rtol=0, atol=0)
    assert len(pickle.dumps(q)) == pytest.approx(size, abs=16)  # torch names storages by their addresses
    assert torch.equal(wb.linear(x, pickle.loads(pickle.dumps(q))), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": torch.ones(5, 32)}, TypeError, "q must be a QuantizedTensor from quantize"),
        ({"x": torch.ones(2, 31)}, ValueError, r"\(5, 32\).*\(2, 31\)"),
        ({"x": torch.ones(2, 31, requires_grad=True)}, ValueError, r"\(5, 32\).*\(2, 31\)"),
        ({"x": torch.ones(2, 32, dtype=torch.int32)}, TypeError, "floating-point"),
        ({"bias": torch.ones(4)}, ValueError, "bias must have shape"),
        ({"activations": "int9"}, ValueError, "Unknown format"),
    ],
)
def test_linear_rejects_invalid_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        wb.linear(**{"x": torch.ones(2, 32), "q": wb.quantize(torch.ones(5, 32), "int4")} | changes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("row_count", [1, 3, 20])
@pytest.mark.parametrize("name", ["int4-g32", "int8", "nvfp4", "e5m2"])
def test_linear_keeps_precision_for_tiny_and_huge_rows(name, row_count, dtype):
    q = wb.quantize(torch.from_numpy(random_normal(32, 256)), name)
    for magnitude in (1e-38, 1e-35, 1e-19, 1e19, 1e36):
        x = torch.from_numpy(random_normal(row_count, 256, seed=1))
        x[0] *= magnitude
        x = x.to(dtype)
        expected = x.double() @ q.dequantize().double().T
        errors = (wb.linear(x, q) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 4 * torch.finfo(dtype).eps, magnitude
