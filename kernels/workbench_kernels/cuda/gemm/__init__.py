"""GEMM and GEMV kernels on tensor cores."""
