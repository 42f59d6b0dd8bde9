"""Detailed analysis of the quantization error of one tensor."""
