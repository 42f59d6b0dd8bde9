"""Quantization error sums, as rows of `ERROR_COLUMNS`."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.backend import PreparedMeasurement as PreparedMeasurement
from workbench.ops.backend import get_backend
from workbench.ops.blocks import Cast
from workbench_kernels.codecs.kernel_results import ERROR_COLUMNS as ERROR_COLUMNS
from workbench_kernels.codecs.kernel_results import MeasurementMode as MeasurementMode
from workbench_kernels.codecs.kernel_results import Status as Status
from workbench_kernels.codecs.kernel_results import squares_fit_float32 as squares_fit_float32


def measure_errors(casts: Sequence[Cast], mode: MeasurementMode) -> NDArray[np.float64]:
    """Measure casts of one non-empty matrix without materializing their results, one row per cast."""
    return casts[0].matrix.backend.measure_errors(casts, mode)


def prepare_measurement(casts: Sequence[Cast], mode: MeasurementMode) -> PreparedMeasurement:
    """Bind data-independent casts into a function that measures any tensor of their shape and dtype.

    The backend must have `supports_prepared_measurements`.
    """
    return casts[0].matrix.backend.prepare_measurement(casts, mode)


def compare_tensors(original: torch.Tensor, dequantized: torch.Tensor) -> NDArray[np.float64]:
    """Measure the error of a dequantized float32 copy. Both tensors are contiguous and non-empty."""
    return get_backend(original).compare_tensors(original, dequantized)
