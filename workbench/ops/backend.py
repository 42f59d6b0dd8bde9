"""The interface that each device type implements, and the lookup of its implementation.

Callers validate arguments and allocate results. Unless a method says otherwise, its tensors are
contiguous, non-empty and on one device. A returned status is a combination of `Status` flags.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.memory import empty
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.kernel_results import MeasurementMode, TensorStatistics

if TYPE_CHECKING:
    from workbench.ops.blocks import BlockLayout, Cast, Encoded, Matrix
    from workbench.ops.matmul.operands import FilterOperand, IntegerOperand, PlaneOperand, WeightOperand
    from workbench.ops.tensors import QuantizedTensor

# `workbench.ops.<device type>.backend` defines `BACKEND`. It is imported on first use, because
# implementations call the device-independent operations.
DEVICE_TYPES = ("cpu", "cuda")

Scale = float | torch.Tensor  # a tensor scale: a number, or one float32 in device memory
PreparedMeasurement = Callable[[torch.Tensor], NDArray[np.float64]]


class AffineQParams(NamedTuple):
    """The scales and zero points of affine quantization."""

    scales: Any  # a number, or the caller's array on any device
    zero_points: Any
    axis: int | None = None  # non-negative; None for one scale and zero point per tensor
    host_values: tuple[NDArray[np.float64], NDArray[np.float64]] | None = None  # validated, per channel


class InstructionRates(NamedTuple):
    """Peak throughput in GOP/s, by operand type."""

    f32: float
    int8: float
    int4: float
    bit: float
    bf16: float


class CastLauncher(ABC):
    """The device-specific state of one `Cast`."""

    @abstractmethod
    def encode(self, codes: torch.Tensor | None, scales: torch.Tensor, shifts: torch.Tensor | None) -> int:
        """Fill the arrays that are not None, and return the status."""

    @abstractmethod
    def fake_quantize(self, result: torch.Tensor) -> int:
        """Write the dequantized values to `result`, which may be the input, and return the status."""


class Backend(ABC):
    """The kernels and device services of one device type."""

    is_synchronous: bool  # whether the host can read a kernel's status and results without waiting
    supports_prepared_measurements = False
    default_dtype: torch.dtype  # of activations, when the caller names none

    # Devices

    @property
    @abstractmethod
    def inference_dtype(self) -> torch.dtype:
        """The dtype in which a model runs fastest."""

    @abstractmethod
    def resolve_device(self, device: torch.device) -> torch.device:
        """Return the canonical form of `device`, or raise ValueError if the kernels cannot run on it."""

    @abstractmethod
    def describe_device(self) -> str:
        """Describe the current device in one line."""

    @abstractmethod
    def is_capturing(self) -> bool:
        """Return whether launches are being recorded into a graph, and so compute no values yet."""

    # Data movement

    @abstractmethod
    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copy between non-overlapping tensors of one shape and dtype, with any strides and sizes."""

    @abstractmethod
    def repack_codes(self, codes: torch.Tensor, packed: torch.Tensor, bits: int, packs: bool) -> None:
        """Pack one-byte `codes` into the bit stream `packed`, or unpack them. Both may be empty."""

    def unpack_ragged_rows(self, packed: torch.Tensor, bits: int, column_count: int) -> torch.Tensor:
        """Unpack rows whose codes end inside a byte. The result may be non-contiguous or empty."""
        # With each row padded to a whole number of codes, the matrix is one bit stream.
        padded = torch.nn.functional.pad(packed, (0, -packed.shape[1] % bits))
        codes = empty((len(padded), padded.shape[1] * 8 // bits), torch.uint8, padded)
        self.repack_codes(codes, padded, bits, False)
        return codes[:, :column_count]

    # Casts

    @abstractmethod
    def compute_statistics(self, matrix: Matrix) -> TensorStatistics:
        """Compute the extrema and the means, and wait for them."""

    def compute_extrema(self, matrix: Matrix) -> TensorStatistics:
        """Compute the statistics, omitting the means if that is faster."""
        return matrix.statistics

    def compute_tensor_scale(
        self, matrix: Matrix, min_amax: float, max_level: float, min_scale: float
    ) -> Scale:
        """Compute max(max(amax, min_amax) / max_level, min_scale) in float32. `matrix` may be empty."""
        amax = np.float32(max(matrix.extrema.amax if matrix.element_count else 0.0, min_amax))
        return max(min_scale, float(amax / np.float32(max_level)))

    @abstractmethod
    def to_kernel_scale(self, scale: torch.Tensor) -> Scale:
        """Convert a stored tensor scale to the form that the kernels take, without waiting."""

    @abstractmethod
    def build_cast_launcher(self, cast: Cast) -> CastLauncher:
        """Prepare the launches of `cast`, whose matrix may be empty. Keep no reference to `cast`."""

    @abstractmethod
    def decode(
        self, encoded: Encoded, codec: Codec, blocks: BlockLayout, tensor_scale: Scale, result: torch.Tensor
    ) -> int:
        """Dequantize into `result`, and return the status."""

    @abstractmethod
    def compute_code_weights(self, cast: Cast) -> NDArray[np.float64]:
        """Sum, for each code of a 12-bit codec, the squared scales of the values that round to it."""

    @abstractmethod
    def apply_hadamard(self, source: torch.Tensor, target: torch.Tensor, size: int, saturates: bool) -> None:
        """Apply the block Hadamard transform along the last axis. `target` may be `source`."""

    @abstractmethod
    def quantize_affine(
        self, values: torch.Tensor, codes: torch.Tensor, codec: Codec, qparams: AffineQParams
    ) -> int:
        """Quantize `values`, which may be empty, into `codes`, and return the status."""

    @abstractmethod
    def dequantize_affine(
        self, codes: torch.Tensor, values: torch.Tensor, codec: Codec, qparams: AffineQParams
    ) -> None:
        """Dequantize `codes`, which may be empty, into `values`."""

    # Error measurement

    @abstractmethod
    def measure_errors(self, casts: Sequence[Cast], mode: MeasurementMode) -> NDArray[np.float64]:
        """Return one row of `ERROR_COLUMNS` for each cast. The casts share one matrix."""

    def prepare_measurement(self, casts: Sequence[Cast], mode: MeasurementMode) -> PreparedMeasurement:
        """Bind data-independent casts into a function that measures any tensor of their shape and dtype."""
        raise NotImplementedError(f"{type(self).__name__}.supports_prepared_measurements is False.")

    @abstractmethod
    def compare_tensors(self, original: torch.Tensor, dequantized: torch.Tensor) -> NDArray[np.float64]:
        """Return the `ERROR_COLUMNS` that follow from a tensor and its dequantized float32 copy."""

    # Matrix multiplication

    @abstractmethod
    def pack_weights(self, q: QuantizedTensor, outdated: WeightOperand | None) -> WeightOperand:
        """Prepack the weights of `linear`. `outdated` was packed from earlier values, and may be reused."""

    @abstractmethod
    def multiply_dense(
        self, values: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Compute `values @ weights.T + bias` for float32 weights and bias, in the dtype of `values`."""

    @abstractmethod
    def pack_integers(self, matrix: torch.Tensor) -> IntegerOperand:
        """Prepack a (k, n) uint8 or int8 matrix with any strides and sizes."""

    @abstractmethod
    def pack_filters(self, codes: torch.Tensor) -> FilterOperand:
        """Wrap uint8 or int8 convolution filters, which the caller does not modify afterwards."""

    @abstractmethod
    def split_bit_planes(self, matrix: torch.Tensor, planes: torch.Tensor, word_bits: int) -> bool:
        """Split an integer matrix with any strides into `planes`, and return whether every value fits."""

    @abstractmethod
    def pack_planes(self, planes: torch.Tensor, column_count: int) -> PlaneOperand:
        """Prepack bit planes as the right operand of `bit_matmul`."""

    # Profiling

    @abstractmethod
    def measure_seconds(self, run: Callable[[], object], device: torch.device) -> float:
        """Return the time that the device spends on one call of `run`."""

    @abstractmethod
    def stream_memory(self, buffer: torch.Tensor, writes: bool) -> None:
        """Read or overwrite every byte of `buffer`."""

    @abstractmethod
    def measure_bandwidth(self, buffer: torch.Tensor, repeat_count: int) -> tuple[float, float]:
        """Return the best read and write bandwidth over `buffer`, in GB/s."""

    @abstractmethod
    def measure_instruction_rates(self, device: torch.device, repeat_count: int) -> InstructionRates:
        """Return the best throughput of the multiply-accumulate instructions."""

    @abstractmethod
    def record_launches(self) -> AbstractContextManager[Sequence[Hashable]]:
        """Collect a record of each kernel that is launched in the context."""

    @abstractmethod
    def disassemble_kernel(self, launch: Any) -> tuple[Callable[..., Any], Sequence[Hashable], str]:
        """Return the body, the compile-time options and the assembly of a recorded kernel."""


@cache
def load_backend(device_type: str) -> Backend:
    """Import the backend of one of `DEVICE_TYPES`."""
    backend: Backend = import_module(f"workbench.ops.{device_type}.backend").BACKEND
    return backend


def get_device_backend(device: torch.device) -> Backend:
    return load_backend(device.type)


def get_backend(tensor: torch.Tensor) -> Backend:
    # `tensor.device.type` takes several times as long as `is_cuda`.
    return load_backend("cuda" if tensor.is_cuda else "cpu")
