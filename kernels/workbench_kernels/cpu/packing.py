"""Packing of codes into a little-endian bit stream and back. The bit width is a run-time argument.

Codes are buffered one per byte. Each 64-bit word is compressed in three steps, which merge adjacent codes
into groups of 2, 4 and 8. Wide codes have 12 bits and are buffered in 16.
"""

from typing import NamedTuple

from workbench_kernels.codecs.codec import Grid
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.tile_iteration import VALUES_PER_SEGMENT
from workbench_kernels.lanes.argument_structs import Address, Int32, Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import Pointer, allocate_stack_array
from workbench_kernels.lanes.primitives import narrow_lanes
from workbench_kernels.lanes.values import (
    BOOL,
    I8,
    I16,
    I32,
    I64,
    Value,
    any_lane,
    call_intrinsic,
    ceil_divide,
    constant,
    minimum,
    select,
    shuffle,
)

_WORDS_PER_STEP = 4  # 64-bit words compressed together
_PADDING_CODES = 64  # how far a buffer may be accessed past the end of a segment
_CODES_PER_WORK_ITEM, _ROWS_PER_WORK_ITEM = 64 * VALUES_PER_SEGMENT, 4096


class _Arguments(NamedTuple):
    codes: Address
    stream: Address
    count: Int64
    bits: Int32


