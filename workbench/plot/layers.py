"""Heat maps of a model's layers, with a row per layer kind and a column per decoder layer."""

from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import BoundaryNorm, ListedColormap, LogNorm, Normalize

from workbench.models.loading.layers import parse_layer_name
from workbench.plot.canvas import add_notes, escape_plot_text, prepare_axes, set_decimal_log_ticks
from workbench.plot.formatting import truncate_name
from workbench.plot.style import MUTED_COLOR, TEXT_COLOR
from workbench.plot.tables import validate_table

_MAX_BARS, _MAX_COLUMN_LABELS, _MAX_COLORBAR_TICKS = 30, 40, 12


def sensitivity(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot each layer's share of the KL, from ``wb.sensitivity``. A table by kind or block gives bars."""
    validate_table(table, {"kl_share", "values_share"}, "wb.sensitivity")
    if "layer" not in table or not table["kl_share"].gt(0).any():
        return _draw_share_bars(table, ax)
    shares = 100 * table["kl_share"]
    norm = LogNorm(max(shares[shares > 0].min(), shares.max() / 300), shares.max() * 1.001, clip=True)
    ax, mesh = _draw_layer_heatmap(
        table, shares.clip(lower=norm.vmin), "Where the KL comes from", "YlOrRd", norm, ax
    )
    colorbar_axis = _add_colorbar(ax, mesh, "share of the KL").ax.yaxis
    set_decimal_log_ticks(colorbar_axis)
    colorbar_axis.set_major_formatter("{x:g}%")
    totals = table.groupby("kind", sort=False)["kl_share"].sum()
    ax.set_yticklabels(
        [escape_plot_text(f"{truncate_name(str(kind), 32)}, {share:.0%}") for kind, share in totals.items()]
    )
    return ax


def plan(plan: Any, *, ax: Axes | None = None) -> Axes:
    """Plot each layer's bits per value, from a plan or its table."""
    table = getattr(plan, "table", plan)
    validate_table(table, {"layer", "bits_per_value"}, "a plan")
    layers = pd.DataFrame([parse_layer_name(name) for name in table["layer"]], table.index, ["block", "kind"])
    sizes = (table["bits_per_value"] * 2).round() / 2
    levels = np.sort(sizes.dropna().unique())
    colors = ListedColormap(colormaps["YlGnBu"](np.linspace(0.12, 0.9, len(levels))))
    norm = BoundaryNorm(np.arange(len(levels) + 1) - 0.5, len(levels))
    ranks = sizes.map({level: rank for rank, level in enumerate(levels)})
    ax, mesh = _draw_layer_heatmap(layers, ranks, "Bits for each layer", colors, norm, ax)
    colorbar, stride = (
        _add_colorbar(ax, mesh, "bits per value, to half a bit"),
        -(-len(levels) // _MAX_COLORBAR_TICKS),
    )
    colorbar.set_ticks(range(0, len(levels), stride), labels=[f"{level:g}" for level in levels[::stride]])
    return ax


def _draw_layer_heatmap(
    layers: pd.DataFrame, values: "pd.Series[Any]", title: str, colors: Any, norm: Normalize, ax: Axes | None
) -> tuple[Axes, QuadMesh]:
    rows, kinds = pd.factorize(layers["kind"])
    columns, blocks = pd.factorize(layers["block"].fillna(""))
    cells = np.full((len(kinds), len(blocks)), np.nan)
    np.fmax.at(cells, (rows, columns), values.to_numpy(float))
    ax = prepare_axes(ax, title, height=1.4 + 0.26 * max(len(kinds), 3))
    mesh = ax.pcolormesh(cells, cmap=colors, norm=norm, edgecolors="white", linewidth=0.8)
    prefix = _find_common_prefix([name for name in blocks if name])
    names = [truncate_name(name.removeprefix(f"{prefix}."), 16) or "other" for name in blocks]
    stride, needs_rotation = -(-len(names) // _MAX_COLUMN_LABELS), max(map(len, names)) * len(names) > 80
    ax.set_xticks(
        np.arange(len(names))[::stride] + 0.5,
        map(escape_plot_text, names[::stride]),
        rotation=90 * needs_rotation,
    )
    ax.set_yticks(
        np.arange(len(kinds)) + 0.5, [escape_plot_text(truncate_name(str(kind), 32)) for kind in kinds]
    )
    ax.set(xlabel=escape_plot_text(prefix or "block"), ylim=(len(kinds), 0))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax, mesh


def _find_common_prefix(names: list[str]) -> str:
    parts = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(
        components[0] for components in takewhile(lambda components: len(set(components)) == 1, parts)
    )


def _add_colorbar(ax: Axes, mesh: QuadMesh, label: str) -> Any:
    colorbar: Any = ax.figure.colorbar(mesh, ax=ax, pad=0.015, fraction=0.03, aspect=14)
    colorbar.set_label(label, color=MUTED_COLOR, fontsize=9)
    colorbar.ax.tick_params(which="both", labelsize=8.5, labelcolor=TEXT_COLOR, length=0)
    colorbar.outline.set_visible(False)
    return colorbar


def _draw_share_bars(table: pd.DataFrame, ax: Axes | None) -> Axes:
    by = next(name for name in ("layer", "kind", "block") if name in table)
    rows = table.sort_values("kl_share", ascending=False).head(_MAX_BARS)
    ax = prepare_axes(ax, f"Where the KL comes from, by {by}", height=1.3 + 0.3 * max(len(rows), 2))
    y_positions = np.arange(len(rows))
    bars = ax.barh(y_positions - 0.19, rows["kl_share"], 0.38, color="#c2410c", label="share of the KL")
    ax.barh(y_positions + 0.19, rows["values_share"], 0.38, color="#c9d1d9", label="share of the weights")
    ax.bar_label(bars, fmt="{:.0%}", padding=3, size=8, color=TEXT_COLOR)
    ax.set_yticks(y_positions, [escape_plot_text(truncate_name(str(name) or "other")) for name in rows[by]])
    ax.set(ylim=(len(rows) - 0.4, -0.6), xmargin=0.08)
    ax.xaxis.set_major_formatter("{x:.0%}")
    ax.tick_params(axis="y", length=0)
    ax.legend(loc="lower right", fontsize=8.5, frameon=False, labelcolor=TEXT_COLOR)
    add_notes(ax, [f"The first {len(rows)} of {len(table):,}."] if len(rows) < len(table) else [])
    return ax
