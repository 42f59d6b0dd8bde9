"""Load a model, and find the layers to quantize."""

from workbench.models.loading.pretrained import load_model, load_tokenizer

__all__ = ["load_model", "load_tokenizer"]
