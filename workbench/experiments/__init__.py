"""Utilities for users' own experiments: the accuracy of a result, and the speed of competing calls."""

from workbench.experiments.accuracy import sqnr_db
from workbench.experiments.speed import race

__all__ = ["race", "sqnr_db"]
