"""Pointers into global and shared memory, without bounds checks."""

from __future__ import annotations

from collections.abc import Sequence

from workbench_kernels.cuda import ptx
from workbench_kernels.lanes.control import select_lazily
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    BITS,
    I8,
    I32,
    I64,
    ElementType,
    Operand,
    Value,
    broadcast_operands,
    constant,
)

MAX_ACCESS_BYTES = 16


class DevicePointer(Pointer):
    """A typed address, of 64 bits in global memory and 32 bits in shared memory.

    Offsets count items, and 32-bit offsets are unsigned. Items narrower than 32 bits are loaded into, and
    stored from, the low bits of a word.
    """

    def __init__(self, address: Value, element_type: ElementType = I8) -> None:
        self._address, self.element_type, self.item_bytes = address, element_type, BITS[element_type] // 8
        self._space = "global" if address.element_type == I64 else "shared"

    @property
    def address(self) -> Value:
        return self._address

    @property
    def is_non_null(self) -> Value:
        return self._address.not_equals(0)

    def view(self, element_type: ElementType) -> DevicePointer:
        return DevicePointer(self._address, element_type)

    def __add__(self, offset: Operand) -> DevicePointer:
        item_offset = (
            offset.to(self._address.element_type, unsigned=True) if isinstance(offset, Value) else offset
        )
        return DevicePointer(self._address + item_offset * self.item_bytes, self.element_type)

    def __getitem__(self, offset: Operand) -> Value:
        words = (self + offset).read(self.item_bytes)
        if self.element_type == I64:
            return join_words(*words)
        return words[0].view(self.element_type) if self.item_bytes == 4 else words[0]

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        item = (
            value
            if isinstance(value, Value)
            else constant(value, self.element_type if self.item_bytes > 2 else I32)
        )
        words = [item.to(I32), (item >> 32).to(I32)] if self.element_type == I64 else [item]
        (self + offset).write(words, self.item_bytes)

    def get(self, offset: Operand, default: Value) -> Value:
        """Load an item of `default`'s element type, or return `default` if this pointer is null."""
        return select_lazily(
            self.is_non_null, lambda: self.view(default.element_type)[offset], lambda: default
        )

    def read(self, size: int, is_streamed: bool = False) -> list[Value]:
        """Read `size` bytes as words, in the widest accesses. The address is a multiple of their size.

        Global memory that `is_streamed` is read once, so it is kept out of the L1 cache.
        """
        access_bytes = min(size, MAX_ACCESS_BYTES)
        addresses = (self._address + offset for offset in range(0, size, access_bytes))
        return [
            word
            for address in addresses
            for word in ptx.load(self._space, address, access_bytes, is_streamed)
        ]

    def write(self, values: Sequence[Value], size: int = 0) -> None:
        """Store 32-bit values, or the first `size` bytes of one value."""
        words, size = [value.view(I32) for value in values], size or 4 * len(values)
        access_bytes = min(size, MAX_ACCESS_BYTES)
        for offset in range(0, size, access_bytes):
            ptx.store(self._space, self._address + offset, access_bytes, words[offset // 4 : offset // 4 + 4])

    def atomic_max(self, offset: Operand, value: Operand) -> None:
        ptx.atomic_max(
            self._space, (self + offset).address, broadcast_operands(constant(0, self.element_type), value)[1]
        )


def join_words(low: Value, high: Value) -> Value:
    return low.to(I64, unsigned=True) | high.to(I64) << 32


class SharedMemory:
    """A trace-time bump allocator for a thread block's shared memory."""

    def __init__(self) -> None:
        self._start, self.size = ptx.get_shared_base(), 0

    def allocate(self, element_type: ElementType, count: int) -> DevicePointer:
        # The address is a constant expression, so it is valid in any branch.
        pointer = DevicePointer(Value(self._start.ir.add(I32(self.size))), element_type)
        self.size += count * pointer.item_bytes
        self.size += -self.size % 128
        return pointer
