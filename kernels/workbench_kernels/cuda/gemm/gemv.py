"""The GEMV mainloop for small M: weights load from global memory directly to registers, and inputs via L1.

A dot product does not depend on the order of K. So within steps that share their qparams, each lane takes
adjacent columns instead of the instruction's interleaved ones, and loads both operands 16 bytes at a time.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

from workbench_kernels.cuda import hopper, ptx
from workbench_kernels.cuda.compiler import KernelContext
from workbench_kernels.cuda.gemm.interfaces import Epilogue, Microkernel, Operands, SynchronousChunk
from workbench_kernels.cuda.gemm.schedules import PANEL, ROW_TILE, STEP_BYTES, MicrokernelTraits, Schedule
from workbench_kernels.cuda.gemm.tiles import (
    Tile,
    create_accumulators,
    get_thread_block_group,
    iterate_passes,
    read_qparams,
    write_accumulators,
)
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import I8, I32, I64, Value, minimum

_WORD_STRIDE = 4 * ptx.WARP_SIZE  # bytes from one of a lane's words of codes to the next


def gemv(
    context: KernelContext, microkernel: Microkernel, epilogue: Epilogue, schedule: Schedule, is_ragged: bool
) -> None:
    """Trace the GEMV kernel. `is_ragged` means that the input rows end inside a chunk."""
    operands = context.arguments.read(Operands)
    microkernel_arguments, traits = microkernel.read_arguments(context.arguments), microkernel.traits
    tile = Tile(
        operands,
        schedule,
        ptx.get_block_index(),
        (ptx.get_thread_index() & schedule.threads - 1) // ptx.WARP_SIZE,
    )
    if hopper.has_dependent_launch(context.architecture):
        with if_then(ptx.get_thread_index() < tile.panel_count):
            panel = tile.first_output // PANEL + ptx.get_thread_index().to(I64)
            hopper.prefetch_to_l2(
                operands.weights + panel * operands.panel_stride, operands.panel_stride.to(I32)
            )
    if context.shared.size:  # a code book was copied to shared memory
        ptx.synchronize_threads()
    accumulators = create_accumulators(microkernel, schedule)
    context.wait_for_previous_kernel()
    for pass_operands in iterate_passes(microkernel, microkernel_arguments, operands, accumulators):
        for first in loop(tile.split, operands.chunk_count, schedule.splits * schedule.stages):
            indices = [first + stage * schedule.splits for stage in range(schedule.stages)]
            chunks = [
                _Chunk(
                    minimum(index, operands.chunk_count - 1), tile, pass_operands, traits, schedule, is_ragged
                )
                for index in indices
            ]
            for index, chunk in zip(indices, chunks, strict=True):
                with if_then(index < operands.chunk_count):
                    microkernel.multiply(microkernel_arguments, chunk, accumulators)
    staging = context.shared.allocate(I8, traits.shared_bytes(schedule)).view(microkernel.accumulator_type)
    write_accumulators(
        context, epilogue, operands, accumulators, get_thread_block_group(tile, schedule), staging
    )


class _Chunk(SynchronousChunk):
    """A chunk that loads its weights eagerly, and its inputs on first use.

    In each run of `_run_steps` steps, a lane holds that many adjacent words of one stored step, and presents
    them as one word of each step.
    """

    def __init__(
        self,
        index: Value,
        tile: Tile,
        operands: Operands,
        traits: MicrokernelTraits,
        schedule: Schedule,
        is_ragged: bool,
    ) -> None:
        super().__init__(index, tile.first_row + tile.warp_row.to(I64))
        self._operands, self._traits, self._is_ragged = operands, traits, is_ragged
        self._word_count = traits.code_bytes // _WORD_STRIDE
        self._run_steps = math.gcd(traits.span, 4) if self._word_count >= traits.steps else 1
        lanes_per_step = 4 // self._run_steps
        self._lane_step = self.lane % 4 // lanes_per_step
        self._lane_offset = self.lane % lanes_per_step * (4 * self._run_steps)
        panel_chunks = [
            operands.weights
            + (tile.first_output // PANEL + panel.to(I64)) * operands.panel_stride
            + index * traits.panel_bytes
            for panel in (
                minimum(tile.warp_output // PANEL + offset, tile.panel_count - 1)
                for offset in range(schedule.warp_outputs // PANEL)
            )
        ]
        self._words = [self._load_words(start) for start in panel_chunks]
        self._qparams = [
            [read_qparams(start, traits, array_index) for array_index in range(traits.qparam_count)]
            for start in panel_chunks
        ]
        self._get_run: Callable[[int, int, int], list[list[Value]]] = cache(self._load_run)

    def get_word(self, panel: int, index: int) -> Value:
        return self._words[panel][index]

    def get_qparams(self, panel: int, array_index: int) -> list[Value]:
        return self._qparams[panel][array_index]

    def get_inputs(self, term: int, row_tile: int, step: int) -> Sequence[Value]:
        index = step % self._run_steps
        return [half[index] for half in self._get_run(term, row_tile, step - index)]

    def _load_words(self, panel_chunk: DevicePointer) -> list[Value]:
        words_per_step = max(1, self._word_count // self._traits.steps)
        start = panel_chunk + self._lane_step * (words_per_step * _WORD_STRIDE)
        start = start + self.lane // 4 * 16 + self._lane_offset
        words = []
        for first in range(0, self._word_count, self._run_steps * words_per_step):
            loaded = [
                (start + (first + offset) * _WORD_STRIDE).read(4 * self._run_steps, is_streamed=True)
                for offset in range(words_per_step)
            ]
            words += [word for step_words in zip(*loaded, strict=True) for word in step_words]
        return words

    def _load_run(self, term: int, row_tile: int, first_step: int) -> list[list[Value]]:
        """Load the lane's words of both 16-byte halves of its step. Rows past the end repeat the last."""
        operands = self._operands
        row = minimum(self.first_row + (row_tile * ROW_TILE + self.lane // 4).to(I64), operands.m - 1)
        lane_column = self.index * self._traits.row_bytes + self._lane_step * STEP_BYTES + self._lane_offset
        start = operands.inputs + row * operands.row_stride + term * operands.term_stride + lane_column
        halves = []
        for offset in (first_step * STEP_BYTES, first_step * STEP_BYTES + 16):
            words = [Variable(ptx.constant_int32(0)) for _ in range(self._run_steps)]
            with if_then((lane_column + offset < operands.input_bytes.to(I32)) | (not self._is_ragged)):
                for word, loaded in zip(words, (start + offset).read(4 * self._run_steps), strict=True):
                    word.value = loaded
            halves.append([word.value for word in words])
        return halves
