"""Roofline plot of matmul benchmarks."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from workbench.plot.canvas import add_notes, escape_plot_text, prepare_axes, set_decimal_log_ticks
from workbench.plot.formatting import format_name_list, truncate_name
from workbench.plot.style import MUTED_COLOR, TEXT_COLOR, get_family_style
from workbench.plot.tables import validate_table

MARKERS = "osD^vPXh"  # with more schemes than markers, the legend lists families
OPERATION_STYLES: dict[str, tuple[Any, str]] = {
    "linear": ("-", "float inputs"),
    "linear_int8": ("--", "int8 inputs"),
}


def roofline(speeds: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the matmuls of a table from ``wb.benchmark`` against the memory and compute ceilings.

    Each line is one scheme and operation; larger batches lie further right. A ceiling is drawn only if
    it limits at least one matmul.
    """
    validate_table(
        speeds,
        {"scheme", "operation", "batch", "gop_per_s", "gb_per_s", "limit", "share_of_limit"},
        "wb.benchmark",
    )
    matmuls = speeds[speeds["batch"].notna()]
    timed = matmuls.dropna(subset="gop_per_s").sort_values("batch", kind="stable")
    if timed.empty:
        raise ValueError(
            f"speeds must have matmul timings, but has no timed product in {len(speeds):,} rows; "
            "pass batches= to wb.benchmark"
        )
    timed = timed.assign(
        intensity=timed["gop_per_s"] / timed["gb_per_s"], ceiling=timed["gop_per_s"] / timed["share_of_limit"]
    )
    timed.attrs = {}  # pandas would copy them for every line
    ax = prepare_axes(ax, "Products under the roofline", height=5)
    ax.set(
        xscale="log", yscale="log", xlabel="operations for each byte moved", ylabel="GOP/s, higher is better"
    )
    ax.set(
        xlim=(timed["intensity"].min() / 1.6, timed["intensity"].max() * 1.6),
        ylim=(timed["gop_per_s"].min() / 1.6, timed["ceiling"].max() * 1.6),
    )
    ax.grid(True)
    for axis in (ax.xaxis, ax.yaxis):
        set_decimal_log_ticks(axis)

    labels_each_scheme = timed["scheme"].nunique() <= len(MARKERS)
    legend_handles: dict[str, Line2D] = {}
    for (scheme, operation), rows in timed.groupby(["scheme", "operation"], sort=False):
        family = rows["family"].iloc[0]
        color, marker = get_family_style(family)
        label = truncate_name(str(scheme)) if labels_each_scheme else family
        if label not in legend_handles:
            marker = MARKERS[len(legend_handles)] if labels_each_scheme else marker
            legend_handles[label] = Line2D(
                [], [], color=color, marker=marker, linestyle="none", label=escape_plot_text(label)
            )
        ax.plot(
            rows["intensity"],
            rows["gop_per_s"],
            color=color,
            linestyle=OPERATION_STYLES[str(operation)][0],
            linewidth=1.2 if labels_each_scheme else 0.4,
            marker=legend_handles[label].get_marker(),
            markerfacecolor=color if operation == "linear" else "white",
            markersize=5 if labels_each_scheme else 3,
        )
    _draw_ceilings(ax, timed)

    handles = list(legend_handles.values())
    handles += [
        Line2D(
            [], [], color=MUTED_COLOR, linestyle=OPERATION_STYLES[name][0], label=OPERATION_STYLES[name][1]
        )
        for name in timed["operation"].unique()
    ]
    batches = format_name_list(map(str, timed["batch"].unique()), 10)
    ax.legend(
        handles=handles,
        loc="lower right",
        fontsize=8.5,
        edgecolor="none",
        labelcolor=TEXT_COLOR,
        title=f"batches {batches}",
        title_fontsize=8.5,
        alignment="left",
    )
    untimed = matmuls[matmuls["gop_per_s"].isna()].groupby("status")
    add_notes(ax, [f"Not timed ({status}): {format_name_list(rows['scheme'])}" for status, rows in untimed])
    return ax


def _draw_ceilings(ax: Axes, timed: pd.DataFrame) -> None:
    left, right = ax.get_xlim()
    text_style: dict[str, Any] = {"size": 8.5, "color": TEXT_COLOR, "textcoords": "offset points"}
    memory_bound, compute_bound = (timed[timed["limit"] == limit] for limit in ("memory", "compute"))
    gb_per_s = (memory_bound["ceiling"] / memory_bound["intensity"]).max() if len(memory_bound) else np.inf
    if len(memory_bound):
        ridge = compute_bound["ceiling"].max() / gb_per_s if len(compute_bound) else right
        ax.plot([left, ridge], [left * gb_per_s, ridge * gb_per_s], color=TEXT_COLOR, linewidth=1.4)
        middle = np.sqrt(left * ridge)
        ax.annotate(
            f"memory, {gb_per_s:,.0f} GB/s", (middle, middle * gb_per_s), (-6, 4), ha="right", **text_style
        )
    # Merge ceilings within 10% of each other, since their labels would overlap.
    compute_bound = compute_bound.sort_values("ceiling")
    for _, rows in compute_bound.groupby((compute_bound["ceiling"].pct_change() > 0.1).cumsum()):
        gop_per_s = float(rows["ceiling"].max())
        ax.plot([max(left, gop_per_s / gb_per_s), right], [gop_per_s] * 2, color=TEXT_COLOR, linewidth=1.4)
        operand_types = np.where(rows["bits"] <= 4, "int8 x 4-bit", "int8 x 8-bit")
        label = " and ".join(np.unique(np.where(rows["operation"] == "linear", "float", operand_types)))
        ax.annotate(f"{label}, {gop_per_s:,.0f} GOP/s", (right, gop_per_s), (-2, 3), ha="right", **text_style)
