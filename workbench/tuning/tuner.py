"""`tune`: the search, the final rounds and the selection of a schedule."""

import math
import time
from collections.abc import Sequence
from typing import Any

import pandas as pd

from workbench.hardware.clock import Timing
from workbench.ops.devices import CPU, Device, validate_device
from workbench.ops.matmul.problems import AnySchedule
from workbench.ops.matmul.programs import reload_tuning_log
from workbench.ops.matmul.tuned_schedules import CHOSEN_STAGE, DEFAULT_CANDIDATE, TunedSchedules
from workbench.progress import create_progress_bar
from workbench.schemes import SchemeLike
from workbench.tuning.search_space import SearchSpace, enumerate_schedules, sample_schedules
from workbench.tuning.table import build_trial_table
from workbench.tuning.trials import Candidate, TuningRun
from workbench.tuning.user_kernels import get_registered_kernels
from workbench.tuning.workloads import build_workload

_DEFAULT_SECONDS = {"sample": 30.0, "grid": math.inf}
_FINALIST_COUNT, _FINAL_ROUND_COUNT = 4, 7
_MIN_SPEEDUP = 1.02  # required to replace the default schedule


def tune(
    operation: str,
    shape: Sequence[int],
    *,
    scheme: SchemeLike | None = None,
    activations: SchemeLike | None = None,
    dtype: Any = None,
    space: SearchSpace | None = None,
    search: str = "sample",
    seconds: float | None = None,
    cold: bool = False,
    seed: int = 0,
    progress: bool = True,
    device: Device = CPU,
) -> pd.DataFrame:
    """Find the fastest schedule of "linear", "int_matmul" or "bit_matmul" at `shape` (M, N, K).

    Returns this run's trials, the last of which is the choice that later calls apply. The search stops
    after `seconds`: by default 30 for "sample", and never for "grid". docs/tuning.md has the rest.
    """
    if search not in _DEFAULT_SECONDS:
        raise ValueError(f"search must be one of {', '.join(map(repr, _DEFAULT_SECONDS))}, got {search!r}.")
    if seconds is not None and not seconds >= 0:
        raise ValueError(f"seconds must be zero or more, got {seconds!r}.")
    deadline = time.perf_counter() + (_DEFAULT_SECONDS[search] if seconds is None else seconds)
    device, options = validate_device(device), {"scheme": scheme, "activations": activations, "dtype": dtype}
    tuning_run = TuningRun(build_workload(operation, shape, device, **options), cold)
    problem = tuning_run.problem
    schedules, previous_schedule = enumerate_schedules(problem, space), TunedSchedules()(problem)

    default = tuning_run.try_schedule(DEFAULT_CANDIDATE, problem.get_default_schedule())
    if default is None:
        raise RuntimeError(f"The default schedule gave a wrong result: {tuning_run.entries[-1]['detail']}.")
    user_kernels = get_registered_kernels(operation) if device == CPU else {}  # they take NumPy arrays
    baselines = [default, *(tuning_run.try_kernel(*candidate) for candidate in user_kernels.items())]
    if previous_schedule != default.schedule:
        baselines.append(tuning_run.try_schedule("previous", previous_schedule))
    _search_schedules(
        tuning_run,
        [candidate for candidate in schedules if candidate != previous_schedule],
        search,
        seed,
        deadline,
        progress,
    )

    finalists = dict.fromkeys([*filter(None, baselines), *tuning_run.rank_schedules()[:_FINALIST_COUNT]])
    timings = _time_finalists(tuning_run, list(finalists))
    best = min((candidate for candidate in timings if candidate.schedule), key=timings.__getitem__)
    selected = best if timings[best].median * _MIN_SPEEDUP < timings[default].median else default
    tuning_run.record_timing(CHOSEN_STAGE, selected, timings[selected])
    reload_tuning_log()
    return build_trial_table(tuning_run.entries)


def _search_schedules(
    tuning_run: TuningRun,
    schedules: list[AnySchedule],
    search: str,
    seed: int,
    deadline: float,
    progress: bool,
) -> None:
    def get_best_schedule() -> AnySchedule:
        return tuning_run.rank_schedules()[0].schedule or tuning_run.problem.get_default_schedule()

    start = time.perf_counter()
    with create_progress_bar("Tuning", 100, progress) as bar:
        for number, schedule in enumerate(
            schedules if search == "grid" else sample_schedules(schedules, get_best_schedule, seed), 1
        ):
            if time.perf_counter() >= deadline:
                break
            tuning_run.try_schedule(f"schedule {number}", schedule)
            fraction_done = max(number / len(schedules), (time.perf_counter() - start) / (deadline - start))
            bar.update(min(100, int(100 * fraction_done)) - bar.n)


def _time_finalists(tuning_run: TuningRun, finalists: list[Candidate]) -> dict[Candidate, Timing]:
    """Time the best candidates again, interleaved, because the minimum of noisy timings is biased low."""
    round_seconds: dict[Candidate, list[float]] = {candidate: [] for candidate in finalists}
    for round_index in range(_FINAL_ROUND_COUNT):
        for candidate in finalists[:: (-1) ** round_index]:
            round_seconds[candidate].append(tuning_run.time_candidate(candidate).median)
    timings = {candidate: Timing.from_samples(seconds) for candidate, seconds in round_seconds.items()}
    for candidate, timing in timings.items():
        tuning_run.record_timing("final", candidate, timing)
    return timings
