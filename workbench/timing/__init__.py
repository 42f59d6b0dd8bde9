"""Kernel benchmarks: each result is verified, then timed against the hardware limit and dense torch."""

from workbench.timing.table import benchmark

__all__ = ["benchmark"]
