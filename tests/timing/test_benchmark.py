"""The table that `benchmark` returns. No test asserts a speed."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.hardware import machine
from workbench.timing import runner

SHAPE = (96, 256)


@pytest.fixture(scope="module")
def speeds():
    table = pd.DataFrame({"scheme": ["int4-g32", "e4m3-g32", "int4-g32"]})
    return wb.benchmark(table, shape=SHAPE, batches=[1], progress=False)


def test_benchmark_has_one_row_per_scheme_and_supported_operation(speeds):
    assert speeds.groupby("scheme")["operation"].agg(list).to_dict() == {
        "int4-g32": ["quantize", "dequantize", "linear", "linear_int8"],
        "e4m3-g32": ["quantize", "dequantize", "linear"],
    }
    assert set(speeds["status"]) == {"ok"}
    assert speeds["batch"].isna().equals(speeds["operation"].str.endswith("quantize"))


def test_throughput_and_limits_use_stored_byte_counts(speeds):
    rows, limits = speeds.query("scheme == 'int4-g32'").set_index("operation"), speeds.attrs["limits"]
    dense_bytes, packed_bytes = 96 * 256 * 4, 96 * 256 * 4.5 / 8
    cast, matmul = rows.loc["quantize"], rows.loc["linear"]
    assert cast["gb_per_s"] * cast["median_ms"] * 1e6 == pytest.approx(dense_bytes + packed_bytes)
    assert cast["limit_ms"] * 1e6 == pytest.approx(
        dense_bytes / limits["read_gb_per_s"] + packed_bytes / limits["write_gb_per_s"]
    )
    assert matmul["gop_per_s"] * matmul["median_ms"] * 1e6 == pytest.approx(2 * 96 * 256)
    assert np.allclose(rows["share_of_limit"] * rows["median_ms"], rows["limit_ms"])
    assert np.allclose(rows["speedup_vs_dense"] * rows["median_ms"], rows["dense_ms"])


def test_incorrect_result_is_marked_and_not_timed(monkeypatch):
    monkeypatch.setattr(
        runner, "linear", lambda *arguments, **options: 1.01 * wb.linear(*arguments, **options)
    )
    rows = wb.benchmark("int4-g32", shape=SHAPE, batches=[1], progress=False).set_index("operation")
    assert list(rows["status"]) == ["ok", "ok", "wrong result", "wrong result"]
    assert list(rows["median_ms"].isna()) == [False, False, True, True]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"schemes": []}, "no scheme"),
        ({"schemes": pd.DataFrame({"a": [1]})}, "'scheme' column"),
        ({"schemes": "int4", "shape": (0, 4)}, "positive"),
        ({"schemes": "int4", "batches": [1.5]}, "positive"),
    ],
)
def test_benchmark_rejects_invalid_arguments(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        wb.benchmark(**arguments)


def test_store_reuses_only_timings_of_same_machine(tmp_path, monkeypatch):
    timed, original = [], runner.BenchmarkRunner.time_scheme

    def spy(self, scheme, batches):
        timed.append((str(scheme), batches))
        return original(self, scheme, batches)

    def run_benchmark(schemes, batches):
        timed.clear()
        return wb.benchmark(schemes, shape=SHAPE, batches=batches, progress=False, store=tmp_path)

    monkeypatch.setattr(runner.BenchmarkRunner, "time_scheme", spy)
    first = run_benchmark(["int4-g32"], [1])
    extended = run_benchmark(["int4-g32", "e4m3-g32"], [1, 2])
    assert timed == [("int4-g32", [2]), ("e4m3-g32", [0, 1, 2])]
    assert set(first["median_ms"]) < set(extended["median_ms"])
    pd.testing.assert_frame_equal(run_benchmark(["int4-g32", "e4m3-g32"], [1, 2]), extended, check_exact=True)
    assert not timed
    monkeypatch.setattr(machine, "describe_machine", lambda: {"Processor": "another"})
    run_benchmark(["int4-g32"], [1])
    assert timed == [("int4-g32", [0, 1])]


def test_rotated_weights_are_timed_with_int8_inputs():
    speeds = wb.benchmark(["int4-g32-had32"], shape=(96, 256), batches=[9], progress=False)
    assert speeds.set_index("operation")["status"].to_dict() == dict.fromkeys(
        ["quantize", "dequantize", "linear", "linear_int8"], "ok"
    )
