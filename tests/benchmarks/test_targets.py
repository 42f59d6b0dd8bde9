"""Target evaluation and result checks of the benchmark, on synthetic timings."""

import re
from types import SimpleNamespace

import numpy as np

from tests.benchmarks import tables
from tests.benchmarks.targets import TARGETS
from tests.benchmarks.worker import Result
from tests.benchmarks.workloads import WORKLOADS

LIMITS = SimpleNamespace(
    estimate_transfer_seconds=lambda read, written: 1e-3, int8_gop_per_s=100, f32_gop_per_s=50
)


def build_row(workload_name, *results):
    return dict(
        zip(tables.COLUMNS, tables.build_summary_row(WORKLOADS[workload_name], results, LIMITS), strict=True)
    )


def test_every_target_pattern_matches_a_workload():
    assert [
        pattern for pattern in TARGETS if not any(re.fullmatch(pattern, name) for name in WORKLOADS)
    ] == []


def test_summary_excludes_incorrect_peer_and_notes_list_it():
    results = [
        Result("ours", "", "right", "exact", [2e-3]),
        Result("fast", "", "wrong", "saturates", [1e-3]),
        Result("exact", "", "right", "exact", [4e-3]),
    ]
    name = "int_matmul 512x512x512"
    cells = build_row(name, *results)
    assert (cells["Fastest peer"], cells["Speed-up"]) == ("exact", "2.00x")
    assert list(tables.list_notes(WORKLOADS[name], results)) == [f"- {name}: fast: wrong (saturates), 1 ms"]


def test_summary_reports_met_missed_and_unevaluated_targets():
    cells = build_row(
        "quantize f32 to e4m3",
        Result("ours", "", "right", "", [2e-3]),
        Result("torchao", "eager", "right", "", [3e-3]),
    )
    assert cells["Targets"].split("; ") == [
        "level with the fastest peer: met (1.50x)",
        "within 1.5x of the limit: **missed** (2.00x)",
        "2x compiled torchao: not judged",
    ]


def test_incorrect_workbench_result_meets_no_target():
    cells = build_row("quantize f32 to int4", Result("ours", "", "wrong", "3 dB", [1e-6]))
    assert cells["Ours"] == "wrong"
    assert "met" not in cells["Targets"]


def test_int_matmul_check_detects_one_incorrect_element():
    workload = WORKLOADS["int_matmul 1x2048x2048"]
    sums = workload.make_input().astype(np.int32) @ workload.make_weight().T.astype(np.int32)
    assert workload.check(sums).is_correct
    sums[0, -1] += 1
    assert not workload.check(sums).is_correct
