"""A thread block's output tile, and the staging of its accumulators for the epilogue."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import KernelContext
from workbench_kernels.cuda.gemm.interfaces import (
    OUTPUTS_PER_THREAD,
    Accumulator,
    Chunk,
    Epilogue,
    Microkernel,
    Operands,
)
from workbench_kernels.cuda.gemm.schedules import (
    PANEL,
    ROW_TILE,
    STAGING_PADDING,
    MicrokernelTraits,
    Schedule,
)
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.lanes.control import if_then, loop
from workbench_kernels.lanes.values import I32, I64, Value, minimum, select

_RASTER_HEIGHT = 16  # tiles down that run together, and share their weights in the L2 cache


class Tile:
    """A tile's position, and the calling warp's within it."""

    def __init__(self, operands: Operands, schedule: Schedule, index: Value, warp: Value) -> None:
        band_size = operands.tiles_across * _RASTER_HEIGHT
        band, index_in_band = index // band_size, index % band_size
        height = minimum(operands.tiles_down - band * _RASTER_HEIGHT, _RASTER_HEIGHT)
        self.first_row = (band * _RASTER_HEIGHT + index_in_band % height).to(I64) * schedule.tile_rows
        self.first_output = (index_in_band // height).to(I64) * schedule.tile_outputs
        self.row_count = minimum(operands.m - self.first_row, schedule.tile_rows).to(I32)
        output_count = minimum(operands.n - self.first_output, schedule.tile_outputs).to(I32)
        self.panel_count = (output_count + PANEL - 1) // PANEL
        self.warp_output = warp % schedule.warps_across * schedule.warp_outputs
        self.warp_row = warp // schedule.warps_across % schedule.warps_down * schedule.warp_rows
        self.split = warp // (schedule.warps_across * schedule.warps_down)


def create_accumulators(microkernel: Microkernel, schedule: Schedule) -> list[Accumulator]:
    row_tiles = range(schedule.warp_rows // ROW_TILE)
    return [
        Accumulator(microkernel.accumulator_type, row_tiles) for _ in range(schedule.warp_outputs // PANEL)
    ]


def iterate_passes(
    microkernel: Microkernel,
    microkernel_arguments: Any,
    operands: Operands,
    accumulators: Sequence[Accumulator],
) -> Iterator[Operands]:
    """Yield the operands of each pass along K."""
    for input_plane, weight_plane in microkernel.iterate_planes(microkernel_arguments, accumulators):
        yield operands._replace(
            inputs=operands.inputs + input_plane.to(I64) * operands.term_stride,
            weights=operands.weights + weight_plane.to(I64) * operands.weight_plane_stride,
        )


class StagedChunk(Chunk):
    """A chunk whose weights are in a stage of shared memory, as [split][panel][bytes]."""

    def __init__(
        self,
        first_chunk: Value,
        tile: Tile,
        stage: DevicePointer,
        traits: MicrokernelTraits,
        schedule: Schedule,
    ) -> None:
        super().__init__(first_chunk + tile.split, tile.first_row + tile.warp_row.to(I64))
        self.traits, self.schedule = traits, schedule
        first_panel = (tile.split * schedule.tile_outputs + tile.warp_output) // PANEL
        self._weights = stage + traits.input_bytes(schedule) + first_panel * traits.panel_bytes
        self._load_four_words: Callable[[int, int], list[Value]] = cache(
            lambda panel, index: ptx.load_matrices(
                (
                    self._weights + self.lane * 16 + (panel * traits.panel_bytes + index * 16 * ptx.WARP_SIZE)
                ).address
            )
        )

    def get_word(self, panel: int, index: int) -> Value:
        return self._load_four_words(panel, index // 4)[index % 4]

    def get_qparams(self, panel: int, array_index: int) -> list[Value]:
        return read_qparams(self._weights + panel * self.traits.panel_bytes, self.traits, array_index)


def read_qparams(panel_chunk: DevicePointer, traits: MicrokernelTraits, array_index: int) -> list[Value]:
    array = panel_chunk + (traits.code_bytes + array_index * PANEL * traits.qparam_bytes)
    pair_bytes = 2 * traits.qparam_bytes
    return (array + ptx.get_thread_index() % ptx.WARP_SIZE // 4 * pair_bytes).read(pair_bytes)


class ThreadGroup(NamedTuple):
    """Threads that write a rectangle of the result together."""

    thread: Value  # the caller's index in the group
    thread_count: int
    synchronize: Callable[[], None]
    first_row: Value
    row_count: Value
    first_output: Value
    output_count: int
    warp_row: Value  # of the caller's accumulators, in the rectangle; like the next
    warp_output: Value
    split: Value
    split_count: int
    staged_row_count: int  # rows that pass through shared memory at a time


def get_thread_block_group(tile: Tile, schedule: Schedule) -> ThreadGroup:
    return ThreadGroup(
        thread=ptx.get_thread_index() & schedule.threads - 1,
        thread_count=schedule.threads,
        synchronize=ptx.synchronize_threads,
        first_row=tile.first_row,
        row_count=tile.row_count,
        first_output=tile.first_output,
        output_count=schedule.tile_outputs,
        warp_row=tile.warp_row,
        warp_output=tile.warp_output,
        split=tile.split,
        split_count=schedule.splits,
        staged_row_count=schedule.tile_rows,
    )


def write_accumulators(
    context: KernelContext,
    epilogue: Epilogue,
    operands: Operands,
    accumulators: Sequence[Accumulator],
    group: ThreadGroup,
    staging: DevicePointer,
) -> None:
    """Pass the accumulators through `staging`, which adds the splits and gives a thread adjacent outputs."""
    pitch, lane = group.output_count + STAGING_PADDING, group.thread % ptx.WARP_SIZE
    lane_row = group.split * group.staged_row_count + group.warp_row + lane % 4 * 2
    lane_start = staging + lane_row * pitch + group.warp_output + lane // 4 * 2
    threads_per_row = group.output_count // OUTPUTS_PER_THREAD
    column = group.thread % threads_per_row * OUTPUTS_PER_THREAD
    first_output = group.first_output + column.to(I64)
    write_row = epilogue.build_writer(
        context.arguments, operands, [first_output + i for i in range(OUTPUTS_PER_THREAD)]
    )

    def stage_rows(row_tiles: range) -> None:
        for panel, accumulator in enumerate(accumulators):
            for index, row_tile in enumerate(row_tiles):
                registers = accumulator.get_registers(row_tile)
                for odd in range(2):
                    target = lane_start + ((index * ROW_TILE + odd) * pitch + panel * PANEL)
                    target.write([registers[odd].value, registers[odd + 2].value])

    def write_rows(first_row: Value) -> None:
        group.synchronize()
        row_count = minimum(group.row_count - first_row, group.staged_row_count)
        row_count = select(first_output < operands.n, row_count, 0)
        for row in loop(group.thread // threads_per_row, row_count, group.thread_count // threads_per_row):
            start = staging + row * pitch + column
            splits = [
                (start + split * group.staged_row_count * pitch).read(4 * OUTPUTS_PER_THREAD)
                for split in range(group.split_count)
            ]
            by_output = (
                [word.view(staging.element_type) for word in words] for words in zip(*splits, strict=True)
            )
            write_row(
                group.first_row + (first_row + row).to(I64),
                [sum(addends[1:], addends[0]) for addends in by_output],
            )

    row_tiles, batch_size = accumulators[0].row_tiles, group.staged_row_count // ROW_TILE
    if len(row_tiles) <= batch_size:
        stage_rows(row_tiles)
        write_rows(ptx.constant_int32(0))
        return
    # Registers cannot be indexed, so a run-time loop branches to each batch and traces the epilogue once.
    for first_row in loop(ptx.constant_int32(0), group.row_count, group.staged_row_count):
        with if_then(first_row > 0):
            group.synchronize()
        for first_tile in row_tiles[::batch_size]:
            with if_then(first_row.equals(first_tile * ROW_TILE)):
                stage_rows(row_tiles[first_tile : first_tile + batch_size])
        write_rows(first_row)
