"""Analysis of one tensor under one scheme: its distribution over the levels, and a map of its error."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench import schemes
from workbench.exceptions import NonFiniteError, ScaleOverflowError
from workbench.ops.arrays import Array, as_tensor, get_matrix_shape
from workbench.ops.devices import Device, validate_device
from workbench.ops.error_measurement import squares_fit_float32
from workbench.ops.memory import empty
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.quantize import quantize
from workbench.ops.seeds import pin_seed
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import Scheme, SchemeLike
from workbench.sweeps.grid import MEASUREMENT_SEED
from workbench.sweeps.metrics import compute_sqnr_db

MAX_SAMPLE_SIZE = 1 << 17
SEGMENT_LENGTH = 128
MAX_CELLS_PER_AXIS = 128
_ELEMENTS_PER_CHUNK = 1 << 19


Float64Array = NDArray[np.float64]


class ElementSample(NamedTuple):
    """Elements as the quantizer sees them (after any rotation), with their blocks' qparams.

    A level dequantizes to ``level * scale + offset``.
    """

    original: Float64Array
    dequantized: Float64Array
    scale: Float64Array
    offset: Float64Array

    @property
    def normalized(self) -> Float64Array:
        """The elements in units of the format's levels; not finite where a block's scale is zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return (self.original - self.offset) / self.scale

    @property
    def underflow_fraction(self) -> float:
        """The fraction of elements that were flushed to zero because their block's scale underflowed."""
        return float(np.mean((self.scale == 0) & (self.dequantized == 0) & (self.original != 0)))


@dataclass(frozen=True)
class TensorAnalysis:
    """Metrics and `cell_mse` cover every element; `sample` is a seeded random subset of a large tensor."""

    scheme: Scheme
    shape: tuple[int, int]
    levels: Float64Array
    bits_per_value: float
    sqnr_db: float
    mse: float
    max_error: float
    cell_mse: Float64Array
    cell_shape: tuple[int, ...]  # the rows and columns of a cell; those at the edges may be smaller
    sample: ElementSample
    segment: ElementSample  # consecutive elements of one row
    segment_start: tuple[int, int]


