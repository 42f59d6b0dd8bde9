"""Bit planes, and their multiplication by population count."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.exceptions import SumOverflowError
from workbench.ops.arrays import Array, as_tensor, convert_result, is_numpy
from workbench.ops.backend import get_backend
from workbench.ops.devices import check_not_capturing, check_same_device
from workbench.ops.matmul.integer import INT32_MAX
from workbench.ops.matmul.operands import PlaneOperand
from workbench.ops.memory import empty
from workbench.ops.validation import exclude_from_compile, is_dense, prepare_kernel_call
from workbench_kernels.codecs.integer_epilogue import IntegerTerms
from workbench_kernels.lanes.argument_structs import pack_structs

_WORD_DTYPES = {8: torch.uint8, 16: torch.uint16, 32: torch.uint32, 64: torch.uint64}
_MODES = ("and", "bipolar", "xnor")  # indexed by the number of bipolar operands
_DEFAULT_TERMS = pack_structs(IntegerTerms())


@dataclass(frozen=True, eq=False, repr=False)
class BitPlanes:
    """An integer matrix split into one plane per bit, from `bitpack`."""

    planes: torch.Tensor  # uint8 [row][plane][byte], with each plane zero-padded to whole 32-bit words
    column_count: int
    word_bits: int
    from_numpy: bool

    def __post_init__(self) -> None:
        plane_bytes = _count_plane_bytes(self.column_count, self.word_bits)
        if (
            not is_dense(self.planes)
            or self.planes.dtype is not torch.uint8
            or self.planes.shape[2:] != (plane_bytes,)
            or not self.planes.is_contiguous()
        ):
            raise ValueError(
                f"Planes of {self.column_count} columns must be contiguous uint8 (rows, bits, {plane_bytes})."
            )

    def __repr__(self) -> str:
        shape = f"{self.row_count} x {self.column_count}"
        return f"BitPlanes({shape}, {self.bits} bits, {self.word_bits}-bit words)"

    def __reduce__(self) -> tuple[Any, ...]:
        return BitPlanes, (self.planes, self.column_count, self.word_bits, self.from_numpy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(as_tensor(self.words).cpu().numpy(), dtype)

    @cached_property
    def row_count(self) -> int:
        return self.planes.shape[0]

    @cached_property
    def bits(self) -> int:
        return self.planes.shape[1]

    @property
    def words(self) -> Any:
        """A copy in TVM's layout (rows, bits, words): lowest plane first, first column in the top bit."""
        word_count = -(-self.column_count // self.word_bits)
        words = self.planes.clone().view(_WORD_DTYPES[self.word_bits])[..., :word_count]
        return convert_result(words, self.from_numpy)

    @cached_property
    def _device(self) -> torch.device:
        return self.planes.device

    @cached_property
    def _max_value(self) -> int:
        return (1 << self.bits) - 1

    @cached_property
    def _operand(self) -> PlaneOperand:
        check_not_capturing(self.planes)
        return get_backend(self.planes).pack_planes(self.planes, self.column_count)

    @cached_property
    def _ones_row(self) -> "BitPlanes":
        """One row of `column_count` ones."""
        check_not_capturing(self.planes)
        return bitpack(self.planes.new_ones((1, self.column_count), dtype=torch.bool), 1, self.word_bits)

    @cached_property
    def _doubled_row_sums(self) -> torch.Tensor:
        check_not_capturing(self.planes)
        sums: torch.Tensor = bit_matmul(self._ones_row, self)
        return 2 * sums


def _count_plane_bytes(column_count: int, word_bits: int) -> int:
    alignment = max(word_bits, 32)
    return -(-column_count // alignment) * alignment // 8


@exclude_from_compile
def bitpack(x: Array, bits: int, word_bits: int = 32) -> BitPlanes:
    """Split a (rows, K) matrix of integers from 0 to 2^bits - 1 into bit planes."""
    matrix = as_tensor(x)
    if bits not in range(1, 9) or word_bits not in _WORD_DTYPES:
        raise ValueError(
            f"bits must be 1 to 8 and word_bits 8, 16, 32 or 64, got {bits!r} and {word_bits!r}."
        )
    if matrix.is_floating_point() or matrix.is_complex():
        raise TypeError(f"x must contain integers, got {matrix.dtype}.")
    if matrix.ndim != 2:
        raise ValueError(f"x must be a matrix, got shape {tuple(matrix.shape)}.")
    row_count, column_count = matrix.shape
    planes = empty((row_count, bits, _count_plane_bytes(column_count, word_bits)), torch.uint8, matrix)
    if matrix.numel() and not get_backend(matrix).split_bit_planes(matrix, planes, word_bits):
        array = matrix.cpu().numpy()
        raise ValueError(
            f"{bits} bits hold 0 to {(1 << bits) - 1}, but x runs from {array.min()} to {array.max()}."
        )
    return BitPlanes(planes, column_count, word_bits, is_numpy(x))


@exclude_from_compile
def bit_matmul(a: BitPlanes, w: BitPlanes, mode: str = "and") -> Any:
    """Compute a @ w.T as exact int32.

    In mode "and" bits mean 0 and 1. In "bipolar" the weights' bits mean -1 and +1 (TVM calls this
    unipolar), and in "xnor" both operands' do.
    """
    if not (isinstance(a, BitPlanes) and isinstance(w, BitPlanes)):
        raise TypeError(f"a and w must be results of bitpack, got {type(a).__name__} and {type(w).__name__}.")
    m, n, k = a.row_count, w.row_count, a.column_count
    if k != w.column_count or a.word_bits != w.word_bits:
        raise ValueError(f"a and w must have the same columns and word size, got {a} and {w}.")
    prepare_kernel_call()
    if a._device != w._device:
        check_same_device(a=a.planes, w=w.planes)
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, got {mode!r}.")
    if not (m and n and k):
        return convert_result(a.planes.new_zeros((m, n), dtype=torch.int32), a.from_numpy)
    max_product = a._max_value * w._max_value
    if k * max_product > INT32_MAX:
        raise SumOverflowError(
            f"K = {k:,} could overflow int32: these widths are safe up to K = {INT32_MAX // max_product:,}."
        )
    result, operand = empty((m, n), torch.int32, a.planes), w._operand
    if mode == "and":
        operand.multiply(a.planes, result, _DEFAULT_TERMS, 0, None)
    else:
        # With c = 2^bits - 1, a bipolar value is 2v - c, so its product expands like one with zero points.
        if mode == "bipolar":
            terms = IntegerTerms(weight_zero=w._max_value)
        else:
            weight_sums = w._doubled_row_sums.data_ptr()
            terms = IntegerTerms(a._max_value, 2 * w._max_value, -k * max_product, weight_sums=weight_sums)
        input_sums = bit_matmul(a, w._ones_row) if operand.needs_input_sums else None
        operand.multiply(a.planes, result, pack_structs(terms), _MODES.index(mode), input_sums)
    return result.numpy() if a.from_numpy else result
