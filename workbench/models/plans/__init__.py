"""The `Plan` type and its file format. The search that produces a plan is in `planning`."""
