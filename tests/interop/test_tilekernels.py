import numpy as np
import pytest
import torch

import workbench as wb
from tests.vectors import assert_same_bytes, load_vectors, make_gaussian
from workbench.interop.tilekernels import calc_diff, cast, cast_back, per_token_cast, per_token_cast_back

CODE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e2m1": torch.int8}
VECTOR_CASES = [
    (f"token_{fmt}_{dtype}", f"g{group}_", fmt, (1, group))
    for fmt in CODE_DTYPES
    for dtype in ("f32", "bf16")
    for group in (32, 128, 576)
] + [
    (f"block{rows}x{columns}_{fmt}_bf16", "", fmt, (rows, columns))
    for fmt in CODE_DTYPES
    for rows, columns in [(128, 128), (32, 32)] + [(128, 1)] * (fmt == "e4m3")
]


def load_case(file, prefix):
    arrays = load_vectors(f"tilekernels_{file}")
    return arrays["x"], {key.removeprefix(prefix): value for key, value in arrays.items()}


@pytest.mark.parametrize(("file", "prefix", "fmt", "block"), VECTOR_CASES)
@pytest.mark.parametrize("round_sf", [False, True])
def test_cast_matches_vectors_in_every_layout(file, prefix, fmt, block, round_sf):
    x, vectors = load_case(file, f"{prefix}r{round_sf:d}_")
    for column_major, packed in [(False, False), (True, False)] + [(True, True)] * round_sf:
        q, sf = cast(x, fmt, block, round_sf, column_major, packed)
        assert (q.dtype, sf.dtype) == (CODE_DTYPES[fmt], torch.int32 if packed else torch.float32)
        assert sf.stride() == ((1, len(sf) + -len(sf) % 4) if column_major else (sf.shape[1], 1))
        assert_same_bytes(q, vectors["q"])
        assert_same_bytes(sf, vectors["ue8m0" if packed else "sf"])
        assert_same_bytes(cast_back((q, sf), "bf16", block), vectors["y_bf16"])
        if block[0] == 1:
            assert_same_bytes(per_token_cast(x, fmt, block[1], column_major, round_sf, packed)[1], sf)
            assert_same_bytes(per_token_cast_back((q, sf), "fp32", block[1]), vectors["y_f32"])


@pytest.mark.parametrize(("file", "prefix", "fmt", "block"), VECTOR_CASES)
@pytest.mark.parametrize("round_sf", [False, True])
def test_presets_match_vectors(file, prefix, fmt, block, round_sf):
    x, vectors = load_case(file, f"{prefix}r{round_sf:d}_")
    q = wb.quantize(x, f"tilekernels_{fmt}", block=block, scale="e8m0" if round_sf else "f32")
    assert_same_bytes(q.parts["codes"], vectors["q"])
    assert_same_bytes(q.parts["scales"].float(), vectors["sf"])
    assert_same_bytes(q.dequantize(torch.bfloat16), vectors["y_bf16"])


@pytest.mark.parametrize("round_sf", [False, True])
def test_e5m6_matches_vectors(round_sf):
    x, vectors = load_case("token_e5m6_f32", f"r{round_sf:d}_")
    q, sf = per_token_cast(x, "e5m6", 576, round_sf=round_sf)
    assert_same_bytes(q, vectors["q"])
    assert_same_bytes(sf, vectors["sf"])
    assert_same_bytes(per_token_cast_back((q, sf), "fp32", 576, "e5m6"), vectors["y_f32"])
    assert_same_bytes(
        wb.fake_quantize(x, "tilekernels_e5m6", scale="e8m0" if round_sf else "f32"), vectors["y_f32"]
    )


@pytest.mark.parametrize("shape", [(3, 8), (5, 1032), (2, 20_008)])
def test_e5m6_round_trips_at_other_widths(shape):
    x = make_gaussian(*shape)
    y = per_token_cast_back(per_token_cast(x, "e5m6", shape[1]), "fp32", shape[1], "e5m6")
    assert_same_bytes(y, wb.fake_quantize(x, "tilekernels_e5m6"))


