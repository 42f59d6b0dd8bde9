"""The CPU backend, and the kernels that only the CPU has: `calibration`, `decoder_ops` and `ggml_blocks`."""
