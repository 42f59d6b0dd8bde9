"""Measure the error and speed of quantization formats, bit widths and group sizes, and quantize models.

Names are imported on first use, so the kernels and sweeps need neither Jupyter nor matplotlib.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import workbench_kernels.cpu.forking  # noqa: F401  must see a fork that precedes the first kernel

if TYPE_CHECKING:
    from workbench import experiments as experiments
    from workbench import interop as interop
    from workbench import plot as plot
    from workbench import sources as sources
    from workbench.exceptions import NonFiniteError as NonFiniteError
    from workbench.exceptions import ScaleOverflowError as ScaleOverflowError
    from workbench.exceptions import ScaleUnderflowWarning as ScaleUnderflowWarning
    from workbench.exceptions import SumOverflowError as SumOverflowError
    from workbench.methods.layer import calibrate_weight as calibrate_weight
    from workbench.models.calibration.activations import capture as capture
    from workbench.models.evaluation.quality import evaluate as evaluate
    from workbench.models.evaluation.sensitivity import sensitivity as sensitivity
    from workbench.models.export import export as export
    from workbench.models.export import load_quantized_model as load_quantized_model
    from workbench.models.inference.coverage import coverage as coverage
    from workbench.models.inference.module_replacement import quantize_model as quantize_model
    from workbench.models.planning.recommendation import recommend as recommend
    from workbench.models.plans.plan import Plan as Plan
    from workbench.models.plans.plan import load_plan as load_plan
    from workbench.ops.affine import dequantize_per_channel as dequantize_per_channel
    from workbench.ops.affine import dequantize_per_tensor as dequantize_per_tensor
    from workbench.ops.affine import quantize_per_channel as quantize_per_channel
    from workbench.ops.affine import quantize_per_tensor as quantize_per_tensor
    from workbench.ops.matmul.bitserial import bit_matmul as bit_matmul
    from workbench.ops.matmul.bitserial import bitpack as bitpack
    from workbench.ops.matmul.conv import int_conv2d as int_conv2d
    from workbench.ops.matmul.conv import prepack_conv2d as prepack_conv2d
    from workbench.ops.matmul.integer import FloorDivide as FloorDivide
    from workbench.ops.matmul.integer import Requantize as Requantize
    from workbench.ops.matmul.integer import ScaleToFloat as ScaleToFloat
    from workbench.ops.matmul.integer import Wrap as Wrap
    from workbench.ops.matmul.integer import int_matmul as int_matmul
    from workbench.ops.matmul.integer import prepack as prepack
    from workbench.ops.matmul.linear import linear as linear
    from workbench.ops.quantize import fake_quantize as fake_quantize
    from workbench.ops.quantize import quantize as quantize
    from workbench.ops.storage import load_quantized as load_quantized
    from workbench.ops.storage import save_quantized as save_quantized
    from workbench.ops.tensors import QuantizedTensor as QuantizedTensor
    from workbench.progress import get_partial_table as get_partial_table
    from workbench.reports import read_table as read_table
    from workbench.reports import report as report
    from workbench.schemes import Scheme as Scheme
    from workbench.schemes import scheme as scheme
    from workbench.sources import load as load
    from workbench.sweeps import summarize as summarize
    from workbench.sweeps import sweep as sweep
    from workbench.timing import benchmark as benchmark
    from workbench.tuning import assembly as assembly
    from workbench.tuning import register_kernel as register_kernel
    from workbench.tuning import tune as tune
    from workbench.tuning import tuning_trials as tuning_trials
    from workbench.tuning import unregister_kernel as unregister_kernel
    from workbench.widgets import explore as explore
    from workbench.widgets import sweep_builder as sweep_builder

_NAMES_BY_MODULE = {
    "exceptions": ["NonFiniteError", "ScaleOverflowError", "ScaleUnderflowWarning", "SumOverflowError"],
    "methods.layer": ["calibrate_weight"],
    "models.calibration.activations": ["capture"],
    "models.evaluation.quality": ["evaluate"],
    "models.evaluation.sensitivity": ["sensitivity"],
    "models.export": ["export", "load_quantized_model"],
    "models.inference.coverage": ["coverage"],
    "models.inference.module_replacement": ["quantize_model"],
    "models.planning.recommendation": ["recommend"],
    "models.plans.plan": ["Plan", "load_plan"],
    "ops.affine": [
        "dequantize_per_channel",
        "dequantize_per_tensor",
        "quantize_per_channel",
        "quantize_per_tensor",
    ],
    "ops.matmul.bitserial": ["bit_matmul", "bitpack"],
    "ops.matmul.conv": ["int_conv2d", "prepack_conv2d"],
    "ops.matmul.integer": ["FloorDivide", "Requantize", "ScaleToFloat", "Wrap", "int_matmul", "prepack"],
    "ops.matmul.linear": ["linear"],
    "ops.quantize": ["fake_quantize", "quantize"],
    "ops.storage": ["load_quantized", "save_quantized"],
    "ops.tensors": ["QuantizedTensor"],
    "progress": ["get_partial_table"],
    "reports": ["read_table", "report"],
    "schemes": ["Scheme", "scheme"],
    "sources": ["load"],
    "sweeps": ["summarize", "sweep"],
    "timing": ["benchmark"],
    "tuning": ["assembly", "register_kernel", "tune", "tuning_trials", "unregister_kernel"],
    "widgets": ["explore", "sweep_builder"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBMODULES = ["experiments", "interop", "plot", "sources"]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"workbench.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'workbench' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"workbench.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted([*_MODULES, *_SUBMODULES])
