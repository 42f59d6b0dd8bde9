"""Infrastructure for long computations: cache keys, the on-disk result store, and executors."""
