"""Conversion between separate arrays of codes and scales, and ggml's interleaved blocks.

A block holds its float16 fields, then any fifth bits or 6-bit sub-block scales, then its codes. In a run of
2n 4-bit codes, byte j holds code j in its low nibble and code j + n in its high nibble.
"""

from collections.abc import Sequence
from typing import NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.packing import CodeBuffer
from workbench_kernels.cpu.tile_iteration import VALUES_PER_SEGMENT
from workbench_kernels.lanes.argument_structs import Address, Int64, pack_structs
from workbench_kernels.lanes.control import loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import BOOL, I8, I16, I32, Value, concatenate, constant, minimum

_VALUES_PER_WORK_ITEM = 64 * VALUES_PER_SEGMENT
_SUB_BLOCK_COUNT = 8


class BlockType(NamedTuple):
    bits: int
    float16_field_count: int = 1  # the scale, and optionally a minimum
    bias: int = 0  # what ggml adds to a signed code
    values: int = 32

    @property
    def has_sub_blocks(self) -> bool:
        return self.values > 32

    @property
    def size(self) -> int:
        return 2 * self.float16_field_count + 12 * self.has_sub_blocks + self.values * self.bits // 8


class _Arguments(NamedTuple):
    blocks: Address
    element_count: Int64
    codes: Address
    scales: Address
    minimums: Address = 0
    scale_codes: Address = 0
    minimum_codes: Address = 0


def convert_blocks(
    block_type: BlockType, blocks: int, element_count: int, arrays: Sequence[int], to_ggml: bool
) -> None:
    """Convert between `blocks` and `arrays`: codes, each float16 field, any 6-bit scales and minimums."""
    if work_item_count := -(-element_count // _VALUES_PER_WORK_ITEM):
        arguments = pack_structs(_Arguments(blocks, element_count, *arrays))
        launch_jobs(
            pack_job(get_kernel_address(_convert_blocks, block_type, to_ggml), work_item_count, arguments),
            work_item_count,
        )


def _convert_blocks(task: Task, block_type: BlockType, to_ggml: bool) -> None:
    arguments, first = task.arguments.read(_Arguments), task.work_item * _VALUES_PER_WORK_ITEM
    float16_arrays = [
        array.view(I16) for array in (arguments.scales, arguments.minimums)[: block_type.float16_field_count]
    ]
    code_streams = [(arguments.codes, block_type.bits, block_type.values)]
    if block_type.has_sub_blocks:
        code_streams += [
            (array, 6, _SUB_BLOCK_COUNT) for array in (arguments.scale_codes, arguments.minimum_codes)
        ]
    buffers = [
        (CodeBuffer(constant(bits), constant(0)), array, codes_per_block)
        for array, bits, codes_per_block in code_streams
    ]
    stop = minimum(first + _VALUES_PER_WORK_ITEM, arguments.element_count) // block_type.values
    for start in loop(first // block_type.values, stop, VALUES_PER_SEGMENT // block_type.values):
        count = minimum(stop - start, VALUES_PER_SEGMENT // block_type.values)
        for code_buffer, array, codes_per_block in buffers if to_ggml else []:
            code_buffer.unpack(
                count * codes_per_block, array + code_buffer.get_packed_bytes(start * codes_per_block)
            )
        for index in loop(0, count):
            block = arguments.blocks + (start + index) * block_type.size
            for field, array in enumerate(float16_arrays):
                if to_ggml:
                    block.view(I16)[field] = array[start + index]
                else:
                    array[start + index] = block.view(I16)[field]
            codes = [
                code_buffer.codes + index * codes_per_block for code_buffer, _, codes_per_block in buffers
            ]
            (_pack_block if to_ggml else _unpack_block)(
                block_type, block + 2 * block_type.float16_field_count, *codes
            )
        for code_buffer, array, codes_per_block in [] if to_ggml else buffers:
            code_buffer.pack(
                count * codes_per_block, array + code_buffer.get_packed_bytes(start * codes_per_block)
            )


def _pack_block(block_type: BlockType, body: Pointer, codes: Pointer, *sub_block_codes: Pointer) -> None:
    if block_type.bits == 8:
        body.store(0, codes.load(0, 32))
        return
    if sub_block_codes:
        first, second = ([array.load(half, 4) for array in sub_block_codes] for half in (0, 4))
        for field in range(2):
            body.store(4 * field, first[field] | second[field] >> 4 << 6)
        body.store(8, second[0] & 15 | second[1] << 4)
        body += 12
    if block_type.bits == 5:
        body.view(I32)[0] = ((codes.load(0, 32) ^ block_type.bias) & 16).not_equals(0).view(I32)
        body += 4
    run_length = 32 if sub_block_codes else 16
    for offset in range(0, block_type.values, 2 * run_length):
        low, high = (codes.load(offset + half, run_length) ^ block_type.bias for half in (0, run_length))
        body.store(offset // 2, low & 15 | high << 4)


def _unpack_block(block_type: BlockType, body: Pointer, codes: Pointer, *sub_block_codes: Pointer) -> None:
    if block_type.bits == 8:
        codes.store(0, body.load(0, 32))
        return
    if sub_block_codes:
        for field, (array, low) in enumerate(
            zip(sub_block_codes, _split_nibbles(body.load(8, 4)), strict=True)
        ):
            first = body.load(4 * field, 4)
            array.store(0, concatenate([first & 63, low | first.unsigned_shift(6) << 4]))
        body += 12
    fifth_bits: Value | int = 0
    if block_type.bits == 5:
        fifth_bits = body.view(I32)[0].view(BOOL).to(I8) & 16
        body += 4
    run_length = 32 if sub_block_codes else 16
    for offset in range(0, block_type.values, 2 * run_length):
        codes.store(
            offset,
            (concatenate(_split_nibbles(body.load(offset // 2, run_length))) | fifth_bits) ^ block_type.bias,
        )


def _split_nibbles(pairs: Value) -> list[Value]:
    return [pairs & 15, pairs.unsigned_shift(4)]
