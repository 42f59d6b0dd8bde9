"""Migrate the outlier channels of a MatMul's input into its weight, as in SmoothQuant."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.interop.onnx.graphs import Tensor

# A larger divisor coarsens the weight's scales, and clips channels that were small during calibration.
_MAX_DIVISOR = 3.0
_MIN_USEFUL_DIVISOR = 1.25


class Smoothing(NamedTuple):
    multipliers: Tensor  # float32, one per input channel; the weight's rows are divided by them
    range: tuple[float, float]  # of the input after multiplication


def format_channel_key(tensor_name: str, channel: int) -> str:
    return f"{tensor_name}[{channel}]"


def compute_smoothing(tensor_name: str, ranges: Mapping[str, tuple[float, float]]) -> Smoothing | None:
    """Compute the multipliers, or return None if `ranges` has no outlier channel of this tensor."""
    keys = (format_channel_key(tensor_name, channel) for channel in itertools.count())
    channel_ranges = np.array([ranges[key] for key in itertools.takewhile(ranges.__contains__, keys)], float)
    if not channel_ranges.any():
        return None
    channel_ranges = channel_ranges.clip(*ranges[tensor_name])
    amaxes = np.abs(channel_ranges).max(1)
    threshold = max(np.median(amaxes), amaxes.max() / _MAX_DIVISOR**2)
    if not amaxes.max() > threshold * _MIN_USEFUL_DIVISOR**2:
        return None
    multipliers = np.sqrt(threshold / np.maximum(amaxes, threshold)).astype(np.float32)
    smoothed = channel_ranges * multipliers[:, None]
    return Smoothing(multipliers, (float(smoothed.min()), float(smoothed.max())))
