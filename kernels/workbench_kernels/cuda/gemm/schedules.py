"""GEMM schedules: the partition among thread blocks and warps, its constraints and its default."""

from collections.abc import Iterator
from typing import NamedTuple

from workbench_kernels.cuda.compiler import MAX_THREADS
from workbench_kernels.cuda.hopper import WARPGROUP, has_wgmma
from workbench_kernels.cuda.launcher import DeviceProperties
from workbench_kernels.cuda.ptx import WARP_SIZE

PANEL, ROW_TILE = 16, 8  # the outputs and the rows of one tensor-core instruction
STEP_BYTES = 32  # the K of one instruction, in bytes
WARPGROUP_OUTPUTS = 4 * PANEL
STAGING_PADDING = 4  # words after each row of accumulators in shared memory, against bank conflicts
MAX_PARTIAL_ROWS = 128  # rows whose unscaled partial sums a warp holds at a time
MAX_TILE_ROWS = 256  # the limit of `wgmma` and of a TMA box

_RESERVED_BYTES = 3328  # of shared memory, for a code book, the mbarriers and alignment
_MAX_SHORT_CHUNK_COUNT = 8
_MAX_ACCUMULATORS, _REGISTERS_PER_SM = 128, 1 << 16
_ADDRESS_REGISTERS = 24


class Schedule(NamedTuple):
    """Sizes other than `stages` are powers of two. `wgmma` or `gemv` replaces the multistage mainloop."""

    warp_outputs: int
    warp_rows: int
    warps_across: int
    warps_down: int
    splits: int  # slice-K: warps that share an output tile and interleave its chunks
    stages: int  # chunks that are loaded ahead, to shared memory or, for `gemv`, to registers
    wgmma: bool = False
    gemv: bool = False

    @property
    def tile_outputs(self) -> int:
        return self.warp_outputs * self.warps_across

    @property
    def tile_rows(self) -> int:
        return self.warp_rows * self.warps_down

    @property
    def threads(self) -> int:
        """The threads that multiply. With `wgmma`, one more warpgroup copies."""
        return WARP_SIZE * self.warps_across * self.warps_down * self.splits

    @property
    def register_limit(self) -> int:
        """Per multiplying thread, with `wgmma`."""
        return 240 if self.threads <= 2 * WARPGROUP else 112

    @property
    def staged_rows(self) -> int:
        """The rows that a warpgroup passes to the epilogue at a time."""
        return min(self.warp_rows, 32)

    @property
    def staging_bytes(self) -> int:
        if self.wgmma:
            return 4 * self.threads // WARPGROUP * self.staged_rows * (WARPGROUP_OUTPUTS + STAGING_PADDING)
        return 4 * self.splits * self.tile_rows * (self.tile_outputs + STAGING_PADDING)


class MicrokernelTraits(NamedTuple):
    """A microkernel's sizes and register use. A chunk is the slice of K that a warp takes at a time."""

    steps: int  # in a chunk
    span: int  # steps that share their qparams
    terms: int  # arrays that the input is the sum of
    code_bytes: int  # of one panel's chunk
    qparam_count: int = 0  # arrays in one panel's chunk
    qparam_bytes: int = 0  # of one output's entry
    weight_terms: int = 1
    partial_count: int = 0  # temporary registers for each result of a span

    @property
    def row_bytes(self) -> int:
        return self.steps * STEP_BYTES

    @property
    def panel_bytes(self) -> int:
        return self.code_bytes + self.qparam_count * PANEL * self.qparam_bytes

    @property
    def registers_per_result(self) -> int:
        """With `mma.sync`: the accumulator, the partial sums and a share of the decoder's temporaries."""
        if not self.partial_count:
            return 1
        is_simple_decoder = (
            self.code_bytes <= 1024 and self.partial_count == self.weight_terms == self.terms == 1
        )
        return 2 if is_simple_decoder else 8 if self.terms == 3 else 4

    def input_bytes(self, schedule: Schedule) -> int:
        """Return the input bytes per stage."""
        return schedule.splits * self.terms * schedule.tile_rows * self.row_bytes

    def weight_bytes(self, schedule: Schedule) -> int:
        return schedule.splits * schedule.tile_outputs // PANEL * self.panel_bytes

    def stage_bytes(self, schedule: Schedule) -> int:
        size = self.input_bytes(schedule) + self.weight_bytes(schedule)
        return size + -size % (1024 if schedule.wgmma else 128)

    def shared_bytes(self, schedule: Schedule) -> int:
        pipeline_bytes = 0 if schedule.gemv else schedule.stages * self.stage_bytes(schedule)
        if schedule.wgmma:
            return pipeline_bytes + schedule.staging_bytes
        return max(pipeline_bytes, schedule.staging_bytes)


