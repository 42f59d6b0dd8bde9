"""The search and the selection of a schedule. Timings are simulated unless only completion matters."""

import itertools
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import workbench as wb
from tests.helpers import run_python
from tests.tuning.common import BLOCK_WORDS, SHAPE, build_cost_model, capture_schedule, tune_int_matmul
from workbench.cli import main
from workbench.ops.cpu.problems import CpuProblem
from workbench.plot.canvas import encode_figure
from workbench.tuning import search_space, tuner
from workbench_kernels.cpu.gemm import macrokernel
from workbench_kernels.cpu.gemm.microkernel import MicrokernelCosts


def select_stage(table, name):
    return table[table["stage"] == name].set_index("candidate")


def test_grid_search_tries_default_and_each_combination_once(set_cost_model):
    set_cost_model(build_cost_model(17))
    table = tune_int_matmul(space={"block_words": BLOCK_WORDS, "rows_outer": [False, True]}, search="grid")
    searched = select_stage(table, "search")
    assert searched.index[0] == "default"
    tried = searched[["block_words", "rows_outer"]].iloc[1:].itertuples(index=False, name=None)
    assert list(tried) == list(itertools.product(BLOCK_WORDS, [False, True]))
    assert table.iloc[-1][["stage", "block_words", "median_ms"]].tolist() == ["chosen", 17, 1000]
    assert table["gop_per_s"].iloc[-1] == pytest.approx(2 * np.prod(SHAPE) / 1e9)


