"""Plot of measured throughput against the hardware limit and dense torch."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from workbench.plot.canvas import add_legend_row, add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import format_count, format_name_list, truncate_name
from workbench.plot.style import GRID_COLOR, MUTED_COLOR, TEXT_COLOR, get_family_style
from workbench.plot.tables import validate_table

MAX_BARS = 40


def throughput(
    speeds: pd.DataFrame, operation: str | None = None, batch: int | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot one operation's speed for each scheme of a table from ``wb.benchmark``.

    The default is "linear" at the smallest batch, or else the table's first operation.
    Whiskers are as wide as the interquartile range of the timings.
    """
    rows = _select_case(speeds, operation, batch)
    if len(shapes := format_shapes(rows).unique()) > 1:
        raise ValueError(
            f"Schemes can be compared only on one shape, but speeds has {format_name_list(shapes)}. "
            "Filter it by its columns 'rows' and 'columns'."
        )
    timed = rows.dropna(subset="median_ms").sort_values("bits_per_value", kind="stable")
    notes = [
        f"Not timed ({status}): {format_name_list(failed['scheme'])}"
        for status, failed in rows[rows["median_ms"].isna()].groupby("status")
    ]
    if len(timed) > MAX_BARS:
        rank = timed["median_ms"].rank(method="first")
        notes.append(f"The fastest and slowest {MAX_BARS // 2} of {format_count(len(timed), 'scheme')}.")
        timed = timed[(rank <= MAX_BARS // 2) | (rank > len(timed) - MAX_BARS // 2)]

    ax = prepare_axes(ax, _format_title(rows), height=1.4 + 0.22 * max(len(timed), 2), legend_row=True)
    is_matmul = rows["batch"].notna().all()
    ax.set_xlabel(f"{'GOP/s' if is_matmul else 'billion values a second'}, higher is better")
    if not timed.empty:
        # GB/s would count different bytes per scheme; the work is equal for all schemes and for dense.
        work = timed["rows"].astype(float) * timed["columns"] / 1e6
        _draw_bars(ax, timed, work * 2 * timed["batch"].astype(float) if is_matmul else work)
    add_notes(ax, notes)
    return ax


def split_benchmark_cases(speeds: pd.DataFrame) -> list[pd.DataFrame]:
    """Split ``speeds`` into one table per operation and batch size, matmuls first."""
    cases = speeds.groupby(["operation", "batch"], dropna=False, sort=False)
    return sorted((rows for _, rows in cases), key=lambda rows: rows["batch"].isna().all())


def describe_case(operation: str, batch: int | None) -> str:
    name = operation.replace("_int8", " with int8 activations")
    return name if pd.isna(batch) else f"{name} at batch {batch}"


def _select_case(speeds: pd.DataFrame, operation: str | None, batch: int | None) -> pd.DataFrame:
    validate_table(
        speeds, {"scheme", "operation", "batch", "median_ms", "limit_ms", "dense_ms"}, "wb.benchmark"
    )
    operations = list(speeds["operation"].unique())
    if operation is None:
        operation = "linear" if "linear" in operations else operations[0]
    if operation not in operations:
        raise ValueError(f"operation must be in the table, got {operation!r}; it has {', '.join(operations)}")
    rows = speeds[speeds["operation"] == operation]
    batches = sorted(int(size) for size in rows["batch"].dropna().unique())
    if batch is not None and batch not in batches:
        raise ValueError(f"batch must be one of the sizes timed for {operation}, {batches}, got {batch}")
    return rows[rows["batch"] == (batch or batches[0])] if batches else rows


def format_shapes(table: pd.DataFrame) -> "pd.Series[str]":
    return table["rows"].astype(str) + " x " + table["columns"].astype(str)


def _format_title(rows: pd.DataFrame) -> str:
    shapes = format_shapes(rows)
    case = describe_case(rows["operation"].iloc[0], rows["batch"].iloc[0])
    return f"Speed of {case}, {format_name_list(shapes)}"


def _draw_bars(ax: Axes, timed: pd.DataFrame, work: "pd.Series[float]") -> None:
    y_positions = np.arange(len(timed))
    speed = work / timed["median_ms"]
    ax.barh(y_positions, work / timed["limit_ms"], height=0.74, color=GRID_COLOR)
    ax.barh(
        y_positions, speed, height=0.74, color=[get_family_style(family).color for family in timed["family"]]
    )
    half_spread = speed * timed["spread_ms"] / timed["median_ms"] / 2
    ax.hlines(y_positions, speed - half_spread, speed, color="white", linewidth=2.4)  # visible on dark bars
    spread = ax.errorbar(
        speed,
        y_positions,
        xerr=half_spread,
        fmt="none",
        ecolor=TEXT_COLOR,
        elinewidth=0.9,
        label="interquartile range",
    )
    for color, width in (("white", 3.0), (TEXT_COLOR, 1.4)):  # the white outline is visible on dark bars
        ax.vlines(
            work / timed["dense_ms"], y_positions - 0.5, y_positions + 0.5, color=color, linewidth=width
        )

    ax.set_yticks(y_positions, [escape_plot_text(truncate_name(name)) for name in timed["scheme"]])
    ax.set(ylim=(len(timed) - 0.4, -0.6), xlim=(0, None))
    ax.tick_params(axis="y", length=0)
    label_transform = ax.get_yaxis_transform()
    for index, row in enumerate(timed.to_dict("records")):
        metrics_text = (
            f"{row['median_ms']:7.2f} ms {row['speedup_vs_dense']:5.2f}x dense "
            f"{row['share_of_limit']:4.0%} of limit"
        )
        ax.text(
            1,
            index,
            metrics_text,
            transform=label_transform,
            va="center",
            family="monospace",
            size=8,
            color=MUTED_COLOR,
        )
    limit = Patch(
        color=GRID_COLOR, label=escape_plot_text(f"hardware limit ({format_name_list(timed['limit'])})")
    )
    dense = Line2D([], [], color=TEXT_COLOR, linestyle="none", marker="|", markersize=9, markeredgewidth=1.4)
    dense.set_label(escape_plot_text(f"dense torch ({format_name_list(timed['dense'])})"))
    add_legend_row(ax, [limit, dense, spread])
