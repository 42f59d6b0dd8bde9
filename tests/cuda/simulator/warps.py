"""Warp-collective instructions. Arrays are indexed [warp][lane], then by register."""

import numpy as np

from tests.cuda.simulator.arithmetic import unpack_pair

LANES = np.arange(32)


def shuffle(mode, values, operand):
    return np.take_along_axis(values, {"bfly": LANES ^ operand, "idx": operand}[mode] & 31, 1)


def reduce(operation, values):
    return (
        {"add": np.add, "max": np.maximum}[operation]
        .reduce(values, 1, values.dtype, keepdims=True)
        .repeat(32, 1)
    )


def get_matrix_addresses(starts, matrix):
    """Lanes 8i to 8i + 7 address the rows of matrix i, and four adjacent lanes receive one row."""
    return starts[:, 8 * matrix + LANES // 4] + LANES % 4 * 4


def _unpack_elements(words, element_type):
    """Unpack each register along a new last axis, the lowest element first."""
    if element_type == "bf16":
        return np.stack(unpack_pair(words.ravel(), "bf16x2"), 1).reshape(*words.shape, 2).astype(np.float64)
    if element_type == "e4m3":
        pairs = unpack_pair(np.ascontiguousarray(words).ravel(), "e4m3x2")
        return np.stack(pairs, 1).reshape(*words.shape, 4).astype(np.float64)
    as_bytes = np.ascontiguousarray(words)[..., None].view(np.int8 if element_type == "s8" else np.uint8)
    return (np.unpackbits(as_bytes, -1, bitorder="little") if element_type == "b1" else as_bytes).astype(
        np.float64
    )


def _assemble_matrix(registers, element_type, rows):
    """Assemble a matrix from fragments: groupID selects the row, and threadID_in_group the columns."""
    elements = _unpack_elements(registers, element_type)
    width, group, thread_in_group = elements.shape[-1], LANES[:, None] // 4, LANES[:, None] % 4
    matrix = np.zeros((len(elements), rows, 8 * width))
    for register in range(elements.shape[2]):
        half, lower = divmod(register, rows // 8)
        matrix[:, group + 8 * lower, (thread_in_group + 4 * half) * width + np.arange(width)] = elements[
            :, :, register
        ]
    return matrix


def multiply(suffixes, a, b, accumulators):
    shape, *layouts, accumulator_type, a_type, b_type = suffixes[2:8]
    assert layouts == ["row", "col"]
    assert suffixes[9:] == ("and", "popc") * (a_type == "b1")
    left, right = _assemble_matrix(a, a_type, 16), _assemble_matrix(b, b_type, 8)
    assert shape == f"m16n8k{left.shape[2]}"
    rows, columns = LANES[:, None] // 4 + np.arange(4) // 2 * 8, LANES[:, None] % 4 * 2 + np.arange(4) % 2
    if accumulator_type == "s32":
        return ((left @ right.mT)[:, rows, columns].astype(np.int64) + accumulators).astype(np.int32)
    for products in np.split(left[:, rows] * right[:, columns], 2, axis=-1):
        accumulators = _sum_truncated(np.concatenate([products, accumulators[..., None]], axis=-1))
    return accumulators


def _sum_truncated(terms):
    """Sum pessimistically, as the manual leaves it unspecified: truncate 25 bits below the largest term."""
    unit = np.ldexp(1.0, np.frexp(abs(terms).max(-1, keepdims=True))[1] - 25)
    total = (np.trunc(terms / unit) * unit).sum(-1)
    return (total.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
