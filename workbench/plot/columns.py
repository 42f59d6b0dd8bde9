"""Line plots and bar charts of arbitrary table columns."""

from itertools import cycle
from typing import Literal

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from workbench.plot.canvas import (
    add_legend_row,
    add_notes,
    escape_plot_text,
    prepare_axes,
    set_decimal_log_ticks,
)
from workbench.plot.formatting import (
    format_axis_label,
    format_count,
    format_decibels,
    format_name_list,
    truncate_name,
)
from workbench.plot.labels import LineEndLabels
from workbench.plot.style import MUTED_COLOR, NEUTRAL_COLORS, get_family_style, sort_families
from workbench.plot.tables import (
    describe_coverage,
    get_row_families,
    get_scheme_summary,
    select_same_tensors,
    validate_table,
)

MAX_BARS = 30
MAX_STYLED_LINES, MAX_MARKED_POINTS, MAX_EXPLICIT_TICKS = 16, 12, 8
LINE_STYLES = ("-", "--", ":", "-.")


def curves(
    table: pd.DataFrame,
    x: str,
    y: str,
    by: str = "scheme",
    *,
    log: Literal["", "x", "y", "xy"] = "",
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot column ``y`` against column ``x``, with a labelled line for each value of column ``by``.

    A line whose rows are of one format family has that family's colour. Duplicate (``by``, ``x``) pairs
    raise ValueError.
    """
    validate_table(table, {x, y, by}, "a measurement")
    table = table if by == "tensor" else select_same_tensors(table)
    if (duplicates := table[table.duplicated([by, x])]).size:
        first = duplicates.iloc[0]
        raise ValueError(
            f"table must have one row per ({by}, {x}) pair, but {first[by]} has several rows "
            f"with {x} = {first[x]}; summarize or filter the table first"
        )
    ax = prepare_axes(ax, title or f"{format_axis_label(y)}, by {format_axis_label(x)}", height=4.2)
    ax.set(xlabel=escape_plot_text(format_axis_label(x)), ylabel=escape_plot_text(format_axis_label(y)))
    ax.set(xscale="log" if "x" in log else "linear", yscale="log" if "y" in log else "linear")
    ax.grid(True)

    rows = table.assign(_family=get_row_families(table, by))
    rows.attrs = {}  # pandas would copy them for every line
    coordinates = rows[[x, y]].astype(float)
    is_drawn = (
        (coordinates.abs() < np.inf) & ((coordinates > 0) | np.array(["x" not in log, "y" not in log]))
    ).all(axis=1)
    is_dense, neutral_colors, style_indices = (
        rows[by].nunique() > MAX_STYLED_LINES,
        cycle(NEUTRAL_COLORS),
        dict[str, int](),
    )
    lines = []
    for name, points in rows[is_drawn].sort_values(x, kind="stable").groupby(by, sort=False, observed=True):
        has_family = points["_family"].nunique(dropna=False) == 1 and points["_family"].notna().all()
        color, marker = (
            get_family_style(points["_family"].iloc[0]) if has_family else (next(neutral_colors), "o")
        )
        style_indices[color] = style_indices.get(color, -1) + 1
        lines += ax.plot(
            points[x].astype(float),
            points[y].astype(float),
            color=color,
            linestyle="-" if is_dense else LINE_STYLES[style_indices[color] % len(LINE_STYLES)],
            linewidth=0.6 if is_dense else 1.6,
            marker=marker if len(points) == 1 or (len(points) <= MAX_MARKED_POINTS and not is_dense) else "",
            markersize=4.5,
            label=escape_plot_text(truncate_name(str(name), 30)),
        )
    for axis in (ax.xaxis, ax.yaxis):
        if axis.get_scale() == "log":
            set_decimal_log_ticks(axis)
    ticks = rows.loc[is_drawn, x].astype(float).unique()
    if "x" in log and 0 < len(ticks) <= MAX_EXPLICIT_TICKS:
        ax.set_xticks(ticks)
    ax.add_artist(LineEndLabels(ax, lines))
    notes = describe_coverage(table)
    if len(omitted := rows[by][~is_drawn].astype(str)):
        notes.append(
            f"No place on these axes: {format_count(len(omitted), 'row')} ({format_name_list(omitted)})"
        )
    add_notes(ax, notes)
    return ax


def ranking(
    table: pd.DataFrame,
    value: str = "sqnr_db",
    by: str = "scheme",
    *,
    title: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot column ``value`` as bars, the largest first. A sweep's table is summarized by scheme first."""
    validate_table(table, {by}, "a measurement")
    table = table if by == "tensor" else select_same_tensors(table)
    rows = (
        get_scheme_summary(table) if by == "scheme" and {"tensor", "status", "mse"} <= set(table) else table
    )
    validate_table(rows, {value}, "a measurement")
    if rows[by].duplicated().any():
        raise ValueError(
            f"table must have one row per {by}, but {rows[by][rows[by].duplicated()].iloc[0]} "
            "has several rows; summarize or filter the table first"
        )
    rows = rows.assign(_family=get_row_families(rows, by))
    is_drawn = np.isfinite(rows[value].astype(float))
    omitted_masks = {"Infinite": rows[value].abs() == np.inf, "No figure": rows[value].isna()}
    notes = [
        f"{case}, so not drawn: {format_name_list(map(str, rows[by][mask]))}"
        for case, mask in omitted_masks.items()
        if mask.any()
    ]
    notes += describe_coverage(table)
    if "failed_tensors" in rows:
        has_more_failures = is_drawn & (rows["failed_tensors"] > rows["failed_tensors"].min())
        is_drawn &= ~has_more_failures
        if (failed := rows[by][has_more_failures]).size:
            notes.append(
                f"Failed on tensors that others cover, so not drawn: {format_name_list(map(str, failed))}"
            )
        if (failed := rows[by][is_drawn & (rows["failed_tensors"] > 0)]).size:
            notes.append(f"Some tensors failed: {format_name_list(map(str, failed))}")
    bars = rows[is_drawn].sort_values(value, ascending=False, kind="stable")
    if len(bars) > MAX_BARS:
        notes.append(f"The highest and lowest {MAX_BARS // 2} of {len(bars):,}.")
        bars = pd.concat([bars.head(MAX_BARS // 2), bars.tail(MAX_BARS // 2)])

    families = sort_families(bars["_family"].dropna())
    height = 1.3 + 0.24 * max(len(bars), 2)
    ax = prepare_axes(
        ax, title or f"{format_axis_label(value)}, by {by}", height, legend_row=len(families) > 1
    )
    colors = [
        MUTED_COLOR if pd.isna(family) else get_family_style(family).color for family in bars["_family"]
    ]
    bar_container = ax.barh(range(len(bars)), bars[value].astype(float), height=0.72, color=colors)
    bar_labels = [
        format_decibels(number) if value.endswith("_db") else f"{number:.4g}" for number in bars[value]
    ]
    if "bits_per_value" in bars and value != "bits_per_value":
        bar_labels = [
            f"{text} at {bits:.2f} bits"
            for text, bits in zip(bar_labels, bars["bits_per_value"], strict=True)
        ]
    ax.bar_label(bar_container, bar_labels, padding=4, size=8, color=MUTED_COLOR)
    ax.set_yticks(range(len(bars)), [escape_plot_text(truncate_name(str(name))) for name in bars[by]])
    ax.set(
        xlabel=escape_plot_text(format_axis_label(value)), ylim=(max(len(bars), 1) - 0.4, -0.6), xmargin=0.18
    )
    ax.tick_params(axis="y", length=0)
    if len(families) > 1:
        add_legend_row(
            ax,
            [Patch(color=get_family_style(name).color, label=escape_plot_text(name)) for name in families],
        )
    add_notes(ax, notes)
    return ax