def test_sampling_is_seeded_and_stops_at_its_budget(set_cost_model, monkeypatch):
    now = [0]

    def advance_clock(schedule):
        now[0] += 1
        return 1.0

    set_cost_model(advance_clock)
    monkeypatch.setattr(tuner, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    runs = [tune_int_matmul(space={"block_words": range(1, 50)}, seconds=6, seed=seed) for seed in (0, 0, 1)]
    first, repeated, other = (select_stage(run, "search")["block_words"].tolist() for run in runs)
    assert len(set(first)) == len(first) == 6
    assert first == repeated != other
    assert set(tune_int_matmul(seconds=0)["candidate"]) == {"default"}


def test_sampling_converges_in_large_space():
    problem = CpuProblem("int_matmul", 512, 512, 512, 128, MicrokernelCosts(1))
    schedules, best = search_space.enumerate_schedules(problem, None), [problem.get_default_schedule()]
    assert len(schedules) > 1000
    target = schedules[len(schedules) // 3]
    for schedule in itertools.islice(search_space.sample_schedules(schedules, lambda: best[0], 0), 600):
        best[0] = min(best[0], schedule, key=lambda candidate: np.not_equal(candidate, target).sum())
    assert best[0] == target


@pytest.mark.parametrize("m", [1, 5, 512])
def test_enumerated_schedules_pass_log_validation(m):
    problem = CpuProblem("int_matmul", m, 4096, 4096, 1024, MicrokernelCosts(1))
    for candidate in [problem.get_default_schedule(), *search_space.enumerate_schedules(problem, None)[::7]]:
        assert problem.validate_schedule(candidate._asdict()) == candidate


def test_outlier_timing_does_not_select_schedule(set_cost_model):
    outlier_timings = iter([0.1])
    set_cost_model(
        lambda schedule: (
            next(outlier_timings, 3.0) if schedule.block_words == 9 else build_cost_model(25)(schedule)
        )
    )
    table = tune_int_matmul()
    assert table["block_words"][table["median_ms"].idxmin()] == 9
    assert table["block_words"].iloc[-1] == 25


def test_default_is_kept_below_minimum_speedup(set_cost_model):
    set_cost_model(lambda schedule: 0.99 if schedule.block_words == 9 else 1.0)
    assert tune_int_matmul()["candidate"].iloc[-1] == "default"


def test_previous_schedule_is_a_candidate_in_later_run(set_cost_model):
    set_cost_model(build_cost_model(17))
    tune_int_matmul()
    assert tune_int_matmul(space={"block_words": [9]}).iloc[-1][["candidate", "block_words"]].tolist() == [
        "previous",
        17,
    ]
    set_cost_model(build_cost_model(9))
    tune_int_matmul(space={"block_words": [9]})
    assert capture_schedule(*SHAPE).block_words == 9


def test_schedule_with_incorrect_result_is_not_timed(set_cost_model, monkeypatch):
    build_program = macrokernel.build_program

    def build_broken_program(*arguments):
        program = build_program(*arguments)
        no_op_launch = SimpleNamespace(run=lambda jobs: 0)
        return program._replace(launch=no_op_launch) if arguments[-1].block_words == 17 else program

    monkeypatch.setattr(macrokernel, "build_program", build_broken_program)
    set_cost_model(build_cost_model(17))
    table = tune_int_matmul()
    (row,) = table[table["block_words"] == 17].to_dict("records")
    assert row["status"] == "wrong result"
    assert np.isnan(row["median_ms"])


def test_tuned_schedule_applies_to_shape_class_across_processes(set_cost_model):
    m, n, k = SHAPE
    packed = wb.prepack(np.full((k, n), -2, np.int8))
    assert capture_schedule(*SHAPE, packed).block_words != 17
    set_cost_model(build_cost_model(17))
    tune_int_matmul()
    assert (
        capture_schedule(*SHAPE, packed).block_words
        == capture_schedule(m + 6, n + 9, k + 30).block_words
        == 17
    )
    assert 17 not in (capture_schedule(2, n, k).block_words, capture_schedule(m, n, 4 * k).block_words)
    program = "from tests.tuning.common import *; print(capture_schedule(*SHAPE).block_words)"
    assert run_python(program) == "17"


def test_interrupt_keeps_finished_trials(set_cost_model):
    def raise_interrupt(schedule):
        if schedule.block_words == 25:
            raise KeyboardInterrupt
        return build_cost_model(17)(schedule)

    set_cost_model(raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        tune_int_matmul(search="grid")
    table = wb.tuning_trials()
    assert table["block_words"].tolist()[1:] == [9, 17]
    assert capture_schedule(*SHAPE).block_words == table["block_words"][0]
    assert encode_figure(wb.plot.tuning(table), "png")


@pytest.mark.parametrize(
    ("operation", "options"),
    [
        ("linear", {}),
        ("linear", {"scheme": "int4-g32", "dtype": "bfloat16"}),
        ("linear", {"scheme": "int4-g32", "activations": "int8", "cold": True}),
        ("bit_matmul", {}),
    ],
)
def test_every_operation_passes_verification(operation, options, set_cost_model):
    set_cost_model(build_cost_model(17))
    table = wb.tune(operation, (2, 70, 200), space={"block_words": BLOCK_WORDS}, progress=False, **options)
    assert set(table["status"]) == {"ok"}
    assert table["operation"].iloc[0].startswith(operation)


def test_user_kernels_are_verified_and_timed_but_never_selected(set_cost_model):
    @wb.register_kernel("int_matmul", prepare=lambda b: np.ascontiguousarray(b.T))
    @numba.njit
    def by_rows(a, columns, out):
        for i in range(len(a)):
            for j in range(len(columns)):
                total = 0
                for k in range(a.shape[1]):
                    total += np.int32(a[i, k]) * columns[j, k]
                out[i, j] = total

    @wb.register_kernel("int_matmul")
    def skips_a_row(a, b, out):
        out[:-1] = a[:-1].astype(int) @ b
        a[:] = b[:] = 0

    wb.register_kernel("int_matmul", name="broken")(lambda a, b, out: 1 / 0)
    wb.register_kernel("int_matmul", name="removed")(by_rows)
    wb.unregister_kernel("removed")
    wb.register_kernel("linear", name="elsewhere")(by_rows)
    set_cost_model(lambda schedule: build_cost_model(17)(schedule) if schedule else 0.5)
    table = tune_int_matmul()
    kernels = select_stage(table, "search").filter(like="kernel", axis=0)
    assert kernels["status"].tolist() == ["ok", "wrong result", "failed"]
    assert "70 outputs are wrong; at (23, 0)" in kernels["detail"]["kernel skips_a_row"]
    assert "ZeroDivisionError" in kernels["detail"]["kernel broken"]
    assert select_stage(table, "final")["median_ms"]["kernel by_rows"] == 500
    assert table["block_words"].iloc[-1] == 17

    ax = wb.plot.tuning(table)
    (chosen_marker,) = (line for line in ax.lines if line.get_label() == "chosen")
    assert list(chosen_marker.get_ydata()) == [table["gop_per_s"].iloc[-1]]
    assert all(name in " ".join(text.get_text() for text in ax.texts) for name in kernels.index)


def test_user_kernels_run_for_linear_and_bit_matmul(set_cost_model):
    @wb.register_kernel("linear")
    def dense(x, weights, out):
        np.matmul(x, weights.T, out=out)

    @wb.register_kernel("bit_matmul")
    def popcount(a, w, out):
        out[:] = np.bitwise_count(a[:, None] & w).sum(-1)

    set_cost_model(build_cost_model(17))
    for operation, name in (("linear", "kernel dense"), ("bit_matmul", "kernel popcount")):
        assert select_stage(wb.tune(operation, (2, 70, 200), space={}), "final")["status"][name] == "ok"


def test_tune_command_prints_selection_and_log_path(capsys, log_path):
    command = ["tune", "int_matmul", "--shape", *map(str, SHAPE), "--search", "grid", "--space"]
    assert main([*command, "block_words=9", "rows_outer=False"]) == 0
    output, table = capsys.readouterr().out, wb.tuning_trials()
    assert f"Chose {table['candidate'].iloc[-1]}," in output
    assert str(log_path) in output
    assert table["stage"].tolist() == ["search", "search", "final", "final", "chosen"]
    assert main([*command, "unroll=0"]) == 1
    assert "unroll must be" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"operation": "conv"}, "'int_matmul'"),
        ({"shape": (4, 4)}, "three positive"),
        ({"shape": (4, 0, 4)}, "three positive"),
        ({"scheme": "int4"}, "takes no scheme"),
        ({"operation": "linear", "scheme": "int4-g2"}, "no schedule"),
        ({"operation": "linear", "dtype": "int8"}, "dtype must be"),
        ({"search": "anneal"}, "'grid'"),
        ({"seconds": -1}, "zero or more"),
        ({"space": {"tiles": [1]}}, "tile_rows"),
        ({"space": {"unroll": []}}, "no values"),
        ({"space": {"tile_rows": [1000]}}, "from 1 to 32"),
        ({"space": {"staged": [2]}}, "True or False"),
    ],
)
def test_tune_rejects_invalid_arguments_without_logging(changes, message, log_path):
    with pytest.raises(ValueError, match=message):
        wb.tune(**{"operation": "int_matmul", "shape": SHAPE} | changes)
    assert not log_path.exists()
