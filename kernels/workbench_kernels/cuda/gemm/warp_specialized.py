"""Hopper's mainloop: one thread issues TMA copies into a ring of stages, and warpgroups run `wgmma`.

Thread blocks are persistent, so the next tile's copies overlap the epilogue. A stage holds the inputs as
[split][term][128-byte column][row][bytes], swizzled by TMA, and then the weights.
"""

import itertools
from collections.abc import Sequence
from functools import partial

from workbench_kernels.cuda import hopper, ptx
from workbench_kernels.cuda.compiler import KernelContext
from workbench_kernels.cuda.gemm.interfaces import Accumulator, Epilogue, Microkernel, Operands, OperandTypes
from workbench_kernels.cuda.gemm.schedules import (
    PANEL,
    ROW_TILE,
    STAGING_PADDING,
    STEP_BYTES,
    WARPGROUP_OUTPUTS,
    MicrokernelTraits,
    Schedule,
)
from workbench_kernels.cuda.gemm.tiles import (
    StagedChunk,
    ThreadGroup,
    Tile,
    create_accumulators,
    write_accumulators,
)
from workbench_kernels.cuda.hopper import SWIZZLE_BYTES, WARPGROUP
from workbench_kernels.cuda.launcher import TensorMap
from workbench_kernels.cuda.memory import DevicePointer, SharedMemory
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.values import I8, I32, I64, Value, minimum, select

_MAX_BOX_BYTES = 256 * 8  # of a box's innermost axis, in TMA's widest elements
_PRODUCER_REGISTERS = 24


