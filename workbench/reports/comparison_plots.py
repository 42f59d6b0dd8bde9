"""Plots that compare runs. Colour encodes the format family, so runs differ by line style and marker."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter

from workbench.plot.canvas import add_legend_row, escape_plot_text, prepare_axes
from workbench.plot.formatting import truncate_name
from workbench.plot.style import MUTED_COLOR, TEXT_COLOR, get_family_style, sort_families

_LINE_STYLES: list[Any] = ["-", "--", ":", "-."]
_MARKERS = "osD^vP"


def plot_pareto_fronts(summaries: Mapping[str, pd.DataFrame]) -> Axes:
    ax = prepare_axes(None, "The Pareto front of each run", height=4.6)
    ax.set(xlabel="bits per value, scales included", ylabel="SQNR (dB), higher is better")
    ax.grid(True)
    handles, families = [], []
    for (label, summary), line_style, marker in zip(summaries.items(), cycle(_LINE_STYLES), cycle(_MARKERS)):
        front = summary[summary["pareto"] & np.isfinite(summary["sqnr_db"])]
        sizes, heights = front["bits_per_value"], front["sqnr_db"]
        ax.step(sizes, heights, line_style, where="post", color=TEXT_COLOR, linewidth=0.9)
        ax.scatter(
            sizes,
            heights,
            30,
            _get_family_colors(front),
            marker=marker,
            edgecolors="white",
            linewidths=0.4,
            zorder=3,
        )
        handles.append(
            Line2D(
                [],
                [],
                linestyle=line_style,
                marker=marker,
                color=TEXT_COLOR,
                lw=0.9,
                ms=5,
                label=_format_run_label(label),
            )
        )
        families += list(front["family"])
    ax.legend(
        handles=handles + _build_legend_handles(families),
        fontsize=8.5,
        edgecolor="none",
        labelcolor=TEXT_COLOR,
        handlelength=3,
    )
    return ax


def plot_speed_ratios(first: str, timings: Mapping[str, pd.DataFrame]) -> Axes:
    """Plot speed relative to run ``first``. Each table has the columns `case`, `family` and `ratio`."""
    groups = [
        (case if len(timings) == 1 else f"{_format_run_label(label)}: {case}", rows)
        for label, table in timings.items()
        for case, rows in table.groupby("case", sort=False)
    ]
    ax = prepare_axes(
        None, "Speed of each operation", height=1.4 + 0.3 * max(len(groups), 2), legend_row=True
    )
    for index, (_, rows) in enumerate(groups):
        heights = index + np.linspace(-0.3, 0.3, len(rows) + 2)[1:-1]
        ax.scatter(
            rows["ratio"], heights, 26, _get_family_colors(rows), edgecolors="white", linewidths=0.4, zorder=3
        )
    ax.axvline(1, color=MUTED_COLOR, linewidth=0.9)
    run_label = _format_run_label(next(iter(timings))) if len(timings) == 1 else "each run"
    ax.set(
        xscale="log",
        xlabel=f"speed of {run_label} over that of {_format_run_label(first)}",
        ylim=(len(groups) - 0.4, -0.6),
    )
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, 0.78), max(high, 1.28))
    tick_multiples = (
        (1,) if high / low > 200 else (1, 2, 5) if high / low > 8 else (1, 1.25, 1.5, 2, 3, 4, 5, 6.5, 8)
    )
    ax.xaxis.set(major_locator=LogLocator(subs=tick_multiples), minor_formatter=NullFormatter())
    ax.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}x")
    ax.set_yticks(range(len(groups)), [str(name) for name, _ in groups])
    ax.tick_params(axis="y", length=0)
    ax.tick_params(axis="x", which="minor", length=0)
    ax.grid(True)
    add_legend_row(ax, _build_legend_handles([family for _, rows in groups for family in rows["family"]]))
    return ax


def _format_run_label(label: str) -> str:
    return escape_plot_text(truncate_name(label))


def _get_family_colors(rows: pd.DataFrame) -> list[str]:
    return [get_family_style(family).color for family in rows["family"]]


def _build_legend_handles(families: list[str]) -> list[Line2D]:
    return [
        Line2D(
            [],
            [],
            linestyle="none",
            marker="o",
            color=get_family_style(family).color,
            label=escape_plot_text(family),
        )
        for family in sort_families(families)
    ]
