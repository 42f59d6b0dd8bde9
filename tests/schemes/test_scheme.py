"""Schemes are values that print as a short name and parse back."""

import contextlib
import dataclasses
import itertools
import pickle

import numpy as np
import pytest

import workbench as wb
from tests import reference
from tests.helpers import FLOAT_FORMATS
from workbench.schemes import PRESETS

OPTION_AXES = [
    [{}, {"group": 24}, {"group": "row"}, {"group": "tensor"}, {"block": (128, 1)}, {"block": (-1, 8)}],
    [{}, {"symmetric": False}, {"scale_levels": 1}, {"scale_levels": 2}, {"bias": 2, "specials": "nan"}],
    [{}, {"scale": "f32"}, {"scale": "e4m3"}, {"scale": "e8m0"}, {"scale": "e8m0", "scale_rule": "even"}],
    [{}, {"search": True, "rotate": 32}, {"search": False}],
    [{}, {"rounding": "stochastic", "seed": 7}, {"rounding": "toward_zero"}],
]


@pytest.mark.parametrize("name", ["int4", "e4m3", "e2m1", "lloyd3", "codebook[-1.5,1e-05,0.1]", *PRESETS])
def test_every_option_combination_round_trips_through_its_name(name):
    schemes = []
    for combination in itertools.product(*OPTION_AXES):
        with contextlib.suppress(ValueError):
            schemes.append(
                wb.scheme(name, **{key: value for part in combination for key, value in part.items()})
            )
    assert len(set(schemes)) >= 36
    for scheme in schemes:
        assert wb.scheme(str(scheme)) == scheme == pickle.loads(pickle.dumps(scheme))
    assert len({dataclasses.astuple(scheme) for scheme in schemes}) == len(set(map(str, schemes)))


def test_scheme_is_immutable_and_hashable():
    scheme = wb.scheme("int4", group=128, symmetric=False)
    assert repr(scheme) == "scheme('int4-g128-asym')"
    assert {scheme: 1}[wb.scheme(" INT4-asym-g128 ")] == 1
    assert wb.scheme("int4-asym", block=np.array([1, 128])) == scheme
    assert wb.scheme(scheme, group=np.int64(32), symmetric=True) == wb.scheme("int4-g32")
    with pytest.raises(dataclasses.FrozenInstanceError):
        scheme.block = (1, 32)


def test_integer_scheme_defaults():
    scheme = wb.scheme("int4")
    assert (scheme.symmetric, scheme.rounding, scheme.scale, scheme.block) == (
        True,
        "nearest",
        "bf16",
        (1, -1),
    )


def test_code_book_accepts_levels_in_any_order_and_container():
    containers = [[1, -1, 0], (-1.0, -0.0, 1.0), {0, 1, -1}, range(-1, 2), np.float16([0, 1, -1])]
    assert {str(wb.scheme("codebook", levels=levels)) for levels in containers} == {"codebook[-1,0,1]-row"}


@pytest.mark.parametrize("name", FLOAT_FORMATS)
def test_float_levels_match_reference(name):
    levels = wb.scheme(name).levels()
    assert np.array_equal(levels[levels >= 0], reference.list_float_magnitudes(wb.scheme(name).element))
    assert np.array_equal(levels, -levels[::-1])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        *[(name, {}, "int2 to int8.*mxfp4") for name in ("int9", "int1", "fp8", "e5m5", "e0m3", "", "a[")],
        ("int4-fast", {}, "g128.*asym"),
        ("int4-g32-g64", {}, "twice"),
        ("int4-g0", {}, "positive"),
        *[("int4", {"group": group}, "positive integer") for group in (0, -2, 1.5, 32.0, True, "32", {})],
        *[("int4", {"block": block}, "rows, columns") for block in (32, (0, 1), (1, 2, 3), (True, 32))],
        ("int4", {"group": 32, "block": (1, 32)}, "not both"),
        ("int4", {"groups": 32}, "group, block"),
        ("int4", {"scale": "f8"}, "'bf16', 'f32'"),
        ("int4", {"rounding": "up"}, "'nearest', 'stochastic'"),
        ("int4", {"scale_rule": "floor"}, "e8m0"),
        ("int4-asym-e8m0", {"scale_rule": "floor"}, "'rceil'"),
        ("int4", {"rotate": 24}, "16, 32"),
        ("int4", {"seed": -1}, "from 0"),
        ("int4", {"bias": 3}, "Its options are"),
        ("e4m3", {"symmetric": False}, "Its options are"),
        ("e4m3", {"bias": 500}, "from 0 to 100"),
        ("e1m2", {"specials": "ieee"}, "'none' or 'nan'"),
        ("mxfp4", {"scale": "f32"}, "Its options are"),
        ("nf4", {"scale": "e8m0"}, "'f32'"),
        *[
            ("codebook", {"levels": levels}, "2 to 256")
            for levels in (None, [1], [1, 1], [0, np.nan], [0, 3e38], [0, 1e99], "ab", [[0, 1]], range(257))
        ],
    ],
)
def test_invalid_scheme_error_lists_valid_values(name, options, message):
    wb.scheme("int4", block=(1, 32))  # a cached scheme must not mask an invalid option that compares equal
    with pytest.raises(ValueError, match=message):
        wb.scheme(name, **options)


def test_scheme_rejects_non_string_name():
    with pytest.raises(TypeError, match="int4"):
        wb.scheme(4)
