"""Timing, memory bandwidth and instruction throughput on the CPU, with all the kernels' threads."""

import time
from collections.abc import Callable
from functools import partial

import torch

from workbench.ops.backend import InstructionRates
from workbench.ops.devices import CPU
from workbench_kernels.cpu import microbenchmarks
from workbench_kernels.cpu.gemm.floats import Bfloat16LookupMicrokernel, FloatMicrokernel
from workbench_kernels.cpu.gemm.integers import IntegerMicrokernel, select_dot_method
from workbench_kernels.cpu.gemm.microkernel import Microkernel
from workbench_kernels.cpu.gemm.popcount import PopcountMicrokernel, needs_nibble_lookup
from workbench_kernels.cpu.launcher import get_thread_count
from workbench_kernels.lanes.dot_products import has_bf16_dot


def measure_seconds(run: Callable[[], object], device: torch.device = CPU) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _measure_min_seconds(run: Callable[[], object], repeat_count: int) -> float:
    return min(measure_seconds(run) for _ in range(repeat_count))


def stream_memory(buffer: torch.Tensor, writes: bool) -> None:
    microbenchmarks.stream_memory(buffer.data_ptr(), buffer.nbytes, writes)


def measure_bandwidth(buffer: torch.Tensor, repeat_count: int) -> tuple[float, float]:
    read_seconds = _measure_min_seconds(partial(stream_memory, buffer, False), repeat_count)
    write_seconds = _measure_min_seconds(partial(stream_memory, buffer, True), repeat_count)
    return buffer.nbytes / read_seconds / 1e9, buffer.nbytes / write_seconds / 1e9


def measure_instruction_rates(device: torch.device, repeat_count: int) -> InstructionRates:
    def measure_rate(microkernel: Microkernel, values_per_word: int) -> float:
        run = partial(microbenchmarks.repeat_step, microkernel, 16 * get_thread_count())
        operation_count = 2 * run() * values_per_word / microkernel.operands_per_word
        return operation_count / _measure_min_seconds(run, repeat_count) / 1e9

    f32_rate = measure_rate(FloatMicrokernel(32, "f32", "f32", False, False, "float", False), 1)
    bf16_microkernel = Bfloat16LookupMicrokernel(4, "bf16", "bf16", False, False)
    return InstructionRates(
        f32=f32_rate,
        int8=measure_rate(IntegerMicrokernel(8, select_dot_method(8), False), 4),
        int4=measure_rate(IntegerMicrokernel(4, select_dot_method(4), False), 8),
        bit=measure_rate(PopcountMicrokernel(needs_nibble_lookup(), False), 32),
        bf16=measure_rate(bf16_microkernel, 8) if has_bf16_dot() else f32_rate,
    )
