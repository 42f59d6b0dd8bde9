"""Statistics of a whole tensor, in one pass."""

import operator
from functools import reduce
from typing import NamedTuple

from workbench_kernels.codecs.elements import EXPONENT_MASK
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.tiling import LaunchPlan, Layout, Tile, TileGrid
from workbench_kernels.cuda.warp_reductions import reduce_warp_sum, write_row
from workbench_kernels.lanes.argument_structs import Address, pack_structs
from workbench_kernels.lanes.values import F32, I32, clamp, constant, select

# Sums are in multiples of `unit`, a power of two near the warp's amax. The sum of magnitudes is split into an
# exact coarse part and a fine part, so that the mean rounds to the same float32 as on the CPU.
FIELDS = "low", "high", "unit", "coarse_magnitude", "fine_magnitude", "square", "", ""
_COARSE_ROUNDING_BIAS = (
    2.0**12
)  # adding it rounds to multiples of 2^-11, so a warp's 1,024 values sum exactly


class _Arrays(NamedTuple):
    values: Address
    rows: Address


def compute_statistics(stream: CudaStream, plan: LaunchPlan, values: int, dtype: str, rows: int) -> None:
    """Write one row of FIELDS per warp. A NaN propagates to `low` and `high`."""
    launch(
        stream,
        Kernel(_compute_statistics, (plan.layout, dtype)),
        plan.tile_count,
        plan.thread_count,
        pack_structs(_Arrays(values, rows), plan.tile_grid),
    )


def _compute_statistics(context: KernelContext, layout: Layout, dtype: str) -> None:
    arrays, tile = context.arguments.read(_Arrays), Tile(context.arguments.read(TileGrid), layout)
    loaded = [
        (x, run.contains(i))
        for run in tile.runs
        for i, x in enumerate(DenseTensor(arrays.values, dtype).load(run))
    ]
    low, high = (
        reduce(extremum, (x for x, _ in loaded)) for extremum in (ptx.minimum_or_nan, ptx.maximum_or_nan)
    )
    for distance in (1, 2, 4, 8, 16):
        low = ptx.minimum_or_nan(low, ptx.shuffle_xor(low, distance))
        high = ptx.maximum_or_nan(high, ptx.shuffle_xor(high, distance))
    unit = clamp(ptx.maximum_or_nan(abs(low), abs(high)).view(I32) & EXPONENT_MASK, 1 << 23, 253 << 23)
    gain = ((254 << 23) - unit).view(F32)
    magnitudes = [select(is_valid, abs(x) * gain, 0.0) for x, is_valid in loaded]
    coarse = [(magnitude + _COARSE_ROUNDING_BIAS) - _COARSE_ROUNDING_BIAS for magnitude in magnitudes]
    terms = coarse, map(operator.sub, magnitudes, coarse), (magnitude * magnitude for magnitude in magnitudes)
    sums = [reduce_warp_sum(reduce(operator.add, addends)) for addends in terms]
    write_row(arrays.rows, [low, high, unit.view(F32), *sums, *[constant(0.0, F32)] * 2])
