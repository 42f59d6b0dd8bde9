"""Benchmarks against other libraries: `python -m tests.benchmarks [name filters]`."""
