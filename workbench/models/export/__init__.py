"""Export a quantized model as a safetensors, compressed-tensors or GGUF checkpoint."""

from workbench.models.export.native import load_quantized_model
from workbench.models.export.targets import export

__all__ = ["export", "load_quantized_model"]
