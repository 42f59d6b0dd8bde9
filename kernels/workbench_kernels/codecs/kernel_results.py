"""Result types and status flags of the kernels, shared by both back ends."""

import math
from enum import IntFlag
from typing import NamedTuple

# The error is dequantized - original. Columns from "error" on are filled only in detailed mode.
ERROR_COLUMNS = (
    *("status", "max_error", "squared_error", "flushed_blocks"),
    *("error", "restored_square", "flushed_values", "clipped_values"),
)


class Status(IntFlag):
    NON_FINITE = 1
    SCALE_OVERFLOW = 2
    SCALE_UNDERFLOW = 4  # a nonzero block has a scale of zero


class TensorStatistics(NamedTuple):
    low: float  # NaN if the tensor holds a NaN or an infinity
    high: float
    mean_magnitude: float
    mean_square: float

    @property
    def amax(self) -> float:
        return max(abs(self.low), abs(self.high))  # never -0, which would become the scale

    @property
    def is_finite(self) -> bool:
        return not math.isnan(self.low)


class MeasurementMode(NamedTuple):
    detailed: bool
    extended_range: bool  # float64 sums and saturation, for values whose squares do not fit float32


def squares_fit_float32(amax: float) -> bool:
    """Return whether a tensor's squared errors neither overflow nor underflow float32."""
    return amax == 0 or 2.0**-20 < amax < 2.0**30
