"""GEMM in the style of BLIS: one macrokernel with a pluggable microkernel and epilogue."""
