"""The bit-serial microkernel: AND and population count, with planes weighted by powers of two."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench_kernels.cpu.gemm.microkernel import (
    Microkernel,
    MicrokernelCosts,
    Operands,
    RowMetadata,
    RowReader,
    Span,
)
from workbench_kernels.lanes import dot_products, target
from workbench_kernels.lanes.argument_structs import ArgumentReader, Int32, Int64
from workbench_kernels.lanes.control import Variable, if_else, loop
from workbench_kernels.lanes.lookup_tables import count_nibble_bits
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import add_in_place, map_registers
from workbench_kernels.lanes.values import (
    I8,
    I32,
    Value,
    call_intrinsic,
    constant,
    minimum,
    reduce_lanes,
    shuffle,
)

_LOW_NIBBLE_MASK = 0x0F0F0F0F
_WORDS_PER_READ = 8


class PlaneArguments(NamedTuple):
    """Each weight group is one bit plane. Every plane of both operands has `group_words` words."""

    input_planes: Int64
    gain_bits: Int32  # an additional left shift of every count


def needs_nibble_lookup() -> bool:
    """Return whether the target is x86 without vector popcount, where nibble counts are summed in bytes."""
    return target.has_features("avx2") and not (
        target.has_avx512() and target.has_features("avx512vpopcntdq")
    )


@dataclass(frozen=True)
class PopcountMicrokernel(Microkernel):
    """If `sums_rows` is set, a row's epilogue scalar is the sum of its values."""

    partial_type = accumulator_type = I32
    supports_k_blocking = False
    uses_nibble_lookup: bool
    sums_rows: bool

    @property
    def operands_per_word(self) -> int:
        return 2 if self.uses_nibble_lookup else 1

    @property
    def multiplies_words(self) -> bool:
        return not self.uses_nibble_lookup

    @property
    def _sums_in_bytes(self) -> bool:
        """Whether the partial accumulators are bytes, as with the nibble lookup and NEON's per-byte count."""
        return self.uses_nibble_lookup or target.has_features("neon")

    @property
    def words_per_read(self) -> int:
        return _WORDS_PER_READ

    @property
    def max_span_words(self) -> int:
        return 255 // 8 if self._sums_in_bytes else 1 << 24

    @property
    def costs(self) -> MicrokernelCosts:
        return MicrokernelCosts(self.operands_per_word, needs_spare_registers=True)

    def read_arguments(self, arguments: ArgumentReader) -> PlaneArguments:
        return arguments.read(PlaneArguments)

    def make_row_reader(
        self, operands: Operands, row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        def load(word: Value, stop: Value) -> Value:
            words = Variable(constant(0, I32, _WORDS_PER_READ))
            for is_full in if_else(stop - word >= _WORDS_PER_READ):
                start = row.view(I32) + word
                words.value = (
                    start.load(0, _WORDS_PER_READ)
                    if is_full
                    else start.load_partial(0, stop - word, _WORDS_PER_READ)
                )
            return words.value

        def read_units(word: Value) -> Value:
            parts = self.decode_word(operands, load(word, operands.inputs.word_count), None)
            if not self.uses_nibble_lookup:
                return parts[0]
            return shuffle(
                parts[0], parts[1], [i // 2 + i % 2 * _WORDS_PER_READ for i in range(2 * _WORDS_PER_READ)]
            )

        row_sum, plane_words = Variable(constant(0, I32, _WORDS_PER_READ)), operands.weights.group_words
        if self.sums_rows:
            for plane in loop(0, operands.extra.input_planes):
                for word in loop(plane * plane_words, (plane + 1) * plane_words, _WORDS_PER_READ):
                    row_sum.value += call_intrinsic(
                        "ctpop", load(word, (plane + 1) * plane_words)
                    ) << plane.to(I32)
        metadata.epilogue_scalar.view(I32)[0] = reduce_lanes(row_sum.value, operator.add)
        return read_units

    def iterate_spans(self, operands: Operands, first: Value, stop: Value) -> Iterator[Span]:
        """Yield spans for every pair of planes. A span's `group` is the log2 of the pair's weight."""
        plane_words, planes = operands.weights.group_words, operands.extra
        for input_plane in loop(0, planes.input_planes):
            for weight_plane in loop(0, operands.weights.group_count):
                power = input_plane + weight_plane + planes.gain_bits.to(plane_words.element_type)
                for word in loop(0, plane_words, self.max_span_words):
                    words = minimum(plane_words - word, self.max_span_words)
                    yield Span(
                        weight_plane * plane_words + word, input_plane * plane_words + word, words, power
                    )

    def decode_word(self, operands: Operands, word: Value, qparams: Any) -> list[Value]:
        return (
            [word & _LOW_NIBBLE_MASK, word.unsigned_shift(4) & _LOW_NIBBLE_MASK]
            if self.uses_nibble_lookup
            else [word]
        )

    def accumulate(self, partial_sum: Value, operand: Value, unit: Value) -> Value:
        common_bits = operand & unit
        if not self._sums_in_bytes:
            return partial_sum + call_intrinsic("ctpop", common_bits)
        counts = (
            count_nibble_bits(common_bits)
            if self.uses_nibble_lookup
            else call_intrinsic("ctpop", common_bits.view(I8)).view(I32)
        )
        return map_registers(
            lambda accumulator, term: add_in_place(accumulator, term.view(I8)), partial_sum, counts
        )

    def flush_partial(self, accumulator: Value, partial_sum: Value, qparams: Any, span: Span) -> Value:
        counts = dot_products.sum_bytes(partial_sum) if self._sums_in_bytes else partial_sum
        return accumulator + (counts << span.group.to(I32))