@pytest.mark.parametrize("hidden_size", [576, 2048, 2560, 3072, 4096, 6144, 7168])
def test_calc_diff_is_within_upstream_limits(hidden_size):
    x = make_gaussian(4001, hidden_size, dtype=torch.bfloat16)
    for fmt, limit in (("e4m3", 1e-3), ("e2m1", 2e-2)):
        for group, rounded in ((128, False), (hidden_size, True)):
            pair = per_token_cast(x, fmt, group, rounded, rounded, rounded)
            assert limit / 10 < calc_diff(x, per_token_cast_back(pair, "bf16", group)) < limit


def test_calc_diff_matches_formula_and_checks_shapes():
    assert calc_diff(np.float32([1, 2]), torch.tensor([2.0, 2.0])) == pytest.approx(1 / 13)
    assert calc_diff(torch.zeros(3), torch.zeros(3)) == 0
    with pytest.raises(ValueError, match="same shape"):
        calc_diff(torch.zeros(3), torch.zeros(4))


@pytest.mark.parametrize("fmt", CODE_DTYPES)
@pytest.mark.parametrize("packed", [False, True])
def test_cast_handles_zero_tokens(fmt, packed):
    q, sf = per_token_cast(torch.empty(0, 576), fmt, 128, packed, packed, packed)
    assert (len(q), sf.shape) == (0, (0, 2 if packed else 5))
    assert per_token_cast_back((q, sf), "bf16", 128).shape == (0, 576)


@pytest.mark.parametrize("fmt", CODE_DTYPES)
@pytest.mark.parametrize("shape", [(1, 16), (5, 32), (1, 160), (300, 2064)])
def test_numpy_input_gives_numpy_output(fmt, shape):
    x = make_gaussian(*shape)
    y = per_token_cast_back(per_token_cast(x.numpy(), fmt, 16, True, True, True), "fp32", 16)
    assert isinstance(y, np.ndarray)
    assert_same_bytes(y, wb.fake_quantize(x, f"tilekernels_{fmt}-g16-e8m0"))


def test_edge_cases_differ_from_upstream():
    """Upstream dequantizes 3.3e38 to infinity, and can dequantize a NaN to zero."""
    pair = per_token_cast(torch.full((1, 32), 3.3e38), "e2m1", 32, round_sf=True)
    assert per_token_cast_back(pair, "fp32", 32).isfinite().all()
    with pytest.raises(wb.NonFiniteError):
        per_token_cast(torch.full((1, 32), torch.nan), "e2m1", 32, round_sf=True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, q, sf: per_token_cast(x, "e4m3", 32, True, False, True), "needs round_sf"),
        (lambda x, q, sf: per_token_cast(x, "e4m3", 32, False, True, True), "needs use_tma"),
        (lambda x, q, sf: per_token_cast(x, "e5m2", 32), "fmt must be .*, got 'e5m2'"),
        (lambda x, q, sf: per_token_cast(x, "e4m3", 0), "got 0"),
        (lambda x, q, sf: per_token_cast(x[0], "e4m3", 32), "two axes"),
        (lambda x, q, sf: per_token_cast(x[:, :63], "e2m1", 32), "multiple of 2 columns"),
        (lambda x, q, sf: per_token_cast(x[:, :60], "e5m6", 60), "multiple of 8 columns"),
        (lambda x, q, sf: cast(x, "e4m3", 32), "rows, columns"),
        (lambda x, q, sf: per_token_cast_back((q, sf), "fp16", 32), "out must be .*, got 'fp16'"),
        (lambda x, q, sf: per_token_cast_back((q, sf), "fp32", 16), r"\(4, 4\), got \(4, 2\)"),
        (lambda x, q, sf: per_token_cast_back((q, sf.half()), "fp32", 32), "float16"),
        (lambda x, q, sf: per_token_cast_back((x, sf), "fp32", 32), r"codes\.dtype"),
    ],
)
def test_tilekernels_rejects_invalid_arguments(call, message):
    x = make_gaussian(4, 64)
    with pytest.raises(ValueError, match=message):
        call(x, *per_token_cast(x, "e4m3", 32))
