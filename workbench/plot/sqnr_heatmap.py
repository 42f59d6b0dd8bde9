"""Heat map of SQNR by format and group size."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize, to_rgb

from workbench.plot.canvas import add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import format_decibels
from workbench.plot.style import GRID_COLOR, TEXT_COLOR, get_family_style, sort_families
from workbench.plot.tables import describe_coverage, get_scheme_summary

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def heatmap(errors: pd.DataFrame, family: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot one family's SQNR by format (and so by bit width) and group size.

    ``family`` defaults to the first one present in legend order: "int" if it was swept.
    """
    summary = get_scheme_summary(errors)
    families = sort_families(summary["family"])
    family = families[0] if family is None else family
    if family not in families:
        raise ValueError(f"family must be in the table, got {family!r}; it has {', '.join(families)}")

    family_rows = summary[summary["family"] == family]
    cells = family_rows.sort_values(["failed_tensors", "sqnr_db"], ascending=[True, False])
    cells = cells.drop_duplicates(["format", "block"])
    formats = list(cells.sort_values(["bits", "format"])["format"].unique())
    blocks = sorted(cells["block"].unique(), key=_get_block_sort_key)
    sqnr_db = cells.pivot(index="format", columns="block", values="sqnr_db").loc[formats, blocks]

    ax = prepare_axes(
        ax,
        f"SQNR of {family}",
        height=1.0 + 0.4 * len(formats),
        width=max(3.1, 0.32 + 0.07 * max(map(len, formats)) + 0.62 * len(blocks)),
    )
    colormap = LinearSegmentedColormap.from_list(
        family, ["#f8fafc", get_family_style(family).color], bad=GRID_COLOR
    )
    # Normalize over the whole table, so that the heat maps of different families are comparable.
    finite = summary["sqnr_db"][np.isfinite(summary["sqnr_db"])].to_numpy()
    norm = Normalize(finite.min(initial=0), finite.max(initial=1), clip=True)
    ax.pcolormesh(sqnr_db.clip(upper=norm.vmax), cmap=colormap, norm=norm, edgecolors="white", linewidth=1.5)

    for cell in cells.to_dict("records"):
        x, y = blocks.index(cell["block"]) + 0.5, formats.index(cell["format"]) + 0.5
        cell_color = to_rgb(colormap(float(norm(cell["sqnr_db"]))))
        color = "white" if np.dot(cell_color, LUMA_WEIGHTS) < 0.55 else TEXT_COLOR
        lines = [
            (format_decibels(cell["sqnr_db"]) + ("*" if cell["failed_tensors"] else ""), -0.13, 8),
            (f"{cell['bits_per_value']:.2f} bits", 0.24, 6.5),
        ]
        for text, offset, size in lines:
            ax.text(x, y + offset, text, ha="center", va="center", size=size, color=color, in_layout=False)

    ax.set_xticks(np.arange(len(blocks)) + 0.5, map(escape_plot_text, blocks))
    ax.set_yticks(np.arange(len(formats)) + 0.5, map(escape_plot_text, formats))
    ax.set(xlabel="group (values that share a scale)", ylim=(len(formats), 0))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    notes = {
        "* Some tensors failed.": cells["failed_tensors"].any(),
        "Where schemes share a cell, it shows the best.": len(cells) < len(family_rows),
        "Empty cells were not swept.": len(cells) < sqnr_db.size,
    }
    add_notes(ax, [note for note, applies in notes.items() if applies] + describe_coverage(summary))
    return ax


def list_heatmap_families(summary: pd.DataFrame) -> list[str]:
    """List the families that have a format at several group sizes, which excludes presets."""
    return sort_families(summary.loc[summary.groupby("format")["block"].transform("nunique") > 1, "family"])


def _get_block_sort_key(block: str) -> tuple[float, str]:
    """Return a key that sorts numeric blocks by element count, followed by "row" and "tensor"."""
    dimensions = block.split("x")
    return (math.prod(map(int, dimensions)) if all(map(str.isdigit, dimensions)) else math.inf), block
