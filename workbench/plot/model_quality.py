"""Plot of model quality (KL divergence) against bits per value."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from workbench.plot.canvas import add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import format_name_list
from workbench.plot.labels import LineEndLabels
from workbench.plot.style import TEXT_COLOR, get_family_style
from workbench.plot.tables import find_scheme_family, validate_table


def tradeoff(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot KL, with two standard errors, against size, from ``wb.evaluate`` or ``plan.comparison``."""
    validate_table(table, {"scheme", "method", "activations", "bits_per_value", "kl", "kl_se"}, "wb.evaluate")
    if len(datasets := table.filter(["text", "tokens"]).drop_duplicates().dropna(how="all")) > 1:
        raise ValueError(
            "KL values can be compared only on the same data, but table has "
            f"{datasets.to_dict('records')}. Plot each evaluation separately."
        )
    ax = prepare_axes(ax, "KL against size", height=4.2)
    ax.set(xlabel="bits per value, scales included", ylabel="KL from the original (nats), lower is better")
    rows = table.assign(name=format_row_labels(table))[table["scheme"] != "dense"]
    is_drawn = (rows["kl"] > 0) & np.isfinite(rows["kl"]) & rows["bits_per_value"].notna()
    points = []
    for row in rows[is_drawn].to_dict("records"):
        color, marker = _get_scheme_style(row["scheme"])
        error_margin = 2 * np.nan_to_num(row["kl_se"])
        interval = max(row["kl"] - error_margin, row["kl"] / 4), row["kl"] + error_margin
        ax.vlines(row["bits_per_value"], *interval, color=color, linewidth=1)
        speed = row.get("decode_tokens_per_s")
        label = escape_plot_text(row["name"] + (f", {speed:,.0f} tokens/s" if speed and speed > 0 else ""))
        marker_size = 13 if marker == "*" else 7
        points += ax.plot(
            [row["bits_per_value"]], [row["kl"]], marker, color=color, markersize=marker_size, label=label
        )
    if points:
        ax.set_yscale("log")
        sizes, decades = rows["bits_per_value"][is_drawn], np.ptp(np.log10(ax.get_ylim()))
        margin = max(0.2, 0.06 * np.ptp(sizes))
        ax.set_xlim(sizes.min() - margin, sizes.max() + margin)
        tick_multiples = (1,) if decades > 3 else (1, 2, 5) if decades > 0.8 else range(1, 10)
        ax.yaxis.set(major_locator=LogLocator(subs=tick_multiples), minor_formatter=NullFormatter())
        ax.yaxis.set_major_formatter("{x:g}")
    ax.grid(True)
    ax.add_artist(LineEndLabels(ax, points))
    omitted = rows["name"][~is_drawn]
    add_notes(
        ax,
        [f"Not drawn, as it is exact or lacks a figure: {format_name_list(omitted)}"] if len(omitted) else [],
    )
    return ax


def format_row_labels(table: pd.DataFrame) -> list[str]:
    """Label each row with its scheme, method and activation scheme. A plan keeps its own name."""
    labels = []
    for name, method, activations in (
        table[["scheme", "method", "activations"]].fillna("").to_numpy().tolist()
    ):
        if not name.startswith("plan"):
            name += f" + {method}" * (method not in ("", "rtn")) + f", {activations} activations" * bool(
                activations
            )
        labels.append(name)
    return labels


def _get_scheme_style(name: str) -> tuple[str, str]:
    return get_family_style(family) if (family := find_scheme_family(name)) else (TEXT_COLOR, "*")
