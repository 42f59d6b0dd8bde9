"""SIMD kernels that numba compiles for the host CPU and runs on its thread pool."""
