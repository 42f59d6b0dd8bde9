"""Dequantize weights whose scales are a separate tensor: fp8, and GGUF's NVFP4."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import torch

from workbench.ops.memory import empty
from workbench.sources.stored import Contents
from workbench.sources.tensors import TensorEntry

_SCALED_DTYPES = ("float8_e4m3", "float8_e5m2", "nvfp4")  # GGUF's blocks hold only the first level of scales
_FP8_QUANT_METHODS = ("fp8", "fbgemm_fp8", "mxfp8")
_COMPRESSED_FORMATS = ("float-quantized", "mxfp8-quantized")
_ELEMENTS_PER_CHUNK = 1 << 22
_E8M0_BIAS = 127

BlockShape = tuple[int, int]


def is_fp8_config(quantization_config: Any) -> bool:
    """Return whether `quantization_config` describes a checkpoint that `apply_scales` can read."""
    return isinstance(quantization_config, Mapping) and (
        quantization_config.get("quant_method") in _FP8_QUANT_METHODS
        or quantization_config.get("format") in _COMPRESSED_FORMATS
        or quantization_config.get("quant_algo") == "FP8"
    )


def apply_scales(name: str, contents: Contents, config: Mapping[str, Any]) -> None:
    """Replace each entry that has a scale tensor by codes times scales, even if the name ends in "inv"."""
    entries, configured_shapes = (
        contents.entries,
        _find_configured_block_shapes(config.get("quantization_config")),
    )
    for key, codes in list(entries.items()):
        layer = key.removesuffix("weight")
        scale_keys = (f"{key}_scale_inv", f"{key}_scale", f"{layer}scale", f"{layer}scale_weight")
        scales_key = next((candidate for candidate in scale_keys if candidate in entries), None)
        stored_dtype = codes.quantized_dtype or codes.dtype
        if not stored_dtype.startswith(_SCALED_DTYPES) or len(codes.shape) < 2 or scales_key is None:
            continue
        scales = entries.pop(scales_key)
        block_counts = _get_block_counts(codes.shape, scales.shape)
        block_shape = (
            _infer_block_shape(codes.shape[-2:], block_counts[-2:], configured_shapes)
            if block_counts
            else None
        )
        if (
            not (block_counts and block_shape and scales.dtype.startswith(("float", "bfloat", "uint8")))
            or f"{key}_g_idx" in entries
        ):
            raise ValueError(
                f"{name} does not specify how the scales {scales_key} {scales.shape} cover {codes.shape}; "
                "put the model's config.json, with its weight_block_size, in its directory and load that."
            )
        read = partial(_read_dequantized, codes, scales, block_counts, block_shape)
        entries[key] = TensorEntry(
            codes.shape, "float32", read, codes.in_memory, quantized_dtype=stored_dtype
        )
        contents.left_out[scales_key] = "scales of a quantized weight, which are multiplied in"


def _find_configured_block_shapes(config: Any) -> list[BlockShape]:
    """Return the block shapes in the config, under the keys of transformers and of compressed-tensors."""
    if not isinstance(config, Mapping):
        return []
    candidates = [
        config.get("weight_block_size"),
        config.get("block_structure"),
        [1, config.get("group_size")],
    ]
    block_shapes = [
        (shape[0], shape[1])
        for shape in candidates
        if isinstance(shape, list)
        and len(shape) == 2
        and all(isinstance(block_size, int) and block_size > 0 for block_size in shape)
    ]
    nested_configs = (value for key, value in config.items() if not key.endswith("activations"))
    return block_shapes + [
        block_shape for value in nested_configs for block_shape in _find_configured_block_shapes(value)
    ]


def _get_block_counts(shape: tuple[int, ...], scale_shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """Pad the scales' shape to the weight's rank, or return None if it does not fit the weight.

    Per-row and per-expert scales lack the trailing axes.
    """
    block_counts = (
        (1,) * len(shape) if prod(scale_shape) == 1 else scale_shape + (1,) * (len(shape) - len(scale_shape))
    )
    is_broadcastable = len(block_counts) == len(shape) and all(
        block_count in (1, size) for block_count, size in zip(block_counts[:-2], shape, strict=False)
    )
    is_ambiguous_vector = len(scale_shape) == len(shape) - 1 and block_counts[-2] not in (1, shape[-2])
    return block_counts if is_broadcastable and all(block_counts) and not is_ambiguous_vector else None


def _infer_block_shape(
    sizes: tuple[int, ...], block_counts: tuple[int, ...], configured_shapes: list[BlockShape]
) -> BlockShape | None:
    for block_shape in configured_shapes:
        if all(
            -(-size // block_size) == block_count
            for size, block_size, block_count in zip(sizes, block_shape, block_counts, strict=True)
        ):
            return block_shape
    candidate_sizes = [
        _infer_block_sizes(size, block_count, is_configured=bool(configured_shapes))
        for size, block_count in zip(sizes, block_counts, strict=True)
    ]
    return (
        (candidate_sizes[0].pop(), candidate_sizes[1].pop())
        if all(len(axis_sizes) == 1 for axis_sizes in candidate_sizes)
        else None
    )


def _infer_block_sizes(size: int, block_count: int, is_configured: bool) -> set[int]:
    """Return the plausible block sizes of one axis: 200 rows in 2 blocks could be 100 or 128 per block.

    If the config has block shapes (`is_configured`), only a size of 1 or of the entire axis is inferred.
    """
    if block_count in (1, size):
        return {size // block_count}
    min_block_size = -(-size // block_count)
    candidates = {1 << (min_block_size - 1).bit_length(), *([] if size % block_count else [min_block_size])}
    return (
        set()
        if is_configured
        else {block_size for block_size in candidates if -(-size // block_size) == block_count}
    )


def _read_dequantized(
    codes: TensorEntry, scales: TensorEntry, block_counts: tuple[int, ...], block_shape: BlockShape
) -> torch.Tensor:
    stored_scales = scales.read()
    float_scales = (
        (stored_scales.float() - _E8M0_BIAS).exp2()
        if stored_scales.dtype is torch.uint8
        else stored_scales.float()
    )
    float_scales, weight = (
        float_scales.reshape(block_counts),
        empty(codes.shape, torch.float32).copy_(codes.read()),
    )
    *_, row_count, column_count = codes.shape
    rows_per_chunk = max(1, _ELEMENTS_PER_CHUNK * row_count // max(1, weight.numel()))
    for start in range(0, row_count, rows_per_chunk):
        row_scales = float_scales[
            ...,
            torch.arange(start, min(start + rows_per_chunk, row_count), device="cpu") // block_shape[0],
            :,
        ]
        element_scales = (
            row_scales
            if block_counts[-1] == 1
            else row_scales.repeat_interleave(block_shape[1], -1)[..., :column_count]
        )
        weight[..., start : start + rows_per_chunk, :] *= element_scales
    return weight
