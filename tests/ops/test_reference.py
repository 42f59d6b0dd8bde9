"""Bitwise comparisons of plain schemes with the reference quantizer."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import (
    FLOAT_FORMATS,
    INTEGER_FORMATS,
    assert_matches_reference,
    assert_same_bits,
    random_normal,
)

CODE_BOOKS = {
    "two levels": [-1, 1],
    "uneven": [-3, -1, 0, 0.5, 2],
    "positive": [0.25, 0.5, 1],
    "sixteen": np.sinh(np.linspace(-2, 2, 16)),
    "seventeen": np.arange(-8, 9),
    "largest": np.sinh(np.linspace(-3, 2, 256)),
}
CUSTOM_FLOAT_FORMATS = [
    "e4m3-bias11",
    "e4m3-specials_ieee",
    "e3m2-bias0-specials_nan",
    "e5m2-specials_none",
    "e5m6",
]
BLOCKS = [(1, 1), (1, 7), (1, 16), (1, 24), (1, 100), (1, 128), (1, -1), (-1, -1)]
BLOCKS += [(128, 1), (32, 32), (3, 5), (-1, 1), (-1, 48), (2, -1)]
# One tile, many tiles, rows longer than a tile, narrow matrices, and rows that are not byte-aligned.
SHAPES = [(1, 1), (7, 45), (130, 384), (3, 20011), (2, 40960), (9001, 3), (300, 100), (2, 3, 67), (17,)]


def make_varied_rows(*shape):
    """Return rows of different magnitudes, with exact ties, signed zeros and an all-zero row."""
    x = random_normal(*shape) * np.exp2(np.round(2 * random_normal(shape[0], 1, seed=1)))
    x[1], x[2], x[3, ::3] = np.round(4 * x[1]) / 4, 0, -0.0
    return x


@pytest.mark.parametrize("name", INTEGER_FORMATS + FLOAT_FORMATS + CUSTOM_FLOAT_FORMATS)
def test_every_element_format_matches_reference(name):
    for scale in ("bf16", "f32", "e8m0"):
        assert_matches_reference(make_varied_rows(24, 203), name, group=24, scale=scale)


@pytest.mark.parametrize("name", ["int2", "int3-asym", "e2m1", "int5", "e3m2", "int7"])
def test_short_unaligned_rows_match_reference(name):
    for columns in (1, 9, 35):
        assert_matches_reference(make_varied_rows(4101, columns), name)
    assert_matches_reference(make_varied_rows(4101, 3), name, block=(-1, -1))


@pytest.mark.parametrize("rounding", ["nearest", "toward_zero", "ties_away"])
@pytest.mark.parametrize("name", ["int2", "int8", "int4-asym", "e2m1", "e4m3", "e3m0", "e1m2"])
def test_rounding_modes_match_reference(name, rounding):
    for scale in ("bf16", "e8m0"):
        assert_matches_reference(make_varied_rows(24, 203), name, group=32, scale=scale, rounding=rounding)


@pytest.mark.parametrize("rounding", ["nearest", "toward_zero", "ties_away"])
@pytest.mark.parametrize("code_book", CODE_BOOKS)
def test_code_books_match_reference(code_book, rounding):
    for scale in ("bf16", "e8m0"):
        options = {"levels": CODE_BOOKS[code_book], "group": 32, "scale": scale, "rounding": rounding}
        assert_matches_reference(make_varied_rows(24, 203), "codebook", **options)


@pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning")
@pytest.mark.parametrize("name", ["int4", "int4-asym", "e2m1"])
@pytest.mark.parametrize(
    ("scale", "exponents"),
    [
        ("f32", (-150, 120)),
        ("bf16", (-140, 120)),
        ("f16", (-28, 15)),
        ("e4m3", (-12, 8)),
        ("e8m0", (-140, 120)),
    ],
)
def test_scale_formats_match_reference_from_underflow_to_maximum(name, scale, exponents):
    x = random_normal(2000, 16) * np.exp2(np.linspace(*exponents, 2000))[:, None]
    assert_matches_reference(x.astype(np.float32), name, scale=scale)


@pytest.mark.parametrize("rule", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("name", ["int2", "int4", "int8", "e2m1", "e4m3", "e5m2", "e3m0", "e2m1-bias20"])
def test_power_of_two_rules_match_reference_at_every_bfloat16_amax(name, rule):
    amaxes = (np.arange(0x0080, 0x7000, dtype=np.uint32) << 16).view(np.float32)
    assert_matches_reference(amaxes[:, None] * np.float32([0.3, -1]), name, scale="e8m0", scale_rule=rule)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", ["int3", "int4-asym", "e4m3"])
def test_every_block_shape_matches_reference_on_every_tiling(name, shape):
    for block in BLOCKS:
        assert_matches_reference(random_normal(*shape), name, block=block)


@pytest.mark.parametrize("block", [(128, 1), (128, 128), (100, 33)], ids=str)
def test_tall_blocks_match_reference_in_multi_tile_rows(block):
    assert_matches_reference(random_normal(130, 11001), "int5", block=block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_torch_dtypes_match_reference(dtype):
    x = torch.from_numpy(make_varied_rows(70, 203)).to(dtype)
    for block in [(1, 32), (-1, -1), (8, 8)]:
        assert_matches_reference(x, "int4", block=block)
    assert wb.fake_quantize(x, "int4").dtype == dtype
    assert wb.quantize(x, "int4").dequantize().dtype == torch.float32


@pytest.mark.parametrize("dtype", [np.float16, np.float64, ">f4", ">f8", "bfloat16"], ids=str)
def test_numpy_dtypes_match_reference(dtype):
    pytest.importorskip("ml_dtypes")  # registers the bfloat16 dtype
    x = make_varied_rows(7, 45).astype(dtype)
    assert_matches_reference(x, "int4", group=32)
    assert wb.fake_quantize(x, "int4").dtype == x.dtype.newbyteorder("=")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_streaming_stores_match_regular_stores(dtype):
    rows = torch.from_numpy(random_normal(8, 4096)).to(dtype)
    copy_count = (25 << 20) // rows.nbytes
    x, expected = rows.repeat(copy_count, 1), wb.fake_quantize(rows, "int4-g32").repeat(copy_count, 1)
    for selection in (slice(None), slice(-5)):  # full vectors, then a partial last vector
        flat = x.flatten()[selection]
        q = wb.quantize(flat, "int4-g32")
        assert torch.equal(wb.fake_quantize(flat, "int4-g32"), q.dequantize(dtype))
        assert torch.equal(q.dequantize(dtype)[:-32], expected.flatten()[selection][:-32])
    assert torch.equal(wb.fake_quantize(x, "int4-g32"), expected)
    assert_same_bits(wb.fake_quantize(x, "int4-4x48")[-8:], wb.fake_quantize(rows, "int4-4x48"))
