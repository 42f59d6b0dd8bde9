"""Error sweeps: the quantization error of many schemes on many tensors, as a tidy table."""

from workbench.sweeps.runner import Sweep, sweep
from workbench.sweeps.summary import summarize

__all__ = ["Sweep", "summarize", "sweep"]
