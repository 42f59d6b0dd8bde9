"""Schedule selection from the tuning log."""

import warnings
from functools import cached_property
from typing import Any

from workbench.ops.matmul import trial_log
from workbench.ops.matmul.problems import MatmulProblem, ScheduleT

CHOSEN_STAGE = "chosen"  # the stage of the entry that ends a run of the tuner
DEFAULT_CANDIDATE = "default"  # selects the default schedule of the version that reads the log
_KEY_FIELDS = ("operation", "shape_class", "cpu")


def get_log_key(problem: MatmulProblem[Any]) -> dict[str, str]:
    """Return the fields that a log entry must match to apply to `problem`."""
    return dict(zip(_KEY_FIELDS, (problem.operation, problem.shape_class, problem.hardware_key), strict=True))


class TunedSchedules:
    """Selects the schedule last chosen for a problem, or else the default. It reads the log once."""

    @cached_property
    def _chosen_entries(self) -> dict[tuple[str, ...], list[dict[str, Any]]]:
        entries_by_key: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        try:
            for entry in trial_log.read_entries(containing=CHOSEN_STAGE.encode()):
                if entry.get("stage") == CHOSEN_STAGE:
                    key = tuple(str(entry.get(field)) for field in _KEY_FIELDS)
                    entries_by_key.setdefault(key, []).append(entry)
        except OSError as error:
            warnings.warn(f"Matmuls run untuned, as the tuning log cannot be read: {error}", stacklevel=1)
        return entries_by_key

    def __call__(self, problem: MatmulProblem[ScheduleT]) -> ScheduleT:
        for entry in reversed(self._chosen_entries.get(tuple(get_log_key(problem).values()), [])):
            try:
                return _parse_schedule(entry, problem)
            except ValueError as error:
                warnings.warn(f"Ignoring an entry of {trial_log.get_path()}: {error}", stacklevel=1)
        return problem.get_default_schedule()


def _parse_schedule(entry: dict[str, Any], problem: MatmulProblem[ScheduleT]) -> ScheduleT:
    if entry.get("candidate") == DEFAULT_CANDIDATE:
        return problem.get_default_schedule()
    schedule = problem.validate_schedule(entry.get("schedule"))
    m, n = entry.get("rows"), entry.get("outputs")
    if not (isinstance(m, int) and isinstance(n, int) and min(m, n) > 0):
        raise ValueError(f"rows and outputs must be positive integers, got {m!r} and {n!r}.")
    return problem.adapt_schedule(schedule, m, n)
