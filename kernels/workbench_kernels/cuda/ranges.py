"""Per-block range reductions.

Every reduction is encoded as an unsigned maximum with identity zero, so all share one atomic instruction and
one initialization: in shared memory within a tile, and in global memory for blocks larger than a tile.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from workbench_kernels.codecs.rounding import SIGN_MASK
from workbench_kernels.codecs.statistics import REDUCTIONS, compute_range
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.memory import DevicePointer, SharedMemory
from workbench_kernels.cuda.tiling import (
    MAX_BLOCKS_PER_TILE,
    BlockGrid,
    LaunchPlan,
    Layout,
    Tile,
    TileBlocks,
    TileGrid,
)
from workbench_kernels.lanes.argument_structs import Address, pack_structs
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop, select_lazily
from workbench_kernels.lanes.values import F32, I32, I64, ElementType, Value, call_intrinsic, select

REDUCTION_BYTES = 16  # per block, in global memory


class Statistic:
    """The reductions from which a scale rule derives a block's range."""

    def __init__(self, name: str) -> None:
        self._name = "peak" if name == "mean" else name  # ordered_reductions.py computes the mean
        self._reductions = REDUCTIONS[self._name]
        self.element_types: list[ElementType] = [I32] * (len(self._reductions) + (name == "extremes"))
        if name == "signed_peak":
            self.element_types = [I64]

    def reduce_values(self, values: Sequence[Value], positions: Sequence[Value]) -> list[Value]:
        """Reduce values of one block, given in ascending order of position."""
        if self._name in ("peak", "signed_peak"):
            amax = reduce(ptx.maximum_or_nan, map(abs, values))
            if self._name == "peak":
                return [amax.view(I32)]
            first_rank = _find_last_rank(amax, values[::-1], [~position for position in positions[::-1]])
            return [amax.view(I32).to(I64) << 32 | first_rank.to(I64, unsigned=True)]
        low, high = reduce(ptx.minimum_or_nan, values), reduce(ptx.maximum_or_nan, values)
        terms = [
            reduction.combine(reduction.term(low), reduction.term(high)) ^ reduction.identity
            for reduction in self._reductions
        ]
        if self._name == "extremes":  # among zeros of both signs, gguf-py's minimum is the last
            terms.append(
                select_lazily(
                    low.equals(0.0),
                    lambda: _find_last_rank(low, values, positions),
                    lambda: ptx.constant_int32(0),
                )
            )
        return terms

    def get_range(self, reductions: Sequence[Value]) -> tuple[Value, Value]:
        if self._name == "signed_peak":
            amax = (reductions[0] >> 32).to(I32)
            return -amax.view(F32), (amax | reductions[0].to(I32) << 31).view(F32)
        low, high = compute_range(
            self._name,
            [
                reduced ^ reduction.identity
                for reduction, reduced in zip(self._reductions, reductions, strict=False)
            ],
        )
        if self._name == "extremes":
            low = select(low.view(I32).equals(SIGN_MASK), (reductions[-1] << 31).view(F32), low)
        return low, high

    def get_global_pointers(self, reductions: DevicePointer, block: Value) -> list[DevicePointer]:
        """Return the pointers to a block's reductions in global memory."""
        return [
            (reductions + block * REDUCTION_BYTES).view(element_type) + index
            for index, element_type in enumerate(self.element_types)
        ]


def _find_last_rank(magnitude: Value, values: Sequence[Value], ranks: Sequence[Value]) -> Value:
    """Return `rank << 1
    sign bit` of the last value that has this magnitude.
    """
    result = ptx.constant_int32(0)
    for value, rank in zip(values, ranks, strict=True):
        result = select(abs(value).equals(magnitude), rank << 1 | value.view(I32).unsigned_shift(31), result)
    return result


