"""Timing of a call on the CPU or on a GPU."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from workbench.ops.backend import get_device_backend
from workbench.ops.devices import CPU

_MIN_SAMPLE_COUNT, _SECONDS_PER_MEASUREMENT = 5, 0.02


class Timing(NamedTuple):
    median: float
    spread: float  # the interquartile range

    @classmethod
    def from_samples(cls, samples: Sequence[float]) -> "Timing":
        low, median, high = np.quantile(samples, [0.25, 0.5, 0.75]).tolist()
        return cls(median, high - low)


def measure_seconds(run: Callable[[], object], device: torch.device = CPU) -> float:
    """Time one call: wall-clock time on the CPU, and the time between two CUDA events on a GPU."""
    return get_device_backend(device).measure_seconds(run, device)


def time_call(
    run: Callable[[], object],
    setup: Callable[[], object],
    min_seconds: float = _SECONDS_PER_MEASUREMENT,
    device: torch.device = CPU,
) -> Timing:
    """Time `run` repeatedly for at least `min_seconds`. `setup` runs before each sample, and is not timed."""
    samples: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(samples) < _MIN_SAMPLE_COUNT or time.perf_counter() < deadline:
        setup()
        samples.append(measure_seconds(run, device))
    return Timing.from_samples(samples)
