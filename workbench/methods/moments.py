"""The second moments of a layer's inputs, which calibration keeps instead of the inputs."""

from typing import NamedTuple

import torch

from workbench.exceptions import NonFiniteError
from workbench.ops.arrays import make_contiguous
from workbench.ops.memory import empty
from workbench.ops.preprocessing import apply_rotation

DAMPING = 0.01  # as a fraction of the mean diagonal
# Shrinks the off-diagonal terms, because correlations overfit a small calibration set.
SHRINKAGE = 0.15
_HESSIAN_BLOCK_SIZE = 192
_ROWS_PER_CHUNK = 2048


class CholeskyFactor(NamedTuple):
    """The damped Hessian equals L L^T after its rows and columns are permuted by `order`."""

    upper: torch.Tensor  # L^T
    order: torch.Tensor  # from the least important column to the most
    damping: float


class InputMoments:
    """Sums over the rows of a layer's input. Only GPTQ and rotations need `with_hessian`."""

    def __init__(self, column_count: int, with_hessian: bool, shrinkage: float = SHRINKAGE) -> None:
        self._shrinkage = shrinkage
        self.row_count = self._symmetrized_row_count = 0
        self.channel_amax = torch.zeros(column_count, dtype=torch.float32, device="cpu")
        self._square_sums = self.channel_amax.clone()
        self._gram_matrix = self.channel_amax.new_zeros(column_count, column_count) if with_hessian else None
        self._factors: dict[int, CholeskyFactor] = {}

    def add(self, rows: torch.Tensor) -> "InputMoments":
        for x in torch.split(rows, _ROWS_PER_CHUNK) if len(rows) else ():
            x = x.float()
            self.row_count += len(x)
            torch.maximum(self.channel_amax, x.abs().amax(0), out=self.channel_amax)
            self._square_sums += x.square().sum(0)
            if self._gram_matrix is not None:
                # The matrix is symmetric, so only its upper blocks are accumulated.
                for start in range(0, x.shape[1], _HESSIAN_BLOCK_SIZE):
                    block = slice(start, start + _HESSIAN_BLOCK_SIZE)
                    self._gram_matrix[block, start:].addmm_(x[:, block].T, x[:, start:])
        if not self._square_sums.sum().isfinite():
            raise NonFiniteError(
                "The layer's inputs contain a NaN, an infinity or values whose squares overflow."
            )
        return self

    @property
    def mean_squares(self) -> torch.Tensor:
        return self._square_sums / max(self.row_count, 1)

    @property
    def mean_square_prior(self) -> float:
        """One median row's contribution to a mean square: a prior for channels that were always zero."""
        nonzero = self.mean_squares[self._square_sums > 0]
        return float(nonzero.median()) / self.row_count if len(nonzero) else 0.0

    def compute_hessian(self) -> torch.Tensor:
        """Return the mean of x x^T."""
        assert self._gram_matrix is not None
        gram = self._gram_matrix
        if self._symmetrized_row_count != self.row_count:
            for end in range(_HESSIAN_BLOCK_SIZE, len(gram), _HESSIAN_BLOCK_SIZE):
                block = slice(end - _HESSIAN_BLOCK_SIZE, end)
                gram[end:, block] = gram[block, end:].T
            self._symmetrized_row_count = self.row_count
        return torch.div(gram, max(self.row_count, 1), out=empty(gram.shape, torch.float32))

    def compute_importance(self, scales: torch.Tensor | None, rotation: int) -> torch.Tensor:
        """Return the Hessian diagonal of the inputs after multiplying them by `scales` and rotating."""
        if rotation:
            return _transform_hessian(self.compute_hessian(), scales, rotation).diagonal().clamp(min=0)
        return self.mean_squares if scales is None else self.mean_squares * scales.square()

    def get_cholesky_factor(self, scales: torch.Tensor | None = None, rotation: int = 0) -> CholeskyFactor:
        """Return the factorized Hessian. Without `scales`, it is cached per rotation size."""
        if scales is not None:
            return self._factorize(scales, rotation)
        if rotation not in self._factors:
            self._factors[rotation] = self._factorize(None, rotation)
        return self._factors[rotation]

    def _factorize(self, scales: torch.Tensor | None, rotation: int) -> CholeskyFactor:
        """Factorize with increasing damping: zero channels or too few rows make the Hessian singular."""
        mean_diagonal = float(self.mean_squares.mean()) or 1.0
        for damping in (DAMPING * 10**power for power in range(8)):
            hessian = self.compute_hessian().div_(mean_diagonal).mul_(1 - self._shrinkage)
            hessian.diagonal().copy_(self.mean_squares / mean_diagonal + damping)
            hessian = _transform_hessian(hessian, scales, rotation)
            order = hessian.diagonal().argsort(stable=True)
            lower, failed = torch.linalg.cholesky_ex(hessian[order].index_select(1, order))
            if not failed:
                return CholeskyFactor(lower.T.contiguous(), order, damping)
        raise NonFiniteError(
            f"The Hessian of the layer's inputs cannot be factorized with damping={damping:g}."
        )


def _transform_hessian(hessian: torch.Tensor, scales: torch.Tensor | None, rotation: int) -> torch.Tensor:
    if scales is not None:
        hessian.mul_(scales).mul_(scales[:, None])
    if rotation:
        hessian = make_contiguous(apply_rotation(hessian, rotation, hessian).T)
        apply_rotation(hessian, rotation, hessian)
    return hessian