def get_unsupported_reason(
    schedule: Schedule, traits: MicrokernelTraits, gpu: DeviceProperties
) -> str | None:
    """Return why `schedule` cannot run, or None. Its sizes must be positive."""
    if any(size & size - 1 for size in schedule[:5]) or schedule.stages < 2 - schedule.gemv:
        return "stages must be at least 2, or 1 with gemv, and the other sizes powers of two"
    if schedule.warp_outputs < PANEL or schedule.warp_rows < ROW_TILE:
        return (
            f"warp_outputs must be at least {PANEL} and warp_rows at least {ROW_TILE}, "
            f"got {schedule.warp_outputs} and {schedule.warp_rows}"
        )
    if schedule.threads > MAX_THREADS or schedule.tile_outputs > 4 * schedule.threads:
        return (
            f"a thread block must have at most {MAX_THREADS} threads and at least one per four outputs, "
            f"got {schedule.threads} threads for {schedule.tile_outputs} outputs"
        )
    if schedule.tile_rows > MAX_TILE_ROWS and schedule.wgmma:
        return f"a tile has at most {MAX_TILE_ROWS} rows, got {schedule.tile_rows}"
    if schedule.wgmma and (schedule.gemv or not has_wgmma(gpu.architecture)):
        return f"wgmma needs sm_90 and gemv=False, got sm_{gpu.architecture} and gemv={schedule.gemv}"
    if schedule.wgmma and (schedule.warp_outputs != PANEL or schedule.warps_across < 4):
        return f"wgmma needs warp_outputs={PANEL} and warps_across of at least 4"
    if not _fits_registers(schedule, traits):
        return "its accumulators do not fit in registers"
    if traits.shared_bytes(schedule) + _RESERVED_BYTES > gpu.shared_bytes:
        return "its stages do not fit in shared memory"
    return None


def _fits_registers(schedule: Schedule, traits: MicrokernelTraits) -> bool:
    if schedule.wgmma:
        # The assembler overlaps two spans of a chunk.
        partial_count = traits.partial_count * min(2, traits.steps // traits.span)
        partials = partial_count * min(schedule.warp_rows, MAX_PARTIAL_ROWS) // 2
        weights = 4 * traits.weight_terms * traits.steps
        return schedule.warp_rows // 2 + partials + weights + _ADDRESS_REGISTERS <= schedule.register_limit
    count = traits.registers_per_result * schedule.warp_outputs * schedule.warp_rows // WARP_SIZE
    if schedule.gemv:
        words = traits.code_bytes // (4 * WARP_SIZE) + traits.qparam_count * traits.qparam_bytes // 2
        count += schedule.stages * schedule.warp_outputs // PANEL * words
    return count <= min(_MAX_ACCUMULATORS, _REGISTERS_PER_SM // schedule.threads // 2)


def choose_default_schedule(
    m: int,
    n: int,
    chunk_count: int,
    traits: MicrokernelTraits,
    gpu: DeviceProperties,
    allows_wgmma: bool = True,
) -> Schedule:
    """Return the first supported schedule that occupies 80% of the SMs, or the one with most tiles."""

    def count_tiles(schedule: Schedule) -> int:
        count = -(-m // schedule.tile_rows) * -(-n // schedule.tile_outputs)
        return min(count, gpu.sm_count * 8 // 10)

    for list_schedules in (_list_gemv_schedules, _list_wgmma_schedules, _list_multistage_schedules):
        schedules = [
            schedule
            for schedule in list_schedules(m, chunk_count, traits)
            if not get_unsupported_reason(schedule, traits, gpu)
        ]
        if schedules and (allows_wgmma or not schedules[0].wgmma):
            break
    return max(schedules, key=count_tiles)


def _round_rows(m: int) -> int:
    return max(ROW_TILE, 1 << (m - 1).bit_length())


def _list_gemv_schedules(m: int, chunk_count: int, traits: MicrokernelTraits) -> Iterator[Schedule]:
    if m <= 2 * ROW_TILE:
        for warp_outputs, stages in ((32, 2), (32, 1), (PANEL, 2), (PANEL, 1)):
            yield Schedule(warp_outputs, _round_rows(m), 1, 1, 8, stages, gemv=True)


def _list_wgmma_schedules(m: int, chunk_count: int, traits: MicrokernelTraits) -> Iterator[Schedule]:
    for warp_rows, warps_across, splits in (
        (256, 8, 1),
        (128, 8, 1),
        (64, 8, 1),
        (64, 4, 2),
        (32, 8, 2),
        (32, 4, 4),
    ):
        if warp_rows <= max(32, _round_rows(m)):
            for stages in (8, 6, 5, 4, 3):
                yield Schedule(PANEL, warp_rows, warps_across, 1, splits, stages, wgmma=True)


def _list_multistage_schedules(m: int, chunk_count: int, traits: MicrokernelTraits) -> Iterator[Schedule]:
    max_warp_outputs, max_warp_rows = {1: (64, 64), 2: (64, 32), 4: (32, 32)}.get(
        traits.registers_per_result, (32, 16)
    )
    # A short K never fills a pipeline, so two smaller thread blocks overlap their loads and stores instead.
    is_short = chunk_count <= _MAX_SHORT_CHUNK_COUNT
    shapes = [
        (max_warp_outputs, max_warp_rows, 4, 2, 1),
        (max_warp_outputs, max_warp_rows, 2, 2, 1),
        (32, min(max_warp_rows, 32), 2, 2, 2),
    ]
    shapes = shapes[is_short:] if m > 32 else []
    small_warp_rows = min(32, max_warp_rows, _round_rows(m))
    shapes += [
        (32, small_warp_rows, 2, 1, 4),
        (32, small_warp_rows, 1, 1, 8),
        (32, small_warp_rows, 1, 1, 4),
        (PANEL, small_warp_rows, 1, 1, 8),
    ]
    shapes += [(PANEL, small_warp_rows, 1, 1, splits) for splits in (4, 2, 1)]
    for shape in shapes:
        for stages in (4, 3, 2)[is_short:]:
            if stages > 2 or shape[-1] == 1:
                yield Schedule(*shape, stages)
