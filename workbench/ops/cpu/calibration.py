"""The GPTQ and HQQ kernels, which only the CPU has. They take addresses and validate nothing."""

from workbench_kernels.cpu.calibration.columns import TransposedWeights
from workbench_kernels.cpu.calibration.gptq import solve_gptq
from workbench_kernels.cpu.calibration.hqq import compute_update_sums
from workbench_kernels.lanes.values import WIDTH

__all__ = ["WIDTH", "TransposedWeights", "compute_update_sums", "solve_gptq"]
