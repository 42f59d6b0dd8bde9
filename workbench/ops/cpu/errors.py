"""Quantization error sums on the CPU."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.backend import PreparedMeasurement
from workbench.ops.blocks import Cast
from workbench.ops.cpu.casts import get_launcher
from workbench_kernels.codecs.kernel_results import ERROR_COLUMNS, MeasurementMode
from workbench_kernels.cpu import errors

_FLUSHED_BLOCKS = ERROR_COLUMNS.index("flushed_blocks")


def prepare_measurement(casts: Sequence[Cast], mode: MeasurementMode) -> PreparedMeasurement:
    launchers = [(cast.codec, get_launcher(cast)) for cast in casts]
    trials = [errors.Trial(codec, launcher.plan_tiling(), launcher.source) for codec, launcher in launchers]
    measurement = errors.ErrorMeasurement(trials, casts[0].matrix.kernel_dtype, mode)
    return lambda values: measurement.run(values.data_ptr())


def measure_errors(casts: Sequence[Cast], mode: MeasurementMode) -> NDArray[np.float64]:
    sums = prepare_measurement(casts, mode)(casts[0].matrix.values)
    # A per-tensor block spans many tiles, and each tile counts it.
    block_counts = [math.prod(cast.blocks.counts) for cast in casts]
    sums[:, _FLUSHED_BLOCKS] = np.minimum(sums[:, _FLUSHED_BLOCKS], block_counts)
    return sums


def compare_tensors(original: torch.Tensor, dequantized: torch.Tensor) -> NDArray[np.float64]:
    dtype = KERNEL_DTYPES[original.dtype]
    return errors.compare_tensors(original.data_ptr(), dtype, dequantized.data_ptr(), original.numel())
