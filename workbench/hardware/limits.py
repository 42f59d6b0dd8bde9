"""The measured memory bandwidth and instruction throughput of a GPU, or of all the kernels' CPU threads."""

from dataclasses import astuple, dataclass, replace

import torch

from workbench.ops.backend import get_device_backend
from workbench.ops.devices import CPU
from workbench.ops.memory import empty

_MEMORY_BYTES = 256 << 20  # several times a typical last-level cache
_REPEAT_COUNT = 5


@dataclass(frozen=True)
class Limits:
    """The best rates of several runs. A multiply-accumulate counts as two operations."""

    read_gb_per_s: float
    write_gb_per_s: float
    f32_gop_per_s: float
    int8_gop_per_s: float
    int4_gop_per_s: float  # weights of at most four bits, times int8
    bit_gop_per_s: float
    bf16_gop_per_s: float  # equals the float32 rate without a bfloat16 dot product

    def estimate_transfer_seconds(self, read_bytes: float, written_bytes: float) -> float:
        return (read_bytes / self.read_gb_per_s + written_bytes / self.write_gb_per_s) / 1e9

    def merge_max(self, other: "Limits") -> "Limits":
        return Limits(*map(max, astuple(self), astuple(other)))


class CacheFlusher:
    """Evicts the device's caches by reading a large buffer."""

    def __init__(self, device: torch.device = CPU) -> None:
        self.device, self._backend = device, get_device_backend(device)
        self.buffer = empty((_MEMORY_BYTES // 4,), torch.float32, torch.empty(0, device=device))
        self._backend.stream_memory(self.buffer, True)  # maps its pages

    def flush(self) -> None:
        self._backend.stream_memory(self.buffer, False)


def measure_limits(flusher: CacheFlusher | None = None) -> Limits:
    """Measure the flusher's device, or the CPU if there is no flusher."""
    device = flusher.device if flusher else CPU
    rates = get_device_backend(device).measure_instruction_rates(device, _REPEAT_COUNT)
    return measure_bandwidth(flusher or CacheFlusher(), Limits(0, 0, *rates))


def measure_bandwidth(
    flusher: CacheFlusher, base_limits: Limits, repeat_count: int = _REPEAT_COUNT
) -> Limits:
    """Return `base_limits` with newly measured memory bandwidths."""
    read, write = get_device_backend(flusher.device).measure_bandwidth(flusher.buffer, repeat_count)
    return replace(base_limits, read_gb_per_s=read, write_gb_per_s=write)
