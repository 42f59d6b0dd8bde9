"""Readers of argument structs in a kernel's parameter buffer or in global memory."""

import struct

from llvmlite import ir

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.memory import DevicePointer, SharedMemory, join_words
from workbench_kernels.lanes.argument_structs import ArgumentReader
from workbench_kernels.lanes.control import if_then
from workbench_kernels.lanes.values import F32, I32, I64, Value, get_builder

TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 64


class GlobalArgumentReader(ArgumentReader):
    def __init__(self, pointer: DevicePointer) -> None:
        self._memory, self._words_read = pointer.view(I32), 0

    def _read_field(self, code: str) -> Value | DevicePointer:
        first_word, word_count = self._words_read, struct.calcsize(code) // 4
        self._words_read += word_count
        if code.endswith("s"):
            return self._read_table(first_word, word_count)
        if word_count == 1:
            return self._read_word(first_word).view(F32 if code == "f" else I32)
        value = join_words(self._read_word(first_word), self._read_word(first_word + 1))
        return DevicePointer(value) if code == "Q" else value

    def _read_word(self, index: int) -> Value:
        return self._memory[index]

    def _read_table(self, first_word: int, word_count: int) -> DevicePointer:
        return (self._memory + first_word).view(F32)


class ParameterReader(GlobalArgumentReader):
    """Read the launch's parameter buffer, so that a captured graph depends on no separate argument memory.

    Parameters cannot be indexed, so a table is copied to shared memory and is valid after the next barrier.
    """

    def __init__(self, buffer: ir.Argument, shared: SharedMemory) -> None:
        self._buffer, self._shared, self._words_read = buffer, shared, 0

    def read_tensor_map(self) -> Value:
        """Return the generic address of the next argument, a TMA tensor map."""
        offset = 4 * self._words_read
        assert offset % TENSOR_MAP_ALIGNMENT == 0
        self._words_read += TENSOR_MAP_BYTES // 4
        return Value(get_builder().ptrtoint(self._buffer, I64)) + offset

    def _read_word(self, index: int) -> Value:
        return Value(get_builder().load(get_builder().gep(self._buffer, [I32(0), I32(index)], inbounds=True)))

    def _read_table(self, first_word: int, word_count: int) -> DevicePointer:
        table = self._shared.allocate(F32, word_count)
        with if_then(ptx.get_thread_index().equals(0)):
            table.write([self._read_word(first_word + index) for index in range(word_count)])
        return table
