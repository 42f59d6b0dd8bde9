"""The functions that run in each library's worker process."""

import importlib
import statistics
import time
import traceback
from dataclasses import dataclass, field

from tests.benchmarks.workloads import WORKLOADS

_prepared = {}  # label -> the timed call, for the current workload


@dataclass
class Result:
    library: str
    label: str
    status: str  # "right", "wrong", "failed" or "missing"
    detail: str
    rounds: list[float] = field(default_factory=list)  # the median seconds of each round

    @property
    def title(self):
        return f"{self.library} {self.label}".strip()

    @property
    def seconds(self):
        return statistics.median(self.rounds)


def prepare_cases(library, workload_name):
    """Build the library's cases for this workload and check their outputs."""
    _prepared.clear()
    workload, results = WORKLOADS[workload_name], []
    try:
        module = importlib.import_module(f"tests.benchmarks.libraries.{library}")
    except ModuleNotFoundError as error:
        return [Result(library, "", "missing", str(error))]
    if type(workload) not in module.CASES:
        return []
    try:
        for case in module.CASES[type(workload)](workload):
            results.append(_check_case(library, case))
    except Exception as error:
        results.append(_build_failure(library, "", error))
    return results


def _check_case(library, case):
    try:
        check_result = case.check(case.run())
    except Exception as error:
        return _build_failure(library, case.label, error)
    _prepared[case.label] = case.run
    return Result(library, case.label, "right" if check_result.is_correct else "wrong", check_result.detail)


def _build_failure(library, label, error):
    return Result(library, label, "failed", traceback.format_exception_only(error)[0].splitlines()[0])


def time_round(label, duration):
    """Return the median seconds per call over about `duration` seconds."""
    run = _prepared[label]
    first_seconds = _time_calls(run, 1)  # warms up the thread pool and the caches
    if first_seconds > 1:  # the warm-up overhead is negligible
        return first_seconds
    batch_size = max(1, int(1e-3 / _time_calls(run, 1)))  # amortizes the timer overhead
    samples, deadline = [], time.perf_counter() + duration
    while not samples or time.perf_counter() < deadline:
        samples.append(_time_calls(run, batch_size))
    return statistics.median(samples)


def _time_calls(run, call_count):
    start = time.perf_counter()
    for _ in range(call_count):
        run()
    return (time.perf_counter() - start) / call_count


def measure_limits():
    from workbench.hardware import limits

    return limits.measure_limits()
