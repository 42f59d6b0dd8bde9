"""Verification and timing of the calls in a benchmark."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from workbench.hardware import limits
from workbench.hardware.clock import Timing, time_call
from workbench.ops.backend import get_device_backend
from workbench.ops.matmul.linear import linear, uses_integer_kernel
from workbench.ops.memory import empty
from workbench.ops.quantize import fake_quantize, quantize
from workbench.ops.seeds import pin_seed
from workbench.schemes import Scheme
from workbench.sweeps.grid import MEASUREMENT_SEED

_VERIFIED_ROW_COUNT, _WARMUP_ROW_COUNT = 64, 32
_CACHEABLE_BYTES = 64 << 20
# Relative error in L2 norm. 16-bit lookup tables stay within a quarter of the float32 tolerance.
_MATMUL_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2.0**-8}
NO_BATCH = 0  # the batch size of quantize and dequantize


def _do_nothing() -> None:
    pass


class BenchmarkCase(NamedTuple):
    operation: str
    batch: int
    run: Callable[[], object]
    warm_up: Callable[[], object]  # the same call on a few rows
    is_correct: bool
    read_bytes: int
    written_bytes: int
    operations: int = 0
    peak: str = "f32_gop_per_s"  # the field of `Limits` that bounds `operations`


class TimingRecord(NamedTuple):
    """The timing of a case. Its field names are columns of the store, with the limits known at the time."""

    scheme: str
    operation: str
    batch: int
    is_right: bool
    read_bytes: int
    written_bytes: int
    operations: int
    peak: str
    median_s: float
    spread_s: float
    dense: str
    dense_s: float


def compute_time_bounds(
    case: BenchmarkCase | TimingRecord, hardware_limits: limits.Limits
) -> dict[str, float]:
    """Compute the lower bounds on the case's duration in seconds, from bandwidth and from arithmetic."""
    return {
        "memory": hardware_limits.estimate_transfer_seconds(case.read_bytes, case.written_bytes),
        "compute": case.operations / getattr(hardware_limits, case.peak) / 1e9,
    }


class BenchmarkRunner:
    def __init__(self, shape: tuple[int, int], batches: list[int], device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        self._device, self._cache_flusher = device, limits.CacheFlusher(device)
        self.limits = limits.measure_limits(self._cache_flusher)
        self.weights = empty(shape, torch.float32).normal_(0, 0.02, generator=generator).to(device)
        self._warmup_weights = self.weights[:_WARMUP_ROW_COUNT].clone()
        input_dtype = get_device_backend(device).inference_dtype
        self.inputs = {
            batch: torch.randn(batch, shape[1], generator=generator, dtype=torch.float32).to(
                device, input_dtype
            )
            for batch in batches
        }
        self._dense_baselines: dict[int, tuple[float, str]] = {}
        for case in self._build_dense_cases():
            baseline = self._time_case(case).median, case.operation
            self._dense_baselines[case.batch] = min(baseline, self._dense_baselines.get(case.batch, baseline))

    def time_scheme(self, scheme: Scheme, batches: list[int]) -> list[TimingRecord]:
        records = []
        for case in self._build_scheme_cases(pin_seed(scheme, MEASUREMENT_SEED)):
            if case.batch in batches:
                timing = self._time_case(case) if case.is_correct else Timing(np.nan, np.nan)
                case_fields = case.is_correct, case.read_bytes, case.written_bytes, case.operations, case.peak
                dense_s, dense = self._dense_baselines[case.batch]
                records.append(
                    TimingRecord(
                        str(scheme), case.operation, case.batch, *case_fields, *timing, dense, dense_s
                    )
                )
        # Bandwidth drifts on a shared machine, so each limit is the maximum over all measurements.
        self.limits = self.limits.merge_max(
            limits.measure_bandwidth(self._cache_flusher, self.limits, repeat_count=1)
        )
        return records

    def _time_case(self, case: BenchmarkCase) -> Timing:
        def flush_caches() -> None:
            self._cache_flusher.flush()
            case.warm_up()  # a model's layers evict each other's weights from cache, but not the code

        bounds = compute_time_bounds(case, self.limits)
        could_stay_cached = case.read_bytes + case.written_bytes <= _CACHEABLE_BYTES
        before_call = (
            flush_caches if could_stay_cached and bounds["memory"] > bounds["compute"] else _do_nothing
        )
        return time_call(case.run, before_call, device=self._device)

    def _build_dense_cases(self) -> Iterator[BenchmarkCase]:
        full_and_warmup = self.weights, self._warmup_weights
        run, warm_up = (
            partial(empty(weight.shape, weight.dtype, weight).copy_(weight).copy_, weight)
            for weight in full_and_warmup
        )
        yield BenchmarkCase(
            "float32 copy", NO_BATCH, run, warm_up, True, self.weights.nbytes, self.weights.nbytes
        )
        for dtype in (torch.float32, torch.bfloat16):
            weights, label = (
                [weight.to(dtype) for weight in full_and_warmup],
                f"{str(dtype).removeprefix('torch.')} linear",
            )
            for batch, x in self.inputs.items():
                run, warm_up = (
                    partial(torch.nn.functional.linear, x.to(dtype), weight) for weight in weights
                )
                yield BenchmarkCase(
                    label,
                    batch,
                    run,
                    warm_up,
                    True,
                    weights[0].nbytes,
                    0,
                    2 * batch * full_and_warmup[0].numel(),
                )

    def _build_scheme_cases(self, scheme: Scheme) -> Iterator[BenchmarkCase]:
        weights = self.weights
        run_quantize, warm_up_quantize = (
            partial(quantize, weight, scheme) for weight in (weights, self._warmup_weights)
        )
        q, warmup_q = run_quantize(), warm_up_quantize()
        dequantized, verified_rows = (
            q.dequantize(),
            slice(None, None, max(1, len(weights) // _VERIFIED_ROW_COUNT)),
        )
        # Fake quantization packs nothing, so a match verifies both packing and unpacking.
        round_trips = torch.equal(dequantized, fake_quantize(weights, scheme))
        reference_weights = dequantized[verified_rows].double()
        del dequantized
        yield BenchmarkCase(
            "quantize", NO_BATCH, run_quantize, warm_up_quantize, round_trips, weights.nbytes, q.nbytes
        )
        yield BenchmarkCase(
            "dequantize", NO_BATCH, q.dequantize, warmup_q.dequantize, round_trips, q.nbytes, weights.nbytes
        )

        matmuls: dict[str, tuple[str | None, str]] = {"linear": (None, "bf16_gop_per_s")}
        if uses_integer_kernel(q):
            matmuls["linear_int8"] = "int8", "int4_gop_per_s" if scheme.bits <= 4 else "int8_gop_per_s"
        for operation, (activations, limit_name) in matmuls.items():
            for batch, x in self.inputs.items():
                run, warm_up = (
                    partial(linear, x, weight, activations=activations) for weight in (q, warmup_q)
                )
                reference_input = (
                    fake_quantize(x.float(), activations, rotate=scheme.rotate) if activations else x
                )
                result, expected = run(), reference_input.double() @ reference_weights.T
                error = (result[:, verified_rows] - expected).norm()
                is_correct = bool(error <= _MATMUL_TOLERANCES[x.dtype] * expected.norm())
                byte_and_operation_counts = q.nbytes + x.nbytes, result.nbytes, 2 * batch * weights.numel()
                yield BenchmarkCase(
                    operation, batch, run, warm_up, is_correct, *byte_and_operation_counts, limit_name
                )
