"""Launching a GEMM, after comparing a `wgmma` kernel with the `mma.sync` one on first use."""

import warnings
from collections.abc import Callable

import torch

from workbench.ops.cuda.problems import CudaProblem
from workbench.ops.cuda.streams import get_current_stream
from workbench.ops.devices import can_read_values
from workbench.ops.matmul.programs import ScheduleSelector
from workbench_kernels import disk_cache
from workbench_kernels.cuda.gemm.program import GemmProgram
from workbench_kernels.cuda.gemm.schedules import Schedule, choose_default_schedule

_PASSED, _FAILED = b"passed", b"failed"
_TOLERANCE = 2.0**-6  # of the largest result; two bfloat16 roundings, and fp8's short accumulator


class GemmLauncher:
    """Runs one problem's program. The outcome of a comparison is kept in the kernel cache."""

    def __init__(
        self, problem: CudaProblem, selector: ScheduleSelector, build: Callable[[Schedule], GemmProgram]
    ) -> None:
        schedule = selector(problem)
        self._program, self._unverified = build(schedule), None
        if schedule.wgmma:
            self._outcome_name = f"{self._program.get_cache_key(problem.hardware_key)}.verified"
            outcome = disk_cache.read_entry(self._outcome_name)
            if outcome != _PASSED:
                self._unverified = None if outcome == _FAILED else self._program
                sizes = problem.m, problem.n, problem.chunk_count
                self._program = build(
                    choose_default_schedule(*sizes, problem.costs, problem.gpu, allows_wgmma=False)
                )

    def run(self, inputs: torch.Tensor, result: torch.Tensor, arguments: bytes) -> None:
        self._program.run(get_current_stream(result), inputs.data_ptr(), result.data_ptr(), arguments)
        if self._unverified is not None and can_read_values(result):
            self._verify(self._unverified, inputs, result, arguments)

    def _verify(
        self, candidate: GemmProgram, inputs: torch.Tensor, result: torch.Tensor, arguments: bytes
    ) -> None:
        """Compare with `result`, and replace it if they agree, so that the first call equals later ones."""
        low, high = (bound.item() for bound in result.aminmax())
        if not 0 < high - low < float("inf"):  # a constant or non-finite result would prove nothing
            return
        candidate_result = torch.zeros_like(result)
        candidate.run(get_current_stream(result), inputs.data_ptr(), candidate_result.data_ptr(), arguments)
        if result.is_floating_point():
            results_match = bool((candidate_result - result).abs_().max() <= _TOLERANCE * max(high, -low))
        else:
            results_match = torch.equal(candidate_result, result)
        disk_cache.write_entry(self._outcome_name, _PASSED if results_match else _FAILED)
        self._unverified = None
        if results_match:
            self._program = candidate
            result.copy_(candidate_result)
            return
        warnings.warn(
            "A wgmma kernel disagreed with the mma.sync kernel on this GPU, so the slower mma.sync kernel is "
            "used. Please report this with the output of `workbench doctor`.",
            RuntimeWarning,
            stacklevel=1,
        )
