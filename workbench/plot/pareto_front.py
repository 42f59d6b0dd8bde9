"""Plot of SQNR against bits per value, with the Pareto front."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench.plot.canvas import add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import format_count, format_name_list
from workbench.plot.labels import PointLabels
from workbench.plot.style import MUTED_COLOR, TEXT_COLOR, THIN_MARKERS, get_family_style, sort_families
from workbench.plot.tables import describe_coverage, get_scheme_summary
from workbench.sweeps.summary import select_best_per_bit_budget

DB_PER_BIT = 20 * math.log10(2)
EXACT_HEADROOM_DB = 6.0
MAX_FULLY_LABELLED_SCHEMES = 6
MAX_FULLY_LABELLED_FRONT = 20


def pareto(errors: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot SQNR against bits per value, one point per scheme, and label the Pareto front.

    ``errors`` comes from ``wb.sweep`` or ``wb.summarize``. On a long front, only the best scheme within
    each half bit is labelled. The dashed line is the rate-distortion bound for i.i.d. Gaussian values;
    tensors with structure can exceed it.
    """
    summary = get_scheme_summary(errors)
    ax = prepare_axes(ax, "Error against size", height=5.4)
    ax.set(xlabel="bits per value, scales included", ylabel="SQNR (dB), higher is better")
    ax.grid(True)
    ax.xaxis.set_major_formatter(lambda bits, _: f"{bits:g}" if bits >= 0 else "")
    ax.xaxis.set_major_locator(MaxNLocator(10, steps=[1, 2, 5, 10]))

    points = summary.dropna(subset=["sqnr_db", "bits_per_value"])
    notes = [*_describe_failures(summary), *describe_coverage(summary)]
    if not points.empty:
        is_exact = np.isposinf(points["sqnr_db"])
        exact_level_db = points["sqnr_db"][~is_exact].to_numpy().max(initial=0) + EXACT_HEADROOM_DB
        points = points.assign(height=points["sqnr_db"].clip(upper=exact_level_db))
        if is_exact.any():
            ax.axhline(
                exact_level_db, color=MUTED_COLOR, linewidth=0.8, linestyle=":", label="exact: no error"
            )
        labelled = _select_labelled_points(points).sort_values("height", kind="stable")
        _draw_schemes(ax, points)
        _draw_front(ax, points, labelled)
        ax.legend(loc="upper left", fontsize=8.5, edgecolor="none", labelcolor=TEXT_COLOR)
        # Redraw the labelled points, so that no other point covers them.
        _draw_schemes(ax, labelled, in_legend=False)
    add_notes(ax, notes)
    return ax


def _draw_schemes(ax: Axes, points: pd.DataFrame, in_legend: bool = True) -> None:
    for family in sort_families(points["family"]):
        family_rows = points[points["family"] == family]
        color, marker = get_family_style(family)
        has_failures = family_rows["failed_tensors"] > 0
        ax.scatter(
            family_rows["bits_per_value"],
            family_rows["height"],
            s=np.where(family_rows["pareto"], 44, 26) * (1.7 if marker in THIN_MARKERS else 1),
            marker=marker,
            facecolors=["white" if is_hollow else color for is_hollow in has_failures],
            edgecolors=[color if is_hollow else "white" for is_hollow in has_failures],
            linewidths=[1.0 if is_hollow else 0.4 for is_hollow in has_failures],
            label=escape_plot_text(family) if in_legend else None,
            zorder=5,
        )


def _draw_front(ax: Axes, points: pd.DataFrame, labelled: pd.DataFrame) -> None:
    sizes, heights = points["bits_per_value"], points["height"]
    size_span, height_span = max(np.ptp(sizes), 1.0), max(np.ptp(heights), DB_PER_BIT)
    # Reserve space for the labels to the left of the front.
    ax.set_xlim(sizes.min() - 0.32 * size_span, sizes.max() + 0.06 * size_span)
    top = max(heights.max(), DB_PER_BIT * sizes.min())  # high enough to show the bound
    ax.set_ylim(heights.min() - 0.06 * height_span, top + 0.1 * height_span)

    front = points[points["pareto"]]
    ax.step(
        front["bits_per_value"],
        front["height"],
        where="post",
        color=TEXT_COLOR,
        linewidth=0.9,
        label="Pareto front",
    )
    bits = np.array([0.0, 64.0])
    (bound,) = ax.plot(
        bits, DB_PER_BIT * bits, "--", color=MUTED_COLOR, linewidth=0.9, label="Gaussian bound, 6.02 dB a bit"
    )
    positions = labelled[["bits_per_value", "height"]].to_numpy(dtype=float)
    ax.add_artist(PointLabels(ax, positions, list(labelled["scheme"]), avoid=bound))


def _select_labelled_points(points: pd.DataFrame) -> pd.DataFrame:
    if len(points) <= MAX_FULLY_LABELLED_SCHEMES:
        return points
    front = points[points["pareto"]]
    return front if len(front) <= MAX_FULLY_LABELLED_FRONT else select_best_per_bit_budget(front)


def _describe_failures(summary: pd.DataFrame) -> list[str]:
    is_missing = summary["sqnr_db"].isna()
    schemes_by_case = {
        "Not drawn, for want of a figure": summary["scheme"][is_missing],
        "Hollow, as some tensors failed": summary["scheme"][~is_missing & (summary["failed_tensors"] > 0)],
    }
    return [
        f"{case}: {format_count(len(names), 'scheme')} ({format_name_list(names)})"
        for case, names in schemes_by_case.items()
        if len(names)
    ]
