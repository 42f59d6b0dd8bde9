"""The microkernel for packed weights of any element type, decoded in registers and scaled in float32.

With bfloat16 operands there is no intermediate rounding: a wider input or level is the sum of two
or three bfloat16 terms, and a group's scale multiplies its float32 partial sum. Inputs that are already
quantized to int8 or e4m3 are multiplied by weights of the same type.

A panel's chunk is 128 columns. Its qparam arrays are the scales of each span, then any shifts likewise. A
span is the longest run of steps that never crosses a group boundary. Each 16-bit or 8-bit field of a word
holds codes of consecutive registers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from workbench_kernels.codecs.elements import Element, Integer, Minifloat
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.gemm.interfaces import Accumulator, Chunk, Microkernel
from workbench_kernels.cuda.gemm.schedules import MAX_PARTIAL_ROWS, PANEL, ROW_TILE, MicrokernelTraits
from workbench_kernels.lanes.argument_structs import Address, ArgumentReader, Int32, Int64
from workbench_kernels.lanes.values import F32, I32, I64, ElementType, Value, minimum, multiply_add

CHUNK_COLUMNS = 128
_BROADCAST_HALF, _BROADCAST_BYTE = (
    0x10001,
    0x01010101,
)  # multipliers that broadcast a half or a byte to a word
_ONE_BF16X2, _128_BF16X2, _BF16X2_SIGNS = 0x3F80 * _BROADCAST_HALF, 0x4300 * _BROADCAST_HALF, -0x7FFF8000
_BYTE_SIGNS = 0x80 * _BROADCAST_BYTE - (1 << 32)

Terms = list[Sequence[Value]]  # the instruction's four registers of weights, for each term


def split_into_bfloat16(first: Value, second: Value, count: int) -> list[Value]:
    """Return `count` bfloat16 pairs that sum to the top 8 * `count` significand bits of two floats."""
    terms = []
    for _ in range(count):
        terms.append(ptx.truncate_to_bf16x2(first, second))
        first, second = (value - (value.view(I32) & -(1 << 16)).view(F32) for value in (first, second))
    return terms


class Decoding(NamedTuple):
    element: type[Element] | None  # None for float32, or for bytes that the MMA takes undecoded
    container: int  # storage bits per code
    terms: int  # bfloat16 terms per level
    scale_dtype: str
    shift: str | None  # "zero_point" or "offset", in the scales' type
    operand_type: str = "bf16"  # or "s8" or "e4m3"
    span: int = 0
    # The int32 sum runs along all of K, and the epilogue applies each output's one scale.
    is_scaled_in_epilogue: bool = False

    @property
    def step_columns(self) -> int:
        return ptx.MMA_TYPES[self.operand_type][0]

    @property
    def steps(self) -> int:
        return CHUNK_COLUMNS // self.step_columns


class InputScales(NamedTuple):
    """The float32 scales of inputs that are quantized in groups of one chunk, as [chunk][row]."""

    scales: Address
    chunk_stride: Int64  # in scales; the rows are padded to whole tiles
    last_chunk: Int32


class _Arguments(NamedTuple):
    element: Element | None
    input_scales: InputScales | None


@dataclass(frozen=True)
class ScaledMicrokernel(Microkernel):
    decoding: Decoding
    input_terms: int
    has_input_scales: bool = False

    @property
    def accumulator_type(self) -> ElementType:
        return I32 if self.decoding.is_scaled_in_epilogue else F32

    @property
    def traits(self) -> MicrokernelTraits:
        decoding = self.decoding
        partial_count = (1 + self._is_float32) * (1 + (decoding.shift == "offset")) + self.has_input_scales
        return MicrokernelTraits(
            steps=decoding.steps,
            span=decoding.span,
            terms=self.input_terms,
            code_bytes=PANEL * CHUNK_COLUMNS * decoding.container // 8,
            qparam_count=decoding.steps // decoding.span * (2 if decoding.shift else 1),
            qparam_bytes=4 if decoding.scale_dtype == "f32" else 2,
            weight_terms=decoding.terms,
            partial_count=0 if decoding.is_scaled_in_epilogue else partial_count,
        )

    def read_arguments(self, arguments: ArgumentReader) -> _Arguments:
        element = arguments.read(self.decoding.element) if self.decoding.element else None
        return _Arguments(element, arguments.read(InputScales) if self.has_input_scales else None)

    def multiply(
        self, microkernel_arguments: _Arguments, chunk: Chunk, accumulators: Sequence[Accumulator]
    ) -> None:
        decoding, row_tiles = self.decoding, accumulators[0].row_tiles
        panels = [
            _Panel(chunk, index, decoding, microkernel_arguments.element)
            for index in range(len(accumulators))
        ]
        if decoding.is_scaled_in_epilogue:
            for step in range(decoding.steps):
                for panel, accumulator in zip(panels, accumulators, strict=True):
                    chunk.multiply(("s8", "s8"), panel.get_terms(step)[0], 0, step, accumulator)
            chunk.wait()
            return
        batch_size = MAX_PARTIAL_ROWS // ROW_TILE
        for span in range(decoding.steps // decoding.span):
            for first in row_tiles[::batch_size]:
                self._multiply_span(
                    microkernel_arguments, chunk, panels, accumulators, span, row_tiles[first:][:batch_size]
                )

    def _multiply_span(
        self,
        microkernel_arguments: _Arguments,
        chunk: Chunk,
        panels: Sequence["_Panel"],
        accumulators: Sequence[Accumulator],
        span: int,
        row_tiles: range,
    ) -> None:
        decoding = self.decoding
        types, max_terms = (decoding.operand_type,) * 2, max(decoding.terms, self.input_terms)

        def add_step(partials: dict[bool, Accumulator], weight_terms: Terms, step: int) -> None:
            """Accumulate the term pairs, except those below the precision of the wider operand."""
            for order, weights in enumerate(weight_terms):
                for term in range(min(max_terms - order, self.input_terms)):
                    # Tensor cores truncate addends at the sum's last bit, so low terms get their own sum.
                    is_low_order = self._is_float32 and order + term > 0
                    if is_first := is_low_order not in partials:
                        partials[is_low_order] = Accumulator(I32 if types[0] == "s8" else F32, row_tiles)
                    chunk.multiply(
                        (types[0], types[1]), weights, term, step, partials[is_low_order], is_first
                    )

        input_sums, *panel_partials = (dict[bool, Accumulator]() for _ in range(1 + len(panels)))
        for step in range(span * decoding.span, (span + 1) * decoding.span):
            for panel, partials in zip(panels, panel_partials, strict=True):
                add_step(partials, panel.get_terms(step), step)
            if decoding.shift == "offset":
                add_step(input_sums, [[ptx.constant_int32(_ONE_BF16X2)] * 4], step)
        scales = [panel.get_scales(span) for panel in panels]  # loaded while the MMAs run
        offsets = [panel.get_shifts(span) for panel in panels if decoding.shift == "offset"]
        row_scales = (
            _load_row_scales(microkernel_arguments.input_scales, chunk, row_tiles)
            if microkernel_arguments.input_scales
            else None
        )
        chunk.wait()
        for index, accumulator in enumerate(accumulators):
            for partial in panel_partials[index].values():
                _add_scaled(accumulator, partial, scales[index], row_scales)
            for partial in input_sums.values():
                _add_scaled(accumulator, partial, offsets[index], None)

    @property
    def _is_float32(self) -> bool:
        return self.input_terms == 3


def _load_row_scales(input_scales: InputScales, chunk: Chunk, row_tiles: range) -> dict[int, list[Value]]:
    """Load the scales of the lane's two rows in each row tile."""
    first = (
        minimum(chunk.index, input_scales.last_chunk).to(I64) * input_scales.chunk_stride + chunk.first_row
    )
    start = input_scales.scales.view(F32) + first + chunk.lane % 4 * 2
    return {tile: [word.view(F32) for word in (start + tile * ROW_TILE).read(8)] for tile in row_tiles}


