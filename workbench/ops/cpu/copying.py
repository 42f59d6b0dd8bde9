"""Layout conversions on the CPU: transposing copies and bit packing."""

import torch

from workbench.ops.memory import empty
from workbench.ops.snapshots import get_read_address
from workbench_kernels.cpu import packing
from workbench_kernels.cpu.transpose import transpose

MAX_SHORT_ROW_LENGTH = 64  # the row kernel is scalar, so longer rows unpack faster as one padded stream
_MIN_IMAGE_ELEMENTS = 4096  # for a batch of smaller images, one launch per image is slower than torch's copy


def copy_tensor(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy with the transposition kernel if the strides allow it, and otherwise with torch."""
    item_bytes = source.itemsize
    if item_bytes > 4 or not source.numel():
        target.copy_(source)
    elif source.ndim == 2 and source.stride(0) == 1 == target.stride(1):
        (row_count, column_count), stride = source.shape, source.stride(1)
        padding = target.stride(0) - column_count
        transpose(source.data_ptr(), stride, target.data_ptr(), column_count, row_count, item_bytes, padding)
    elif source.ndim == 4 and target.is_contiguous() and (shape := _get_transposed_image_shape(source)):
        row_count, column_count = shape
        for offset in range(0, source.nbytes, row_count * column_count * item_bytes):
            source_address, target_address = source.data_ptr() + offset, target.data_ptr() + offset
            transpose(source_address, row_count, target_address, column_count, row_count, item_bytes)
    else:
        target.copy_(source)


def _get_transposed_image_shape(images: torch.Tensor) -> tuple[int, int] | None:
    """Return each image's shape as a column-major matrix, if `images` permutes NHWC to NCHW or back."""
    image_count, outer, middle, inner = images.shape
    if image_count > 1 and outer * middle * inner < _MIN_IMAGE_ELEMENTS:
        return None
    if images.is_contiguous(memory_format=torch.channels_last):
        return outer, middle * inner
    return (outer * middle, inner) if images.permute(0, 3, 1, 2).is_contiguous() else None


def repack_codes(codes: torch.Tensor, packed: torch.Tensor, bits: int, packs: bool) -> None:
    packing.repack_codes(codes.data_ptr(), get_read_address(packed), codes.numel(), bits, packs)


def unpack_short_rows(packed: torch.Tensor, bits: int, column_count: int) -> torch.Tensor:
    codes = empty((len(packed), column_count), torch.uint8)
    if len(packed):
        packing.repack_rows(
            codes.data_ptr(), get_read_address(packed), len(packed), column_count, bits, False
        )
    return codes
