"""The interfaces of the two kinds of calibration method: channel scaling and rounding."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch

from workbench.methods.moments import CholeskyFactor, InputMoments
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import Scheme

# (weight, moments, channel_count, scheme) -> the factor that multiplies each input channel's weights
ScalingMethod: TypeAlias = Callable[[torch.Tensor, InputMoments, int, Scheme], torch.Tensor]


class RoundingProblem(NamedTuple):
    """The input of a rounding method: a weight after any channel scaling and rotation."""

    weight: torch.Tensor  # float32, out_features x in_features
    scheme: Scheme  # has no rotation, and a fixed seed if it is stochastic
    shared_amax: float  # see `quantize`
    moments: InputMoments | None  # of the original inputs; may be None unless the method sets `needs_inputs`
    column_scales: torch.Tensor | None  # the factors that multiply the inputs
    rotation_size: int

    def compute_importance(self) -> torch.Tensor:
        """Return the Hessian diagonal of the scaled and rotated inputs. Requires `needs_inputs`."""
        assert self.moments is not None
        return self.moments.compute_importance(self.column_scales, self.rotation_size)

    def get_cholesky_factor(self) -> CholeskyFactor:
        """Return the factorized Hessian of the scaled and rotated inputs. Requires `needs_hessian`."""
        assert self.moments is not None
        return self.moments.get_cholesky_factor(self.column_scales, self.rotation_size)


class RoundingResult(NamedTuple):
    weight: QuantizedTensor
    damping: float | None = None  # see `CalibratedWeight`


class RoundingMethod(NamedTuple):
    """A function that selects the codes and qparams of a weight, and its requirements."""

    quantize: Callable[[RoundingProblem], RoundingResult]
    needs_inputs: bool = False  # reads statistics of the layer's inputs
    needs_hessian: bool = False  # reads their full Hessian, not only its diagonal; implies `needs_inputs`
    needs_elementwise_rounding: bool = False  # see `FormatFamily.rounds_elementwise`
