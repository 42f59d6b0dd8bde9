"""Any valid schedule gives the correct result on any shape, and makes no out-of-bounds access."""

import math
import sys

import torch

from tests.helpers import run_python
from tests.kernels.test_bounds import allocate_guarded
from tests.ops.matmul.checks import MATMUL_CASES, check_ragged_shapes, check_single_rows
from workbench.ops import memory
from workbench.ops.cpu import backend, linear_plans  # noqa: F401 (the backend's allocations are guarded)
from workbench.ops.matmul import bitserial, integer, linear  # noqa: F401 (and so are theirs)
from workbench_kernels.cpu import launcher

TILES = [(3, 2, 3, True), (2, 3, 2, False), (5, 1, 1, True), (1, 2, 4, False)]


def run_with_guard_pages():
    """Run with a guard page next to every array, and a canary after the workspace."""
    unguarded, launch, at_end = memory.empty, launcher.LaunchPlan.run, True

    def empty(shape, dtype, like=None):
        return (
            torch.from_numpy(allocate_guarded(math.prod(shape) * dtype.itemsize, at_end))
            .view(dtype)
            .view(shape)
        )

    def to_operand(array):
        tensor = torch.as_tensor(array)
        return empty(tensor.shape, tensor.dtype).copy_(tensor)

    def launch_with_canary(self, jobs):
        workspace, used_bytes = launcher._workspace, self.workspace_bytes + 64
        workspace.grow(used_bytes + 4096)
        workspace.memory[:] = 0xFF  # a NaN, which exposes any read before a write
        status = launch(self, jobs)
        assert (workspace.memory[used_bytes:] == 0xFF).all()
        return status

    for name, module in list(sys.modules.items()):
        if name.startswith("workbench.") and vars(module).get("empty") is unguarded:
            module.empty = empty
    launcher.LaunchPlan.run = launch_with_canary
    linear_plans.LARGE_BYTES = 0  # so that small results come from `empty` too
    for index, case_name in enumerate(MATMUL_CASES):
        for tile in (TILES[index % 4], TILES[(index + 1) % 4]):
            for at_end, shape_count in ((True, 30), (False, 5)):  # noqa: B007 (`empty` reads it)
                check_ragged_shapes(case_name, tile, shape_count, to_operand)
    for at_end in (True, False):  # noqa: B007
        check_single_rows(to_operand)
    return "in bounds"


def test_random_schedules_stay_in_bounds_on_ragged_shapes():
    program = "from tests.ops.matmul.test_schedules import run_with_guard_pages as run; print(run())"
    assert run_python(program) == "in bounds"
