"""The calibration methods, by name.

To add a method, write a module that implements `ScalingMethod` or `RoundingMethod` and add one entry here.
`calibrate_weight`, sweeps, plans and model calibration then accept its name.
"""

from workbench.methods import awq, gptq, hqq, rtn, scale_search, smoothquant
from workbench.methods.base import RoundingMethod, ScalingMethod

SCALING_METHODS: dict[str, ScalingMethod] = {
    "awq": awq.compute_awq_scales,
    "smoothquant": smoothquant.compute_smoothquant_scales,
}
ROUNDING_METHODS: dict[str, RoundingMethod] = {
    "rtn": RoundingMethod(rtn.quantize_rtn),
    "search": RoundingMethod(scale_search.quantize_with_scale_search, needs_inputs=True),
    "hqq": RoundingMethod(hqq.quantize_hqq, needs_elementwise_rounding=True),
    "gptq": RoundingMethod(gptq.quantize_gptq, needs_hessian=True, needs_elementwise_rounding=True),
}
