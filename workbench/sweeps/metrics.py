"""The metrics of an error table, computed from sums that are additive across tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

Columns = Mapping[str, Any]


def compute_sqnr_db(signal_power: Any, mse: Any) -> Any:
    """Compute the SQNR: infinite where `mse` is 0, and NaN where `signal_power` is 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(signal_power > 0, 10 * np.log10(signal_power / mse), np.nan)


def _compute_cosine(means: Columns) -> Any:
    """Compute the cosine similarity, or NaN where either tensor is all zeros."""
    signal_power, dequantized_power = means["signal_power"], means["restored_power"]
    norms = np.sqrt(signal_power) * np.sqrt(dequantized_power)
    return np.where(
        norms > 0, np.clip((signal_power + dequantized_power - means["mse"]) / (2 * norms), -1, 1), np.nan
    )


def _compute_calc_diff(means: Columns) -> Any:
    """Compute TileKernels' 1 - 2 x.y / (x.x + y.y), in a form without cancellation."""
    return np.where(means["mse"] == 0, 0, means["mse"] / (means["signal_power"] + means["restored_power"]))


# Columns that are means over elements, and the kernel's sum for each. They can be averaged across tensors.
MEAN_TO_SUM_COLUMN = {
    "mse": "squared_error",
    "bias": "error",
    "clipped_share": "clipped_values",
    "flushed_share": "flushed_values",
    "restored_power": "restored_square",
}
_RATIO_METRICS: dict[str, Callable[[Columns], Any]] = {
    "cosine": _compute_cosine,
    "calc_diff": _compute_calc_diff,
}
METRICS = ("bias", "clipped_share", "flushed_share", *_RATIO_METRICS)


def get_metric_column_names(metrics: Sequence[str]) -> list[str]:
    """Return the metrics' columns, plus `restored_power` if a ratio needs it to be aggregated."""
    return [*dict.fromkeys(metrics), *(["restored_power"] if _RATIO_METRICS.keys() & metrics else [])]


def compute_metric_columns(metrics: Sequence[str], means: Columns) -> dict[str, Any]:
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            name: _RATIO_METRICS[name](means) if name in _RATIO_METRICS else means[name]
            for name in get_metric_column_names(metrics)
        }


def get_required_means(metrics: Sequence[str]) -> list[str]:
    return [
        "mse",
        "signal_power",
        *("restored_power" if name in _RATIO_METRICS else name for name in metrics),
    ]


def validate_metrics(metrics: Iterable[str]) -> list[str]:
    names = list(METRICS) if metrics == "all" else [metrics] if isinstance(metrics, str) else list(metrics)
    if unknown_names := [name for name in names if name not in METRICS]:
        raise ValueError(f"metrics must be 'all' or any of {', '.join(METRICS)}, got {unknown_names[0]!r}.")
    return names
