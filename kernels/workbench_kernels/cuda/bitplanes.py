"""Split bytes into bit planes, in the layout of cpu/bitplanes.py."""

from typing import NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.lanes.argument_structs import Address, Int32, Int64, pack_structs
from workbench_kernels.lanes.control import if_then, loop
from workbench_kernels.lanes.values import I32, I64, Value

_THREADS = 256
# Multiplying four bytes of one bit each by this gathers them in bits 27 to 24, the first byte highest.
_GATHER_MULTIPLIER = 0x08040201


class _Arguments(NamedTuple):
    codes: Address
    planes: Address
    word_count: Int64  # of one plane of one row
    total_word_count: Int64
    bits: Int32


def split_bit_planes(
    stream: CudaStream, codes: int, planes: int, row_count: int, bits: int, plane_bytes: int, word_bits: int
) -> None:
    """Launch the split. `codes` is 16-byte aligned, with rows zero-padded to 8 * `plane_bytes`."""
    word_count = plane_bytes // 4
    arguments = pack_structs(_Arguments(codes, planes, word_count, row_count * word_count, bits))
    launch(
        stream,
        Kernel(_split_bit_planes, (word_bits,)),
        -(-row_count * word_count // _THREADS),
        _THREADS,
        arguments,
    )


def _split_bit_planes(context: KernelContext, word_bits: int) -> None:
    arguments = context.arguments.read(_Arguments)
    index = ptx.get_block_index().to(I64) * _THREADS + ptx.get_thread_index().to(I64)
    with if_then(index < arguments.total_word_count):
        code_words = (arguments.codes + (index ^ int(word_bits == 64)) * 32).read(32)
        first_word = index + index // arguments.word_count * arguments.word_count * (arguments.bits - 1).to(
            I64
        )
        for plane in loop(ptx.constant_int32(0), arguments.bits):
            word: Value = ptx.constant_int32(0)
            for word_index, code_word in enumerate(code_words):
                nibble = ((code_word >> plane & 0x01010101) * _GATHER_MULTIPLIER) >> 24 & 15
                word |= nibble << 4 * (word_index ^ min(word_bits, 32) // 4 - 1)
            arguments.planes.view(I32)[first_word + plane.to(I64) * arguments.word_count] = word
