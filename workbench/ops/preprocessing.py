"""The steps that precede block quantization: importance normalization and the Hadamard rotation."""

import torch

from workbench.exceptions import NonFiniteError, ScaleOverflowError
from workbench.ops.arrays import Array, as_floats
from workbench.ops.backend import get_backend
from workbench.ops.blocks import Matrix, get_block_layout
from workbench.ops.families import PreparedCast, get_format_family
from workbench.ops.memory import empty
from workbench.schemes import Scheme


def prepare_cast(
    matrix: Matrix, scheme: Scheme, importance: Array | None = None, shared_amax: float = 0.0
) -> PreparedCast:
    """Apply the scheme's rotation, and return the cast that its format family prepares."""
    column_weights = None
    if importance is not None:
        column_weights = normalize_importance(importance, matrix.shape[1], scheme).to(matrix.values.device)
    if scheme.rotate:
        matrix = _rotate_matrix(matrix, scheme.rotate)
    return get_format_family(scheme).prepare_cast(matrix, column_weights, shared_amax)


def is_data_independent(scheme: Scheme, shape: tuple[int, int]) -> bool:
    """Return whether `prepare_cast` reads and allocates nothing, so that its cast depends only on `shape`."""
    if scheme.rotate or scheme.search or not get_format_family(scheme).has_independent_blocks:
        return False
    return not scheme.draws_seed and get_block_layout(shape, scheme.block).counts != (1, 1)


def apply_rotation(
    source: torch.Tensor, size: int, target: torch.Tensor, saturates: bool = True
) -> torch.Tensor:
    """Apply the block Hadamard transform, which is its own inverse. `target` may alias `source`."""
    if source.numel():
        get_backend(source).apply_hadamard(source, target, size, saturates)
    return target


def _rotate_matrix(matrix: Matrix, size: int) -> Matrix:
    values = matrix.values
    rotated = Matrix(
        apply_rotation(values, size, empty(values.shape, torch.float32, values), saturates=False)
    )
    can_check = matrix.backend.is_synchronous and matrix.element_count > 0
    if can_check and not rotated.extrema.is_finite and matrix.extrema.is_finite:
        raise ScaleOverflowError("The input is too large to rotate in float32: scale the tensor down.")
    return rotated


def normalize_importance(importance: Array, column_count: int, scheme: Scheme) -> torch.Tensor:
    """Validate `importance` and scale it to a maximum of 1, so that a weighted error cannot overflow."""
    weights = as_floats(importance).float()
    if not scheme.search:
        raise ValueError(f"importance requires a scheme with a scale search, got {scheme}: add search=True.")
    if weights.shape != (column_count,):
        raise ValueError(
            f"importance must have shape ({column_count},), one weight a column, got {tuple(weights.shape)}."
        )
    if not weights.isfinite().all():
        raise NonFiniteError("importance must be finite, got a NaN or an infinity.")
    if (weights < 0).any():
        raise ValueError(f"importance must be non-negative, got a minimum of {float(weights.min()):g}.")
    if scheme.rotate:
        raise ValueError(
            f"importance requires rotate=0, because a rotation mixes the columns; got rotate={scheme.rotate}."
        )
    return weights / weights.max() if weights.any() else weights
