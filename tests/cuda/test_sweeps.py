"""Error sweeps on the GPU match the CPU."""

import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_same_metrics
from tests.helpers import REPRESENTATIVE_SCHEMES
from tests.vectors import make_gaussian
from workbench.sweeps.metrics import METRICS
from workbench_kernels.cuda import launcher

pytestmark = pytest.mark.usefixtures("gpu")


def assert_sweeps_agree(tensors, schemes, **options):
    actual, expected = (
        wb.sweep(tensors, schemes=schemes, device=device, progress=False, **options)
        for device in ("cuda", "cpu")
    )
    assert_same_metrics(actual, expected)
    return actual


def test_sweep_matches_cpu_for_each_scheme_family():
    assert_sweeps_agree(make_gaussian(9, 203), REPRESENTATIVE_SCHEMES)


def test_all_metrics_match_cpu_at_extreme_magnitudes():
    x = make_gaussian(40, 256)
    x[3], x[4] = 0, x[4] * 1e-7
    mixed = torch.cat([torch.full((1, 256), 2.0**100), x])
    tensors = {"plain": x, "tiny": x * 1e-30, "huge": x * 1e30, "mixed": mixed, "zeros": x * 0}
    schemes = ["int4-g32", "int4-g32-f16", "int8-tensor", "e2m1-g16-e4m3", "mxfp4", "int4-g32-had16"]
    table = assert_sweeps_agree(tensors, schemes, metrics=list(METRICS))
    assert table["status"].nunique() > 1


def test_blocks_larger_than_a_tile_are_counted_once():
    x = make_gaussian(3, 20000) * torch.tensor([[1.0], [1e-12], [1e-12]])
    assert assert_sweeps_agree(x, ["int4-f16"])["flushed_blocks"].tolist() == [2]


def test_nan_input_yields_nan_metrics():
    tensors = {"good": make_gaussian(4, 64), "bad": make_gaussian(4, 64).fill_diagonal_(torch.nan)}
    assert assert_sweeps_agree(tensors, ["int4-g32"])["sqnr_db"].isna().tolist() == [False, True]


def test_sweep_launches_one_kernel_per_codec_variant_without_recompiling():
    x = make_gaussian(16, 256).cuda()
    with launcher.record_launches() as first:
        wb.sweep(x, formats=["int", "fp"], bits=[4], groups=[32], progress=False)
    with launcher.record_launches() as second:
        table = wb.sweep(x, formats=["int", "fp"], bits=[3, 5, 8], groups=[16, 64, 256], progress=False)
    assert len(table) >= 18
    assert set(second) == set(first)
    assert len(second) == len(first) == 3  # including the tensor statistics


def test_sweep_of_gpu_module_runs_on_gpu():
    model = torch.nn.Linear(64, 16)
    expected = wb.sweep(model, schemes=["int4-g32"], progress=False)
    model.weight = torch.nn.Parameter(model.weight.detach().cuda())
    with launcher.record_launches() as launched:
        assert_same_metrics(wb.sweep(model, schemes=["int4-g32"], progress=False), expected)
    assert launched
