"""A sweep's metrics match those computed from quantize and dequantize."""

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests.helpers import REPRESENTATIVE_SCHEMES, as_float32, random_normal

pytestmark = pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning")


def run_sweep(source, schemes, **options):
    return wb.sweep(source, schemes=schemes, progress=False, **options)


def assert_row_matches_reference(row, x, **options):
    try:
        q = wb.quantize(x, row["scheme"], **options)
    except wb.ScaleOverflowError:
        assert row["status"] == "scale overflow", row["scheme"]
        return
    x, y = as_float32(x).astype(float), as_float32(q.dequantize()).astype(float)
    error, power, dequantized_power = y - x, np.mean(x * x), np.mean(y * y)
    mse = np.mean(error**2)
    expected = {
        "values": x.size,
        "bits_per_value": q.bits_per_value,
        "mse": mse,
        "max_error": abs(error).max(),
        "signal_power": power,
        "flushed_share": np.mean((y == 0) & (x != 0)),
        "calc_diff": mse / (power + dequantized_power),
    }
    assert row["status"] == "ok", row["scheme"]
    for name in expected.keys() & row.keys():
        assert row[name] == pytest.approx(expected[name], rel=1e-5, abs=0), (row["scheme"], name)
    assert row["sqnr_db"] == pytest.approx(10 * np.log10(power / mse) if mse else np.inf, abs=1e-4)
    if "bias" in row:
        cosine = np.mean(x * y) / np.sqrt(power * dequantized_power) if dequantized_power else np.nan
        assert row["bias"] == pytest.approx(error.mean(), abs=1e-6 * np.sqrt(mse)), row["scheme"]
        assert row["cosine"] == pytest.approx(cosine, abs=1e-6, nan_ok=True), row["scheme"]


@pytest.mark.parametrize("shape", [(7, 45), (130, 384), (3, 20011), (700, 21), (5,)], ids=str)
def test_all_metrics_match_reference_for_every_family(shape):
    x = random_normal(*shape) * np.exp(random_normal(*shape, seed=1))
    table = run_sweep(x, REPRESENTATIVE_SCHEMES, metrics="all")
    assert list(table["scheme"]) == list(
        dict.fromkeys(str(wb.scheme(name)) for name in REPRESENTATIVE_SCHEMES)
    )
    for row in table.to_dict("records"):
        assert_row_matches_reference(row, x)


