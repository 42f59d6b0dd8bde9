"""Adapters with other libraries' signatures and byte layouts. See docs/interop.md."""

from workbench.interop import bitsandbytes, deepspeed, gguf, tilekernels
from workbench.interop.torch_dtypes import from_torch, to_torch

__all__ = ["bitsandbytes", "deepspeed", "from_torch", "gguf", "tilekernels", "to_torch"]