def repack_codes(codes: int, stream: int, count: int, bits: int, packs: bool) -> None:
    """Pack one code per byte into the bit stream if `packs` is set, and otherwise unpack."""
    if work_item_count := -(-count // _CODES_PER_WORK_ITEM):
        launch_jobs(
            pack_job(
                get_kernel_address(_repack_codes, packs),
                work_item_count,
                pack_structs(_Arguments(codes, stream, count, bits)),
            ),
            work_item_count,
        )


def _repack_codes(task: Task, packs: bool) -> None:
    arguments, first = task.arguments.read(_Arguments), task.work_item * _CODES_PER_WORK_ITEM
    code_buffer = CodeBuffer(arguments.bits, constant(0))
    for start in loop(first, minimum(first + _CODES_PER_WORK_ITEM, arguments.count), VALUES_PER_SEGMENT):
        count = minimum(arguments.count - start, VALUES_PER_SEGMENT)
        stream = arguments.stream + code_buffer.get_packed_bytes(start)
        if packs:
            code_buffer.codes.copy_from(arguments.codes + start, count)
            code_buffer.pack(count, stream)
        else:
            code_buffer.unpack(count, stream)
            (arguments.codes + start).copy_from(code_buffer.codes, count)


class _RowArguments(NamedTuple):
    codes: Address
    stream: Address
    rows: Int64
    columns: Int64
    bits: Int64


def repack_rows(codes: int, stream: int, rows: int, columns: int, bits: int, packs: bool) -> None:
    """Apply `repack_codes` to short rows, each of which starts on a byte boundary."""
    work_item_count = -(-rows // _ROWS_PER_WORK_ITEM)
    arguments = pack_structs(_RowArguments(codes, stream, rows, columns, bits))
    launch_jobs(
        pack_job(get_kernel_address(_repack_rows, packs), work_item_count, arguments), work_item_count
    )


def _repack_rows(task: Task, packs: bool) -> None:
    (codes, stream, rows, columns, bits) = task.arguments.read(_RowArguments)
    first = task.work_item * _ROWS_PER_WORK_ITEM
    stop, row_bytes = minimum(first + _ROWS_PER_WORK_ITEM, rows), ceil_divide(columns * bits, 8)
    for row in loop(first, stop):
        # A full-word store overruns into later rows, which is safe if this work item overwrites them.
        for can_overrun in if_else(row + 8 < stop):
            for column in loop(0, columns, 8):
                count = minimum(columns - column, 8)
                operands = [
                    (codes + row * columns + column, count),
                    (stream + row * row_bytes + column // 8 * bits, ceil_divide(count * bits, 8)),
                ]
                (source, source_bytes), (target, target_bytes) = operands if packs else reversed(operands)
                word = source.load_partial(0, None if can_overrun else source_bytes, 8).view(I64)
                if packs:
                    word = _compress_words(word & constant(-1).unsigned_shift(64 - 8 * count), bits)
                else:
                    word = _expand_words(word, bits)
                target.store_partial(0, word.view(I8), None if can_overrun else target_bytes)


def _build_merge_steps(bits: Value) -> list[tuple[Value, Value, Value]]:
    """Return, for each merge step, the lower operand's mask, its used bits, and the gap above them."""
    steps, used_bits = [], bits
    for size in (8, 16, 32):
        ones = sum(1 << start for start in range(0, 64, 2 * size))
        steps.append((((1 << used_bits) - 1) * ones, used_bits, size - used_bits))
        used_bits *= 2
    return steps


def _compress_words(words: Value, bits: Value) -> Value:
    for mask, used_bits, gap in _build_merge_steps(bits):
        words = words & mask | words.unsigned_shift(gap) & mask << used_bits
    return words


def _expand_words(words: Value, bits: Value) -> Value:
    for mask, used_bits, gap in reversed(_build_merge_steps(bits)):
        words = words & mask | (words & mask << used_bits) << gap
    return words


def _build_12_bit_byte_order(mirrored: bool) -> list[int]:
    """Map each stream byte of sixteen 12-bit codes to its index in eight words of two codes each.

    If `mirrored`, eight codes form one 96-bit integer with the first code most significant, and its most
    significant word is stored first.
    """
    indices = [byte // 3 * 4 + byte % 3 for byte in range(12)]
    if mirrored:
        indices = [indices[8 - byte // 4 * 4 + byte % 4] ^ 12 for byte in range(12)]
    return indices + [index + 16 for index in indices]


class CodeBuffer:
    """A stack buffer for the unpacked codes of one segment."""

    def __init__(self, bits: Value, high_nibble_first: Value, wide: bool = False) -> None:
        self.bits, self.element_type = bits.to(I64), I16 if wide else I8
        self.codes = allocate_stack_array(self.element_type, VALUES_PER_SEGMENT + _PADDING_CODES)
        self._stream = allocate_stack_array(I8, self.codes.item_bytes * (VALUES_PER_SEGMENT + _PADDING_CODES))
        self._first_nibble = select(high_nibble_first.not_equals(0), constant(4, I16), 0)

    def store_codes(self, offset: Value, codes: Value) -> None:
        self.codes.store(offset, narrow_lanes(codes, self.element_type))

    def load_codes(self, offset: Value, lane_count: int) -> Value:
        return self.codes.load(offset, lane_count).to(I32, unsigned=True)

    def get_packed_bytes(self, count: Value) -> Value:
        return ceil_divide(count * self.bits, 8)

    def pack(self, count: Value, target: Pointer, nontemporal: Value | None = None) -> None:
        """Write exactly the bytes that `count` codes occupy. Padding bits are zero."""
        self.codes.store(count, constant(0, self.element_type, 8))
        nontemporal = constant(0, BOOL) if nontemporal is None else nontemporal
        if self.element_type == I16:
            self._pack_12_bit(count)
            target.copy_from(self._stream, self.get_packed_bytes(count))
            return
        for is_8_bit in if_else(self.bits.equals(8)):
            if not is_8_bit:
                for is_4_bit in if_else(self.bits.equals(4)):
                    (self._pack_nibbles if is_4_bit else self._pack_any_width)(count)
            target.copy_nontemporal(
                self.codes if is_8_bit else self._stream, self.get_packed_bytes(count), nontemporal
            )

    def unpack(self, count: Value, source: Pointer) -> None:
        if self.element_type == I16:
            self._stream.copy_from(source, self.get_packed_bytes(count))
            self._unpack_12_bit(count)
            return
        for is_8_bit in if_else(self.bits.equals(8)):
            (self.codes if is_8_bit else self._stream).copy_from(source, self.get_packed_bytes(count))
            if not is_8_bit:
                for is_4_bit in if_else(self.bits.equals(4)):
                    (self._unpack_nibbles if is_4_bit else self._unpack_any_width)(count)

    def has_invalid_code(self, grid: Grid, count: Value) -> Value:
        """Return whether any code represents NaN or infinity, or is outside the code book."""
        mask = grid.magnitude_mask.to(self.element_type)
        max_code = Variable(constant(0, self.element_type, 32))
        with if_then(grid.largest_code < grid.magnitude_mask):
            self.codes.store(count, constant(0, self.element_type, 32))
            for offset in loop(0, count, 32):
                max_code.value = call_intrinsic("umax", max_code.value, self.codes.load(offset, 32) & mask)
        max_valid_code = grid.largest_code.to(self.element_type)
        return any_lane(call_intrinsic("umax", max_code.value, max_valid_code).not_equals(max_valid_code))

    def _pack_12_bit(self, count: Value) -> None:
        for mirrored in if_else(self._first_nibble.not_equals(0)):
            for offset in loop(0, count, 16):
                pairs = self.codes.load(offset).view(I32) & 0x0FFF0FFF
                packed = (pairs << 12 | pairs >> 16 if mirrored else pairs & 0xFFF | pairs >> 16 << 12).view(
                    I8
                )
                self._stream.store(
                    offset // 2 * 3, shuffle(packed, packed, _build_12_bit_byte_order(mirrored) + [0] * 8)
                )

    def _unpack_12_bit(self, count: Value) -> None:
        for mirrored in if_else(self._first_nibble.not_equals(0)):
            order = _build_12_bit_byte_order(mirrored)
            for offset in loop(0, count, 16):
                stream = self._stream.load(offset // 2 * 3, 32)
                packed = shuffle(stream, stream, [order.index(i - (i % 4 == 3)) for i in range(32)]).view(I32)
                pairs = (
                    packed >> 12 & 0xFFF | packed << 16 if mirrored else packed & 0xFFF | packed >> 12 << 16
                )
                self.codes.store(offset, pairs & 0x0FFF0FFF)

    def _pack_nibbles(self, count: Value) -> None:
        for offset in loop(0, count, 64):
            pairs = self.codes.view(I8).load(offset, 64).view(I16) & 0x0F0F
            packed = select(self._first_nibble.equals(0), pairs | pairs >> 4, pairs << 4 | pairs >> 8)
            self._stream.store(offset // 2, packed.to(I8))

    def _unpack_nibbles(self, count: Value) -> None:
        for offset in loop(0, count, 32):
            packed = self._stream.load(offset // 2).to(I16, unsigned=True)
            pairs = packed.unsigned_shift(self._first_nibble) | packed << self._first_nibble + 4
            self.codes.view(I8).store(offset, pairs & 0x0F0F)

    def _pack_any_width(self, count: Value) -> None:
        for first in loop(0, ceil_divide(count, 8), _WORDS_PER_STEP):
            words = _compress_words(self.codes.view(I64).load(first, _WORDS_PER_STEP), self.bits)
            # Each store overwrites the unused top bytes of the previous one.
            for word in range(_WORDS_PER_STEP):
                self._stream.store((first + word) * self.bits, words[word])

    def _unpack_any_width(self, count: Value) -> None:
        for first in loop(0, ceil_divide(count, 8), _WORDS_PER_STEP):
            words = constant(0, I64, _WORDS_PER_STEP)
            for word in range(_WORDS_PER_STEP):
                words = words.insert_lane(word, (self._stream + (first + word) * self.bits).view(I64)[0])
            self.codes.view(I64).store(first, _expand_words(words, self.bits))
