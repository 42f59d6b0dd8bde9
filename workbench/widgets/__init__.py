"""Interactive notebook widgets."""

from workbench.widgets.builder import SweepBuilder, sweep_builder
from workbench.widgets.inspector import Inspector, explore

__all__ = ["Inspector", "SweepBuilder", "explore", "sweep_builder"]
