"""Plots of result tables. Each function accepts ``ax=`` and returns axes that display in a notebook."""

from workbench.plot.activations import outliers, outputs
from workbench.plot.by_tensor import tensors
from workbench.plot.columns import curves, ranking
from workbench.plot.format_levels import levels
from workbench.plot.layers import plan, sensitivity
from workbench.plot.model_quality import tradeoff
from workbench.plot.pareto_front import pareto
from workbench.plot.roofline_plot import roofline
from workbench.plot.speed import throughput
from workbench.plot.sqnr_heatmap import heatmap
from workbench.plot.tensor_views import close_up, error_map, histogram
from workbench.plot.tuning_history import tuning

__all__ = [
    "close_up",
    "curves",
    "error_map",
    "heatmap",
    "histogram",
    "levels",
    "outliers",
    "outputs",
    "pareto",
    "plan",
    "ranking",
    "roofline",
    "sensitivity",
    "tensors",
    "throughput",
    "tradeoff",
    "tuning",
]
