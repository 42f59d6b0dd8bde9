"""Conversion to and from ggml's interleaved blocks. The kernel takes addresses and validates nothing."""

from workbench_kernels.cpu.ggml_blocks import BlockType, convert_blocks

__all__ = ["BlockType", "convert_blocks"]
