"""Error sums of many schemes on one tensor, computed by the fused kernel."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.exceptions import ScaleOverflowError
from workbench.ops.arrays import Array
from workbench.ops.blocks import Cast, Matrix, suppress_underflow_warnings
from workbench.ops.error_measurement import (
    ERROR_COLUMNS,
    MeasurementMode,
    PreparedMeasurement,
    Status,
    compare_tensors,
    measure_errors,
    prepare_measurement,
    squares_fit_float32,
)
from workbench.ops.families import get_format_family
from workbench.ops.preprocessing import apply_rotation, is_data_independent, prepare_cast
from workbench.schemes import Scheme

# A launch cannot be interrupted, so its elements times its schemes are limited to about this.
_ELEMENTS_PER_LAUNCH = 1 << 30
_SMALL_TENSOR_ELEMENTS = 1 << 19  # up to this size, preparing a launch is a significant part of its time
_STATUS, _FLUSHED_BLOCKS, _CLIPPED = map(ERROR_COLUMNS.index, ("status", "flushed_blocks", "clipped_values"))

ErrorSums = NDArray[np.float64]


def compute_error_sums(
    matrix: Matrix, schemes: Sequence[Scheme], detailed: bool, importance: Array | None
) -> Iterator[ErrorSums]:
    """Yield arrays with one row of `ERROR_COLUMNS` per scheme, in order, one array per batch."""
    batch_size = max(16, _ELEMENTS_PER_LAUNCH // matrix.element_count)
    for start in range(0, len(schemes), batch_size):
        batch = schemes[start : start + batch_size]
        sums = np.zeros((len(batch), len(ERROR_COLUMNS)))
        if matrix.statistics.is_finite:
            with suppress_underflow_warnings():  # reported in flushed_blocks
                _fill_error_sums(sums, matrix, batch, detailed, importance)
        else:
            sums[:, _STATUS] = Status.NON_FINITE
        yield sums


def _fill_error_sums(
    sums: ErrorSums, matrix: Matrix, schemes: Sequence[Scheme], detailed: bool, importance: Array | None
) -> None:
    mode = MeasurementMode(detailed, extended_range=not squares_fit_float32(matrix.statistics.amax))
    remaining_rows: Iterable[int] = range(len(schemes))
    if matrix.element_count <= _SMALL_TENSOR_ELEMENTS and matrix.backend.supports_prepared_measurements:
        measure, prepared_rows, remaining_rows = _prepare_cached_launch(
            tuple(schemes), matrix.shape, matrix.values.dtype, mode
        )
        if measure:
            sums[prepared_rows] = measure(matrix.values)
    fused_casts: dict[int, Cast] = {}
    for row in remaining_rows:
        scheme = schemes[row]
        try:
            cast = prepare_cast(matrix, scheme, importance if scheme.search else None).cast
        except ScaleOverflowError:
            sums[row, _STATUS] = Status.SCALE_OVERFLOW
            continue
        # Rotations and nested scales allocate in proportion to the tensor, so they run one at a time.
        if scheme.rotate:
            sums[row] = _measure_rotated(matrix, cast, scheme.rotate, mode)
        elif get_format_family(scheme).has_nested_scales:
            sums[row] = measure_errors([cast], mode)[0]
        else:
            fused_casts[row] = cast
        del cast
    if fused_casts:
        sums[list(fused_casts)] = measure_errors(list(fused_casts.values()), mode)


@lru_cache(maxsize=256)
def _prepare_cached_launch(
    schemes: tuple[Scheme, ...], shape: tuple[int, int], dtype: torch.dtype, mode: MeasurementMode
) -> tuple[PreparedMeasurement | None, list[int], list[int]]:
    """Return a launch for the data-independent schemes, their row indices, and the other row indices."""
    placeholder = Matrix(torch.empty(shape, dtype=dtype, device="cpu"))
    casts = {
        row: prepare_cast(placeholder, scheme).cast
        for row, scheme in enumerate(schemes)
        if is_data_independent(scheme, shape)
    }
    measure = prepare_measurement(list(casts.values()), mode) if casts else None
    return measure, list(casts), [row for row in range(len(schemes)) if row not in casts]


def _measure_rotated(matrix: Matrix, cast: Cast, rotation_size: int, mode: MeasurementMode) -> ErrorSums:
    """Measure errors after the inverse rotation, and count clipping and underflow before it."""
    rotated_sums: ErrorSums = measure_errors([cast], mode)[0]
    if int(rotated_sums[_STATUS]) & Status.SCALE_OVERFLOW:
        return rotated_sums
    dequantized = cast.fake_quantize(in_place=True)
    apply_rotation(dequantized, rotation_size, dequantized)
    sums = compare_tensors(matrix.values, dequantized)
    sums[[_FLUSHED_BLOCKS, _CLIPPED]] = rotated_sums[[_FLUSHED_BLOCKS, _CLIPPED]]
    return sums
