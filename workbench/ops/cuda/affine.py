"""Affine quantization on the GPU, as a cast with external scales in which each channel is one block."""

import math

import torch

from workbench.ops.backend import AffineQParams
from workbench.ops.blocks import BlockLayout, Encoded
from workbench.ops.cuda.casts import CudaCastLauncher, decode
from workbench.ops.cuda.streams import to_device_vector
from workbench.ops.devices import can_read_values
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.kernel_results import Status


def quantize(values: torch.Tensor, codes: torch.Tensor, codec: Codec, qparams: AffineQParams) -> int:
    """Quantize and wait for the status, because integer codes cannot propagate a NaN."""
    vectors = _to_device_vectors(values, qparams)
    if not values.numel():
        return 0
    error_flag = values.new_zeros((), dtype=torch.int32)
    launcher = CudaCastLauncher(
        values, codec, _get_channel_blocks(values, qparams.axis), given_qparams=vectors
    )
    launcher.encode(codes, None, None, error_flag)
    return Status.NON_FINITE if can_read_values(error_flag) and error_flag.item() else 0


def dequantize(codes: torch.Tensor, values: torch.Tensor, codec: Codec, qparams: AffineQParams) -> None:
    scales, zero_points = _to_device_vectors(codes, qparams)
    if codes.numel():
        encoded = Encoded(codes, scales, zero_points.to(codes.dtype))
        decode(encoded, codec, _get_channel_blocks(codes, qparams.axis), 1.0, values)


def _to_device_vectors(tensor: torch.Tensor, qparams: AffineQParams) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 scales and zero points. Their lengths are unchecked so far during graph capture."""
    scales = to_device_vector(tensor, qparams.scales, torch.float32)
    zero_points = to_device_vector(tensor, qparams.zero_points, torch.float32)
    channel_count = 1 if qparams.axis is None else tensor.shape[qparams.axis]
    if not len(scales) == len(zero_points) == channel_count:
        raise ValueError(
            f"Expected {channel_count} scales and zero points, got {len(scales)} and {len(zero_points)}."
        )
    return scales, zero_points


def _get_channel_blocks(tensor: torch.Tensor, axis: int | None) -> BlockLayout:
    """View a non-empty tensor as a matrix in which each channel is one block of columns."""
    channel_count = 1 if axis is None else tensor.shape[axis]
    run_length = tensor.numel() if axis is None else math.prod(tensor.shape[axis + 1 :])
    row_count = tensor.numel() // (channel_count * run_length)
    return BlockLayout((row_count, channel_count * run_length), (row_count, run_length), (1, channel_count))
