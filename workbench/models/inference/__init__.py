"""Quantized modules, their substitution into a model, and fused decoder layers."""