class TensorAnalyzer:
    """A float32 copy of a tensor, with the statistics that the analyses of all schemes share."""

    def __init__(self, x: Array, device: Device | None = None) -> None:
        tensor = as_tensor(x)
        if not tensor.is_floating_point():
            raise TypeError(f"x must have a floating-point dtype, got {tensor.dtype}.")
        if tensor.numel() == 0:
            raise ValueError(f"x must not be empty, got shape {tuple(tensor.shape)}.")
        self._device = validate_device(tensor.device if device is None else device)
        self.shape = get_matrix_shape(tensor.shape)
        self._sample_indices = torch.from_numpy(_draw_sample_indices(tensor.numel())).to(self._device)
        copy = empty(tensor.shape, torch.float32, like=self._sample_indices)
        self.matrix = copy.copy_(tensor).view(self.shape)

        row_amax = torch.maximum(self.matrix.amax(1), -self.matrix.amin(1))
        if not row_amax.isfinite().all():
            raise NonFiniteError("non-finite input: the tensor contains a NaN or an infinity")
        amax, row = float(row_amax.max()), int(row_amax.argmax())
        self.amax_index = row, int(self.matrix[row].abs().argmax())
        self._square_dtype = torch.float32 if squares_fit_float32(amax) else torch.float64
        self._cell_shape = tuple(-(-size // MAX_CELLS_PER_AXIS) for size in self.shape)
        energy = torch.stack([chunk.square().sum() for chunk in self._iterate_row_chunks(self.matrix)])
        self._signal_power = float(energy.sum(dtype=torch.float64)) / self.matrix.numel()

    def analyze(self, scheme: SchemeLike, around: tuple[int, int] | None = None) -> TensorAnalysis:
        """Quantize the tensor and analyze the error.

        `around` is a (row, column) that the segment must contain; by default the start of the middle row.
        """
        q = quantize(self.matrix, pin_seed(scheme, MEASUREMENT_SEED))
        dequantized = q.dequantize()
        cell_sums, max_error = self._compute_errors(dequantized)
        if not math.isfinite(max_error):  # a GPU leaves this check to its caller
            raise ScaleOverflowError(f"The input is too large for {q.scheme.scale} scales.")
        mse = cell_sums.sum() / self.matrix.numel()

        row_count, column_count = self.shape
        row, column = around or (row_count // 2, 0)
        if not (0 <= row < row_count and 0 <= column < column_count):
            raise ValueError(
                f"around is out of range: shape {self.shape} has no value at row {row}, column {column}."
            )
        first_column = column - column % SEGMENT_LENGTH
        segment_indices = row * column_count + torch.arange(
            first_column, min(first_column + SEGMENT_LENGTH, column_count), device=self._device
        )
        flat_indices, original = torch.cat([self._sample_indices, segment_indices]), self.matrix
        if size := q.scheme.rotate:  # reuse the buffer: allocating would cost more than rotating
            dequantized_sample = apply_rotation(dequantized, size, dequantized).take(flat_indices)
            original = apply_rotation(original, size, dequantized)
        else:
            dequantized_sample = dequantized.take(flat_indices)
        fields = original.take(flat_indices), dequantized_sample, *_gather_qparams(q, flat_indices)
        samples = torch.stack([field.double() for field in fields]).cpu().numpy()
        cell_sizes = (
            np.diff([*range(0, size, cell_size), size])
            for size, cell_size in zip(self.shape, self._cell_shape, strict=True)
        )
        return TensorAnalysis(
            scheme=schemes.scheme(scheme),
            shape=self.shape,
            levels=q.levels().astype(float),
            bits_per_value=q.bits_per_value,
            sqnr_db=float(compute_sqnr_db(self._signal_power, mse)),
            mse=float(mse),
            max_error=max_error,
            cell_mse=cell_sums / np.outer(*cell_sizes),
            cell_shape=self._cell_shape,
            sample=ElementSample(*samples[:, : -len(segment_indices)]),
            segment=ElementSample(*samples[:, -len(segment_indices) :]),
            segment_start=(row, first_column),
        )

    def _compute_errors(self, dequantized: torch.Tensor) -> tuple[Float64Array, float]:
        """Compute each cell's sum of squared errors, and the maximum absolute error."""
        sums, max_squares = [], []
        for pair in zip(
            self._iterate_row_chunks(dequantized), self._iterate_row_chunks(self.matrix), strict=True
        ):
            squares = torch.nn.functional.mse_loss(*pair, reduction="none")
            sums.append(squares.sum(1))
            max_squares.append(squares.amax())
        starts = np.arange(0, self.shape[1], self._cell_shape[1])
        cells = np.add.reduceat(torch.cat(sums).cpu().numpy(), starts, axis=1, dtype=float)
        return cells, math.sqrt(torch.stack(max_squares).max())

    def _iterate_row_chunks(self, matrix: torch.Tensor) -> Iterator[torch.Tensor]:
        """Split `matrix` into cache-sized chunks of shape (cells, rows per cell, columns)."""
        (row_count, column_count), cell_height = self.shape, self._cell_shape[0]
        full_row_count = row_count - row_count % cell_height
        cells_per_chunk = max(1, _ELEMENTS_PER_CHUNK // (cell_height * column_count))
        chunks = [
            *torch.split(matrix[:full_row_count].view(-1, cell_height, column_count), cells_per_chunk),
            matrix[None, full_row_count:],
        ]
        return (chunk.to(self._square_dtype) for chunk in chunks if chunk.numel())


def _draw_sample_indices(element_count: int) -> NDArray[np.int64]:
    """Draw sorted random indices. A fixed stride could hit the same offset in every group."""
    if element_count <= MAX_SAMPLE_SIZE:
        return np.arange(element_count)
    return np.sort(np.random.default_rng(0).integers(element_count, size=MAX_SAMPLE_SIZE))


def _gather_qparams(q: QuantizedTensor, flat_indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scale and offset of the elements at `flat_indices`."""
    (_, column_count), (block_rows, block_columns), (_, blocks_per_row) = q.blocks
    block_indices = (
        flat_indices // (column_count * block_rows) * blocks_per_row
        + flat_indices % column_count // block_columns
    )
    _, scales, shifts = q.get_encoded_arrays()
    scale = scales.float().take(block_indices).double() * q.tensor_scale
    offset = torch.zeros_like(scale) if shifts is None else shifts.float().take(block_indices).double()
    return scale, -offset * scale if "zero_points" in q.parts else offset
