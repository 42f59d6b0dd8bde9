"""A small matmul problem, and a search space for it that compiles no new kernel."""

import numpy as np

import workbench as wb
from workbench_kernels.cpu.gemm import macrokernel

SHAPE = (24, 70, 200)
BLOCK_WORDS = [9, 17, 25]  # no default is one of these


def tune_int_matmul(**options):
    return wb.tune(
        "int_matmul", SHAPE, **{"space": {"block_words": BLOCK_WORDS}, "progress": False} | options
    )


def build_cost_model(block_words):
    return lambda schedule: 1.0 if schedule and schedule.block_words == block_words else 2.0


def capture_schedule(m, n, k, b=None):
    """Run and verify an int_matmul of this shape, and return the schedule that the macrokernel received."""
    schedules, build_program = [], macrokernel.build_program
    macrokernel.build_program = lambda *arguments: (
        schedules.append(arguments[-1]) or build_program(*arguments)
    )
    try:
        result = wb.int_matmul(np.full((m, k), 3, np.uint8), b or np.full((k, n), -2, np.int8))
    finally:
        macrokernel.build_program = build_program
    assert (result == -6 * k).all()
    return schedules[-1]
