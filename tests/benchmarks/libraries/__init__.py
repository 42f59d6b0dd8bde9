"""One module per library. Its `CASES` maps a workload type to a function that yields the cases."""
