"""Enumeration and sampling of candidate schedules."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from workbench.ops.matmul.problems import AnySchedule, MatmulProblem

SearchSpace = Mapping[str, Iterable[Any]]

_MAX_COMBINATIONS = 2_000_000
# A candidate's sampling weight is multiplied by this for each setting that differs from the best schedule.
_WEIGHT_PER_CHANGED_SETTING = 0.08


def enumerate_schedules(problem: MatmulProblem[Any], space: SearchSpace | None) -> list[AnySchedule]:
    """List the supported combinations except the default. Settings missing from `space` keep defaults."""
    default = problem.get_default_schedule()
    settings = problem.get_search_space() if space is None else _validate_space(problem, space)
    axes = [settings.get(name, [value]) for name, value in default._asdict().items()]
    if (combination_count := math.prod(map(len, axes))) > _MAX_COMBINATIONS:
        raise ValueError(
            f"space must have at most {_MAX_COMBINATIONS:,} combinations, got {combination_count:,}."
        )
    schedules = dict.fromkeys(itertools.starmap(problem.schedule_type, itertools.product(*axes)))
    supported_schedules = [schedule for schedule in schedules if not problem.get_unsupported_reason(schedule)]
    if not supported_schedules:
        reason = problem.get_unsupported_reason(next(iter(schedules)))
        raise ValueError(f"No schedule of the space can run: {reason}.")
    return [
        schedule
        for schedule in supported_schedules
        if schedule != default and (space is not None or problem.is_worth_searching(schedule, default))
    ]


def _validate_space(problem: MatmulProblem[Any], space: SearchSpace) -> dict[str, list[Any]]:
    if not isinstance(space, Mapping):
        raise TypeError(f"space must map settings to values, like {{'unroll': [1, 4]}}, got {space!r}.")
    settings = {name: np.atleast_1d(np.array(values, object)).tolist() for name, values in space.items()}
    for name, values in settings.items():
        if not values:
            raise ValueError(f"space[{name!r}] must have at least one value, got no values.")
        for value in values:
            problem.validate_setting(name, value)
    return settings


def sample_schedules(
    schedules: list[AnySchedule], get_best_schedule: Callable[[], AnySchedule], seed: int
) -> Iterator[AnySchedule]:
    """Yield each schedule once, in a random order weighted towards those similar to the current best."""
    generator, settings, untried = np.random.default_rng(seed), np.array(schedules), np.ones(len(schedules))
    for _ in schedules:
        weights = untried * _WEIGHT_PER_CHANGED_SETTING ** (settings != np.array(get_best_schedule())).sum(1)
        index = generator.choice(len(schedules), p=weights / weights.sum())
        untried[index] = 0
        yield schedules[index]
