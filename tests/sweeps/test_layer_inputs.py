import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests.methods.layers import compute_output_error, make_layer
from workbench.sweeps import Sweep

WEIGHT, X, OTHER_X = make_layer()
WEIGHTS, INPUTS = {"a": WEIGHT, "b": WEIGHT.flip(0) * 3}, {"a": X, "b": OTHER_X}


def compute_output_sqnr(weight, dequantized, x):
    return 10 * np.log10(
        compute_output_error(weight, 0 * weight, x) / compute_output_error(weight, dequantized, x)
    )


@pytest.mark.parametrize("row_count", [20, 600])
def test_output_sqnr_matches_matmul_reference(row_count):
    table = wb.sweep(WEIGHT, schemes=["int4-g32", "int8"], inputs=X[:row_count])
    expected = [
        compute_output_sqnr(WEIGHT, wb.fake_quantize(WEIGHT, name), X[:row_count]) for name in table["scheme"]
    ]
    assert table["output_sqnr_db"].tolist() == pytest.approx(expected, abs=1e-3)
    pd.testing.assert_frame_equal(
        table.drop(columns="output_sqnr_db"), wb.sweep(WEIGHT, schemes=table["scheme"])
    )


@pytest.mark.parametrize("calibration", [None, OTHER_X])
def test_methods_are_evaluated_on_held_out_rows(calibration):
    methods = ["rtn", "gptq", "awq"]
    table = wb.sweep(WEIGHT, schemes=["int4-g32"], methods=methods, inputs=X, calibration=calibration)
    assert table["scheme"].tolist() == ["int4-g32", "int4-g32 + gptq", "int4-g32 + awq"]
    calibration_rows, evaluation_rows = (X[:450], X[450:]) if calibration is None else (OTHER_X, X)
    for row in table.to_dict("records"):
        dequantized = wb.calibrate_weight(WEIGHT, "int4-g32", row["method"], calibration_rows).dequantize()
        assert row["output_sqnr_db"] == pytest.approx(
            compute_output_sqnr(WEIGHT, dequantized, evaluation_rows), abs=1e-3
        )
        assert row["mse"] == pytest.approx(float((dequantized - WEIGHT).square().mean()), rel=1e-4)
    rtn, gptq, awq = table.to_dict("records")
    assert gptq["sqnr_db"] < rtn["sqnr_db"]
    assert gptq["output_sqnr_db"] > rtn["output_sqnr_db"] + 2
    assert awq["bits_per_value"] == pytest.approx(rtn["bits_per_value"] + 32 / 37)


def test_data_free_methods_need_no_inputs_and_names_round_trip():
    table = wb.sweep(WEIGHTS, schemes=["int4-g32"], methods=["hqq", "rtn"])
    assert "output_sqnr_db" not in table
    repeated = wb.sweep(WEIGHTS, schemes=table["scheme"].unique())
    pd.testing.assert_frame_equal(wb.summarize(repeated), wb.summarize(table))


def test_summary_averages_output_noise_ratios():
    table = wb.sweep(WEIGHTS, schemes=["int4-g32"], inputs=INPUTS)
    expected = -10 * np.log10((10 ** (-table["output_sqnr_db"] / 10)).mean())
    assert wb.summarize(table)["output_sqnr_db"].item() == pytest.approx(expected)


def test_store_reuses_rows_only_for_same_inputs_and_method(tmp_path):
    def count_reused_rows(**changes):
        options = {"schemes": ["int4-g32"], "methods": ["rtn", "gptq"], "inputs": X} | changes
        sweep = Sweep(WEIGHT, store=tmp_path, **options)
        pd.testing.assert_frame_equal(sweep.finish(), wb.sweep(WEIGHT, **options))
        return sweep.reused_rows

    assert [count_reused_rows(), count_reused_rows(), count_reused_rows(methods=["rtn", "search"])] == [
        0,
        2,
        1,
    ]
    assert [
        count_reused_rows(inputs=OTHER_X),
        count_reused_rows(calibration=OTHER_X),
        count_reused_rows(methods=["rtn"]),
    ] == [0, 0, 0]
    assert count_reused_rows(methods=["rtn"], inputs=None) == 0


def test_method_failures_are_reported_in_status_column():
    weights = {"nan": torch.full_like(WEIGHT, torch.nan), "huge": WEIGHT * 1e9, "tiny": WEIGHT * 1e-9}
    with_gptq = wb.sweep(weights, schemes=["int4-g32-f16 + gptq"], inputs=X)
    assert with_gptq["status"].tolist() == ["non-finite input", "scale overflow", "ok"]
    assert with_gptq["flushed_blocks"].tolist() == [0, 0, 37 * 3]


def test_inputs_match_by_suffix_and_unmatched_tensors_are_left_out():
    table = wb.sweep(WEIGHTS, schemes=["int8"], inputs={"model.a": X})
    assert table["tensor"].tolist() == ["a"]
    assert table.attrs["left_out"] == {"b": "it has no inputs"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["gptq"]}, "needs each layer's inputs"),
        ({"inputs": {"c": X}}, "none of the tensors"),
        ({"inputs": X[:, 1:]}, "For the tensor 'a'.*80 values"),
        ({"inputs": X * torch.nan}, "NaN"),
        ({"inputs": X, "calibration": X, "methods": ["gptq"]}, "differ from inputs"),
        ({"methods": []}, "must not be empty"),
    ],
)
def test_sweep_rejects_invalid_inputs_on_construction(options, message):
    with pytest.raises(ValueError, match=message):
        Sweep(WEIGHTS, schemes=["int8"], **options)


def test_report_includes_output_sqnr(tmp_path):
    table = wb.sweep(WEIGHTS, schemes=["int4-g32", "int8"], methods=["rtn", "gptq"], inputs=INPUTS)
    page = wb.report(table, tmp_path / "report.md").read_text()
    assert "Output SQNR (dB)" in page
    assert "inputs=inputs" in page
