"""Microkernels for float inputs and packed weights, which are decoded in registers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench_kernels.codecs.elements import Element, Minifloat
from workbench_kernels.cpu.gemm.grouped import GroupedMicrokernel, unpack_to_bytes
from workbench_kernels.cpu.gemm.microkernel import MicrokernelCosts, Operands, RowMetadata, RowReader, Span
from workbench_kernels.lanes.argument_structs import ArgumentReader
from workbench_kernels.lanes.dot_products import dot_two_bf16, pack_bf16_pairs
from workbench_kernels.lanes.lookup_tables import look_up_nibbles, look_up_pairs
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    F32,
    I8,
    I16,
    I32,
    WIDTH,
    Value,
    constant,
    multiply_add,
    shuffle,
)


class _GroupQParams(NamedTuple):
    scale: Value
    zero_point: Value
    offset: Value | None


@dataclass(frozen=True)
class FloatMicrokernel(GroupedMicrokernel):
    """Multiplies in float32. `decoder` is an `Element` class, or one of these strings.

    - "integer": an unsigned code minus its zero point.
    - "table", "bf16_table": 4-bit indices into `Weights.levels`; the latter if every level is a bfloat16.
    - "float": unquantized float32.
    - "half": minifloats for `Minifloat.decode_as_float16`. A word vector holds two codes of every output
      column, followed by the other two.
    """

    decoder: str | type[Element]
    scales_early: bool  # scale each weight instead of each group's sum

    @property
    def operands_per_word(self) -> int:
        return self.codes_per_word

    @property
    def scales_operands(self) -> bool:
        return self.scales_early or self.has_offsets

    @property
    def _reads_top_bytes(self) -> bool:
        """Whether codes are converted to float from each lane's top byte, which is the cheapest conversion.

        It multiplies them by 2^24, so the inputs are packed times 2^-24. A code minus its zero point must fit
        in a byte.
        """
        fits = self.container_bits < 8 or not self.has_zero_points
        return self.decoder == "integer" and fits and not self.scales_operands

    def read_arguments(self, arguments: ArgumentReader) -> Any:
        struct_type = Minifloat if self.decoder == "half" else self.decoder
        return None if isinstance(struct_type, str) else arguments.read(struct_type)

    def make_row_reader(
        self, operands: Operands, row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        metadata.epilogue_scalar[0] = self.stage_row(
            operands, row, row_buffer, 2.0**-24 if self._reads_top_bytes else 1.0
        )
        return lambda word: row_buffer.load(word * self.codes_per_word).view(I32)

    def load_group_qparams(self, operands: Operands, index: Value) -> _GroupQParams:
        offset = self.load_offset(operands, index) if self.has_offsets else None
        return _GroupQParams(self.load_scale(operands, index), self.load_zero_point(operands, index), offset)

    def decode_word(self, operands: Operands, word: Value, qparams: Any) -> list[Value]:
        levels = self._decode_levels(operands, word, qparams.zero_point)
        if qparams.offset is not None:
            return [multiply_add(level, qparams.scale, qparams.offset) for level in levels]
        return [level * qparams.scale for level in levels] if self.scales_early else levels

    def _decode_levels(self, operands: Operands, word: Value, zero_point: Value) -> list[Value]:
        shifts, mask = range(0, 32, self.container_bits), (1 << self.container_bits) - 1
        if self.decoder == "float":
            return [word.view(F32)]
        if self.decoder in ("table", "bf16_table"):
            return look_up_nibbles(operands.weights.levels, word, self.decoder == "bf16_table")
        if self.decoder == "half":
            pairs = word.view(I16).split(WIDTH)
            return [operands.extra.decode_as_float16(pair, byte) for pair in pairs for byte in range(2)]
        if self.decoder != "integer":
            return [operands.extra.decode(word.unsigned_shift(shift) & mask) for shift in shifts]
        if not self._reads_top_bytes:
            return [(word.unsigned_shift(shift) & mask).to(F32) - zero_point for shift in shifts]
        zeros = (zero_point.to(I32) * 0x01010101).splat().view(I8)
        centered = [field.view(I8) - zeros for field in unpack_to_bytes(word, self.container_bits)]
        zero_bytes = constant(0, I8, 4 * WIDTH)
        orders = [
            [index - 3 + byte if index % 4 == 3 else 4 * WIDTH for index in range(4 * WIDTH)]
            for byte in range(4)
        ]
        return [shuffle(field, zero_bytes, order).view(I32).to(F32) for order in orders for field in centered]

    def accumulate(self, partial_sum: Value, operand: Value, unit: Value) -> Value:
        return multiply_add(operand.view(F32), unit.view(F32), partial_sum)

    def flush_partial(self, accumulator: Value, partial_sum: Value, qparams: Any, span: Span) -> Value:
        return (
            accumulator + partial_sum
            if self.scales_operands
            else multiply_add(partial_sum, qparams.scale, accumulator)
        )


@dataclass(frozen=True)
class Bfloat16Microkernel(FloatMicrokernel):
    """For bfloat16 inputs with large m: scales the weights, rounds them to bfloat16 and multiplies pairs."""

    @property
    def operands_per_word(self) -> int:
        return self.codes_per_word // 2

    def make_row_reader(
        self, operands: Operands, row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        read_units = super().make_row_reader(operands, row, metadata, row_buffer)
        return lambda word: read_units(word).unsigned_shift(16).to(I16).view(I32)

    def decode_word(self, operands: Operands, word: Value, qparams: Any) -> list[Value]:
        weights = super().decode_word(operands, word, qparams)
        return [pack_bf16_pairs(*pair) for pair in zip(weights[::2], weights[1::2], strict=True)]

    def accumulate(self, partial_sum: Value, operand: Value, unit: Value) -> Value:
        return dot_two_bf16(partial_sum, operand, unit)


@dataclass(frozen=True)
class Bfloat16LookupMicrokernel(GroupedMicrokernel):
    """For bfloat16 inputs with small m and codes of up to 4 bits: looks up 32 bfloat16 levels at a time.

    `Weights.levels` is indexed by the low five bits of the code, or of the code minus its zero point.
    """

    @property
    def operands_per_word(self) -> int:
        return self.codes_per_word // 2

    @property
    def costs(self) -> MicrokernelCosts:
        return MicrokernelCosts(self.operands_per_word, decodes_cheaply=True)

    def make_row_reader(
        self, operands: Operands, row: Pointer, metadata: RowMetadata, row_buffer: Pointer
    ) -> RowReader:
        metadata.epilogue_scalar[0] = self.stage_row(operands, row, row_buffer)
        first_indices = [
            word + part
            for word in range(0, WIDTH, self.codes_per_word)
            for part in range(self.operands_per_word)
        ]
        top_halves = [
            2 * (first + other) + 1 for first in first_indices for other in (0, self.operands_per_word)
        ]

        def read_units(word: Value) -> Value:
            halves = row_buffer.load(word * self.codes_per_word).view(I16)
            return shuffle(halves, halves, top_halves).view(I32)

        return read_units

    def load_group_qparams(self, operands: Operands, index: Value) -> _GroupQParams:
        return _GroupQParams(
            self.load_scale(operands, index), self.load_zero_point(operands, index).to(I32) * 0x01010101, None
        )

    def decode_word(self, operands: Operands, word: Value, qparams: Any) -> list[Value]:
        if self.has_zero_points:
            fields = [
                field.view(I8) - qparams.zero_point.view(I8)
                for field in unpack_to_bytes(word, self.container_bits)
            ]
            codes = [field.view(I32).unsigned_shift(shift) for shift in (0, 8) for field in fields]
        else:
            codes = [word.unsigned_shift(shift) for shift in range(0, 16, self.container_bits)]
        return [look_up_pairs(operands.weights.levels, indices) for indices in codes]

    def accumulate(self, partial_sum: Value, operand: Value, unit: Value) -> Value:
        return dot_two_bf16(partial_sum, operand, unit)

    def flush_partial(self, accumulator: Value, partial_sum: Value, qparams: Any, span: Span) -> Value:
        return multiply_add(partial_sum, qparams.scale, accumulator)