@pytest.mark.parametrize("magnitude", [1e-42, 1e-30, 1e-7, 1e-5, 1e8, 1e20, 7e37])
def test_metrics_match_reference_at_extreme_magnitudes(magnitude):
    x = random_normal(40, 256) * np.float32(magnitude)
    names = ["int4-g32", "int8-g32-f16", "int8-tensor", "int4-g32-asym", "int4-g32-had16", "mxfp8", "nvfp4"]
    for row in run_sweep(x, [*names, "nf4", "binary"], metrics="all").to_dict("records"):
        assert_row_matches_reference(row, x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_schemes_sharing_blocks_match_reference_for_each_dtype(dtype):
    x = torch.from_numpy(random_normal(300, 100)).to(dtype).T
    grid = {"formats": ["int"], "bits": [3, 8], "groups": [7, 32, "row", "tensor", (32, 32), (128, 1)]}
    for row in wb.sweep(x, **grid, progress=False).to_dict("records"):
        assert_row_matches_reference(row, x)


def test_metrics_are_independent_of_thread_count(on_one_thread):
    arguments = random_normal(700, 1000), ["int4-g32", "int4-tensor"]
    pd.testing.assert_frame_equal(
        on_one_thread(run_sweep, *arguments), run_sweep(*arguments), check_exact=True
    )


def test_importance_affects_only_schemes_with_scale_search():
    tensors = {"a": random_normal(8, 64), "b": random_normal(8, 96)}
    importance = {name: random_normal(x.shape[1]) ** 4 for name, x in tensors.items()}
    table = run_sweep(tensors, ["int4-g32", "int4-g32-search"], importance=importance, metrics="all")
    for row in table.to_dict("records"):
        options = {"importance": importance[row["tensor"]]} if "search" in row["scheme"] else {}
        assert_row_matches_reference(row, tensors[row["tensor"]], **options)
    with pytest.raises(ValueError, match="no scheme has one"):
        run_sweep(tensors, ["int4"], importance=importance)
    with pytest.raises(ValueError, match="'b'"):
        run_sweep(tensors, ["int4-search"], importance={"a": importance["a"]})
    with pytest.raises(ValueError, match=r"'b'.*one weight a column"):
        run_sweep(tensors, ["int4-search"], importance=importance["a"])


def test_clipped_share_counts_values_half_a_step_beyond_max_level():
    x = np.float32([7.5, -7.1, 6.9, 6, 1, 0, 0, 0])  # the floor rule gives scale 1; e2m1 ends 4, 6
    assert run_sweep(x, ["mxfp4", "int4-f32"], metrics="all")["clipped_share"].tolist() == [2 / 8, 0]


@pytest.mark.parametrize("name", ["int8-g32-f16", "int8-g32-asym-f16", "q8_0", "q4_1", "nvfp4-g32", "mxfp4"])
def test_flushed_blocks_are_counted(name):
    x = random_normal(300, 64)
    x[:3, :32] *= 1e-42
    x[5] = 0
    assert not wb.fake_quantize(x, name)[:3, :32].any()
    assert run_sweep(x, [name], metrics="all")["flushed_blocks"].tolist() == [3]


def test_per_tensor_underflow_counts_one_block():
    assert run_sweep(random_normal(300, 300) * 1e-5, ["int8-tensor-e4m3"])["flushed_blocks"].tolist() == [1]


def test_failures_are_reported_in_status_column():
    tensors = {
        "nan": random_normal(4, 64),
        "huge": random_normal(4, 64) * 1e8,
        "zeros": np.zeros(64),
        "empty": np.zeros(0),
    }
    tensors["nan"][3, 63] = np.nan
    table = run_sweep(tensors, ["int4-g32", "int4-g32-f16"])
    assert table["status"].tolist() == [*["non-finite input"] * 2, "ok", "scale overflow", "ok", "ok"]
    assert table.loc[table["status"] != "ok", ["sqnr_db", "mse", "max_error"]].isna().all(axis=None)
    assert table["mse"].tolist()[-2:] == [0, 0]
    assert table.attrs["left_out"] == {"empty": "it is empty"}
    with pytest.raises(ValueError, match="nothing to sweep"):
        run_sweep(np.zeros((0, 4)), ["int4"])


def test_unknown_metric_error_lists_valid_metrics():
    with pytest.raises(ValueError, match="cosine"):
        run_sweep(random_normal(4), ["int4"], metrics=["psnr"])


@pytest.mark.hub
def test_distilgpt2_matches_other_libraries():
    """As measured with torchao, gguf and bitsandbytes on the same 24 weights."""
    expected = {
        "int8-row": 38.85,
        "e4m3-row": 31.61,
        "mxfp8": 30.38,
        "mxfp8-rceil": 31.54,
        "q8_0": 44.93,
        "int4-g32": 20.02,
        "int4-g64": 19.14,
        "int4-g128": 18.25,
        "int3-g64-asym": 13.85,
        "int4-g32-asym": 21.62,
        "int4-g64-asym": 20.44,
        "int4-g128-asym": 19.37,
        "mxfp4": 18.59,
        "mxfp4-even": 18.83,
        "nvfp4": 20.49,
        "nf4": 20.49,
        "q4_0": 20.89,
    }
    summary = wb.summarize(run_sweep("distilbert/distilgpt2", list(expected))).set_index("scheme")
    assert set(summary["values"]) == {42_467_328}
    assert summary["sqnr_db"].to_dict() == pytest.approx(expected, abs=0.1)


def test_cached_launch_keeps_no_state_between_tensors():
    tensors = {str(seed): random_normal(9, 96, seed=seed) * 3.0**seed for seed in range(3)}
    tensors["tiny"] = tensors["0"] * np.float32(1e-30)
    for row in run_sweep(tensors, REPRESENTATIVE_SCHEMES).to_dict("records"):
        assert_row_matches_reference(row, tensors[row["tensor"]])
