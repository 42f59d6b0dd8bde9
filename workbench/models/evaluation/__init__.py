"""Measure the quality, the per-layer sensitivity and the throughput of quantized models."""
