"""`bitpack` and `bit_matmul` against TVM and int64 NumPy."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests import vectors
from tests.ops.matmul.checks import compute_reference_bit_matmul

MODES = ["and", "bipolar", "xnor"]


def make_codes(shape, bits, seed=0):
    return np.random.default_rng(seed).integers(0, 2**bits, shape, np.uint8)


@pytest.mark.parametrize(("a_bits", "w_bits", "word_bits"), [(1, 1, 64), (2, 1, 32), (3, 2, 8), (4, 8, 16)])
def test_bit_matmul_matches_tvm_vectors(a_bits, w_bits, word_bits):
    prefix = f"a{a_bits}w{w_bits}u{word_bits}_"
    with np.load(
        Path(vectors.__file__).with_name("tvm_bitserial.npz")
    ) as file:  # this uint16 is not bfloat16
        arrays = {key.removeprefix(prefix): file[key] for key in file if key.startswith(prefix)}
    a, w = wb.bitpack(arrays.pop("a"), a_bits, word_bits), wb.bitpack(arrays.pop("w"), w_bits, word_bits)
    assert_array_equal(a.words, arrays.pop("a_packed"), strict=True)
    assert arrays
    for name, expected in arrays.items():
        actual = wb.bit_matmul(a, w, "bipolar" if "unipolar1" in name else "and")
        assert_array_equal(actual.astype(expected.dtype), expected)


@pytest.mark.parametrize("word_bits", [8, 16, 32, 64])
@pytest.mark.parametrize("mode", MODES)
def test_bit_matmul_is_exact_for_any_k_and_bit_width(mode, word_bits):
    for k, a_bits, w_bits in [(1, 1, 1), (7, 8, 8), (33, 2, 1), (65, 1, 5), (1100, 3, 2), (0, 1, 1)]:
        a, w = make_codes((5, k), a_bits), make_codes((19, k), w_bits, 1)
        actual = wb.bit_matmul(wb.bitpack(a, a_bits, word_bits), wb.bitpack(w, w_bits, word_bits), mode)
        assert_array_equal(
            actual, compute_reference_bit_matmul(a, a_bits, w, w_bits, mode).astype(np.int32), strict=True
        )


@pytest.mark.parametrize("mode", MODES)
def test_bit_matmul_is_exact_at_max_k_and_rejects_larger_k(mode):
    max_k = (2**31 - 1) // 255**2
    planes = wb.bitpack(np.full((5, max_k), 255), 8)
    assert_array_equal(wb.bit_matmul(planes, planes, mode), max_k * 255**2)
    planes = wb.bitpack(np.full((5, max_k + 1), 255), 8)
    with pytest.raises(OverflowError, match=f"K = {max_k:,}"):
        wb.bit_matmul(planes, planes, mode)


def test_bit_matmul_does_not_change_pickled_planes():
    planes = wb.bitpack(make_codes((5, 70), 2), 2)
    before, expected = pickle.dumps(planes), wb.bit_matmul(planes, planes, "xnor")
    assert pickle.dumps(planes) == before
    assert_array_equal(wb.bit_matmul(planes, pickle.loads(before), "xnor"), expected)


def test_bitpack_and_bit_matmul_reject_invalid_arguments():
    planes = wb.bitpack(make_codes((5, 70), 2), 2)
    for call, error, message in [
        (lambda: wb.bitpack(np.full((1, 3), 4, np.uint8), 2), ValueError, "hold 0 to 3"),
        (lambda: wb.bitpack(np.full((1, 3), -1), 8), ValueError, "from -1"),
        (lambda: wb.bitpack(np.full((1, 3), 256), 8), ValueError, "to 256"),
        (lambda: wb.bitpack(np.ones((1, 3)), 2), TypeError, "must contain integers"),
        (lambda: wb.bitpack(make_codes(3, 1), 1), ValueError, "matrix"),
        (lambda: wb.bitpack(make_codes((1, 3), 1), 9), ValueError, "1 to 8"),
        (lambda: wb.bit_matmul(planes, make_codes((5, 70), 2)), TypeError, "results of bitpack"),
        (lambda: wb.bit_matmul(planes, wb.bitpack(make_codes((5, 71), 2), 2)), ValueError, "same columns"),
        (lambda: wb.bit_matmul(planes, planes, "xor"), ValueError, "'xnor'"),
    ]:
        with pytest.raises(error, match=message):
            call()
