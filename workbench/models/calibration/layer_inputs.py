"""The source of the input statistics that layers are calibrated on."""

from functools import cached_property
from typing import Protocol

from workbench.models.calibration.observers import MomentsCallback, collect_moments
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import Layer
from workbench.models.loading.reference_model import ReferenceModel


class LayerInputs(Protocol):
    def get_digest(self, layer_name: str) -> str:
        """Return a digest of everything, other than the reference model, that determines the layer's inputs.

        It is part of the cache key. If the inputs pass through quantized layers, it must cover their keys.
        """

    def stream_moments(self, layers: list[Layer], with_hessian: bool, on_complete: MomentsCallback) -> None:
        """Call `on_complete(layer, moments)` once for each of `layers`."""


class ReferenceInputs:
    """The inputs in the unquantized model, which make each layer's result independent of the other layers."""

    def __init__(self, reference_model: ReferenceModel, batch: Batch) -> None:
        self._reference_model, self._batch = reference_model, batch

    @cached_property
    def _batch_digest(self) -> str:
        return self._batch.compute_digest()

    def get_digest(self, layer_name: str) -> str:
        return self._batch_digest

    def stream_moments(self, layers: list[Layer], with_hessian: bool, on_complete: MomentsCallback) -> None:
        collect_moments(self._reference_model, self._batch, layers, with_hessian, on_complete)
