"""Default schedules and the tuner's search space on the CPU."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numba

from workbench.ops.matmul.problems import MatmulProblem
from workbench_kernels.cpu.gemm.blocking import Schedule
from workbench_kernels.cpu.gemm.microkernel import MicrokernelCosts
from workbench_kernels.cpu.gemm.schedules import build_default_schedule, get_max_accumulators
from workbench_kernels.lanes import target
from workbench_kernels.lanes.values import WIDTH


@dataclass(frozen=True)
class CpuProblem(MatmulProblem[Schedule]):
    schedule_type = Schedule
    word_count: int  # 32-bit words of packed weights per output
    costs: MicrokernelCosts

    @property
    def hardware_key(self) -> str:
        _, name, features = target.get_identity()
        return f"{name} {zlib.crc32(features.encode()):08x} x{numba.config.NUMBA_NUM_THREADS}"

    def get_default_schedule(self) -> Schedule:
        thread_count = numba.config.NUMBA_NUM_THREADS
        return build_default_schedule(self.m, self.n, self.word_count, self.costs, thread_count)

    def adapt_schedule(self, schedule: Schedule, tuned_m: int, tuned_n: int) -> Schedule:
        """Scale the work items with the problem, which preserves the load balance between threads."""
        return schedule._replace(
            piece_rows=-(-min(schedule.piece_rows, tuned_m) * self.m // tuned_m),
            piece_panels=-(-min(schedule.piece_panels, tuned_n) * self.n // tuned_n),
        )

    def get_search_space(self) -> dict[str, list[Any]]:
        default, panel_count = self.get_default_schedule(), -(-self.n // WIDTH)
        thread_count = numba.config.NUMBA_NUM_THREADS
        work_item_panels = (-(-panel_count // count) for count in (1, thread_count, 8 * thread_count))
        return {
            "tile_rows": _clamp_values((1, 2, 3, 4, 5, 6, 8, 12), self.m, default.tile_rows),
            "tile_panels": _clamp_values((1, 2, 3, 4), panel_count, default.tile_panels),
            "unroll": sorted({default.unroll, 1, 2, 4}),
            "staged": [False, True],
            "block_words": _clamp_values((16, 32, 64, 128, 256, 1024), self.word_count, default.block_words),
            "piece_rows": _clamp_values((48, 96, 192, 384), self.m, default.piece_rows),
            "piece_panels": _clamp_values(work_item_panels, panel_count, default.piece_panels),
            "rows_outer": [False, True] if self.m > min(48, default.piece_rows) else [default.rows_outer],
            "threads": sorted({default.threads, 1, -(-thread_count // 2), thread_count}),
        }

    def is_worth_searching(self, schedule: Schedule, default: Schedule) -> bool:
        """Allow some register spilling, since a tile that is slightly too large can be the fastest."""
        return schedule.tile_rows * schedule.tile_panels <= 1.5 * get_max_accumulators()


def _clamp_values(values: Iterable[int], limit: int, default: int) -> list[int]:
    """Add `default`, and keep only one of the values from `limit` up, which are all equivalent."""
    return sorted({default, *(min(value, limit) for value in values if min(value, default) < limit)})