def _compute_maxima(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
    return [call_intrinsic("umax", *pair) for pair in zip(a, b, strict=True)]


class BlockReductions:
    """The reductions of a tile's blocks in shared memory, over the values within the tile."""

    def __init__(self, shared: SharedMemory, statistic: str) -> None:
        self.statistic = Statistic(statistic)
        self._tables = [
            shared.allocate(element_type, MAX_BLOCKS_PER_TILE)
            for element_type in self.statistic.element_types
        ]

    def __getitem__(self, slot: Value) -> list[Value]:
        return [table[slot] for table in self._tables]

    def reduce(self, blocks: TileBlocks, values: Sequence[Sequence[Value]]) -> None:
        """Reduce the `values` of each thread's runs. All threads must call this."""
        for slot in blocks.iterate_slots():
            for table in self._tables:
                table[slot] = 0
        ptx.synchronize_threads()
        (self._add_values if blocks.tile.layout.straddles else self._add_runs)(blocks, values)
        ptx.synchronize_threads()

    def _add_runs(self, blocks: TileBlocks, values: Sequence[Sequence[Value]]) -> None:
        runs, lane_count, distance = blocks.tile.runs, blocks.grid.lanes, Variable(ptx.constant_int32(1))
        reductions = [
            [Variable(term) for term in self.statistic.reduce_values(run_values, run.positions)]
            for run, run_values in zip(runs, values, strict=True)
        ]
        for step in loop(distance.value, lane_count, next_index=lambda: distance.value):
            for reduced in (reduced for run_reductions in reductions for reduced in run_reductions):
                reduced.value = call_intrinsic("umax", reduced.value, ptx.shuffle_xor(reduced.value, step))
            distance.value = step * 2
        with if_then((ptx.get_thread_index() & lane_count - 1).equals(0)):
            for run, run_reductions in zip(runs, reductions, strict=True):
                self._add(blocks.get_slots(run)[0], [reduced.value for reduced in run_reductions])

    def _add_values(self, blocks: TileBlocks, values: Sequence[Sequence[Value]]) -> None:
        runs = blocks.tile.runs
        terms = [
            [
                self.statistic.reduce_values([value], [position])
                for value, position in zip(run_values, run.positions, strict=True)
            ]
            for run, run_values in zip(runs, values, strict=True)
        ]
        for is_stacked in if_else(blocks.grid.is_stacked.not_equals(0)):
            merged = (
                [[reduce(_compute_maxima, column) for column in zip(*terms, strict=True)]]
                if is_stacked
                else terms
            )
            for run, run_reductions in zip(runs, merged, strict=False):
                for slot, value_reductions in zip(blocks.get_slots(run), run_reductions, strict=True):
                    self._add(slot, value_reductions)

    def _add(self, slot: Value, terms: Sequence[Value]) -> None:
        for table, term in zip(self._tables, terms, strict=True):
            table.atomic_max(slot, term)


class _Arrays(NamedTuple):
    values: Address
    totals: Address


def reduce_blocks(
    stream: CudaStream, plan: LaunchPlan, values: int, dtype: str, statistic: str, reductions: int
) -> None:
    """Reduce each block into `reductions`, which holds REDUCTION_BYTES zeroed bytes per block.

    The first word of a "peak" reduction is the float32 amax.
    """
    kernel = Kernel(_reduce_blocks, (plan.layout, dtype, statistic), plan.layout.get_launch_bounds(dtype))
    launch(
        stream,
        kernel,
        plan.tile_count,
        plan.thread_count,
        pack_structs(_Arrays(values, reductions)) + plan.packed,
    )


def _reduce_blocks(context: KernelContext, layout: Layout, dtype: str, statistic: str) -> None:
    arrays, tile = context.arguments.read(_Arrays), Tile(context.arguments.read(TileGrid), layout)
    values = [DenseTensor(arrays.values, dtype).load(run) for run in tile.runs]
    blocks = TileBlocks(tile, context.arguments.read(BlockGrid))
    reductions = BlockReductions(context.shared, statistic)
    reductions.reduce(blocks, values)
    for block in blocks.iterate_blocks():
        pointers = reductions.statistic.get_global_pointers(arrays.totals, block.global_index)
        for pointer, reduced in zip(pointers, reductions[block.slot], strict=True):
            pointer.atomic_max(0, reduced)
