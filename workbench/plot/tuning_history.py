"""Plot of the trials of one tuning run."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from workbench.plot.canvas import add_legend_row, add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import format_name_list
from workbench.plot.style import BORDER_COLOR, MUTED_COLOR, TEXT_COLOR, get_family_style
from workbench.plot.tables import validate_table


def tuning(trials: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot each candidate's speed in the order tried, for the last run in a table from ``wb.tune``."""
    validate_table(trials, {"run", "stage", "candidate", "status", "gop_per_s"}, "wb.tune")
    run = trials[trials["run"] == trials["run"].iloc[-1]]
    first_trial, search_trials = run.iloc[0], run[run["stage"] == "search"].reset_index(drop=True)
    shape = f"{first_trial['rows']} x {first_trial['outputs']} x {first_trial['depth']}"
    ax = prepare_axes(ax, f"Tuning {first_trial['operation']}, {shape}", height=4, legend_row=True)
    ax.set(xlabel="candidate, in the order tried", ylabel="GOP/s, higher is better")

    is_schedule = ~search_trials["candidate"].str.startswith("kernel ")
    speeds = search_trials["gop_per_s"].where(is_schedule)
    ax.plot(speeds, "o", color=BORDER_COLOR, markersize=4, label="schedule")
    ax.step(
        speeds.index,
        np.fmax.accumulate(speeds.to_numpy()),
        where="post",
        color=MUTED_COLOR,
        label="best so far",
    )
    index_by_candidate = dict(zip(search_trials["candidate"], search_trials.index, strict=True))
    for stage, label, marker, size in (("final", "timed again", "D", 5), ("chosen", "chosen", "*", 14)):
        rows = run[run["stage"] == stage]
        if not rows.empty:
            color = get_family_style("int" if stage == "final" else "MX").color
            indices = rows["candidate"].map(index_by_candidate)
            ax.plot(indices, rows["gop_per_s"], marker, color=color, markersize=size, label=label)
    latest_speeds = run.drop_duplicates("candidate", keep="last").set_index("candidate")["gop_per_s"].dropna()
    if "default" in latest_speeds:
        ax.axhline(latest_speeds["default"], color=TEXT_COLOR, linestyle="--", linewidth=1, label="default")
    for name in search_trials.loc[~is_schedule & (search_trials["status"] == "ok"), "candidate"]:
        ax.annotate(
            escape_plot_text(name),
            (index_by_candidate[name], latest_speeds[name]),
            (5, 5),
            textcoords="offset points",
            size=8,
        )

    ax.set_ylim(0, 1.1 * max(latest_speeds.tolist() + speeds.dropna().tolist(), default=1))
    ax.locator_params(axis="x", integer=True)
    add_legend_row(ax, ax.get_legend_handles_labels()[0])
    untimed = search_trials[search_trials["status"] != "ok"].groupby("status")
    add_notes(
        ax, [f"Not timed ({status}): {format_name_list(rows['candidate'])}" for status, rows in untimed]
    )
    return ax
