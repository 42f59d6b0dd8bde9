"""Quantization and matrix kernels. They take addresses and scalars, and check nothing."""
