"""Quantize the weights of a model, using statistics of their inputs, and cache the results."""
