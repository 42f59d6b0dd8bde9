"""The unit of calibration work: quantize one weight matrix with one `LayerConfig`."""

import math
from dataclasses import dataclass
from typing import Self

import torch

from workbench.methods.layer import CalibratedWeight, apply_method
from workbench.methods.layer_config import LayerConfig
from workbench.methods.moments import InputMoments
from workbench.models.calibration.exact_quantization import quantize_exactly
from workbench.models.loading.layers import Layer, prefix_errors_with_layer
from workbench.models.loading.parametrizations import compute_tensor
from workbench.ops.families import get_format_family


@dataclass(frozen=True, eq=False)
class LayerJob:
    """All inputs of one calibration. It references no module, so it can be pickled and run in any process."""

    layer_name: str
    config: LayerConfig
    weight: torch.Tensor  # out x in
    moments: InputMoments | None
    input_channel_count: int
    shared_amax: float
    parametrization_inputs: list[torch.Tensor]  # `weight` may be the fake quantization of one of these

    @classmethod
    def from_layer(cls, layer: Layer, config: LayerConfig, moments: InputMoments | None = None) -> Self:
        with prefix_errors_with_layer(layer.name):
            return cls(
                layer_name=layer.name,
                config=config,
                weight=layer.weight.cpu(),
                moments=moments,
                input_channel_count=layer.input_channel_count,
                shared_amax=_compute_shared_amax(layer, config),
                parametrization_inputs=[matrix.cpu() for matrix in layer.get_parametrization_inputs()],
            )

    def run(self) -> CalibratedWeight:
        """Apply the method, unless the scheme already represents the weight exactly."""
        with prefix_errors_with_layer(self.layer_name):
            return self._encode_exactly() or apply_method(
                self.weight, self.config, self.moments, self.input_channel_count, self.shared_amax
            )

    def _encode_exactly(self) -> CalibratedWeight | None:
        config = self.config
        if config.scales_inputs and config.activations:
            return None  # input scales reduce the activation error even if the weight is exact
        exact = quantize_exactly(
            self.weight, config.stored_scheme, self.parametrization_inputs, self.shared_amax
        )
        if exact is None:
            return None
        unit_scales = torch.ones(self.input_channel_count, dtype=torch.float32, device="cpu")
        return CalibratedWeight(exact, unit_scales if config.scales_inputs else None, config.activations)


def _compute_shared_amax(layer: Layer, config: LayerConfig) -> float:
    """Return the amax over the layer's fused projections, or 0 if they need no common tensor scale.

    vLLM keeps one NVFP4 tensor scale for fused projections. It cannot load rotated or rescaled weights.
    """
    scheme = config.stored_scheme
    if not get_format_family(scheme).has_tensor_scale or scheme.rotate or config.scales_inputs:
        return 0.0
    weights = (compute_tensor(module, "weight").detach() for module in layer.fused_modules)
    amaxes = (float(weight.abs().max().float()) for weight in weights)
    # A non-finite weight raises when its own layer is quantized.
    return max(filter(math.isfinite, amaxes), default=0.0)
