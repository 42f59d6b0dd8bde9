"""The base class of microkernels for float inputs and weights with per-group scales."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench_kernels.codecs.statistics import AMAX
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.gemm.microkernel import Microkernel, Operands
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    F32,
    I32,
    WIDTH,
    Value,
    as_value,
    constant,
    minimum,
    reduce_lanes,
    select,
)

_ROW_RANGE, _ROW_RESCALE = 2.0**64, 2.0**48


def unpack_to_bytes(word: Value, container_bits: int) -> list[Value]:
    """Unpack a word's codes to one per byte. Of n vectors, vector i has codes i, i + n, i + 2n, i + 3n."""
    if container_bits == 8:
        return [word]
    mask = ((1 << container_bits) - 1) * 0x01010101
    return [word.unsigned_shift(shift) & mask for shift in range(0, 8, container_bits)]


@dataclass(frozen=True)
class GroupedMicrokernel(Microkernel):
    container_bits: int  # bits per code in a packed word
    input_dtype: str
    scale_dtype: str  # also the dtype of offsets
    has_zero_points: bool
    has_offsets: bool

    @property
    def codes_per_word(self) -> int:
        return 32 // self.container_bits

    @property
    def words_per_read(self) -> int:
        return WIDTH // self.codes_per_word

    def iterate_padded_inputs(
        self, operands: Operands, row: Pointer, row_buffer: Pointer
    ) -> Iterator[tuple[Value, Value]]:
        """Yield (offset, vector) for the row, with offsets in a layout whose groups are padded to full words.

        Storing the vectors in order zero-fills the padding and the remainder of the last vector.
        """
        weights = operands.weights
        padded_group_size = weights.group_words * self.codes_per_word
        values = DenseArray(row, self.input_dtype, weights.k)
        row_buffer.store(weights.word_count * self.codes_per_word, constant(0.0, F32, WIDTH))
        run_length = select(padded_group_size.equals(weights.group_size), weights.k, weights.group_size)
        for start in loop(0, weights.k, run_length):
            padded_start = start // weights.group_size * padded_group_size
            for offset, count in iterate_vectors(minimum(run_length, weights.k - start)):
                yield padded_start + offset, values.load(start + offset, count)

    def stage_row(self, operands: Operands, row: Pointer, row_buffer: Pointer, gain: float = 1.0) -> Value:
        """Store the padded row times `gain`, and return the factor for the epilogue to apply.

        Levels and scales are applied separately, so with a tiny or huge row an intermediate could leave
        float32's range although the result does not. Such a row is scaled by a power of two.
        """
        amax, factor = Variable(AMAX.get_initial_value()), Variable(constant(1.0, F32))
        for offset, x in self.iterate_padded_inputs(operands, row, row_buffer):
            row_buffer.store(offset, x if gain == 1 else x * gain)
            amax.value = AMAX.combine(amax.value, AMAX.term(x))
        row_amax = reduce_lanes(amax.value, AMAX.combine).view(F32)
        with if_then((row_amax > _ROW_RANGE) | ((row_amax > 0.0) & (row_amax < 1 / _ROW_RANGE))):
            factor.value = select(row_amax < 1.0, constant(1 / _ROW_RESCALE, F32), _ROW_RESCALE)
            multiplier = gain / factor.value
            for offset, x in self.iterate_padded_inputs(operands, row, row_buffer):
                row_buffer.store(offset, x * multiplier)
        return factor.value

    def load_scale(self, operands: Operands, index: Value) -> Value:
        return self._load_floats(operands, operands.weights.scales, index)

    def load_offset(self, operands: Operands, index: Value) -> Value:
        return self._load_floats(operands, operands.weights.offsets, index)

    def load_zero_point(self, operands: Operands, index: Value) -> Value:
        weights = operands.weights
        if not self.has_zero_points:
            return as_value(weights.zero)
        zero_points: Pointer = weights.zero_points
        zero_points.prefetch(_get_prefetch_offset(operands, index), level=2)
        return zero_points.load(index * WIDTH).to(I32, unsigned=True).to(F32)

    def _load_floats(self, operands: Operands, array: Pointer, index: Value) -> Value:
        values = DenseArray(array, self.scale_dtype, index)
        values.start.prefetch(_get_prefetch_offset(operands, index), level=2)
        return values.load(index * WIDTH)


def _get_prefetch_offset(operands: Operands, index: Value) -> Value:
    """Return the offset of the same group's qparams four panels ahead, the width of the widest tile."""
    group_count: Value = operands.weights.group_count
    return (index + 4 * group_count) * WIDTH
