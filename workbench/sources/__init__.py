"""Loading of named tensors from files, directories, hub models and modules."""

from workbench.sources.loading import Source, load
from workbench.sources.sample import sample_activations
from workbench.sources.tensors import Tensors

__all__ = ["Source", "Tensors", "load", "sample_activations"]
