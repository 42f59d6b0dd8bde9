"""Timing, memory bandwidth and tensor core throughput on a GPU."""

from collections.abc import Callable
from functools import partial

import torch

from workbench.ops.backend import InstructionRates
from workbench.ops.cuda.streams import get_current_stream
from workbench_kernels.cuda.gemm.peak_throughput import repeat_instruction

_DELAY_CYCLES = 500_000
_TENSOR_CORE_REPEATS = 2000  # about a millisecond


def measure_seconds(run: Callable[[], object], device: torch.device) -> float:
    """Measure the GPU time between two CUDA events."""
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        # While the GPU spins, the host enqueues the whole call, just as it runs ahead in a real model.
        torch.cuda._sleep(_DELAY_CYCLES)  # type: ignore[no-untyped-call]
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def _measure_min_seconds(run: Callable[[], object], device: torch.device, repeat_count: int) -> float:
    return min(measure_seconds(run, device) for _ in range(repeat_count))


def stream_memory(buffer: torch.Tensor, writes: bool) -> None:
    if writes:
        buffer.zero_()
    else:
        buffer.sum()


def measure_bandwidth(buffer: torch.Tensor, repeat_count: int) -> tuple[float, float]:
    """Return the bandwidth of a copy, as both the read and the write bandwidth."""
    target, source = buffer.chunk(2)
    seconds = _measure_min_seconds(partial(target.copy_, source), buffer.device, repeat_count)
    gb_per_s = buffer.nbytes / seconds / 1e9
    return gb_per_s, gb_per_s


def measure_instruction_rates(device: torch.device, repeat_count: int) -> InstructionRates:
    """Measure the tensor cores, which multiply float32 as bfloat16 and 4-bit weights as int8."""
    stream = get_current_stream(torch.empty(0, device=device))

    def measure_rate(operand_type: str) -> float:
        run = partial(repeat_instruction, stream, operand_type, _TENSOR_CORE_REPEATS)
        return 2 * run() / _measure_min_seconds(run, device, repeat_count) / 1e9

    bf16_rate, int8_rate, bit_rate = map(measure_rate, ("bf16", "s8", "b1"))
    return InstructionRates(f32=bf16_rate, int8=int8_rate, int4=int8_rate, bit=bit_rate, bf16=bf16_rate)
