"""Expansion of a sweep's arguments into schemes, and the call that the table records."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import workbench as wb
from tests.helpers import random_normal
from workbench.sweeps.grid import expand_grid


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ((["int", "fp", "nf4"], [3, 4], [32]), "int3-g32 int4-g32 e2m0-g32 e2m1-g32 e3m0-g32 nf4"),
        (("INT-asym", 4, ["row", "tensor", (8, 8)]), "int4-row-asym int4-tensor-asym int4-8x8-asym"),
        ((["int", "fp"], np.array([2, 8]), np.array([16])), "int2-g16 int8-g16 e4m3-g16 e5m2-g16"),
        ((["int8", "mxfp4"], [3], [64]), "int8-g64 mxfp4"),
        ((["int4-row", "int-g16", wb.scheme("int3-g8")], [5], [64]), "int4-row int5-g16 int3-g8"),
        (([wb.scheme("int4", symmetric=False)], None, [8, 16]), "int4-g8-asym int4-g16-asym"),
        ((None, [6], [32]), "int6-g32 int6-g32-asym e2m3-g32 e3m2-g32 mxfp6"),
        ((None, [2], [64]), "int2-g64 int2-g64-asym lloyd2-g32"),
        ((None, None, None, ["nf4", "int4", "int4-row"]), "nf4 int4-row"),
        ((iter(["lloyd"]), iter([1]), iter([8]), "q4_0"), "lloyd1-g8 q4_0"),
    ],
)
def test_expand_grid_lists_expected_schemes(arguments, expected):
    assert [str(scheme) for scheme in expand_grid(*arguments)] == expected.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formats": ["fp"], "bits": [2]}, "fp has 3 to 8"),
        ({"formats": ["int"], "bits": [4, 16]}, "16 bits.*int has 2 to 8"),
        ({"bits": [1]}, "lloyd has 1 to 8"),
        ({"bits": ["4"]}, "'4' bits"),
        ({"formats": ["float"]}, "Unknown format.*mxfp4"),
        ({"groups": [0]}, "positive"),
        ({"formats": []}, "no scheme"),
        ({"formats": ["int"], "bits": []}, "no scheme"),
        ({"schemes": []}, "no scheme"),
    ],
)
def test_invalid_grid_error_lists_valid_values(arguments, message):
    with pytest.raises(ValueError, match=message):
        expand_grid(**arguments)


def test_default_grid_includes_best_four_bit_formats():
    assert {"q4_k", "iq4_nl", "nf4-2level"} <= {str(scheme) for scheme in expand_grid()}


def test_recorded_call_reproduces_sweep(tmp_path):
    save_file({"w": random_normal(4, 64)}, tmp_path / "w.safetensors")
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 4)
    arguments = {
        "formats": ["int", wb.scheme("int3")],
        "bits": np.array([4]),
        "groups": (size for size in [np.int64(32), (np.int64(2), 8), "row"]),
        "schemes": wb.scheme("codebook", levels=[-1, 0.1, 1]),
        "metrics": "cosine",
    }
    one_scheme = {"schemes": ["int4"]}
    for source, source_argument, options in [
        (None, None, one_scheme),
        (None, wb.load(), one_scheme),
        (None, tmp_path / "w.safetensors", arguments),
        (None, wb.load(tmp_path / "w.safetensors"), one_scheme),
        (random_normal(4, 64), random_normal(4, 64), one_scheme),
        (layer, wb.load(layer, everything=True), one_scheme),
    ]:
        table = wb.sweep(source_argument, **options, progress=False)
        pd.testing.assert_frame_equal(eval(table.attrs["call"], {"wb": wb, "source": source}), table)


@pytest.mark.parametrize(
    "grid",
    [
        {"groups": range(1, 10**12)},
        {"bits": range(10**12)},
        {"schemes": itertools.repeat("int4")},
        {"formats": ["int"], "groups": range(1, 3000)},
    ],
)
def test_grid_above_scheme_limit_is_rejected(grid):
    with pytest.raises(ValueError, match="limit of 10,000 schemes"):
        wb.sweep(**grid)


def test_table_above_row_limit_is_rejected():
    with pytest.raises(ValueError, match="limit of 20,000,000 rows"):
        wb.sweep(dict.fromkeys(range(21_000), np.ones(4)), formats="int4", groups=range(1, 1001))