def describe_tensor_maps(
    operands: Operands, traits: MicrokernelTraits, schedule: Schedule, plane_counts: tuple[int, int]
) -> tuple[TensorMap, TensorMap]:
    """Describe inputs as [plane][row][byte], and weights as [plane][chunk][panel][segment][element]."""
    inputs = TensorMap(
        element_bytes=1,
        sizes=(operands.input_bytes, operands.m, plane_counts[0]),
        byte_strides=(operands.row_stride, operands.term_stride),
        box=(SWIZZLE_BYTES, schedule.tile_rows, 1),
        is_swizzled=True,
    )
    segment_bytes = next(size for size in range(_MAX_BOX_BYTES, 0, -16) if traits.panel_bytes % size == 0)
    panel_chunk = segment_bytes // 8, traits.panel_bytes // segment_bytes
    weights = TensorMap(
        element_bytes=8,
        sizes=(*panel_chunk, -(-operands.n // PANEL), operands.chunk_count, plane_counts[1]),
        byte_strides=(segment_bytes, operands.panel_stride, traits.panel_bytes, operands.weight_plane_stride),
        box=(*panel_chunk, schedule.tile_outputs // PANEL, schedule.splits, 1),
        is_swizzled=False,
    )
    return inputs, weights


class _Ring:
    """The stages, their mbarriers, and the calling thread's position among them."""

    def __init__(self, shared: SharedMemory, traits: MicrokernelTraits, schedule: Schedule) -> None:
        self._stage_count, self._stage_bytes = schedule.stages, traits.stage_bytes(schedule)
        self._stages = shared.allocate(I8, schedule.stages * self._stage_bytes)
        self._mbarriers = shared.allocate(I64, 2 * schedule.stages)
        self._index, self._parity = Variable(ptx.constant_int32(0)), Variable(ptx.constant_int32(0))
        with if_then(ptx.get_thread_index().equals(0)):
            for index in range(schedule.stages):
                hopper.initialize_mbarrier(self._mbarriers + 2 * index, 1)
                hopper.initialize_mbarrier(
                    self._mbarriers + (2 * index + 1), schedule.threads // ptx.WARP_SIZE
                )
            hopper.fence_async_proxy()

    @property
    def stage(self) -> DevicePointer:
        return self._stages + self._index.value * self._stage_bytes

    @property
    def full_mbarrier(self) -> DevicePointer:
        return self._mbarriers + self._index.value * 2

    def wait_until_empty(self) -> None:
        hopper.wait_for_mbarrier(self.full_mbarrier + 1, self._parity.value ^ 1)

    def wait_until_full(self) -> None:
        hopper.wait_for_mbarrier(self.full_mbarrier, self._parity.value)

    def release_stage(self) -> None:
        hopper.fence_async_proxy()  # a load still in flight could otherwise see TMA's next write
        ptx.synchronize_warp()
        with if_then((ptx.get_thread_index() % ptx.WARP_SIZE).equals(0)):
            hopper.arrive_at_mbarrier(self.full_mbarrier + 1)

    def advance(self) -> None:
        wraps = self._index.value.equals(self._stage_count - 1)
        self._parity.value ^= wraps.to(I32, unsigned=True)
        self._index.value = select(wraps, 0, self._index.value + 1)


def warp_specialized_gemm(
    context: KernelContext, microkernel: Microkernel, epilogue: Epilogue, schedule: Schedule
) -> None:
    traits = microkernel.traits
    ring = _Ring(context.shared, traits, schedule)  # first, since the stages need the strictest alignment
    input_map, weight_map = context.arguments.read_tensor_map(), context.arguments.read_tensor_map()
    operands = context.arguments.read(Operands)
    microkernel_arguments = microkernel.read_arguments(context.arguments)
    staging = context.shared.allocate(I8, schedule.staging_bytes).view(microkernel.accumulator_type)
    warp = ptx.get_warp_index()
    is_producer_thread = ptx.get_thread_index().equals(schedule.threads)
    with if_then(is_producer_thread):
        hopper.prefetch_tensor_map(input_map)
        hopper.prefetch_tensor_map(weight_map)
    ptx.synchronize_threads()
    context.wait_for_previous_kernel()

    def copy_stage(tile: Tile, first_chunk: Value, input_plane: Value, weight_plane: Value) -> None:
        ring.wait_until_empty()
        stage, mbarrier, zero = ring.stage, ring.full_mbarrier, ptx.constant_int32(0)
        hopper.arrive_at_mbarrier(mbarrier, traits.input_bytes(schedule) + traits.weight_bytes(schedule))
        coordinates = [zero, zero, (tile.first_output // PANEL).to(I32), first_chunk, weight_plane]
        hopper.copy_tensor_box(stage + traits.input_bytes(schedule), weight_map, coordinates, mbarrier)
        boxes = itertools.product(
            range(schedule.splits), range(traits.terms), range(0, traits.row_bytes, SWIZZLE_BYTES)
        )
        for index, (split, term, offset) in enumerate(boxes):
            column = (first_chunk + split) * traits.row_bytes + offset
            target = stage + index * schedule.tile_rows * SWIZZLE_BYTES
            hopper.copy_tensor_box(
                target, input_map, [column, tile.first_row.to(I32), input_plane + term], mbarrier
            )

    for is_producer in if_else(warp >= schedule.threads // ptx.WARP_SIZE):
        if schedule.threads > WARPGROUP:
            hopper.set_register_limit(
                _PRODUCER_REGISTERS if is_producer else schedule.register_limit, is_increase=not is_producer
            )
        tile_count = operands.tiles_down * operands.tiles_across
        with if_then(is_producer_thread | (not is_producer)):
            for index in loop(ptx.get_block_index(), tile_count, operands.thread_block_count):
                tile = Tile(operands, schedule, index, warp)
                accumulators = [] if is_producer else create_accumulators(microkernel, schedule)
                for planes in microkernel.iterate_planes(microkernel_arguments, accumulators):
                    for first_chunk in loop(ptx.constant_int32(0), operands.chunk_count, schedule.splits):
                        if is_producer:
                            copy_stage(tile, first_chunk, *planes)
                        else:
                            ring.wait_until_full()
                            chunk = _Chunk(first_chunk, tile, ring.stage, traits, schedule)
                            microkernel.multiply(microkernel_arguments, chunk, accumulators)
                            ring.release_stage()
                        ring.advance()
                if not is_producer:
                    group, group_staging = _get_thread_group(tile, schedule, warp, staging)
                    group.synchronize()  # the previous tile has left `staging`
                    write_accumulators(context, epilogue, operands, accumulators, group, group_staging)


def _get_thread_group(
    tile: Tile, schedule: Schedule, warp: Value, staging: DevicePointer
) -> tuple[ThreadGroup, DevicePointer]:
    """Return the warpgroups that split K for the caller's results, and their part of `staging`."""
    index = warp // 4 % (schedule.threads // schedule.splits // WARPGROUP)
    thread_count, warp_output = WARPGROUP * schedule.splits, warp % 4 * PANEL
    group = ThreadGroup(
        thread=tile.split * WARPGROUP + ptx.get_thread_index() % WARPGROUP,
        thread_count=thread_count,
        synchronize=partial(ptx.wait_for_threads, index + 1, thread_count),
        first_row=tile.first_row + tile.warp_row.to(I64),
        row_count=minimum(tile.row_count - tile.warp_row, schedule.warp_rows),
        first_output=tile.first_output + (tile.warp_output - warp_output).to(I64),
        output_count=WARPGROUP_OUTPUTS,
        warp_row=ptx.constant_int32(0),
        warp_output=warp_output,
        split=tile.split,
        split_count=schedule.splits,
        staged_row_count=schedule.staged_rows,
    )
    group_size = schedule.splits * schedule.staged_rows * (WARPGROUP_OUTPUTS + STAGING_PADDING)
    return group, staging + index * group_size


class _Chunk(StagedChunk):
    def __init__(
        self,
        first_chunk: Value,
        tile: Tile,
        stage: DevicePointer,
        traits: MicrokernelTraits,
        schedule: Schedule,
    ) -> None:
        super().__init__(first_chunk, tile, stage, traits, schedule)
        split_start = stage + tile.split * (traits.terms * schedule.tile_rows * traits.row_bytes)
        self._descriptor = hopper.build_matrix_descriptor(split_start + tile.warp_row * SWIZZLE_BYTES)
        self._pending: list[Accumulator] = []

    def multiply(
        self,
        types: OperandTypes,
        weights: Sequence[Value],
        term: int,
        step: int,
        accumulator: Accumulator,
        overwrites: bool = False,
    ) -> None:
        box, column = divmod(term * self.traits.row_bytes + step * STEP_BYTES, SWIZZLE_BYTES)
        row = box * self.schedule.tile_rows + accumulator.row_tiles[0] * ROW_TILE
        descriptor = self._descriptor + (row * SWIZZLE_BYTES + column) // 16
        hopper.start_wgmma(*types, weights, descriptor, accumulator.registers, overwrites)
        if accumulator not in self._pending:
            self._pending.append(accumulator)

    def wait(self) -> None:
        hopper.wait_for_wgmma(
            [register for accumulator in self._pending for register in accumulator.registers]
        )
        self._pending = []
