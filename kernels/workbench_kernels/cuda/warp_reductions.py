"""Tensor-wide sums: each warp writes one float32 row, and the caller sums the rows in float64."""

from collections.abc import Sequence

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.cuda.tiling import LaunchPlan
from workbench_kernels.lanes.control import if_then
from workbench_kernels.lanes.values import F32, I32, I64, Value


def count_warps(plan: LaunchPlan) -> int:
    return plan.tile_count * plan.thread_count // ptx.WARP_SIZE


def reduce_warp_sum(value: Value) -> Value:
    for distance in (1, 2, 4, 8, 16):
        value += ptx.shuffle_xor(value, distance)
    return value


def reduce_warp_amax(magnitude: Value) -> Value:
    return ptx.reduce_warp("max", magnitude.view(I32)).view(F32)


def write_row(rows: DevicePointer, fields: Sequence[Value]) -> None:
    """Write this warp's row, whose size must be a multiple of 16 bytes."""
    first_warp = ptx.get_block_index().to(I64) * (ptx.get_thread_count() // ptx.WARP_SIZE).to(I64)
    warp = first_warp + (ptx.get_thread_index() // ptx.WARP_SIZE).to(I64)
    with if_then((ptx.get_thread_index() % ptx.WARP_SIZE).equals(0)):
        (rows.view(F32) + warp * len(fields)).write(fields)
