"""Default schedules and the tuner's search space on a GPU."""

from dataclasses import dataclass
from typing import Any

from workbench.ops.matmul.problems import MatmulProblem
from workbench_kernels.cuda.gemm import schedules
from workbench_kernels.cuda.gemm.schedules import MicrokernelTraits, Schedule
from workbench_kernels.cuda.launcher import DeviceProperties


@dataclass(frozen=True)
class CudaProblem(MatmulProblem[Schedule]):
    schedule_type = Schedule
    omissible_settings = Schedule._field_defaults
    chunk_count: int
    costs: MicrokernelTraits
    gpu: DeviceProperties

    @property
    def hardware_key(self) -> str:
        return f"sm_{self.gpu.architecture} x{self.gpu.sm_count}"

    def get_default_schedule(self) -> Schedule:
        return schedules.choose_default_schedule(self.m, self.n, self.chunk_count, self.costs, self.gpu)

    def adapt_schedule(self, schedule: Schedule, tuned_m: int, tuned_n: int) -> Schedule:
        """Fall back to the default if smaller groups than were tuned need too much shared memory."""
        return self.get_default_schedule() if self.get_unsupported_reason(schedule) else schedule

    def get_search_space(self) -> dict[str, list[Any]]:
        return {
            "warp_outputs": [16, 32, 64],
            "warp_rows": [8, 16, 32, 64, 128, 256],
            "warps_across": [1, 2, 4, 8],
            "warps_down": [1, 2, 4],
            "splits": [1, 2, 4, 8, 16] if self.m <= 128 else [1, 2],
            "stages": [1, 2, 3, 4, 5, 6, 8],
            "wgmma": [False, True],
            "gemv": [False, True] if self.m <= 32 else [False],
        }

    def is_worth_searching(self, schedule: Schedule, default: Schedule) -> bool:
        return schedule.tile_rows <= max(2 * self.m, default.tile_rows)

    def get_unsupported_reason(self, schedule: Schedule) -> str | None:
        return schedules.get_unsupported_reason(schedule, self.costs, self.gpu)
