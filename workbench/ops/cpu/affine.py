"""Affine quantization on the CPU."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.backend import AffineQParams
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.cpu import affine
from workbench_kernels.lanes.values import WIDTH

_MIN_EXPANDED_TABLE_LENGTH = 1024

# The kernel's granularity ("never", "run" or "value"), its parameters, and any table that they point to.
_KernelQParams = tuple[str, affine.AffineParameters, NDArray[np.float32] | None]


def quantize(values: torch.Tensor, codes: torch.Tensor, codec: Codec, qparams: AffineQParams) -> int:
    granularity, parameters, _table = (
        _get_tensor_parameters(qparams.scales, qparams.zero_points)
        if qparams.axis is None
        else _build_channel_table(values.shape, qparams)
    )
    dtype = KERNEL_DTYPES[values.dtype]
    return affine.quantize(
        codec, granularity, parameters, values.data_ptr(), dtype, codes.data_ptr(), codes.numel()
    )


def dequantize(codes: torch.Tensor, values: torch.Tensor, codec: Codec, qparams: AffineQParams) -> None:
    granularity, parameters, _table = (
        _get_tensor_parameters(qparams.scales, qparams.zero_points)
        if qparams.axis is None
        else _build_channel_table(codes.shape, qparams)
    )
    dtype = KERNEL_DTYPES[values.dtype]
    affine.dequantize(
        codec, granularity, parameters, values.data_ptr(), dtype, codes.data_ptr(), codes.numel()
    )


@lru_cache(maxsize=1024)
def _get_tensor_parameters(scale: float, zero_point: float) -> _KernelQParams:
    return "never", affine.AffineParameters(scale, zero_point), None


def _build_channel_table(shape: Sequence[int], qparams: AffineQParams) -> _KernelQParams:
    axis, table, granularity = qparams.axis, np.array(qparams.host_values, np.float32), "run"
    assert axis is not None
    channel_count, run_length = shape[axis], math.prod(shape[axis + 1 :])
    # Runs shorter than a vector waste lanes. If the channels repeat often, store one entry per element.
    if channel_count and (run_length == 1 or 0 < run_length < WIDTH <= math.prod(shape[:axis])):
        period_count = -(-_MIN_EXPANDED_TABLE_LENGTH // (channel_count * run_length))
        table = np.tile(table.repeat(run_length, axis=1), period_count)
        granularity, run_length = "value", table.shape[1]
        table = np.pad(table, ((0, 0), (0, WIDTH)), "edge")
    addresses = (row.ctypes.data for row in table)
    return granularity, affine.AffineParameters(0.0, 0.0, run_length, channel_count, *addresses), table
