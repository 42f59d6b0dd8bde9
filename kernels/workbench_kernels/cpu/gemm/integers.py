"""Microkernels for unsigned weight codes and int8 inputs, exact on every instruction set.

`select_dot_method` returns the fastest of three methods that cannot overflow. "quads" is the four-way byte
dot product. "pairs" sums byte products in 16 bits, so it suits only small codes over short spans. "halves"
widens both operands to 16 bits.
"""

import operator
from dataclasses import dataclass
from typing import Any

from workbench_kernels.codecs.elements import Integer
from workbench_kernels.codecs.kernel_results import Status
from workbench_kernels.codecs.rounding import Rounding
from workbench_kernels.codecs.rules import AbsMax, BlockStatistics
from workbench_kernels.codecs.scales import SCALE_FORMATS
from workbench_kernels.codecs.statistics import AMAX, SUM, is_finite
from workbench_kernels.cpu.gemm.grouped import GroupedMicrokernel, unpack_to_bytes
from workbench_kernels.cpu.gemm.microkernel import (
    Microkernel,
    MicrokernelCosts,
    Operands,
    RowMetadata,
    RowReader,
    Span,
)
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes import dot_products
from workbench_kernels.lanes.argument_structs import as_constants
from workbench_kernels.lanes.control import Variable, if_else, loop
from workbench_kernels.lanes.lookup_tables import look_up_bytes, look_up_upper_halves
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import map_registers, narrow_lanes
from workbench_kernels.lanes.values import (
    F32,
    I8,
    I16,
    I32,
    WIDTH,
    Value,
    concatenate,
    constant,
    mask_first_lanes,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
    shuffle,
)

_DOT_PRODUCTS = {
    "quads": dot_products.dot_four_bytes,
    "pairs": dot_products.dot_byte_pairs,
    "halves": dot_products.dot_two_int16,
}
_BYTES_PER_READ = 32
_SIGN_BITS = 0x80808080 - (1 << 32)


def select_dot_method(container_bits: int) -> str:
    return "quads" if dot_products.has_byte_dot() else "halves" if container_bits == 8 else "pairs"


def get_pair_run_words(container_bits: int, largest_code: int) -> int:
    """Return how many words, up to 4, fit the 16-bit sums of "pairs" without overflow; 0 if none does."""
    max_words = (1 << 15) // (16 // container_bits * largest_code * 128)
    return next((words for words in (4, 2, 1) if words <= max_words), 0)


@dataclass(frozen=True)
class _ByteMicrokernel(Microkernel):
    partial_type = I32
    container_bits: int  # bits per code in a packed word
    method: str

    @property
    def operands_per_word(self) -> int:
        return 8 // self.container_bits * (2 if self.method == "halves" else 1)

    def pack_units(self, inputs: Value) -> Value:
        """Reorder int8 inputs into 32-bit units that match the operands from `decode_word`."""
        codes_per_word = 32 // self.container_bits
        interleave_factor = 2 if self.method == "halves" else self.operands_per_word
        order = [
            word + k
            for word in range(0, inputs.lane_count, codes_per_word)
            for p in range(interleave_factor)
            for k in range(p, codes_per_word, interleave_factor)
        ]
        ordered = shuffle(inputs, inputs, order)
        return (ordered.to(I16) if self.method == "halves" else ordered).view(I32)

    def decode_word(self, operands: Operands, word: Value, qparams: Any) -> list[Value]:
        if self.method == "halves":
            return [word & 0x00FF00FF, word.view(I16).unsigned_shift(8).view(I32)]
        return [word ^ _SIGN_BITS] if self.centers_codes else unpack_to_bytes(word, self.container_bits)

    @property
    def multiplies_words(self) -> bool:
        return self.operands_per_word == 1 and not self.centers_codes

    @property
    def centers_codes(self) -> bool:
        """Whether 128 is subtracted from every code, for a dot product that reads codes as signed."""
        return self.method == "quads" and dot_products.is_byte_dot_signed() and self.container_bits == 8

    def accumulate(self, partial_sum: Value, operand: Value, unit: Value) -> Value:
        return _DOT_PRODUCTS[self.method](partial_sum, operand, unit)


