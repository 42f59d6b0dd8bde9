"""Plot of SQNR by tensor."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.plot.canvas import add_legend_row, add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import format_count, format_name_list, truncate_name
from workbench.plot.style import MUTED_COLOR, TEXT_COLOR, get_family_style, sort_families
from workbench.plot.tables import describe_coverage, select_same_tensors, validate_table


def tensors(errors: pd.DataFrame, worst: int = 20, *, ax: Axes | None = None) -> Axes:
    """Plot the ``worst`` tensors of a table from ``wb.sweep``, one point per scheme.

    With one scheme the axis is SQNR. With several, it is SQNR minus the median tensor's SQNR
    under the same scheme, so that 2-bit and 8-bit schemes share the axis.
    """
    validate_table(errors, {"tensor", "scheme", "family", "sqnr_db"}, "wb.sweep (not its summary)")
    if worst < 1:
        raise ValueError(f"worst must be at least 1, got {worst}")
    errors = select_same_tensors(errors)
    is_relative = errors["scheme"].nunique() > 1
    points = add_relative_sqnr(errors)
    metric = "relative_db" if is_relative else "sqnr_db"
    medians = points.groupby("tensor")[metric].median().sort_values(kind="stable")
    worst_medians = medians.head(worst)

    title = "Which tensors suffer"
    if len(worst_medians) < len(medians):
        title += f": the worst {len(worst_medians)} of {len(medians):,}"
    ax = prepare_axes(ax, title, height=1.4 + 0.26 * max(len(worst_medians), 2), legend_row=True)
    ax.set_xlabel("SQNR less that of the median tensor, same scheme (dB)" if is_relative else "SQNR (dB)")
    ax.set_yticks(
        range(len(worst_medians)), [escape_plot_text(truncate_name(name)) for name in worst_medians.index]
    )
    ax.set_ylim(max(len(worst_medians), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.grid(True)
    if not worst_medians.empty:
        _draw_points(ax, points[points["tensor"].isin(worst_medians.index)], metric, worst_medians)
    if is_relative:
        ax.axvline(0, color=MUTED_COLOR, linewidth=0.8, zorder=1)

    omitted_masks = {"Exact": errors["sqnr_db"] == np.inf, "Failed or all zeros": errors["sqnr_db"].isna()}
    add_notes(
        ax,
        [
            f"{case}, so not drawn: {format_count(rows.sum(), 'row')} "
            f"({format_name_list(map(truncate_name, errors['tensor'][rows]), max_count=1)})"
            for case, rows in omitted_masks.items()
            if rows.any()
        ]
        + describe_coverage(errors),
    )
    return ax


def add_relative_sqnr(errors: pd.DataFrame) -> pd.DataFrame:
    """Return the rows with a finite SQNR, adding ``relative_db``: SQNR minus the scheme's median."""
    finite = errors[errors["sqnr_db"].abs() < np.inf]
    return finite.assign(
        relative_db=finite["sqnr_db"] - finite.groupby("scheme")["sqnr_db"].transform("median")
    )


def _draw_points(ax: Axes, points: pd.DataFrame, metric: str, medians: "pd.Series[float]") -> None:
    families = sort_families(points["family"])
    y_offsets = np.linspace(-0.36, 0.36, len(families) + 2)[1:-1]
    is_dense = len(points) > 10 * len(medians)
    handles = []
    for family, y_offset in zip(families, y_offsets, strict=True):
        family_rows = points[points["family"] == family]
        color, marker = get_family_style(family)
        handles += ax.plot(
            family_rows[metric],
            medians.index.get_indexer(pd.Index(family_rows["tensor"])) + y_offset,
            marker,
            color=color,
            markersize=3.5 if is_dense else 6,
            markeredgewidth=0,
            alpha=0.85,
            label=escape_plot_text(family),
        )
    if len(points) > len(medians):
        handles += ax.plot(
            medians,
            range(len(medians)),
            "|",
            color=TEXT_COLOR,
            markersize=13,
            markeredgewidth=1.5,
            label="median",
        )
    add_legend_row(ax, handles)
