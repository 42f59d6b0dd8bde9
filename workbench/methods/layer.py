"""Applies the steps of a calibration method to one weight matrix."""

from dataclasses import replace
from typing import NamedTuple

import torch

from workbench import schemes
from workbench.methods.base import RoundingProblem
from workbench.methods.layer_config import LayerConfig, parse_layer_config
from workbench.methods.moments import InputMoments
from workbench.methods.registry import SCALING_METHODS
from workbench.methods.scaling import expand_to_columns
from workbench.ops.arrays import Array, as_floats, as_tensor
from workbench.ops.families import get_format_family
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.quantize import quantize
from workbench.ops.seeds import pin_seed
from workbench.ops.tensors import QuantizedTensor
from workbench.ops.validation import exclude_from_compile
from workbench.schemes import Scheme, SchemeLike


class CalibratedWeight(NamedTuple):
    """The result of a method. A layer computes `linear(x * input_scales, weight, bias, activations)`."""

    weight: QuantizedTensor  # out x in
    input_scales: torch.Tensor | None  # float32, one for each input feature or channel
    activations: Scheme | None
    damping: float | None = None  # what GPTQ added to the Hessian's diagonal, as a fraction of its mean

    def dequantize(self) -> torch.Tensor:
        """Return the float32 approximation of the original weight, with the input scales folded in."""
        dequantized: torch.Tensor = self.weight.dequantize()
        if self.input_scales is None:
            return dequantized
        return dequantized.mul_(expand_to_columns(self.input_scales, dequantized.shape[1]))


@exclude_from_compile
def calibrate_weight(
    weight: Array, scheme: SchemeLike, method: str | None = None, inputs: Array | None = None
) -> CalibratedWeight:
    """Quantize an out x in matrix with a method such as "gptq", given the `inputs` that it multiplies."""
    config, matrix = parse_layer_config(scheme, method), as_floats(_to_cpu_tensor(weight))
    if config.scheme is None:
        raise ValueError(f"scheme must be a quantization scheme, got {scheme!r}.")
    if matrix.ndim != 2 or not matrix.numel():
        raise ValueError(f"weight must be a non-empty out x in matrix, got shape {tuple(matrix.shape)}.")
    if not config.steps.needs_inputs:
        return apply_method(matrix, config, None)
    if inputs is None:
        raise ValueError(f"method {config.method!r} needs the layer's inputs: pass inputs=.")
    column_count = matrix.shape[1]
    return apply_method(
        matrix,
        config,
        InputMoments(column_count, config.needs_hessian).add(flatten_inputs(inputs, column_count)),
    )


def flatten_inputs(inputs: Array, column_count: int) -> torch.Tensor:
    rows = as_floats(_to_cpu_tensor(inputs))
    if rows.shape[-1:] != (column_count,) or not rows.numel():
        raise ValueError(f"inputs must be rows of {column_count} values, got shape {tuple(rows.shape)}.")
    return rows.view(-1, column_count)


def apply_method(
    weight: torch.Tensor,
    config: LayerConfig,
    moments: InputMoments | None,
    channel_count: int | None = None,
    shared_amax: float = 0.0,
) -> CalibratedWeight:
    """Apply the channel scaling, the rotation and the rounding method of `config` to `weight`.

    Args:
        channel_count: the input channel count, which for a convolution is less than the column count.
        shared_amax: see `quantize`.
    """
    steps, stored_scheme = config.steps, config.stored_scheme
    if not steps.is_calibrated:
        quantized = quantize(weight, stored_scheme, shared_amax=shared_amax)
        return CalibratedWeight(quantized, None, config.activations)
    rounding_method = steps.rounding_method
    if rounding_method.needs_elementwise_rounding and not get_format_family(stored_scheme).rounds_elementwise:
        raise ValueError(
            f"method {steps.rounding!r} requires a scheme that rounds elementwise, got {stored_scheme}."
        )
    weight, input_scales, column_scales = as_floats(weight).float(), None, None
    if steps.scaling:
        assert moments is not None
        factors = SCALING_METHODS[steps.scaling](
            weight, moments, channel_count or weight.shape[1], stored_scheme
        )
        input_scales = factors.reciprocal()
        column_scales = expand_to_columns(input_scales, weight.shape[1])
        weight = weight / column_scales
    # Rotate here, so that the rounding method operates on the columns that are stored.
    unrotated_scheme, rotation_size = pin_seed(schemes.scheme(stored_scheme, rotate=0)), stored_scheme.rotate
    if rotation_size:
        weight = apply_rotation(weight, rotation_size, torch.empty_like(weight), saturates=False)
    quantized, damping = rounding_method.quantize(
        RoundingProblem(weight, unrotated_scheme, shared_amax, moments, column_scales, rotation_size)
    )
    return CalibratedWeight(
        replace(quantized, scheme=stored_scheme), input_scales, config.activations, damping
    )


def _to_cpu_tensor(x: Array) -> torch.Tensor:
    is_other_accelerator = isinstance(x, torch.Tensor) and x.device.type not in ("cpu", "cuda", "meta")
    return as_tensor(x.detach().cpu() if is_other_accelerator else x).cpu()  # type: ignore[union-attr]
