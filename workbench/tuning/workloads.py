"""Matmul workloads with seeded operands and reference results."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.arrays import KERNEL_DTYPES, as_torch_dtype
from workbench.ops.backend import get_device_backend
from workbench.ops.devices import CPU
from workbench.ops.matmul.bitserial import bit_matmul, bitpack
from workbench.ops.matmul.integer import int_matmul, prepack
from workbench.ops.matmul.linear import get_packed_weights, linear
from workbench.ops.quantize import fake_quantize, quantize
from workbench.ops.seeds import pin_seed
from workbench.schemes import SchemeLike

# The maximum error of an output, relative to its magnitude plus the RMS of all outputs.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Workload:
    """A matmul with separate inputs for verification and timing, so that a stale output cannot pass."""

    device: torch.device
    run: Callable[[Any], torch.Tensor]  # takes one of `inputs`
    inputs: tuple[Any, Any]  # for verification, and for timing
    input_to_numpy: Callable[[Any], NDArray[Any]]  # an input as a user's kernel takes it
    weights: Any  # as a user's `prepare` takes them
    get_unpacked_weights: Callable[[], NDArray[Any]]  # as a user's kernel takes them without `prepare`
    expected: NDArray[np.float64]
    tolerance: float = 0.0  # 0 for integers

    def describe_mismatch(self, result: NDArray[Any]) -> str:
        """Describe the first incorrect output, or return an empty string if there is none."""
        max_error = self.tolerance * (abs(self.expected) + np.sqrt(np.square(self.expected).mean()))
        wrong_indices = np.argwhere(~(abs(result - self.expected) <= max_error))
        if not len(wrong_indices):
            return ""
        index = tuple(wrong_indices[0].tolist())
        return (
            f"{len(wrong_indices):,} outputs are wrong; at {index}, "
            f"expected {self.expected[index]:.9g}, got {result[index]:.9g}"
        )

    def create_poisoned_output(self) -> NDArray[Any]:
        """Create an output array in which every element is incorrect."""
        if self.tolerance:
            return np.full(self.expected.shape, np.nan, np.float32)
        return ~self.expected.astype(np.int32)


def _build_linear_workload(
    device: torch.device,
    m: int,
    n: int,
    k: int,
    scheme: SchemeLike = "int4-g128",
    activations: SchemeLike | None = None,
    dtype: Any = None,
) -> Workload:
    generator = np.random.default_rng(0)
    input_dtype = as_torch_dtype(dtype or get_device_backend(device).default_dtype)
    if input_dtype not in KERNEL_DTYPES:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, got {input_dtype}.")
    # The reference must round as the kernel does.
    scheme, activations = pin_seed(scheme, 0), None if activations is None else pin_seed(activations, 0)
    weights, verification_input, timing_input = (
        torch.from_numpy(generator.standard_normal((row_count, k), np.float32)).to(device)
        for row_count in (n, m, m)
    )
    q, verification_input, timing_input = (
        quantize(weights, scheme),
        verification_input.to(input_dtype),
        timing_input.to(input_dtype),
    )
    if get_packed_weights(q) is None:
        raise ValueError(f"scheme {q.scheme} has no packed matmul kernel, so it has no schedule to tune.")

    def input_to_numpy(x: torch.Tensor) -> NDArray[Any]:
        values: torch.Tensor = x.float() if activations is None else fake_quantize(x.float(), activations)
        return values.cpu().numpy()

    def dequantize_weights() -> Any:
        return q.dequantize().cpu().numpy()

    run = partial(linear, q=q, activations=activations)
    expected = _compute_reference_matmul(input_to_numpy(verification_input), dequantize_weights().T)
    return Workload(
        device,
        run,
        (verification_input, timing_input),
        input_to_numpy,
        q,
        dequantize_weights,
        expected,
        _TOLERANCES[input_dtype],
    )


def _build_int_matmul_workload(device: torch.device, m: int, n: int, k: int) -> Workload:
    generator = np.random.default_rng(0)
    a, b = generator.integers(0, 256, (2, m, k), np.uint8), generator.integers(-128, 128, (k, n), np.int8)
    verification_input, timing_input, weights = (torch.from_numpy(array).to(device) for array in (*a, b))
    run = partial(int_matmul, b=prepack(weights))
    return Workload(
        device,
        run,
        (verification_input, timing_input),
        torch.Tensor.numpy,
        b,
        b.copy,
        _compute_reference_matmul(a[0], b),
    )


def _build_bit_matmul_workload(device: torch.device, m: int, n: int, k: int) -> Workload:
    generator = np.random.default_rng(0)
    codes = [generator.integers(0, 2, (row_count, k), np.uint8) for row_count in (n, m, m)]
    w, verification_input, timing_input = (
        bitpack(torch.from_numpy(array).to(device), 1, word_bits=64) for array in codes
    )

    def extract_words(planes: Any) -> NDArray[Any]:
        return np.ascontiguousarray(planes.words[:, 0].cpu().numpy())

    expected = _compute_reference_matmul(codes[1], codes[0].T)
    return Workload(
        device,
        partial(bit_matmul, w=w),
        (verification_input, timing_input),
        extract_words,
        extract_words(w),
        extract_words(w).copy,
        expected,
    )


def _compute_reference_matmul(a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    """Multiply in float64, which represents every int32 sum exactly."""
    return a.astype(np.float64) @ b.astype(np.float64)


_BUILDERS: dict[str, Callable[..., Workload]] = {
    "linear": _build_linear_workload,
    "int_matmul": _build_int_matmul_workload,
    "bit_matmul": _build_bit_matmul_workload,
}


def check_operation(operation: str) -> None:
    if operation not in _BUILDERS:
        raise ValueError(f"operation must be one of {', '.join(map(repr, _BUILDERS))}, got {operation!r}.")


def build_workload(operation: str, shape: Any, device: torch.device = CPU, **options: Any) -> Workload:
    """Build the workload of `operation` at `shape` (m, n, k). Options that are None keep their defaults."""
    check_operation(operation)
    if np.shape(shape) != (3,) or not all(isinstance(size, int | np.integer) and size > 0 for size in shape):
        raise ValueError(f"shape must be three positive integers (M, N, K), got {shape!r}.")
    linear_options = {name: value for name, value in options.items() if value is not None}
    if linear_options and operation != "linear":
        raise ValueError(f"{operation} takes no {' or '.join(linear_options)}; only linear does.")
    return _BUILDERS[operation](device, *map(int, shape), **linear_options)
