"""The GEMV that splits one row of floats into int8 limbs is as accurate as the floating-point GEMM."""

import math

import pytest
import torch

import workbench as wb
from tests.ops.matmul.checks import assert_linear_matches_reference
from tests.vectors import make_gaussian
from workbench_kernels.cpu import launcher
from workbench_kernels.lanes import target

WEIGHTS = wb.quantize(make_gaussian(40, 256), "int4-g64-asym")


def list_launched_kernels(x, q=WEIGHTS):
    with launcher.record_launches() as kernels:
        wb.linear(x, q)
    return [body.__name__ for body, *_ in kernels if body.__name__ in ("run_gemv", "run_gemm")]


@pytest.mark.skipif(not target.has_features("avx2"), reason="other processors multiply floats")
def test_gemv_uses_integer_kernel_and_falls_back_for_outliers():
    x = make_gaussian(1, 256, seed=1)
    for row in (
        x,
        x * make_gaussian(1, 256, seed=2),
        x.relu(),
        x * 0,
        x * 1e30,
        x * 1e-25,
        torch.eye(256)[7:8],
    ):
        assert list_launched_kernels(row) == ["run_gemv"]
        assert_linear_matches_reference(row, WEIGHTS)
    x[0, 9] = 1e6
    assert list_launched_kernels(x) == ["run_gemv", "run_gemm"]


@pytest.mark.parametrize("outlier", [1e2, 1e3, 1e4, 1e8, 1e30])
def test_gemv_keeps_precision_next_to_outlier_with_zero_weight(outlier):
    weights, x = make_gaussian(40, 256), make_gaussian(1, 256, seed=1)
    weights[:, 9], x[0, 9] = 0, outlier
    q = wb.quantize(weights, "int4-g64-asym")
    expected = x.double() @ q.dequantize().double().T
    assert (wb.linear(x, q) - expected).norm() < 2e-5 * expected.norm()


@pytest.mark.parametrize("name", ["int4-g64-asym", "e2m1-g64", "int2-g64"])
@pytest.mark.parametrize("value", [math.nextafter(2, 0), -2 + 2**-23, 1 - 2**-15, 1 + 2**-14 + 2**-6])
def test_gemv_does_not_overflow_with_maximum_codes_and_limbs(name, value):
    weights = torch.ones(16, 64) * torch.tensor([1.0, -1.0]).repeat(8)[:, None]
    assert_linear_matches_reference(torch.full((1, 64), value), wb.quantize(weights, name))


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_gemv_propagates_non_finite_values_like_gemm(special):
    x = make_gaussian(2, 256, seed=1)
    x[:, 100] = special
    torch.testing.assert_close(wb.linear(x[:1], WEIGHTS), wb.linear(x, WEIGHTS)[:1], equal_nan=True)


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_gemv_accepts_any_bias_dtype(bias_dtype):
    for _ in range(2):  # a repeated call skips the conversions that it can
        assert_linear_matches_reference(
            make_gaussian(1, 256, dtype=torch.bfloat16), WEIGHTS, make_gaussian(40, dtype=bias_dtype)
        )


def test_jit_trace_records_linear():
    x, other_x = make_gaussian(1, 256, seed=1), make_gaussian(1, 256, seed=2)
    with pytest.warns(DeprecationWarning, match="jit.trace"):
        traced = torch.jit.trace(lambda row: wb.linear(row, WEIGHTS), x)
    assert torch.equal(traced(other_x), wb.linear(other_x, WEIGHTS))
