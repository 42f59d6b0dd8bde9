"""NF4 in bitsandbytes' layout: blocks over the flattened tensor, with even-indexed codes in high nibbles.

A state is the dict that `QuantState.as_dict` returns and `QuantState.from_dict` takes.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from workbench.ops.arrays import (
    KERNEL_DTYPES,
    Array,
    as_floats,
    as_number,
    as_tensor,
    convert_result,
    is_numpy,
    make_contiguous,
)
from workbench.ops.blocks import Cast, Encoded, Matrix, decode
from workbench.ops.codecs import get_codec, reverse_code_order, rules
from workbench.ops.families import nested_scales
from workbench.ops.validation import exclude_from_compile
from workbench.schemes import scheme
from workbench.schemes.scheme import validate_choice, validate_integer

_NF4 = scheme("nf4")
_CODEC = reverse_code_order(get_codec(_NF4))
_TAIL_CODEC = replace(_CODEC, rule=rules.BitsAndBytesTail())
_ZERO_CODE = 7
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in KERNEL_DTYPES}


@exclude_from_compile
def quantize_4bit(
    x: Array, blocksize: int = 64, compress_statistics: bool = False
) -> tuple[Any, dict[str, Any]]:
    """Return a uint8 column of codes and their state. `compress_statistics` enables double quantization."""
    values, block = as_floats(x), _validate_block_size(blocksize)
    flat = values.view(-1)
    codes, scales, _ = Cast(Matrix(flat), _CODEC, block).encode()
    if tail_length := len(flat) % blocksize:
        tail = Cast(Matrix(flat[-tail_length:]), _TAIL_CODEC, block).encode()
        codes[:, -tail.codes.numel() :], scales[:, -1:] = tail.codes, tail.scales
        codes[:, -1] |= _ZERO_CODE * (tail_length % 2)
    arrays = {"absmax": scales.view(-1), "quant_map": torch.from_numpy(_NF4.levels())}
    dtype = str(values.dtype).removeprefix("torch.")
    state = {"quant_type": "nf4", "blocksize": block[1], "dtype": dtype, "shape": tuple(values.shape)}
    if compress_statistics:
        parts = nested_scales.double_quantize(scales)
        arrays |= {
            "absmax": parts["scales.codes"].view(-1),
            "nested_absmax": parts["scales.scales"].view(-1),
            "nested_quant_map": _build_dynamic_map(),
        }
        state |= {
            "nested_blocksize": nested_scales.DOUBLE_QUANTIZATION_BLOCK[1],
            "nested_dtype": "float32",
            "nested_offset": parts["scales.offset"].item(),
        }
    state |= {name: convert_result(array.to(codes.device), is_numpy(x)) for name, array in arrays.items()}
    return convert_result(codes.view(-1, 1), is_numpy(x)), state


@exclude_from_compile
def dequantize_4bit(packed: Array, state: Mapping[str, Any]) -> Any:
    """Return the dequantized values in the state's shape and dtype."""
    validate_choice("quant_type", _get_field(state, "quant_type"), ("nf4",))
    shape = tuple(
        validate_integer("Each size in shape", element_count, 0, 2**62)
        for element_count in _get_field(state, "shape")
    )
    element_count, block = math.prod(shape), _validate_block_size(_get_field(state, "blocksize"))
    block_count, dtype = (
        -(-element_count // block[1]),
        _DTYPES[validate_choice("dtype", _get_field(state, "dtype"), _DTYPES)],
    )
    codes = _validate_array("packed", packed, torch.uint8, -(-element_count // 2))
    _validate_quant_map(state, "quant_map", torch.from_numpy(_NF4.levels()))
    if "nested_absmax" in state:
        nested_block_size = validate_choice(
            "nested_blocksize",
            _get_field(state, "nested_blocksize"),
            nested_scales.DOUBLE_QUANTIZATION_BLOCK[1:],
        )
        _validate_quant_map(state, "nested_quant_map", _build_dynamic_map())
        parts = {
            "scales.codes": _validate_array("absmax", _get_field(state, "absmax"), torch.uint8, block_count),
            "scales.scales": _validate_array(
                "nested_absmax", state["nested_absmax"], torch.float32, -(-block_count // nested_block_size)
            ),
            "scales.offset": torch.tensor(
                as_number("nested_offset", _get_field(state, "nested_offset")),
                dtype=torch.float32,
                device="cpu",
            ),
        }
        device_parts = {name: part.to(codes.device) for name, part in parts.items()}
        scales = nested_scales.double_dequantize(device_parts, (1, block_count))
    else:
        scales = _validate_array("absmax", _get_field(state, "absmax"), torch.float32, block_count).to(
            codes.device
        )
    values = decode(Encoded(codes, scales, None), _CODEC, (element_count,), block, dtype)
    return convert_result(values.view(shape), is_numpy(packed))


def _validate_block_size(blocksize: int) -> tuple[int, int]:
    return 1, validate_choice(
        "blocksize", validate_integer("blocksize", blocksize, 32, 4096), [32 << shift for shift in range(8)]
    )


def _build_dynamic_map() -> torch.Tensor:
    return torch.tensor(nested_scales.get_dynamic_levels(), dtype=torch.float32, device="cpu")


def _get_field(state: Mapping[str, Any], name: str) -> Any:
    if name not in state:
        raise ValueError(f"state has no {name!r} key; its keys are: {', '.join(state)}.")
    return state[name]


def _validate_array(name: str, array: Array, dtype: torch.dtype, element_count: int) -> torch.Tensor:
    tensor = as_tensor(array)
    if (tensor.dtype, tensor.numel()) != (dtype, element_count):
        raise ValueError(
            f"{name} must be {element_count} values of {dtype}, got {tensor.numel()} of {tensor.dtype}."
        )
    return make_contiguous(tensor)


def _validate_quant_map(state: Mapping[str, Any], name: str, expected_map: torch.Tensor) -> None:
    # The table is computed in float32, and its last bits depend on the processor that wrote it.
    if name in state and not _validate_array(
        name, state[name], torch.float32, len(expected_map)
    ).cpu().allclose(expected_map, 1e-6, 0):
        raise ValueError(f"{name} must equal bitsandbytes' standard table; custom tables are not supported.")
