"""Tensor maps, and the boxes that TMA copies through them."""

import struct

import numpy as np

_MAX_RANK = 5
_FORMAT = struct.Struct(f"=Q3B{_MAX_RANK}I{_MAX_RANK}Q{_MAX_RANK}H")


def encode_tensor_map(address, element_bytes, sizes, strides, box, is_swizzled):
    """Return 128 bytes that only `read_box` understands, or None if the driver would reject the map."""
    inner_bytes = box[0] * element_bytes
    is_valid = all(number % 16 == 0 for number in (address, inner_bytes, *strides))
    is_valid &= all(0 < size <= 256 for size in box) and min(sizes) > 0 and len(sizes) <= _MAX_RANK
    if not is_valid or (is_swizzled and inner_bytes > 128):
        return None
    padding = [0] * (_MAX_RANK - len(sizes))
    fields = *sizes, *padding, element_bytes, *strides, *padding, *box, *padding
    return _FORMAT.pack(address, len(sizes), element_bytes, is_swizzled, *fields).ljust(128, b"\0")


def read_box(tensor_map, coordinates, memory):
    """Return the box as rows of 16 bytes, with zeros outside the array, and whether it is swizzled."""
    address, rank, element_bytes, is_swizzled, *fields = _FORMAT.unpack_from(tensor_map)
    sizes, strides, box = (np.array(fields[first:][:rank]) for first in range(0, len(fields), _MAX_RANK))
    assert len(coordinates) == rank
    elements_per_vector = 16 // element_bytes
    assert sizes[0] % elements_per_vector == coordinates[0] % elements_per_vector == 0
    offsets = np.indices([*box[:0:-1], box[0] // elements_per_vector]).reshape(rank, -1)[::-1].T
    indices = offsets * [elements_per_vector, *[1] * (rank - 1)] + coordinates
    is_inside = ((indices >= 0) & (indices < sizes)).all(1)
    vectors = np.zeros((len(indices), 16), np.uint8)
    if is_inside.any():
        vectors[is_inside] = memory.load(None, address + indices[is_inside] @ strides, 16)
    return vectors, is_swizzled


def swizzle(addresses):
    """CuTe's Swizzle<3, 4, 3>: bits 7 to 9 of a shared address flip its bits 4 to 6."""
    return addresses ^ (addresses >> 3 & 0x70)
