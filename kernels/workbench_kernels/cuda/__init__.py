"""CUDA kernels, traced like the CPU kernels and with the same codecs. Each thread is one lane."""
