"""Estimate a tensor's range from batches of values, in constant memory."""

import numpy as np

from workbench.exceptions import NonFiniteError
from workbench.interop.onnx.graphs import Tensor

METHODS = ("minmax", "percentile", "mse")

# A bin index is the upper 16 bits of a float32. So bins are under 0.8% wide at any magnitude, need no
# first pass to find their edges, and do not depend on how the values were batched.
_BINS_PER_SIGN = 0x7F80  # excludes infinity and NaN
_FIRST_NEGATIVE_BIN = 0x8000
_BIN_EDGES = (np.arange(_BINS_PER_SIGN + 1, dtype=np.uint32) << 16).view(np.float32).astype(np.float64)
_ELEMENTS_PER_CHUNK = 1 << 20
_CLIPPING_RATIOS = np.geomspace(1, 2**-10, 320)  # candidates of "mse", relative to the min and max


class Observer:
    def __init__(self, name: str, method: str, percentile: float, per_channel: bool) -> None:
        """Start with an empty range. `per_channel` also tracks one range per index of the last axis."""
        self._per_channel = per_channel
        self._channel_lows: Tensor = np.zeros((), np.float32)
        self._channel_highs: Tensor = np.zeros((), np.float32)
        self._name, self._method, self._percentile = name, method, percentile
        self._low = self._high = 0.0
        self._counts = np.zeros(0 if method == "minmax" else 1 << 16, np.int64)

    def add(self, values: Tensor) -> None:
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        if not np.isfinite([low, high]).all():
            raise NonFiniteError(f"Tensor {self._name!r} holds a NaN or an infinity during calibration.")
        self._low, self._high = min(self._low, low), max(self._high, high)
        if self._per_channel:
            axes = tuple(range(values.ndim - 1))
            self._channel_lows = np.minimum(self._channel_lows, values.min(axes, initial=0))
            self._channel_highs = np.maximum(self._channel_highs, values.max(axes, initial=0))
        if self._counts.size:
            bits = values.ravel().view(np.uint32)
            for start in range(0, bits.size, _ELEMENTS_PER_CHUNK):
                self._counts += np.bincount(
                    bits[start : start + _ELEMENTS_PER_CHUNK] >> 16, minlength=1 << 16
                )

    def get_channel_ranges(self) -> list[tuple[float, float]]:
        if not self._per_channel:
            return []
        return list(zip(self._channel_lows.tolist(), self._channel_highs.tolist(), strict=True))

    def compute_range(self) -> tuple[float, float]:
        """Return the (low, high) range, which always includes zero."""
        if self._method == "minmax":
            return self._low, self._high
        histograms = [self._counts[start : start + _BINS_PER_SIGN] for start in (_FIRST_NEGATIVE_BIN, 0)]
        if self._method == "percentile":
            max_clipped_count = self._counts.sum() * (100 - self._percentile) / 100
            negative_limit, positive_limit = (
                _BIN_EDGES[np.count_nonzero(histogram[::-1].cumsum() > max_clipped_count)]
                for histogram in histograms
            )
            return max(self._low, -float(negative_limit)), min(self._high, float(positive_limit))
        lows, highs = self._low * _CLIPPING_RATIOS, self._high * _CLIPPING_RATIOS
        # Zeros stay exact; any other value adds uniform quantization noise, plus any clipping error.
        noise = (
            sum(histogram[1:].sum() for histogram in histograms) * ((highs - lows[:, None]) / 255) ** 2 / 12
        )
        errors = (
            noise
            + _compute_clipping_errors(histograms[0], -lows)[:, None]
            + _compute_clipping_errors(histograms[1], highs)
        )
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        return float(lows[row]), float(highs[column])


def _compute_clipping_errors(counts: Tensor, limits: Tensor) -> Tensor:
    """Return the squared error of clipping one sign's magnitudes at each limit. `limits[0]` clips nothing."""
    nonempty_bins = np.flatnonzero(counts)
    bin_centers = np.minimum((_BIN_EDGES[nonempty_bins] + _BIN_EDGES[nonempty_bins + 1]) / 2, limits[0])
    errors: Tensor = np.maximum(bin_centers - limits[:, None], 0) ** 2 @ counts[nonempty_bins]
    return errors
