"""ONNX static quantization: calibrate, write QDQ models, and run them on the integer kernels.

Requires the `onnx` extra. See docs/onnx.md.
"""

from workbench.interop.onnx.calibration import calibrate
from workbench.interop.onnx.graphs import UnsupportedModelError
from workbench.interop.onnx.runtime import IntegerModel, load
from workbench.interop.onnx.writer import quantize_static

__all__ = ["IntegerModel", "UnsupportedModelError", "calibrate", "load", "quantize_static"]
