"""Helpers for the methods that migrate magnitude from the input channels to the weight columns."""

import torch

_MIN_RELATIVE_MAGNITUDE = 1e-4  # relative to the largest channel; bounds the scale of an all-zero channel


def expand_to_columns(channel_values: torch.Tensor, column_count: int) -> torch.Tensor:
    """Repeat each channel's value for its columns: a convolution has one column per kernel position."""
    return channel_values.repeat_interleave(column_count // len(channel_values))


def compute_balancing_scales(
    input_magnitudes: torch.Tensor, weight_magnitudes: torch.Tensor, exponent: float
) -> torch.Tensor:
    """Return (input_magnitudes / weight_magnitudes) ** exponent, normalized to a geometric mean of 1."""
    input_logs, weight_logs = (
        (magnitudes / magnitudes.max()).nan_to_num(1).clamp(min=_MIN_RELATIVE_MAGNITUDE).log()
        for magnitudes in (input_magnitudes, weight_magnitudes)
    )
    log_scales = (input_logs - weight_logs) * exponent
    return (log_scales - log_scales.mean()).exp()
