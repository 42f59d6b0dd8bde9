"""An empty tuning log for each test, and simulated timings."""

import pytest

from workbench.hardware.clock import Timing
from workbench.ops.matmul import programs
from workbench.tuning import trials, user_kernels


@pytest.fixture(autouse=True)
def log_path(tmp_path, monkeypatch):
    path = tmp_path / "data" / "tuning.jsonl"
    monkeypatch.setenv("WORKBENCH_TUNING_LOG", str(path))
    monkeypatch.setattr(user_kernels, "_registered_kernels", {})
    programs.reload_tuning_log()
    yield path
    programs.reload_tuning_log()


@pytest.fixture
def set_cost_model(monkeypatch):
    """A function that replaces timing by a cost model: schedule (None for a user's kernel) to seconds."""

    def install_cost_model(get_seconds):
        monkeypatch.setattr(
            trials.TuningRun,
            "time_candidate",
            lambda self, candidate: Timing(get_seconds(candidate.schedule), 0),
        )

    return install_cost_model