@dataclass(frozen=True)
class IntegerMicrokernel(_ByteMicrokernel):
    """8-bit inputs and int32 outputs.

    Unsigned inputs are packed minus 128. A row's epilogue scalar is the sum of its packed inputs.
    """

    accumulator_type = I32
    unsigned_inputs: bool

    @property
    def words_per_read(self) -> int:
        return _BYTES_PER_READ // 4

    @property
    def uses_winograd(self) -> bool:
        return self.method == "halves"

    def accumulate_winograd(self, partial_sum: Value, operands: list[Value], units: list[Value]) -> Value:
        """Accumulate (a0 + b1)(a1 + b0), which takes as many instructions but only one multiply."""

        def accumulate_register(partial_sum: Value, b0: Value, b1: Value, a0: Value, a1: Value) -> Value:
            sums = ((a.view(I16) + b.view(I16)).view(I32) for a, b in ((a0, b1), (a1, b0)))
            return dot_products.dot_two_int16(partial_sum, *sums)

        return map_registers(accumulate_register, partial_sum, *operands, *units)

    def make_row_reader(
        self, operands: Operands, row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        k, xor_mask = operands.weights.k, -128 * self.unsigned_inputs

        def load(offset: Value) -> Value:
            inputs = Variable(constant(0, I8, _BYTES_PER_READ))
            for is_full in if_else(k - offset >= _BYTES_PER_READ):
                if is_full:
                    inputs.value = row.load(offset, _BYTES_PER_READ) ^ xor_mask
                else:
                    tail = row.load_partial(offset, k - offset, _BYTES_PER_READ) ^ xor_mask
                    inputs.value = select(mask_first_lanes(k - offset, _BYTES_PER_READ), tail, 0)
            return inputs.value

        row_sum = Variable(constant(0, I32, WIDTH))
        for offset in loop(0, k, 2 * _BYTES_PER_READ):
            inputs = concatenate([load(offset), load(minimum(offset + _BYTES_PER_READ, k))])
            row_sum.value += dot_products.sum_bytes((inputs ^ -128).view(I32)) - 4 * 128
        metadata.epilogue_scalar.view(I32)[0] = reduce_lanes(row_sum.value, operator.add)
        return lambda word: self.pack_units(load(4 * word))

    def compute_row_term(self, metadata: RowMetadata) -> Value | None:
        return metadata.epilogue_scalar.view(I32)[0] * 128 if self.centers_codes else None

    def flush_partial(self, accumulator: Value, partial_sum: Value, qparams: Any, span: Span) -> Value:
        return accumulator + partial_sum


@dataclass(frozen=True)
class QuantizingMicrokernel(_ByteMicrokernel, GroupedMicrokernel):
    """Float inputs, quantized to the scheme "int8" during packing. A row's epilogue scalar is its scale."""

    needs_group_sums = True
    # Codes index `Weights.levels`: 16 bytes or, for "halves", the upper halves of 16 words.
    uses_lookup_table: bool
    pair_words: int  # from `get_pair_run_words`

    @property
    def run_words(self) -> int | None:
        return self.pair_words if self.method == "pairs" else None

    @property
    def costs(self) -> MicrokernelCosts:
        in_pairs = self.method == "pairs"
        is_cheap = self.method != "halves" and self.container_bits < 8 and not self.uses_lookup_table
        return MicrokernelCosts(
            self.operands_per_word, needs_spare_registers=in_pairs, decodes_cheaply=is_cheap
        )

    def start_accumulation(self, operand: Value, unit: Value) -> Value:
        return dot_products.dot_byte_pairs(None, operand, unit)

    def make_row_reader(
        self, operands: Operands, row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        weights, amax = operands.weights, Variable(AMAX.get_initial_value())
        for position, x in self.iterate_padded_inputs(operands, row, row_buffer):
            row_buffer.store(position, x)
            amax.value = AMAX.combine(amax.value, AMAX.term(x))
        high = reduce_lanes(amax.value, AMAX.combine).view(F32)
        operands.status.value |= select(is_finite(high, high), 0, int(Status.NON_FINITE))
        rule, element = as_constants(AbsMax(127.5)), as_constants(Integer(-128.0, 127.0, 128))
        qparams = rule.compute_qparams(
            BlockStatistics(-high, high, high, high, constant(1.0, F32)), as_constants(SCALE_FORMATS["bf16"])
        )
        metadata.epilogue_scalar[0] = qparams.scale

        padded_group_size = weights.group_words * self.codes_per_word
        length = weights.word_count * self.codes_per_word
        for position in loop(0, length, WIDTH):
            row_buffer.store(
                position,
                element.round_to_grid(
                    rule.normalize(row_buffer.load(position), qparams), Rounding("nearest")
                ).value,
            )
        for group in loop(0, weights.group_count):
            group_sum = Variable(SUM.get_initial_value())
            for offset, count in iterate_vectors(
                minimum(padded_group_size, length - group * padded_group_size)
            ):
                group_sum.value += SUM.mask_tail(row_buffer.load(group * padded_group_size + offset), count)
            metadata.group_sums[group] = reduce_lanes(group_sum.value, operator.add)
        return lambda word: self.pack_units(
            narrow_lanes(row_buffer.load(word * self.codes_per_word).to(I32), I8)
        )

    def load_group_qparams(self, operands: Operands, index: Value) -> Value:
        return self.load_scale(operands, index)

    def compute_group_term(self, operands: Operands, index: Value) -> Value:
        zero = self.load_zero_point(operands, index)
        term = -((zero - 128.0 if self.centers_codes else zero) * self.load_scale(operands, index))
        return term + self.load_offset(operands, index) if self.has_offsets else term

    def decode_word(self, operands: Operands, word: Value, qparams: Any) -> list[Value]:
        if self.uses_lookup_table and self.method == "halves":
            return look_up_upper_halves(operands.weights.levels, word)
        codes = super().decode_word(operands, word, qparams)
        return (
            [look_up_bytes(operands.weights.levels.view(I8), part) for part in codes]
            if self.uses_lookup_table
            else codes
        )

    def flush_partial(self, accumulator: Value, partial_sum: Value, qparams: Any, span: Span) -> Value:
        return multiply_add(
            (dot_products.sum_int16_pairs(partial_sum) if self.method == "pairs" else partial_sum).to(F32),
            qparams,
            accumulator,
        )
