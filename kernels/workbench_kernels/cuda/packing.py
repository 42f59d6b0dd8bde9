"""Pack and unpack a run's codes. Eight codes of `bits` bits take exactly `bits` bytes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from workbench_kernels.cuda import ptx, tiling
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.cuda.tiling import RUN_LENGTH, Layout, Run, Tile, TileGrid
from workbench_kernels.lanes.argument_structs import Address, pack_structs
from workbench_kernels.lanes.control import if_then, select_lazily
from workbench_kernels.lanes.values import I64, Value, select


class Packing(NamedTuple):
    bits: int
    is_mirrored: bool = False  # see `high_nibble_first`

    def pack(self, codes: Sequence[Value]) -> list[Value]:
        """Pack a run's codes. A funnel shift moves each into the top of a word, and needs no mask."""
        words = [ptx.constant_int32(0)] * -(-self.bits // 4)
        for (index, shift), code in sorted(
            zip(self._get_bit_positions(), codes, strict=True), key=lambda pair: pair[0]
        ):
            width = min(self.bits, 32 - shift)
            words[index] = ptx.shift_right_funnel(words[index], code, width)
            if width < self.bits:
                words[index + 1] = ptx.shift_right_funnel(words[index + 1], code >> width, self.bits - width)
        words[-1] = words[-1].unsigned_shift(-RUN_LENGTH * self.bits % 32)
        return self._reorder_words(words)

    def unpack(self, words: Sequence[Value]) -> list[Value]:
        words, codes = self._reorder_words(words), []
        for index, shift in self._get_bit_positions():
            code = words[index].unsigned_shift(shift)
            if shift + self.bits > 32:
                code |= words[index + 1] << 32 - shift
            codes.append(code & (1 << self.bits) - 1)
        return codes

    def _get_bit_positions(self) -> list[tuple[int, int]]:
        """Return each code's word index and bit offset."""
        xor_mask = {4: 1, 12: RUN_LENGTH - 1}.get(self.bits, 0) * self.is_mirrored
        return [divmod((index ^ xor_mask) * self.bits, 32) for index in range(RUN_LENGTH)]

    def _reorder_words(self, words: Sequence[Value]) -> list[Value]:
        return list(words[::-1] if self.is_mirrored and self.bits == 12 else words)


class CodeStream:
    """The packed codes of a matrix. Each row starts on a byte boundary."""

    def __init__(self, start: DevicePointer, tile: Tile, bits: int) -> None:
        self._start, self._tile, self._bits = start, tile, bits
        self._access_bytes = math.gcd(bits, 8) if tile.layout.is_aligned else 1

    def load(self, run: Run) -> list[Value]:
        words, start = [ptx.constant_int32(0)] * -(-self._bits // 4), self._get_run_pointer(run)
        for offset in range(0, self._bits, self._access_bytes):
            if run.count is None:
                parts = (start + offset).read(self._access_bytes)
            else:
                parts = [
                    select_lazily(
                        self._contains_byte(run, offset),
                        partial(start.__getitem__, offset),
                        lambda: ptx.constant_int32(0),
                    )
                ]
            for index, part in enumerate(parts, offset // 4):
                words[index] |= part << offset % 4 * 8
        return words

    def store(self, run: Run, words: Sequence[Value]) -> None:
        start = self._get_run_pointer(run)
        with if_then(run.is_valid):
            for offset in range(0, self._bits, self._access_bytes):
                parts = [
                    word >> offset % 4 * 8 for word in words[offset // 4 :][: -(-self._access_bytes // 4)]
                ]
                with if_then(run.is_valid if run.count is None else self._contains_byte(run, offset)):
                    (start + offset).write(parts, self._access_bytes)

    def _contains_byte(self, run: Run, byte: int) -> Value:
        assert run.count is not None
        return (run.count >= RUN_LENGTH) | (run.count * self._bits > 8 * byte)

    def _get_run_pointer(self, run: Run) -> DevicePointer:
        if run.count is None:
            return self._start + (run.offset >> 3) * self._bits
        tile = self._tile
        row_bytes: Value = (tile.grid.columns * self._bits + 7) >> 3
        runs_before = (tile.first_column + run.column.to(I64)) >> 3
        row: Value = tile.first_row + run.row.to(I64)
        return self._start + row * row_bytes + runs_before * self._bits


def mask_invalid_codes(run: Run, codes: Sequence[Value]) -> list[Value]:
    """Zero the codes past the end of the row, so that the padding bits of its last byte are zero."""
    return [code if run.count is None else select(run.count > i, code, 0) for i, code in enumerate(codes)]


class _Arrays(NamedTuple):
    source: Address
    target: Address


def repack(stream: CudaStream, codes: int, packed: int, count: int, bits: int, packs: bool) -> None:
    """Convert one code per byte to a packed bit stream if `packs`, and otherwise the reverse."""
    if count:
        plan = tiling.plan_launch((1, count), (1, count), bits, (codes | packed) % 16 == 0)
        arrays, widths = (_Arrays(codes, packed), (8, bits)) if packs else (_Arrays(packed, codes), (bits, 8))
        launch(
            stream,
            Kernel(_repack, (plan.layout, *widths)),
            plan.tile_count,
            plan.thread_count,
            pack_structs(arrays, plan.tile_grid),
        )


def _repack(context: KernelContext, layout: Layout, source_bits: int, target_bits: int) -> None:
    arrays, tile = context.arguments.read(_Arrays), Tile(context.arguments.read(TileGrid), layout)
    source = CodeStream(arrays.source, tile, source_bits)
    target = CodeStream(arrays.target, tile, target_bits)
    for run, words in [(run, source.load(run)) for run in tile.runs]:
        target.store(run, Packing(target_bits).pack(Packing(source_bits).unpack(words)))
