"""`benchmark`, `tune` and `assembly` on the GPU. Nothing here asserts a speed."""

import pytest
import torch

import workbench as wb
from tests.benchmarks import gpu as gpu_benchmark
from tests.vectors import make_gaussian
from workbench.hardware import limits
from workbench.hardware.clock import Timing
from workbench.ops.matmul import programs
from workbench.tuning import trials
from workbench_kernels.cuda import launcher

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def _shrink_and_isolate_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.ops.cuda.microbenchmarks._TENSOR_CORE_REPEATS", 1)
    monkeypatch.setattr(limits, "_MEMORY_BYTES", 1 << 20)
    monkeypatch.setenv("WORKBENCH_TUNING_LOG", str(tmp_path / "tuning.jsonl"))
    programs.reload_tuning_log()
    yield
    programs.reload_tuning_log()


def test_benchmark_times_each_operation_on_gpu():
    speeds = wb.benchmark("int4-g128", shape=(36, 256), batches=[2], progress=False, device="cuda")
    assert speeds["operation"].tolist() == ["quantize", "dequantize", "linear"]
    assert set(zip(speeds["status"], speeds["device"], strict=True)) == {("ok", "cuda:0")}
    assert (speeds[["median_ms", "limit_ms", "dense_ms"]] > 0).all(axis=None)
    assert speeds.attrs["call"].endswith("device='cuda:0')")


@pytest.mark.parametrize("operation", ["linear", "int_matmul", "bit_matmul"])
def test_tune_verifies_candidates_and_applies_the_fastest(operation, monkeypatch):
    monkeypatch.setattr(
        trials.TuningRun, "time_candidate", lambda self, candidate: Timing(candidate.schedule.stages, 0)
    )
    trial_table = wb.tune(
        operation, (4, 16, 256), space={"stages": [1]}, search="grid", progress=False, device="cuda"
    )
    assert set(trial_table["status"]) == {"ok"}
    assert trial_table["stages"].iloc[0] > trial_table["stages"].iloc[-1] == 1
    codes = torch.ones(4, 256, dtype=torch.uint8).cuda()
    weights = torch.ones(16, 256, dtype=torch.int8).cuda()
    calls = {
        "linear": lambda: wb.linear(codes.bfloat16(), wb.quantize(weights.float(), "int4-g128")),
        "int_matmul": lambda: wb.int_matmul(codes, weights.T),
        "bit_matmul": lambda: wb.bit_matmul(wb.bitpack(codes, 1), wb.bitpack(weights, 1)),
    }
    with launcher.record_launches() as launched:
        calls[operation]()
    assert launched[-1][0].options[2].stages == 1


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        ({"warp_rows": [24]}, "powers of two"),
        ({"stages": [99], "gemv": [False]}, "shared memory"),
        ({"unroll": [2]}, "warp_outputs"),
    ],
)
def test_tune_rejects_unsupported_schedules(space, cause):
    with pytest.raises(ValueError, match=cause):
        wb.tune("int_matmul", (4, 16, 256), space=space, progress=False, device="cuda")


def test_assembly_returns_ptx():
    x = make_gaussian(9, 203).cuda()
    assert "ld.global.u32" in wb.assembly(lambda: wb.quantize(x, "int4-g32"))


def test_gpu_benchmark_verifies_every_result():
    table = gpu_benchmark.compare_with_torch(is_quick=True)
    assert set(table["target"].dropna().str[-1]) == {"x"}
    assert (table["ours_us"] > 0).all()
    assert (
        table.loc[table["peer"].isin(["copy", "eager torch", "bf16 cuBLAS", "torch._int_mm"]), "peer_us"]
        .notna()
        .all()
    )
