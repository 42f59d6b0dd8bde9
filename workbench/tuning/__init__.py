"""Autotuning of matmul schedules, benchmarking of users' kernels, and disassembly."""

from workbench.tuning.disassembly import assembly
from workbench.tuning.table import tuning_trials
from workbench.tuning.tuner import tune
from workbench.tuning.user_kernels import register_kernel, unregister_kernel

__all__ = ["assembly", "register_kernel", "tune", "tuning_trials", "unregister_kernel"]
