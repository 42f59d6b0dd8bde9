"""The tuning log under corruption, other versions and concurrent writers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import workbench as wb
from tests.helpers import generate_corruptions, start_python, wait_for_output
from tests.tuning.common import SHAPE, build_cost_model, capture_schedule, tune_int_matmul
from workbench.ops.matmul import programs, trial_log


@pytest.fixture
def chosen_entry(set_cost_model, log_path):
    """The entry that ends a run in which block_words=17 won, in version 1, which has no checksum."""
    set_cost_model(build_cost_model(17))
    tune_int_matmul()
    entry = json.loads(log_path.read_text().splitlines()[-1])
    del entry["crc32"]
    return entry | {"version": 1}


def rewrite_log(log_path, *entries):
    log_path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    programs.reload_tuning_log()


def test_missing_log_gives_empty_table():
    table = wb.tuning_trials()
    assert table.empty
    assert {"median_ms", "tile_rows"} <= set(table.columns)


def test_runs_are_appended_and_only_torn_lines_are_skipped(set_cost_model, log_path):
    set_cost_model(build_cost_model(17))
    first = tune_int_matmul()
    with log_path.open("ab") as file:
        file.write(b'[1]\n\xff\x00{\n{"version": 1, "stage": "chosen", "sched')
    previous_content, second = log_path.read_bytes(), tune_int_matmul()
    assert log_path.read_bytes().startswith(previous_content)
    pd.testing.assert_frame_equal(wb.tuning_trials(), pd.concat([first, second], ignore_index=True))


@pytest.mark.parametrize(
    "changes", [{"version": 3}, {"cpu": "other"}, {"operation": "bit_matmul"}, {"cpu": []}]
)
def test_entry_with_other_key_or_version_is_not_applied(chosen_entry, changes, log_path):
    rewrite_log(log_path, chosen_entry | changes)
    assert capture_schedule(*SHAPE).block_words != 17


def test_invalid_schedule_is_ignored_with_warning(chosen_entry, log_path):
    settings = [{"tile_rows": 0}, {"tile_panels": 10**6}, {"piece_rows": -8}, {"block_words": 2**70}]
    settings += [{"unroll": 1.5}, {"threads": "2"}, {"staged": 7}, {"piece_panels": None}, {"new": 1}]
    invalid_changes = [
        {"schedule": chosen_entry["schedule"] | {"block_words": 9} | setting} for setting in settings
    ]
    for changes in [*invalid_changes, {"schedule": None}, {"schedule": {}}, {"rows": 0}, {"outputs": "many"}]:
        rewrite_log(log_path, chosen_entry, chosen_entry | changes)
        with pytest.warns(UserWarning, match="Ignoring an entry"):
            assert capture_schedule(*SHAPE).block_words == 17
        assert len(wb.tuning_trials()) == 2


def test_work_item_size_scales_with_shape(chosen_entry, log_path):
    rewrite_log(
        log_path, chosen_entry | {"schedule": chosen_entry["schedule"] | {"piece_rows": SHAPE[0] // 2}}
    )
    assert capture_schedule(40, *SHAPE[1:]).piece_rows == 20


def test_matmul_runs_when_log_is_unreadable(log_path):
    log_path.mkdir(parents=True)
    with pytest.warns(UserWarning, match="untuned"):
        capture_schedule(*SHAPE)


def test_corrupted_byte_never_changes_an_entry(log_path):
    entry = {"stage": "chosen", "median_ms": 1.25, "schedule": {"block_words": 17}}
    trial_log.append_entry(entry)
    assert list(trial_log.read_entries()) == [expected := {"version": 2, **entry}]
    for content in generate_corruptions(log_path.read_bytes(), masks=(1, 2, 3)):
        log_path.write_bytes(content)
        assert list(trial_log.read_entries()) in ([], [expected])


def test_concurrent_writers_keep_all_entries():
    program = """
        from workbench.ops.matmul import trial_log

        for number in range(2000):
            trial_log.append_entry({"run": f"%d {number}", "detail": "x" * 9000 * (number %% 50 == 0)})
    """
    with ThreadPoolExecutor() as pool:
        list(pool.map(wait_for_output, [start_python(program % writer) for writer in range(3)]))
    expected = [f"{writer} {number}" for writer in range(3) for number in range(2000)]
    assert sorted(entry["run"] for entry in trial_log.read_entries()) == sorted(expected)
