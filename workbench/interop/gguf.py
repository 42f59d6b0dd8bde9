"""Conversion between quantized tensors and ggml's block layout, which GGUF files store."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.ops.arrays import Array, as_tensor, convert_result, make_contiguous
from workbench.ops.cpu.ggml_blocks import BlockType, convert_blocks
from workbench.ops.devices import CPU
from workbench.ops.memory import empty
from workbench.ops.tensors import QuantizedTensor, get_part_layout
from workbench.ops.validation import exclude_from_compile, prepare_kernel_call
from workbench.schemes import scheme
from workbench.schemes.scheme import validate_choice, validate_integer

BLOCK_TYPES = {
    "q8_0": BlockType(8),
    "q4_0": BlockType(4, bias=8),
    "q4_1": BlockType(4, float16_field_count=2),
    "q5_0": BlockType(5, bias=16),
    "q5_1": BlockType(5, float16_field_count=2),
    "iq4_nl": BlockType(4),
    "q4_k": BlockType(4, float16_field_count=2, values=256),
}
_KERNEL_PART_ORDER = (
    "codes",
    "scales",
    "offsets",
    "scales.scales",
    "minimums.scales",
    "scales.codes",
    "minimums.codes",
)


@exclude_from_compile
def to_bytes(q: QuantizedTensor) -> Any:
    """Return uint8 blocks of q's shape, with the last axis in bytes as in gguf-py. Runs on the CPU."""
    block_type = BLOCK_TYPES[validate_choice("q.scheme.format", q.scheme.format, BLOCK_TYPES)]
    if q.scheme.block != (1, 32) or q.scheme.rotate:
        raise ValueError(f"q.scheme must have groups of 32 and no rotation for ggml, got {q.scheme}.")
    data = empty(_get_byte_shape(q.shape, q.scheme.format), torch.uint8)
    _convert_blocks(block_type, data, q.to(CPU), to_ggml=True)
    return convert_result(data.to(q.device), q.from_numpy)


@exclude_from_compile
def from_bytes(data: Array | bytes, format: str, shape: Sequence[int] | None = None) -> QuantizedTensor:
    """Invert `to_bytes`. Pass the `shape` of the values if `data` is flat."""
    name = validate_choice("format", str(format).lower(), BLOCK_TYPES)
    block_type = BLOCK_TYPES[name]
    blocks = as_tensor(
        np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray | memoryview) else data
    )
    if blocks.dtype is not torch.uint8 or not blocks.ndim or blocks.shape[-1] % block_type.size:
        raise ValueError(
            f"{name} data must be uint8 whose last axis is a multiple of {block_type.size}, "
            f"got {blocks.dtype} of shape {tuple(blocks.shape)}."
        )
    if shape is None:
        shape = *blocks.shape[:-1], blocks.shape[-1] // block_type.size * block_type.values
    shape = tuple(validate_integer("Each size in shape", size, 0, 2**62) for size in shape)
    if (expected_bytes := math.prod(_get_byte_shape(shape, name))) != blocks.numel():
        raise ValueError(
            f"{name} data of shape {shape} must have {expected_bytes} bytes, got {blocks.numel()}."
        )
    parts = {part: empty(*layout) for part, layout in get_part_layout(scheme(name), shape).items()}
    q = QuantizedTensor(scheme(name), shape, parts, not isinstance(data, torch.Tensor))
    _convert_blocks(block_type, make_contiguous(blocks.cpu()), q, to_ggml=False)
    return q.to(blocks.device)


def _get_byte_shape(shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    block_type = BLOCK_TYPES[name]
    if not shape or shape[-1] % block_type.values:
        raise ValueError(
            f"{name} requires a last axis that is a multiple of {block_type.values}, got shape {shape}."
        )
    return *shape[:-1], shape[-1] // block_type.values * block_type.size


def _convert_blocks(block_type: BlockType, blocks: torch.Tensor, q: QuantizedTensor, to_ggml: bool) -> None:
    prepare_kernel_call()
    q.validate_parts()
    addresses = [q.parts[name].data_ptr() for name in _KERNEL_PART_ORDER if name in q.parts]
    convert_blocks(block_type, blocks.data_ptr(), math.prod(q.shape), addresses, to_ggml)