def _add_scaled(
    accumulator: Accumulator,
    partial: Accumulator,
    output_scales: list[Value],
    row_scales: dict[int, list[Value]] | None,
) -> None:
    for tile in partial.row_tiles:
        pairs = zip(accumulator.get_registers(tile), partial.get_registers(tile), strict=True)
        for index, (total, addend) in enumerate(pairs):
            value = addend.value.to(F32) * row_scales[tile][index % 2] if row_scales else addend.value.to(F32)
            total.value = multiply_add(value, output_scales[index // 2], total.value)


class _Panel:
    """A lane's operands from one panel's chunk. Each value is decoded once, on first use."""

    def __init__(self, chunk: Chunk, index: int, decoding: Decoding, element: Element | None) -> None:
        self._chunk, self._index, self._decoding, self._element = chunk, index, decoding, element
        self.get_scales: Callable[[int], list[Value]] = cache(self._decode_qparams)
        self.get_terms: Callable[[int], Terms] = cache(self._decode_step)

    def get_shifts(self, span: int) -> list[Value]:
        return self.get_scales(span + self._decoding.steps // self._decoding.span)

    def _decode_qparams(self, array_index: int) -> list[Value]:
        """Return the float32 qparams of the lane's two outputs."""
        words, dtype = self._chunk.get_qparams(self._index, array_index), self._decoding.scale_dtype
        return [word.view(F32) for word in words] if dtype == "f32" else ptx.from_pair(dtype, words[0])

    def _decode_step(self, step: int) -> Terms:
        has_zero_points = self._decoding.shift == "zero_point"
        zero_points = self.get_shifts(step // self._decoding.span) if has_zero_points else [None, None]
        decode = self._decode_pair if self._decoding.operand_type == "bf16" else self._decode_bytes
        return list(
            zip(*(decode(step * 4 + index, zero_points[index % 2]) for index in range(4)), strict=True)
        )

    def _get_word(self, index: int) -> Value:
        return self._chunk.get_word(self._index, index)

    def _decode_bytes(self, index: int, zero_point: Value | None) -> list[Value]:
        element, container = self._element, self._decoding.container
        word, shift = self._get_word(index * container // 8), index * container % 8
        if element is None:
            return [word]
        assert isinstance(element, Integer)
        # Codes have at most seven bits, so with the top bit of each byte set the subtraction never borrows.
        mask = min((1 << container) - 1, 0x7F) * _BROADCAST_BYTE
        biased = ptx.mask_and_flip(word >> shift, mask, element.sign_bit * _BROADCAST_BYTE | _BYTE_SIGNS)
        zero_code = element.sign_bit if zero_point is None else zero_point.to(I32)
        return [(biased - zero_code * _BROADCAST_BYTE) ^ _BYTE_SIGNS]

    def _decode_pair(self, index: int, zero_point: Value | None) -> list[Value]:
        element, (_, container, terms, *_) = self._element, self._decoding
        if element is None:
            return split_into_bfloat16(
                self._get_word(2 * index).view(F32), self._get_word(2 * index + 1).view(F32), terms
            )
        word, shift = self._get_word(index * container // 16), index * container % 16
        if isinstance(element, Minifloat):
            return [_decode_minifloat_pair(element, word, shift)]
        mask = (1 << container) - 1
        if isinstance(element, Integer) and container <= 4:
            # The bfloat16 ULP at 128 is 1, so a code in the low mantissa bits gives 128 + code.
            biased = ptx.mask_and_flip(
                word >> shift, mask * _BROADCAST_HALF, element.sign_bit * _BROADCAST_HALF | _128_BF16X2
            )
            negative_offset = -128.0 - (element.sign_bit.to(F32) if zero_point is None else zero_point)
            return [
                ptx.fma_bf16x2(
                    biased,
                    ptx.constant_int32(_ONE_BF16X2),
                    ptx.truncate_to_bf16x2(negative_offset, negative_offset),
                )
            ]
        first, second = (element.decode(word >> shift + half & mask) for half in (0, 16))
        if zero_point is not None:
            first, second = first - zero_point, second - zero_point
        return split_into_bfloat16(first, second, terms)


def _decode_minifloat_pair(element: Minifloat, word: Value, shift: int) -> Value:
    """Move two codes' fields to their bfloat16 positions, and correct the exponent bias by a multiply."""
    lowest_bit = element.dropped_bits - 16
    mask = (((1 << 31 - element.sign_distance) - 1) << lowest_bit) * _BROADCAST_HALF
    fields = ptx.rotate_left(word, lowest_bit - shift) & mask
    signs = ptx.rotate_left(word, element.sign_distance - 16 - shift) & _BF16X2_SIGNS
    gain = element.smallest_normal * 2.0**126
    return ptx.fma_bf16x2(
        fields | signs, ptx.truncate_to_bf16x2(gain, gain), ptx.constant_int32(_BF16X2_SIGNS)
    )
