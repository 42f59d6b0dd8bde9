"""Activation-aware weight quantization (AWQ; Lin et al., 2023)."""

import torch

from workbench.methods.moments import InputMoments
from workbench.methods.scaling import compute_balancing_scales, expand_to_columns
from workbench.ops.quantize import fake_quantize
from workbench.schemes import Scheme

_EXPONENTS = [step / 10 for step in range(10)]


def compute_awq_scales(
    weight: torch.Tensor, moments: InputMoments, channel_count: int, scheme: Scheme
) -> torch.Tensor:
    """Return the weight factors of the balancing exponent that minimizes the layer's output error."""
    mean_squares = moments.mean_squares + moments.mean_square_prior
    input_rms, weight_rms = (
        squares.view(channel_count, -1).mean(1).sqrt() for squares in (mean_squares, weight.square().mean(0))
    )

    def compute_output_error(factors: torch.Tensor) -> float:
        # Rounding errors are independent, so the off-diagonal terms of the Hessian cancel.
        column_factors = expand_to_columns(factors, weight.shape[1])
        scaled = weight * column_factors
        errors = fake_quantize(scaled, scheme).sub_(scaled).square_().sum(0)
        return float(errors @ (mean_squares / column_factors.square()))

    candidates = (compute_balancing_scales(input_rms, weight_rms, exponent) for exponent in _EXPONENTS)
    return min(candidates, key=compute_output_error)
