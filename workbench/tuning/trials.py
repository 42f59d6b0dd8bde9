"""Verification, timing and logging of tuning candidates."""

import copy
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import torch

from workbench.hardware.clock import Timing, time_call
from workbench.hardware.limits import CacheFlusher
from workbench.ops.matmul import trial_log
from workbench.ops.matmul.problems import AnySchedule, MatmulProblem
from workbench.ops.matmul.programs import use_schedule_selector
from workbench.ops.matmul.tuned_schedules import get_log_key
from workbench.tuning.user_kernels import UserKernel
from workbench.tuning.workloads import Workload

_SECONDS_PER_TIMING = 0.03


@dataclass(eq=False)
class Candidate:
    """A schedule or a user's kernel, bound to the timing input."""

    name: str
    schedule: AnySchedule | None  # None for a user's kernel
    run: Callable[[], object]
    apply_schedule: Callable[[], AbstractContextManager[None]] = nullcontext


class TuningRun:
    """One run of the tuner. Each outcome is in the log before the next trial starts."""

    def __init__(self, workload: Workload, cold: bool) -> None:
        self.workload, self.problem = workload, _capture_problem(workload)
        self.entries: list[dict[str, Any]] = []
        self.search_seconds: dict[Candidate, float] = {}
        self._before_call = CacheFlusher(workload.device).flush if cold else lambda: None
        shape = {"rows": self.problem.m, "outputs": self.problem.n, "depth": self.problem.k}
        self._common_fields = {
            "run": uuid.uuid4().hex[:12],
            **get_log_key(self.problem),
            **shape,
            "cold": cold,
        }

    def try_schedule(self, name: str, schedule: AnySchedule) -> Candidate | None:
        run, (verification_input, timing_input) = self.workload.run, self.workload.inputs
        candidate = Candidate(
            name, schedule, partial(run, timing_input), partial(use_schedule_selector, lambda _: schedule)
        )
        with candidate.apply_schedule():
            result = run(verification_input)
        mismatch = self.workload.describe_mismatch(result.cpu().double().numpy())
        result.view(torch.uint8).bitwise_not_()  # the next candidate may reuse this buffer
        return self._record_search_trial(candidate, mismatch)

    def try_kernel(self, name: str, kernel: UserKernel) -> Candidate | None:
        workload, name = self.workload, f"kernel {name}"
        verification_input, timing_input = (workload.input_to_numpy(x).copy() for x in workload.inputs)
        out = workload.create_poisoned_output()
        try:
            prepare = kernel.prepare
            prepared = (
                prepare(copy.deepcopy(workload.weights)) if prepare else workload.get_unpacked_weights()
            )
            weights = prepared if isinstance(prepared, tuple) else (prepared,)
            kernel.run(verification_input, *weights, out)
            run = partial(kernel.run, timing_input, *weights, out)
            return self._record_search_trial(Candidate(name, None, run), workload.describe_mismatch(out))
        except Exception as error:  # a failure in a user's code is logged, and the search continues
            self._append_entry(
                "search", name, None, status="failed", detail=f"{type(error).__name__}: {error}"
            )
            return None

    def time_candidate(self, candidate: Candidate) -> Timing:
        with candidate.apply_schedule():
            return time_call(candidate.run, self._before_call, _SECONDS_PER_TIMING, self.workload.device)

    def record_timing(self, stage: str, candidate: Candidate, timing: Timing) -> None:
        timing_fields = {"median_ms": 1e3 * timing.median, "spread_ms": 1e3 * timing.spread}
        self._append_entry(stage, candidate.name, candidate.schedule, status="ok", detail="", **timing_fields)

    def rank_schedules(self) -> list[Candidate]:
        return sorted(
            (candidate for candidate in self.search_seconds if candidate.schedule),
            key=self.search_seconds.__getitem__,
        )

    def _record_search_trial(self, candidate: Candidate, mismatch: str) -> Candidate | None:
        if mismatch:
            self._append_entry(
                "search", candidate.name, candidate.schedule, status="wrong result", detail=mismatch
            )
            return None
        timing = self.time_candidate(candidate)
        self.search_seconds[candidate] = timing.median
        self.record_timing("search", candidate, timing)
        return candidate

    def _append_entry(self, stage: str, name: str, schedule: AnySchedule | None, **outcome: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        entry = self._common_fields | {"time": now, "stage": stage, "candidate": name, **outcome}
        self.entries.append(entry | {"schedule": schedule and schedule._asdict()})
        trial_log.append_entry(self.entries[-1])


def _capture_problem(workload: Workload) -> MatmulProblem[Any]:
    """Run the workload, and return the matmul problem for which it selects a schedule."""
    problems: list[MatmulProblem[Any]] = []

    def record_problem(problem: MatmulProblem[Any]) -> Any:
        problems.append(problem)
        return problem.get_default_schedule()

    # The first call runs additional matmuls, such as the column sums of a packed matrix.
    workload.run(workload.inputs[1])
    with use_schedule_selector(record_problem):
        workload.run(workload.inputs[1])
    return problems[-1]
