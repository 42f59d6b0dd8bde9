"""Schedule selection, and the cache of programs built from the selected schedules."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from workbench.ops.matmul.problems import MatmulProblem
from workbench.ops.matmul.tuned_schedules import TunedSchedules

_MAX_CACHED_PROGRAMS = 256

Program = TypeVar("Program")
ScheduleSelector = Callable[[MatmulProblem[Any]], Any]  # from a problem to its schedule
_selector: ContextVar[ScheduleSelector | None] = ContextVar("chooser", default=None)
_tuned_schedules = TunedSchedules()


def reload_tuning_log() -> None:
    """Replace the default selector. It is part of every cache key, so existing operands reselect too."""
    global _tuned_schedules
    _tuned_schedules = TunedSchedules()


def get_schedule_selector() -> ScheduleSelector:
    return _selector.get() or _tuned_schedules


@contextmanager
def use_schedule_selector(selector: ScheduleSelector) -> Iterator[None]:
    """Select the schedules of this thread's matmuls with `selector`."""
    token = _selector.set(selector)
    try:
        yield
    finally:
        _selector.reset(token)


class ProgramCache(Generic[Program]):
    """The programs of one prepacked operand, so that a repeated call builds nothing."""

    def __init__(self, build: Callable[..., Program]) -> None:
        """`build` receives a schedule selector, followed by the arguments of `get`."""
        self._build = build
        self._built: dict[Hashable, Program] = {}

    def get(self, *key: Hashable) -> Program:
        selector = get_schedule_selector()
        program = self._built.get((selector, key))
        if program is None:
            if len(self._built) >= _MAX_CACHED_PROGRAMS:
                self._built.clear()
            program = self._built[selector, key] = self._build(selector, *key)
        return program
