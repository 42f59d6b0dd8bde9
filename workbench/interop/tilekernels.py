"""The casts of DeepSeek's TileKernels, with its scale layouts."""

import math
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from workbench.ops.arrays import Array, as_tensor, convert_result, is_numpy, make_contiguous
from workbench.ops.backend import get_backend
from workbench.ops.blocks import Cast, Encoded, Matrix, decode, get_block_layout
from workbench.ops.codecs import Codec, get_codec, reverse_code_order, rules
from workbench.ops.devices import check_same_device
from workbench.ops.memory import empty
from workbench.ops.validation import exclude_from_compile
from workbench.schemes import scheme
from workbench.schemes.scheme import validate_choice, validate_integer

_CODE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e2m1": torch.int8, "e5m6": torch.uint8}
_PACK_FACTORS = {"e4m3": 1, "e2m1": 2, "e5m6": 8}
# NumPy has no float8 dtype, so its e4m3 codes are uint8.
_FORMAT_BY_DTYPE = {torch.float8_e4m3fn: "e4m3", torch.uint8: "e4m3", torch.int8: "e2m1"}
_OUTPUT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DIFF_CHUNK_SIZE = 1 << 20


def per_token_cast(
    x: Array,
    fmt: str,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> tuple[Any, Any]:
    """Call `cast` with one scale per `num_per_channels` elements of a row."""
    return cast(x, fmt, (1, num_per_channels), round_sf, use_tma_aligned_col_major_sf, use_packed_ue8m0)


def per_token_cast_back(
    x: tuple[Array, Array], out: str, num_per_channels: int, x_special_fmt: str | None = None
) -> Any:
    return cast_back(x, out, (1, num_per_channels), x_special_fmt)


@exclude_from_compile
def cast(
    x: Array,
    fmt: str,
    block_size: tuple[int, int],
    round_sf: bool = False,
    use_tma_aligned_col_major_sf: bool = False,
    use_packed_ue8m0: bool = False,
) -> tuple[Any, Any]:
    """Return a matrix's "e4m3", "e2m1" or "e5m6" codes and its scales, powers of two with `round_sf`."""
    validate_choice("fmt", fmt, _CODE_DTYPES)
    if use_packed_ue8m0 and not round_sf:
        raise ValueError("use_packed_ue8m0 stores only each scale's exponent, so it needs round_sf=True.")
    if use_packed_ue8m0 and not use_tma_aligned_col_major_sf:
        raise ValueError(
            "use_packed_ue8m0 is a column-major layout, so it needs use_tma_aligned_col_major_sf=True."
        )
    matrix = Matrix(x)
    _validate_shape("x", matrix.values, fmt, _PACK_FACTORS[fmt])
    codec = _build_codec(fmt, bool(round_sf), bool(use_packed_ue8m0))
    codes, scales, _ = Cast(matrix, codec, _validate_block_size(block_size)).encode()
    if use_tma_aligned_col_major_sf:
        scales = _to_column_major(_pack_exponents(scales) if use_packed_ue8m0 else scales)
    if not (is_numpy(x) and fmt == "e4m3"):
        codes = codes.view(_CODE_DTYPES[fmt])
    return convert_result(codes, is_numpy(x)), convert_result(scales, is_numpy(x))


@exclude_from_compile
def cast_back(
    x: tuple[Array, Array], out: str, block_size: tuple[int, int], x_special_fmt: str | None = None
) -> Any:
    """Dequantize the result of `cast` to "fp32" or "bf16". e5m6 codes require `x_special_fmt="e5m6"`."""
    if not (isinstance(x, tuple | list) and len(x) == 2):
        raise TypeError(f"x must be the pair (codes, scales), got {type(x).__name__}.")
    codes, scales = map(as_tensor, x)
    check_same_device(codes=codes, scales=scales)
    dtype, block = (
        _OUTPUT_DTYPES[validate_choice("out", out, _OUTPUT_DTYPES)],
        _validate_block_size(block_size),
    )
    fmt = validate_choice("x_special_fmt", x_special_fmt, (None, "e5m6"))
    validate_choice("codes.dtype", codes.dtype, [_CODE_DTYPES[fmt]] if fmt else _FORMAT_BY_DTYPE)
    fmt = fmt or _FORMAT_BY_DTYPE[codes.dtype]
    is_packed = validate_choice("scales.dtype", scales.dtype, (torch.float32, torch.int32)) is torch.int32
    codec = _build_codec(fmt, is_packed, is_packed)
    _validate_shape("codes", codes, fmt, _PACK_FACTORS[fmt] * codec.grid.bits // 8)
    shape = codes.shape[0], codes.shape[1] * 8 // codec.grid.bits
    row_count, column_count = get_block_layout(shape, block).counts
    expected_shape = row_count, -(-column_count // 4) if is_packed else column_count
    if scales.shape != expected_shape:
        raise ValueError(
            f"{shape[0]} x {shape[1]} {fmt} values in blocks of {block} need {scales.dtype} scales "
            f"of shape {expected_shape}, got {tuple(scales.shape)}."
        )
    scales = make_contiguous(scales)
    if is_packed and column_count % 4:  # drop each row's padding bytes
        words = scales.as_strided(
            expected_shape, (expected_shape[1], 1)
        )  # an axis of size 1 may have any stride
        scales = make_contiguous(words.view(torch.uint8)[:, :column_count])
    return convert_result(
        decode(Encoded(make_contiguous(codes), scales, None), codec, shape, block, dtype), is_numpy(x[0])
    )


def calc_diff(x: Array, y: Array) -> float:
    """Return 1 - 2 sum(x y) / sum(x^2 + y^2) in float64, or 0 if `x` and `y` are all zeros."""
    first, second = as_tensor(x), as_tensor(y)
    if first.shape != second.shape:
        raise ValueError(
            f"x and y must have the same shape, got {tuple(first.shape)} and {tuple(second.shape)}."
        )
    dot_products, square_sums = [], []
    for pair in zip(
        *(torch.split(tensor.reshape(-1), _DIFF_CHUNK_SIZE) for tensor in (first, second)), strict=True
    ):
        a, b = (part.double() for part in pair)
        dot_products.append(float(a @ b))
        square_sums.append(float(a @ a + b @ b))
    return 1 - 2 * math.fsum(dot_products) / math.fsum(square_sums) if any(square_sums) else 0.0


@cache
def _build_codec(fmt: str, round_sf: bool, is_packed: bool) -> Codec:
    codec = get_codec(scheme(f"tilekernels_{fmt}", scale="e8m0" if is_packed else "f32"))
    assert isinstance(codec.rule, rules.TileKernels)
    codec = replace(codec, rule=replace(codec.rule, rounds_up=round_sf))
    return reverse_code_order(codec) if fmt == "e5m6" else codec


def _validate_block_size(block_size: tuple[int, int]) -> tuple[int, int]:
    if not (isinstance(block_size, tuple | list) and len(block_size) == 2):
        raise ValueError(f"block_size must be (rows, columns), got {block_size!r}.")
    row_count, column_count = (
        validate_integer("Each size in block_size", size, 1, 2**62) for size in block_size
    )
    return row_count, column_count


def _validate_shape(name: str, tensor: torch.Tensor, fmt: str, multiple: int) -> None:
    if tensor.ndim != 2:
        raise ValueError(f"{name} must have two axes, got shape {tuple(tensor.shape)}.")
    if tensor.shape[1] % multiple:
        raise ValueError(
            f"{name} must have a multiple of {multiple} columns for {fmt}, got {tensor.shape[1]}."
        )


def _pack_exponents(exponents: torch.Tensor) -> torch.Tensor:
    """Pack every four exponents of a row into an int32, least significant byte first."""
    row_count, column_count = exponents.shape
    if not exponents.numel():
        return empty((row_count, -(-column_count // 4)), torch.int32, exponents)
    padded = exponents.view(torch.uint8)
    if column_count % 4:
        padded = torch.nn.functional.pad(padded, (0, -column_count % 4))
    return padded.view(torch.int32)


def _to_column_major(scales: torch.Tensor) -> torch.Tensor:
    """Return a column-major copy with 16-byte-aligned columns, as the tensor memory accelerator requires."""
    (row_count, column_count), padding = scales.shape, -scales.shape[0] % 4
    storage = empty((column_count, row_count + padding), scales.dtype, scales)
    storage[:, row_count:] = 0
    get_backend(scales).copy(scales.T, storage[:, :row_count])
    return storage.T[:row_count]
