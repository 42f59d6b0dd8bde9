"""Dense bit packing of small unsigned integers."""

import torch

from workbench.ops.backend import get_backend
from workbench.ops.memory import empty


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack the low `bits` of each byte of a contiguous tensor, first code in the lowest bits."""
    packed = empty((-(-codes.numel() * bits // 8),), torch.uint8, codes)
    get_backend(codes).repack_codes(codes, packed, bits, True)
    return packed


def unpack_bits(packed: torch.Tensor, bits: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Unpack a bit stream into one code per byte."""
    codes = empty(shape, torch.uint8, packed)
    get_backend(packed).repack_codes(codes, packed, bits, False)
    return codes


def unpack_rows(packed: torch.Tensor, bits: int, column_count: int) -> torch.Tensor:
    """Unpack a contiguous matrix whose rows each start on a byte. The result may be non-contiguous."""
    if column_count * bits % 8:
        return get_backend(packed).unpack_ragged_rows(packed, bits, column_count)
    return unpack_bits(packed, bits, (len(packed), column_count))
