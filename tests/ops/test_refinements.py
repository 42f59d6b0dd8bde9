"""Scale search, fitted code books and Hadamard rotation."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import assert_same_bits, random_normal
from workbench.ops.preprocessing import apply_rotation

SEARCH_SCHEMES = [
    "int3-g32",
    "int4-g24-asym",
    "int4-tensor",
    "int4-8x8",
    "int4-g32-f16",
    "mxfp4",
    "nvfp4",
    "nf4",
]
SEARCH_SCHEMES += ["q4_1", "iq4_nl", "ternary", "lloyd3-g32"]


def make_heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(4, shape).astype(np.float32)


def compute_block_errors(x, scheme, weights=1.0, **options):
    squares = weights * (wb.fake_quantize(x, scheme, **options).astype(float) - x) ** 2
    for axis, block_size in enumerate(wb.quantize(x, scheme, search=False).blocks.block_shape):
        squares = np.add.reduceat(squares, np.arange(0, x.shape[axis], block_size), axis)
    return squares


def compute_sqnr_db(x, name):
    return 10 * np.log10(np.square(x).mean() / np.square(wb.fake_quantize(x, name) - x).mean())


@pytest.mark.parametrize("name", SEARCH_SCHEMES)
def test_search_is_never_worse_in_any_block(name):
    x, importance = make_heavy_tailed(60, 203), random_normal(203) ** 4
    for weights, options in [(1.0, {}), (importance, {"importance": importance})]:
        baseline = compute_block_errors(x, name, weights, search=False)
        searched = compute_block_errors(x, name, weights, search=True, **options)
        assert (searched <= baseline * (1 + 1e-5)).all()
        assert searched.sum() < baseline.sum()


@pytest.mark.parametrize("name", ["q4_k", "nf4-2level"])
def test_search_reduces_error_with_nested_scales(name):
    x = make_heavy_tailed(60, 512)
    assert (
        compute_block_errors(x, name, search=True).sum() < compute_block_errors(x, name, search=False).sum()
    )


def test_importance_reduces_weighted_error():
    x, weights = make_heavy_tailed(3, 20000), random_normal(20000) ** 4
    weighted = compute_block_errors(x, "int3-g32-search", weights, importance=weights)
    assert weighted.sum() < 0.9 * compute_block_errors(x, "int3-g32-search", weights).sum()


@pytest.mark.parametrize("factor", [2.0**-110, 2.0**110])
def test_search_is_invariant_to_importance_scale(factor):
    x, weights = make_heavy_tailed(8, 128) * 2.0 ** np.array([[-30], [30]] * 4), random_normal(128) ** 2 + 0.1
    expected = wb.fake_quantize(x, "int3-g32-search", importance=weights)
    assert_same_bits(wb.fake_quantize(x, "int3-g32-search", importance=weights * factor), expected)


@pytest.mark.parametrize(
    ("name", "importance", "message"),
    [
        ("int4", np.ones(8), "search=True"),
        ("int4-search", np.ones(7), r"must have shape \(8,\)"),
        ("int4-search", -np.ones(8), "negative"),
        ("int4-search", np.full(8, np.nan), "NaN"),
        ("int4-search-had4", np.ones(8), "rotation"),
    ],
)
def test_quantize_rejects_invalid_importance(name, importance, message):
    with pytest.raises(ValueError, match=message):
        wb.quantize(random_normal(2, 8), name, importance=importance)


@pytest.mark.parametrize(("bits", "optimum_db"), [(1, 4.40), (2, 9.30), (3, 14.62), (4, 20.22), (5, 26.01)])
def test_lloyd_max_reaches_the_gaussian_optimum(bits, optimum_db):
    assert compute_sqnr_db(random_normal(512, 1024), f"lloyd{bits}-tensor") == pytest.approx(
        optimum_db, abs=0.06
    )


@pytest.mark.parametrize("bits", range(2, 9))
def test_fitted_code_book_has_higher_sqnr_than_uniform_grid(bits):
    x = make_heavy_tailed(256, 512)
    assert compute_sqnr_db(x, f"lloyd{bits}-g64") > compute_sqnr_db(x, f"int{bits}-g64")


def test_fitted_code_book_is_exact_for_few_distinct_values():
    x = np.resize(np.float32([-2, 0, 0.5]), (8, 64))
    assert np.array_equal(wb.fake_quantize(x, "lloyd2"), x)


def build_hadamard_matrix(column_count, size):
    """Build a block-diagonal matrix, splitting the remainder into the largest powers of two that fit."""
    blocks = []
    while column_count:
        size = min(size, 1 << column_count.bit_length() - 1)
        index = np.arange(size)
        blocks.append(torch.tensor((-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)))
        column_count -= size
    return torch.block_diag(*blocks)


@pytest.mark.parametrize(
    ("column_count", "size"), [(64, 2), (45, 8), (96, 32), (203, 64), (7, 128), (1100, 1024)]
)
def test_rotation_equals_the_explicit_matrix(column_count, size):
    x = torch.from_numpy(random_normal(131, column_count))
    expected = x.double() @ build_hadamard_matrix(column_count, size)
    torch.testing.assert_close(
        apply_rotation(x, size, torch.empty_like(x)), expected.float(), atol=1e-5, rtol=0
    )


def test_the_largest_rotation_is_its_own_inverse_on_long_ragged_rows():
    x = torch.from_numpy(random_normal(3, 20011))
    rotated = apply_rotation(x, 4096, torch.empty_like(x))
    assert rotated[:, 4096] == pytest.approx(x[:, 4096:8192].sum(1) / 64, abs=1e-5)
    torch.testing.assert_close(apply_rotation(rotated, 4096, rotated), x, atol=1e-5, rtol=0)


def test_rotation_improves_sqnr_with_outliers():
    x = random_normal(64, 256)
    x[:, ::64] *= 30
    assert compute_sqnr_db(x, "int4-g64-had64") > compute_sqnr_db(x, "int4-g64") + 3
