"""Solve the multiple-choice knapsack problem: one option per layer, for the minimum loss at every size."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_MAX_STATE_COUNT = 16384


class ParetoFrontier:
    """The nondominated (total size, total loss) points, in ascending order of size.

    It is exact up to `_MAX_STATE_COUNT` points. Beyond that, points of similar size are merged.
    """

    def __init__(self, sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]]) -> None:
        """Build the frontier from `sizes[layer][option]` and `losses[layer][option]`."""
        self.sizes: NDArray[np.int64] = np.zeros(1, np.int64)
        self.losses: NDArray[np.float64] = np.zeros(1)
        self._steps: list[tuple[int, NDArray[np.int32]]] = []
        for option_sizes, option_losses in zip(sizes, losses, strict=True):
            total_sizes, total_losses = (
                np.add.outer(option_sizes, self.sizes).ravel(),
                np.add.outer(option_losses, self.losses).ravel(),
            )
            kept_indices = _find_nondominated(total_sizes, total_losses)
            self._steps.append((len(self.sizes), kept_indices.astype(np.int32)))
            self.sizes, self.losses = total_sizes[kept_indices], total_losses[kept_indices]

    def get_option_indices(self, point: int) -> list[int]:
        """Return the index of each layer's option at `point`."""
        option_indices = []
        for previous_point_count, kept_indices in reversed(self._steps):
            option, point = divmod(int(kept_indices[point]), previous_point_count)
            option_indices.append(option)
        return option_indices[::-1]

    def find_point_within_size(self, size: float) -> int:
        """Return the point of minimum loss within `size`, or -1 if there is none."""
        return int(np.searchsorted(self.sizes, size, side="right")) - 1

    def find_point_within_loss(self, loss: float) -> int:
        """Return the smallest point whose loss is at most `loss`, or else the last point."""
        return min(int(np.searchsorted(-self.losses, -loss)), len(self.sizes) - 1)


def _find_nondominated(sizes: NDArray[np.int64], losses: NDArray[np.float64]) -> NDArray[np.intp]:
    order = np.lexsort((losses, sizes))
    running_min_loss = np.minimum.accumulate(np.concatenate([[np.inf], losses[order][:-1]]))
    kept_indices = order[losses[order] < running_min_loss]
    if len(kept_indices) > _MAX_STATE_COUNT:
        buckets = (
            (sizes[kept_indices] - sizes[kept_indices[0]])
            * _MAX_STATE_COUNT
            // (sizes[kept_indices[-1]] - sizes[kept_indices[0]])
        )
        is_last_in_bucket = np.diff(buckets, append=buckets[-1] + 1) > 0
        is_last_in_bucket[0] = True  # the smallest size must remain selectable
        kept_indices = kept_indices[is_last_in_bucket]
    return kept_indices
