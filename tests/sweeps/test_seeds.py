"""Measurements of stochastic rounding without seed= use and record a fixed seed."""

import pandas as pd
import pytest
import torch

import workbench as wb
from tests.helpers import random_normal
from workbench.analysis.tensor_analysis import TensorAnalyzer
from workbench.sweeps import Sweep

UNSEEDED = "int4-g32-stochastic"
SCHEMES = [UNSEEDED, f"{UNSEEDED}-seed7", "int4-g32"]
WEIGHT = random_normal(8, 64)


@pytest.mark.parametrize("options", [{}, {"inputs": random_normal(16, 64, seed=1)}])
def test_sweep_records_seed_that_reproduces_each_row(options):
    state = torch.get_rng_state()
    table = wb.sweep(WEIGHT, schemes=SCHEMES, **options)
    assert torch.equal(torch.get_rng_state(), state)
    assert table["scheme"].tolist() == SCHEMES
    assert table["seed"].tolist() == [0, 7, pd.NA]
    for row in table.head(2).itertuples():
        dequantized = wb.fake_quantize(WEIGHT, row.scheme, seed=int(row.seed))
        assert row.mse == pytest.approx(float(((dequantized - WEIGHT) ** 2).mean()), rel=1e-5)


def test_sweep_with_method_is_reproducible_and_resumes(tmp_path):
    options = {"schemes": SCHEMES, "methods": ["rtn", "awq"], "inputs": random_normal(16, 64, seed=1)}
    table, resumed = wb.sweep(WEIGHT, store=tmp_path, **options), Sweep(WEIGHT, store=tmp_path, **options)
    pd.testing.assert_frame_equal(wb.sweep(WEIGHT, **options), table)
    pd.testing.assert_frame_equal(resumed.finish(), table)
    assert resumed.reused_rows == 6
    pd.testing.assert_frame_equal(wb.read_table(wb.report(table, tmp_path / "r.parquet")), table)


def test_tensor_analysis_matches_sweep():
    analysis = TensorAnalyzer(WEIGHT).analyze(UNSEEDED)
    assert analysis.scheme == wb.scheme(UNSEEDED)
    assert analysis.mse == pytest.approx(wb.sweep(WEIGHT, schemes=UNSEEDED)["mse"].item(), rel=1e-5)


def test_benchmark_verifies_stochastic_scheme():
    table = wb.benchmark([UNSEEDED, "int4-g32"], shape=(32, 64), batches=[], progress=False)
    assert set(table["status"]) == {"ok"}
    assert table["seed"].tolist() == [0, 0, pd.NA, pd.NA]
