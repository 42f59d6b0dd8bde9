"""The CUDA backend: workspace allocation, prepacking and kernel launches on torch's current stream."""
