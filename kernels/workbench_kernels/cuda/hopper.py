"""Inline PTX that sm_90 introduced: dependent launch, mbarriers, TMA copies and `wgmma`."""

from collections.abc import Sequence

from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.cuda.ptx import MMA_TYPES, WARP_SIZE, constant_int32, emit, format_registers
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.values import I32, I64, Value

WARPGROUP = 4 * WARP_SIZE
SWIZZLE_BYTES = 128  # of a row; the pattern repeats every eight rows


def has_dependent_launch(architecture: int) -> bool:
    return architecture >= 90


def has_wgmma(architecture: int) -> bool:
    return architecture == 90


# Programmatic dependent launch


def allow_next_kernel() -> None:
    """Let a dependent kernel start once every thread block of this one has called this."""
    emit("griddepcontrol.launch_dependents;", [], [])


def wait_for_previous_kernel() -> None:
    emit("griddepcontrol.wait;", [], [])


def prefetch_to_l2(start: DevicePointer, byte_count: Value) -> None:
    """Start loading a multiple of 16 bytes. L2 is coherent, so an earlier kernel may still write them."""
    emit("cp.async.bulk.prefetch.L2.global [$0], $1;", [], [start.address, byte_count])


# An mbarrier is eight bytes of shared memory. A phase ends when all its arrivals and bytes are counted.


def initialize_mbarrier(mbarrier: DevicePointer, arrival_count: int) -> None:
    emit(f"mbarrier.init.shared.b64 [$0], {arrival_count};", [], [mbarrier.address])


def fence_async_proxy() -> None:
    """Order this thread's earlier accesses to shared memory before TMA's later ones."""
    emit("fence.proxy.async.shared::cta;", [], [])


def arrive_at_mbarrier(mbarrier: DevicePointer, expected_bytes: int = 0) -> None:
    modifier, byte_operand = (".expect_tx", f", {expected_bytes}") if expected_bytes else ("", "")
    emit(f"mbarrier.arrive{modifier}.shared.b64 _, [$0]{byte_operand};", [], [mbarrier.address])


def wait_for_mbarrier(mbarrier: DevicePointer, parity: Value) -> None:
    """Wait until the phase of this parity has ended. The phase before the first has parity 1."""
    text = "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [$1], $2; selp.b32 $0, 1, 0, done; }"
    for _ in loop(constant_int32(0), 1, next_index=lambda: emit(text, [I32], [mbarrier.address, parity])[0]):
        pass


def prefetch_tensor_map(tensor_map: Value) -> None:
    emit("prefetch.tensormap [$0];", [], [tensor_map])


def copy_tensor_box(
    target: DevicePointer, tensor_map: Value, coordinates: Sequence[Value], mbarrier: DevicePointer
) -> None:
    """Start a TMA copy of the box at `coordinates`, whose bytes count towards the mbarrier's phase."""
    opcode = f"cp.async.bulk.tensor.{len(coordinates)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    text = f"{opcode} [$0], [$1, {format_registers(3, len(coordinates))}], [$2];"
    emit(text, [], [target.address, tensor_map, mbarrier.address, *coordinates])


# Warpgroups


def set_register_limit(register_count: int, is_increase: bool) -> None:
    emit(f"setmaxnreg.{'inc' if is_increase else 'dec'}.sync.aligned.u32 {register_count};", [], [])


def build_matrix_descriptor(tile: DevicePointer) -> Value:
    """Describe K-major rows with the 128-byte swizzle. The descriptor counts in units of 16 bytes.

    Bits 0 to 13 hold the address, 32 to 45 the stride between groups of eight rows, and 62 the swizzle.
    """
    return (tile.address >> 4).to(I64, unsigned=True) | (1 << 16 | 8 * SWIZZLE_BYTES // 16 << 32 | 1 << 62)


def start_wgmma(
    a_type: str, b_type: str, a: Sequence[Value], b: Value, accumulators: Sequence[Variable], overwrites: bool
) -> None:
    """Start `accumulators += a @ b.T` for 64 rows of a. Each warp holds 16, as for `ptx.issue_mma`.

    `b` is a matrix descriptor. Four accumulators cover eight of its rows.
    """
    count, (depth, accumulator_type) = len(accumulators), MMA_TYPES[a_type]
    opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.{accumulator_type}.{a_type}.{b_type}"
    opcode += ".and.popc" * (a_type == "b1")
    # Floats take the signs of a and b, and 16-bit ones whether b is transposed.
    immediates = f"{int(not overwrites)}" + {"bf16": ", 1, 1, 0", "e4m3": ", 1, 1"}.get(a_type, "")
    text = f"{opcode} {format_registers(0, count)}, {format_registers(count, 4)}, ${count + 4}, {immediates};"
    _update_accumulators(f"wgmma.fence.sync.aligned; {text}", accumulators, [*a, b], overwrites)


def wait_for_wgmma(accumulators: Sequence[Variable]) -> None:
    _update_accumulators(
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;", accumulators, []
    )


def _update_accumulators(
    text: str, accumulators: Sequence[Variable], operands: Sequence[Value], overwrites: bool = False
) -> None:
    """Tie the accumulators to the instruction, so that the optimizer moves no read of one across it."""
    values = [accumulator.value for accumulator in accumulators]
    results = emit(
        text, [value.element_type for value in values], operands, tied=[] if overwrites else values
    )
    for accumulator, result in zip(accumulators, results, strict=True):
        accumulator.value = result
