"""A simple reference quantizer for plain schemes. It searches the levels, and shares no library code."""

from typing import NamedTuple

import numpy as np
import torch

F32 = np.float32
SCALE_TYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
}


class Quantized(NamedTuple):
    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray
    values: np.ndarray


def list_float_magnitudes(element):
    """Return the value of each finite code whose sign bit is clear."""
    step_count = 2**element.mantissa_bits
    values = [
        2.0 ** (max(exponent, 1) - element.bias) * ((exponent > 0) + mantissa / step_count)
        for exponent in range(2**element.exponent_bits)
        for mantissa in range(step_count)
    ]
    return np.array(values[: len(values) - {"none": 0, "nan": 1, "ieee": step_count}[element.specials]])


def quantize(x, scheme):
    """Quantize with an int, eXmY or code book scheme and any deterministic rounding mode."""
    x = np.asarray(x, F32)
    matrix = x.reshape(-1, x.shape[-1])
    block_shape = [
        size if block_size < 0 else block_size
        for block_size, size in zip(scheme.block, matrix.shape, strict=True)
    ]
    low, high = (_reduce_blocks(reduction, matrix, block_shape) for reduction in (np.minimum, np.maximum))
    scales, zero_points = _compute_qparams(np.minimum(low, 0), np.maximum(high, 0), scheme)
    block_indices = np.ix_(
        *(np.arange(size) // block_size for size, block_size in zip(matrix.shape, block_shape, strict=True))
    )
    codes, levels = _round_to_grid(_divide(matrix, scales[block_indices]), zero_points[block_indices], scheme)
    return Quantized(
        codes, scales, zero_points, (levels.astype(F32) * scales[block_indices]).reshape(x.shape)
    )


def pack_codes(codes, bits):
    """Pack each row into a little-endian bit stream."""
    stream = (codes[..., None] >> np.arange(bits)) & 1
    return np.packbits(stream.reshape(len(codes), -1).astype(np.uint8), axis=1, bitorder="little")


def _reduce_blocks(reduction, matrix, block_shape):
    for axis, block_size in enumerate(block_shape):
        matrix = reduction.reduceat(matrix, np.arange(0, matrix.shape[axis], block_size), axis)
    return matrix


def _divide(x, scales):
    return x / np.where(scales == 0, F32("inf"), scales)


def _compute_qparams(low, high, scheme):
    if not scheme.symmetric:
        step_count = F32(2**scheme.bits - 1)
        scales = _round_scales((high / 2 - low / 2) / (step_count / 2), scheme.scale)
        return scales, np.clip(np.rint(_divide(-low, scales)), 0, step_count).astype(int)
    if scheme.format.startswith("int"):
        max_level, mantissa_bits = 2 ** (scheme.bits - 1) - 1, scheme.bits - 2
        span = max_level + 0.5
    elif scheme.format == "codebook":
        span = max_level = np.abs(scheme.element.values).max()
        mantissa_bits = max(scheme.bits - 2, 0)
    else:
        span = max_level = list_float_magnitudes(scheme.element)[-1]
        mantissa_bits = scheme.element.mantissa_bits
    amax = np.abs(np.maximum(-low, high))
    if scheme.scale_rule in (None, "rceil"):
        return _round_scales(amax / F32(span), scheme.scale), np.zeros(amax.shape, int)
    fraction, exponent = np.frexp(amax.astype(float))
    rounds_up = {"floor": 0, "ceil": fraction > 0.5, "even": fraction >= 1 - 2.0 ** -(mantissa_bits + 2)}
    power = exponent - 1 + rounds_up[scheme.scale_rule] - np.floor(np.log2(max_level))
    return _compute_e8m0_scale(np.where(amax > 0, power, -127)), np.zeros(amax.shape, int)


def _round_scales(scales, scale_format):
    if scale_format == "e8m0":
        return _compute_e8m0_scale(np.ceil(np.log2(np.maximum(scales.astype(float), 1e-300))))
    return torch.from_numpy(np.abs(scales)).to(SCALE_TYPES[scale_format]).float().numpy()


def _compute_e8m0_scale(exponent):
    return (2.0 ** np.clip(exponent, -127, 127)).astype(F32)


def _round_to_grid(scaled, zero_points, scheme):
    """Return each value's code, and its level minus any zero point."""
    bits, rounding = scheme.bits, scheme.rounding
    if scheme.format.startswith("int"):
        lowest = -(2 ** (bits - 1)) if scheme.symmetric else 0
        integers = np.sign(scaled).astype(int) * _find_level_index(abs(scaled), np.arange(513.0), rounding)
        codes = np.clip(integers + zero_points, lowest, lowest + 2**bits - 1)
        return codes % 2**bits, codes - zero_points
    if scheme.format == "codebook":
        levels = np.array(scheme.element.values, F32)
        codes = _find_code_book_index(scaled, levels, rounding)
        return codes, levels[codes]
    magnitudes = list_float_magnitudes(scheme.element)
    index = _find_level_index(abs(scaled), magnitudes, rounding)
    return index + np.signbit(scaled) * 2 ** (bits - 1), np.copysign(magnitudes[index], scaled)


def _find_level_index(magnitude, grid, rounding):
    below = np.minimum(np.searchsorted(grid, magnitude, "right") - 1, len(grid) - 1)
    above = np.minimum(below + 1, len(grid) - 1)
    middle = (grid[below] + grid[above]) / 2
    rounds_up = {
        "nearest": (magnitude > middle) | (magnitude == middle) & (above % 2 == 0),
        "ties_away": magnitude >= middle,
        "toward_zero": False,
    }
    return np.where(rounds_up[rounding], above, below)


def _find_code_book_index(scaled, levels, rounding):
    below = np.clip(np.searchsorted(levels, scaled) - 1, 0, len(levels) - 2)
    low, high = levels[below], levels[below + 1]
    rounds_up = scaled > (low + high) / 2
    if rounding == "ties_away":
        rounds_up |= (scaled == (low + high) / 2) & (abs(high) > abs(low))
    if rounding == "toward_zero":  # the nearest level, unless it overshoots and its neighbor is smaller
        nearest, other = np.where(rounds_up, high, low), np.where(rounds_up, low, high)
        rounds_up ^= (
            (low < scaled) & (scaled < high) & (abs(nearest) > abs(scaled)) & (abs(other) < abs(nearest))
        )
    return below + rounds_up
