"""Exact 8-bit convolution on the GPU, as one GEMM of patches (im2col) and filters."""

import math
from typing import Any

import torch

from workbench.ops.arrays import make_contiguous
from workbench.ops.cuda.integers import IntegerPanels
from workbench.ops.cuda.streams import finish_prepacking, to_device_vector
from workbench.ops.devices import can_read_values
from workbench.ops.matmul.operands import Convolution, FilterOperand, pad_images
from workbench_kernels.codecs.integer_epilogue import IntegerTerms
from workbench_kernels.lanes.argument_structs import pack_structs


class CudaFilters(FilterOperand):
    """Grouped filters are padded to all input channels with their zero point, which contributes nothing."""

    def __init__(self, codes: torch.Tensor) -> None:
        self._codes = codes
        self._packed: dict[tuple[int, int], tuple[IntegerPanels, torch.Tensor]] = {}

    def convolve(self, images: torch.Tensor, call: Convolution) -> torch.Tensor:
        images = images if call.channels_last else images.permute(0, 2, 3, 1)
        patches = _view_patches(pad_images(images, True, call.padding, call.terms["input_zero"]), call)
        result = patches.new_empty((*patches.shape[:3], len(self._codes)), dtype=call.output_dtype)
        if result.numel():
            rows = patches.reshape(math.prod(patches.shape[:3]), 1, -1)
            zero_point = call.weight_zero_point if call.group_count > 1 else 0
            panels, weight_sums = self._get_panels(call.group_count, zero_point)
            terms = IntegerTerms(**call.terms, weight_sums=weight_sums.data_ptr())
            input_sums = rows.sum(2, dtype=torch.int32) if terms.weight_zero or terms.weight_zeros else None
            panels.multiply(rows, result, pack_structs(terms), call.conversion, input_sums)
        return result if call.channels_last else make_contiguous(result.permute(0, 3, 1, 2))

    def _get_panels(self, group_count: int, zero_point: Any) -> tuple[IntegerPanels, torch.Tensor]:
        """Return the packed filters and the sum of each one's codes."""
        if isinstance(zero_point, int) and (group_count, zero_point) in self._packed:
            return self._packed[group_count, zero_point]
        codes, n = self._codes.permute(0, 2, 3, 1)[..., None, :], len(self._codes)
        filter_groups = torch.arange(n, device=codes.device).view(-1, 1, 1, 1, 1) // (n // group_count)
        is_in_group = filter_groups == torch.arange(group_count, device=codes.device).view(-1, 1)
        zero_points = to_device_vector(codes, zero_point, codes.dtype).view(-1, 1, 1, 1, 1)
        rows = codes.where(is_in_group, zero_points).reshape(n, 1, -1)
        packed = IntegerPanels(rows, rows.shape[2]), rows.sum(2, dtype=torch.int32)
        if isinstance(zero_point, int) and can_read_values(codes):
            finish_prepacking(codes)
            self._packed[group_count, zero_point] = packed
        return packed


def _view_patches(images: torch.Tensor, call: Convolution) -> torch.Tensor:
    """View padded channels-last images as [image][row][column][tap row][tap column][channel]."""
    extent, stride, dilation = call.dilated_kernel_size, call.stride, call.dilation
    windows = images.unfold(1, extent[0], stride[0]).unfold(2, extent[1], stride[1])
    return windows[..., :: dilation[0], :: dilation[1]].permute(0, 1, 2, 4, 5, 3)
