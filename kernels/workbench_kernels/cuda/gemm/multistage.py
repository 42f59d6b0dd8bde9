"""The mainloop for any GPU: a ring of `cp.async` stages that feeds `mma.sync`.

In shared memory the inputs' 16-byte vectors are swizzled by row, so that `ldmatrix` has no bank conflicts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import KernelContext
from workbench_kernels.cuda.gemm.interfaces import Chunk, Epilogue, Microkernel, Operands, SynchronousChunk
from workbench_kernels.cuda.gemm.schedules import PANEL, ROW_TILE, MicrokernelTraits, Schedule
from workbench_kernels.cuda.gemm.tiles import (
    StagedChunk,
    Tile,
    create_accumulators,
    get_thread_block_group,
    iterate_passes,
    write_accumulators,
)
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import I8, I32, I64, Operand, Value, select

_COPY_BYTES = 16  # per `cp.async`


def multistage_gemm(
    context: KernelContext, microkernel: Microkernel, epilogue: Epilogue, schedule: Schedule
) -> None:
    operands = context.arguments.read(Operands)
    microkernel_arguments = microkernel.read_arguments(context.arguments)
    warp = (ptx.get_thread_index() & schedule.threads - 1) // ptx.WARP_SIZE
    tile = Tile(operands, schedule, ptx.get_block_index(), warp)
    memory = context.shared.allocate(I8, microkernel.traits.shared_bytes(schedule))
    accumulators = create_accumulators(microkernel, schedule)
    context.wait_for_previous_kernel()
    for pass_operands in iterate_passes(microkernel, microkernel_arguments, operands, accumulators):
        for chunk in _Pipeline(pass_operands, tile, memory, microkernel.traits, schedule).iterate_chunks():
            microkernel.multiply(microkernel_arguments, chunk, accumulators)
    # Computing the tile's position again keeps it out of the mainloop's registers.
    tile = Tile(operands, schedule, ptx.hide_from_optimizer(ptx.get_block_index().to(I64)).to(I32), warp)
    group = get_thread_block_group(tile, schedule)
    write_accumulators(
        context, epilogue, operands, accumulators, group, memory.view(microkernel.accumulator_type)
    )


class _Chunk(StagedChunk, SynchronousChunk):
    def __init__(
        self,
        first_chunk: Value,
        tile: Tile,
        stage: DevicePointer,
        traits: MicrokernelTraits,
        schedule: Schedule,
    ) -> None:
        super().__init__(first_chunk, tile, stage, traits, schedule)
        self._inputs = (
            stage + (tile.split * traits.terms * schedule.tile_rows + tile.warp_row) * traits.row_bytes
        )
        self._get_two_steps: Callable[[int, int, int], list[Value]] = cache(self._load_two_steps)

    def get_inputs(self, term: int, row_tile: int, step: int) -> Sequence[Value]:
        return self._get_two_steps(term, row_tile, step & -2)[step % 2 * 2 :][:2]

    def _load_two_steps(self, term: int, row_tile: int, step: int) -> list[Value]:
        row, row_bytes = self.lane % ROW_TILE, self.traits.row_bytes
        start = self._inputs + (term * self.schedule.tile_rows + row_tile * ROW_TILE) * row_bytes
        vector = (self.lane // ROW_TILE + step * 2) ^ row
        return ptx.load_matrices((start + row * row_bytes + vector * _COPY_BYTES).address)


class _Pipeline:
    """A stage holds inputs as [split][term][row][bytes], then weights as [split][panel][bytes]."""

    def __init__(
        self,
        operands: Operands,
        tile: Tile,
        memory: DevicePointer,
        traits: MicrokernelTraits,
        schedule: Schedule,
    ):
        self._operands, self._tile, self._memory = operands, tile, memory
        self._traits, self._schedule = traits, schedule

    def iterate_chunks(self) -> Iterator[Chunk]:
        traits, schedule, tile = self._traits, self._schedule, self._tile
        stage_bytes, prefetch_distance = traits.stage_bytes(schedule), (schedule.stages - 1) * schedule.splits
        for stage in loop(ptx.constant_int32(0), schedule.stages - 1):
            self._copy_stage(self._memory + stage * stage_bytes, stage * schedule.splits)
        write_offset = Variable(ptx.constant_int32((schedule.stages - 1) * stage_bytes))
        read_offset = Variable(ptx.constant_int32(0))
        for first_chunk in loop(ptx.constant_int32(0), self._operands.chunk_count, schedule.splits):
            ptx.wait_for_copies(schedule.stages - 2)
            ptx.synchronize_threads()
            self._copy_stage(self._memory + write_offset.value, first_chunk + prefetch_distance)
            yield _Chunk(first_chunk, tile, self._memory + read_offset.value, traits, schedule)
            write_offset.value = read_offset.value
            read_offset.value = select(
                read_offset.value.equals((schedule.stages - 1) * stage_bytes),
                0,
                read_offset.value + stage_bytes,
            )
        ptx.wait_for_copies(0)
        ptx.synchronize_threads()

    def _copy_stage(self, stage: DevicePointer, first_chunk: Value) -> None:
        """Start a stage's copies, zero-filling chunks past K and rows and panels past the tile's edge."""
        operands, traits, schedule, tile = self._operands, self._traits, self._schedule, self._tile
        inputs = (
            operands.inputs + tile.first_row * operands.row_stride + first_chunk.to(I64) * traits.row_bytes
        )
        remaining_bytes = (operands.input_bytes - first_chunk.to(I64) * traits.row_bytes).to(I32)
        sizes = schedule.splits, traits.terms, schedule.tile_rows, traits.row_bytes // _COPY_BYTES
        strides = traits.row_bytes, operands.term_stride, operands.row_stride, _COPY_BYTES
        for (split, term, row, vector), source in self._iterate_thread_copies(inputs, sizes, strides):
            offset = ((split * traits.terms + term) * schedule.tile_rows + row) * traits.row_bytes
            is_valid = (row < tile.row_count) & (
                split * traits.row_bytes + vector * _COPY_BYTES < remaining_bytes
            )
            ptx.copy_async(
                (stage + offset + (vector ^ row % 8) * _COPY_BYTES).address, source.address, is_valid
            )
        weights = operands.weights + tile.first_output // PANEL * operands.panel_stride
        weights = weights + first_chunk.to(I64) * traits.panel_bytes
        panel_count = schedule.tile_outputs // PANEL
        stage += traits.input_bytes(schedule)
        for (split, panel, vector), source in self._iterate_thread_copies(
            weights,
            (schedule.splits, panel_count, traits.panel_bytes // _COPY_BYTES),
            (traits.panel_bytes, operands.panel_stride, _COPY_BYTES),
        ):
            offset = (split * panel_count + panel) * traits.panel_bytes + vector * _COPY_BYTES
            is_valid = (panel < tile.panel_count) & (split < operands.chunk_count - first_chunk)
            ptx.copy_async((stage + offset).address, source.address, is_valid)
        ptx.commit_copy_group()

    def _iterate_thread_copies(
        self, start: DevicePointer, sizes: Sequence[int], strides: Sequence[Operand]
    ) -> Iterator[tuple[list[Value], DevicePointer]]:
        """Yield the multi-index and the address of each element of `sizes` that this thread copies."""
        count, thread_count = math.prod(sizes), self._schedule.threads
        thread = ptx.get_thread_index() & thread_count - 1  # the mask tells the compiler its range

        def unravel_index(flat_index: Value) -> list[Value]:
            return [flat_index // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]

        def offset_pointer(pointer: DevicePointer, flat_index: Value) -> DevicePointer:
            return pointer + sum(
                i.to(I64) * stride for i, stride in zip(unravel_index(flat_index), strides, strict=True)
            )

        # With power-of-two sizes no index carries, so one base address plus uniform offsets suffices.
        thread_base = (
            None
            if count & count - 1
            else DevicePointer(ptx.hide_from_optimizer(offset_pointer(start, thread).address))
        )
        for first in range(0, count, thread_count):
            with if_then(thread + first < count):
                if thread_base is None:
                    yield unravel_index(thread + first), offset_pointer(start, thread + first)
                    continue
                index_pairs = zip(
                    unravel_index(thread), unravel_index(ptx.constant_int32(first)), strict=True
                )
                yield (
                    [thread_part + uniform_part for thread_part, uniform_part in index_pairs],
                    offset_pointer(thread_base, ptx.constant_int32(first)),
                )
