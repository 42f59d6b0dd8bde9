"""Timing of competing calls."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from workbench.hardware.clock import Timing, time_call


def race(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> pd.DataFrame:
    """Time each call, and return its `candidate` name, `median_ms` and `spread_ms` (interquartile range).

    After one untimed warm-up each, the calls are interleaved, so that drift in the machine's speed affects
    them equally. Caches stay warm, and results are not verified.
    """
    if not calls or rounds < 1:
        raise ValueError(
            f"race needs at least one call and one round, got {len(calls)} calls and rounds={rounds}."
        )
    for run in calls.values():
        run()
    seconds = [[time_call(run, lambda: None).median for run in calls.values()] for _ in range(rounds)]
    timings = [Timing.from_samples(call_seconds) for call_seconds in zip(*seconds, strict=True)]
    median, spread = 1e3 * np.transpose(timings)
    return pd.DataFrame({"candidate": list(calls), "median_ms": median, "spread_ms": spread})
