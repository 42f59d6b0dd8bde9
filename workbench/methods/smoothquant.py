"""SmoothQuant (Xiao et al., 2022)."""

import torch

from workbench.methods.moments import InputMoments
from workbench.methods.scaling import compute_balancing_scales
from workbench.schemes import Scheme


def compute_smoothquant_scales(
    weight: torch.Tensor, moments: InputMoments, channel_count: int, scheme: Scheme
) -> torch.Tensor:
    """Return the weight factors that equalize each channel's input amax and weight amax."""
    input_amax, weight_amax = (
        amax.view(channel_count, -1).amax(1) for amax in (moments.channel_amax, weight.abs().amax(0))
    )
    return compute_balancing_scales(input_amax.clamp(min=moments.mean_square_prior**0.5), weight_amax, 0.5)
