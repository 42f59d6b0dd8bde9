"""`int_matmul` against int64 NumPy, tinygrad and onnxruntime."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import workbench as wb
from tests import vectors
from tests.ops.matmul.checks import BYTE_DTYPE_PAIRS, compute_reference_matmul, make_random_bytes

M, K, N = 2, 37, 21


def assert_identical(actual, expected):
    assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@pytest.mark.parametrize("pair", ["u8u8", "u8s8", "s8s8"])
def test_int_matmul_matches_tinygrad_vectors(pair):
    arrays = vectors.load_vectors("tinygrad_int8_gemm")
    epilogues = {"acc": None, "clip": wb.FloorDivide(1000), "wrap": wb.FloorDivide(1000, clip=False)}
    for name, epilogue in (epilogues | ({"acc8": wb.Wrap()} if pair == "u8u8" else {})).items():
        actual = wb.int_matmul(arrays[f"{pair}_x"], arrays[f"{pair}_w"], epilogue=epilogue)
        assert_identical(actual, arrays[f"{pair}_{name}"])


@pytest.mark.parametrize("case", ["nobias", "bias"])
def test_int_matmul_matches_onnxruntime_vectors(case):
    arrays = {
        key.removeprefix(f"{case}_"): tensor
        for key, tensor in vectors.load_vectors("onnxruntime_qdq_gemm").items()
    }
    epilogue = wb.Requantize(arrays["x_scale"] * arrays["w_scale"] / arrays["y_scale"], arrays["y_zp"])
    codes = wb.int_matmul(
        arrays["x_q"],
        arrays["w_q"],
        a_zero_point=arrays["x_zp"],
        bias=arrays.get("b_q", 0),
        epilogue=epilogue,
    )
    assert_identical((codes.float() - arrays["y_zp"]) * arrays["y_scale"], arrays["y"])


@pytest.mark.parametrize(("a_dtype", "b_dtype"), BYTE_DTYPE_PAIRS)
def test_int_matmul_accepts_every_zero_point_and_bias_shape(a_dtype, b_dtype):
    a, b = make_random_bytes((M, K), a_dtype), make_random_bytes((K, N), b_dtype, 1)
    biases = np.random.default_rng(2).integers(-(10**6), 10**6, N)
    for a_zero in (0, 100, a_dtype(7), make_random_bytes((M, 1), a_dtype, 3)):
        for b_zero in (0, 127, make_random_bytes(N, b_dtype, 4)):
            for bias in (0, -5, biases, biases[None], biases[:M, None]):
                actual = wb.int_matmul(a, b, a_zero_point=a_zero, b_zero_point=b_zero, bias=bias)
                assert_identical(
                    actual, compute_reference_matmul(a, b, a_zero, b_zero, bias).astype(np.int32)
                )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_every_epilogue_matches_numpy(dtype):
    a, b, info = make_random_bytes((M, K), np.int8), make_random_bytes((K, N), np.int8, 1), np.iinfo(dtype)
    terms = {"a_zero_point": -3, "b_zero_point": 5, "bias": np.arange(N) * 100}
    sums, scales = compute_reference_matmul(a, b, **terms), np.linspace(1e-3, 1e-2, N, dtype=np.float32)
    cases = [(wb.Wrap(dtype), sums.astype(dtype))]
    for divisor in (1, 3, 1000, 2**31 - 1):
        cases.append(
            (wb.FloorDivide(divisor, dtype), (sums // divisor).clip(info.min, info.max).astype(dtype))
        )
        cases.append((wb.FloorDivide(divisor, dtype, clip=False), (sums // divisor).astype(dtype)))
    for multiplier in (2.0**-9, 1e30, scales, scales[:M, None]):
        scaled = sums.astype(np.float32) * multiplier
        cases.append((wb.ScaleToFloat(multiplier), scaled))
        codes = (np.rint(scaled) + 3).clip(info.min, info.max).astype(dtype)
        cases.append((wb.Requantize(multiplier, 3, dtype), codes))
    for epilogue, expected in cases:
        assert_identical(wb.int_matmul(a, b, **terms, epilogue=epilogue), expected)


def apply_epilogue(sums, epilogue):
    """Apply `epilogue` to `sums`, which are passed as the bias of a zero matmul."""
    zeros = np.zeros((M, 1), np.int8), np.zeros((1, len(sums)), np.int8)
    return wb.int_matmul(*zeros, bias=np.array(sums), epilogue=epilogue)[0]


@pytest.mark.parametrize("divisor", [3, 49, 1000, 65_537, 10**9 + 7])
def test_floor_divide_is_exact_around_multiples_of_divisor(divisor):
    max_quotient = (2**31 - 20_000) // divisor
    sums = (
        np.linspace(-max_quotient, max_quotient, 999).astype(np.int64)[:, None] * divisor + [-1, 0, 1]
    ).ravel()
    assert_identical(
        apply_epilogue(sums, wb.FloorDivide(divisor, clip=False)), (sums // divisor).astype(np.int8)
    )


def test_requantize_rounds_ties_to_even_before_adding_zero_point():
    assert apply_epilogue([1, 3, 5, -1, -3], wb.Requantize(0.5, 1, np.int8)).tolist() == [1, 3, 3, 1, -1]


@pytest.mark.parametrize(("a_dtype", "b_dtype"), BYTE_DTYPE_PAIRS)
def test_int_matmul_does_not_saturate_on_extreme_values(a_dtype, b_dtype):
    extremes = [np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype) for dtype in (a_dtype, b_dtype)]
    a, b = np.tile(extremes[0][:, None], 64), np.tile(extremes[1], (64, 1))
    assert_array_equal(wb.int_matmul(a, b), 64 * np.outer(*(extreme.astype(int) for extreme in extremes)))


@pytest.mark.parametrize(("a_value", "max_k"), [(np.int8(-128), 131_071), (np.uint8(255), 65_793)])
def test_int_matmul_is_exact_at_max_k_and_rejects_larger_k(a_value, max_k):
    a, b = np.full((M, max_k + 1), a_value), np.full((max_k + 1, 1), -128, np.int8)
    assert wb.int_matmul(a[:, 1:], b[1:])[0, 0] == max_k * int(a_value) * -128
    with pytest.raises(OverflowError, match=f"safe up to K = {max_k:,}"):
        wb.int_matmul(a, b)


def test_wrap_epilogue_accepts_any_k():
    a, b = np.full((M, 140_001), 127, np.int8), np.full((140_001, 1), 127, np.int8)
    assert_identical(wb.int_matmul(a, b, epilogue=wb.Wrap()), compute_reference_matmul(a, b).astype(np.int8))


def test_int_matmul_accepts_strided_operands():
    a, b = make_random_bytes((2 * M, 2 * K), np.int8), make_random_bytes((2 * K, 2 * N), np.int8, 1)
    for a_view in (a[::2, :K], a[:M, ::-2], np.asfortranarray(a[:M, :K]), np.broadcast_to(a[0, :K], (M, K))):
        for b_view in (
            b[::2, ::2],
            b[:K, :N],
            np.asfortranarray(b)[:K, :N],
            np.broadcast_to(b[0, :N], (K, N)),
        ):
            assert_array_equal(wb.int_matmul(a_view, b_view), compute_reference_matmul(a_view, b_view))


@pytest.mark.parametrize(("m", "k", "n"), [(0, K, N), (M, 0, N), (M, K, 0), (0, 0, 0)])
def test_int_matmul_returns_bias_for_empty_shapes(m, k, n):
    a, b = make_random_bytes((m, k), np.uint8), make_random_bytes((k, n), np.int8)
    assert_identical(wb.int_matmul(a, b, a_zero_point=9, bias=7), np.full((m, n), 7, np.int32))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_packed_matrix_is_a_picklable_copy(dtype):
    a, b = make_random_bytes((M, K), np.uint8), make_random_bytes((K, N), dtype, 1)
    packed, expected = wb.prepack(b), compute_reference_matmul(a, b)
    b[:] = 0
    for operand in (packed, pickle.loads(pickle.dumps(packed)), copy.deepcopy(packed)):
        assert torch.equal(wb.int_matmul(torch.from_numpy(a), operand), torch.from_numpy(expected).int())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": np.zeros((M, K), np.int16)}, TypeError, "a must be uint8 or int8"),
        ({"b": np.zeros(K, np.int8)}, ValueError, "b must be a matrix"),
        ({"b": np.zeros((K + 1, N), np.int8)}, ValueError, "Cannot multiply"),
        ({"a_zero_point": 256}, ValueError, "from 0 to 255"),
        ({"a_zero_point": np.zeros(N, int)}, ValueError, "a_zero_point must be one number"),
        ({"bias": 0.5}, TypeError, "bias must be integers"),
        ({"bias": np.full(N, 2**31)}, OverflowError, "does not fit"),
        ({"bias": 2**31 - 1}, OverflowError, "could overflow"),
        ({"epilogue": "clip"}, TypeError, "epilogue must be"),
        ({"epilogue": wb.FloorDivide(0)}, ValueError, "divisor"),
        ({"epilogue": wb.Wrap(np.int16)}, TypeError, "uint8 or int8"),
        ({"epilogue": wb.Requantize(np.nan)}, ValueError, "finite"),
        ({"epilogue": wb.Requantize(1.0, -1)}, ValueError, "zero_point must be from"),
    ],
)
def test_int_matmul_rejects_invalid_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        wb.int_matmul(**{"a": np.zeros((M, K), np.uint8), "b": np.zeros((K, N), np.int8)} | changes)
