"""Plots of layer activations: outlier input channels and output SQNR."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray

from workbench.ops.arrays import Array, as_floats, get_matrix_shape
from workbench.plot.canvas import add_legend_row, add_notes, escape_plot_text, prepare_axes
from workbench.plot.formatting import truncate_name
from workbench.plot.labels import LABEL_BACKGROUND
from workbench.plot.pareto_front import pareto
from workbench.plot.style import TEXT_COLOR, WARNING_COLOR
from workbench.plot.tables import validate_table
from workbench.sweeps.coverage import identify_tensors, select_shared_tensors
from workbench.sweeps.summary import compute_output_noise_ratio, summarize

_MAX_LABELLED_CHANNELS = 5
_OUTLIER_RATIO = 6  # relative to the median channel amax


def outliers(inputs: Array | Mapping[str, Any], name: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the maximum and median magnitude of each input channel, and label the outliers.

    ``inputs`` is a rows x channels array, or a mapping from ``wb.capture``. ``name`` selects one entry of a
    mapping; the default is the entry with the largest ratio of overall amax to median channel amax.
    """
    if isinstance(inputs, Mapping):
        if name is not None and name not in inputs and f"{name}.weight" not in inputs:
            raise ValueError(f"name must be a key of inputs, such as {next(iter(inputs))!r}, got {name!r}")
        name = max(inputs, key=lambda key: _compute_outlier_ratio(inputs[key])) if name is None else name
        magnitudes = _compute_magnitudes(inputs[name if name in inputs else f"{name}.weight"])
    else:
        magnitudes = _compute_magnitudes(inputs)
    channel_amax, medians = magnitudes.amax(0).numpy(), magnitudes.median(0).values.numpy()
    title = (
        f"Outlier channels in the input of {truncate_name(name.removesuffix('.weight'))}"
        if name
        else "Outlier channels"
    )
    ax = prepare_axes(ax, title, height=3.8, legend_row=True)
    ax.set(xlabel="input channel", ylabel=f"magnitude over {len(magnitudes):,} rows", xmargin=0.02)
    median_amax = (
        np.median(channel_amax[np.isfinite(channel_amax)]) if np.isfinite(channel_amax).any() else np.nan
    )
    handles = ax.plot(channel_amax, ".", color=TEXT_COLOR, markersize=3, label="largest")
    handles += ax.plot(medians, ".", color="#9db4c8", markersize=3, label="median")
    outlier_indices = np.flatnonzero(channel_amax > _OUTLIER_RATIO * median_amax)
    label = (
        f"over {_OUTLIER_RATIO} times the usual largest: {len(outlier_indices):,} of {len(channel_amax):,}"
    )
    handles += ax.plot(
        outlier_indices, channel_amax[outlier_indices], "o", color=WARNING_COLOR, markersize=4, label=label
    )
    _label_channels(ax, channel_amax, outlier_indices)
    if median_amax > 0:
        ax.set_yscale("log", nonpositive="mask")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.set_ylim(bottom=max(ax.get_ylim()[0], median_amax / 1000))
    ax.grid(True, axis="y")
    add_legend_row(ax, handles)
    non_finite_count = int((~np.isfinite(channel_amax)).sum())
    add_notes(
        ax,
        [escape_plot_text(f"Not finite, so not drawn: {non_finite_count:,} channels")]
        if non_finite_count
        else [],
    )
    return ax


def _label_channels(ax: Axes, channel_amax: NDArray[np.float32], outlier_indices: NDArray[np.intp]) -> None:
    """Label the largest outlier channels, skipping labels that would overlap."""
    labelled: list[int] = []
    for channel in outlier_indices[
        np.argsort(-channel_amax[outlier_indices])[:_MAX_LABELLED_CHANNELS]
    ].tolist():
        if all(
            abs(channel - other) > len(channel_amax) / 5 or channel_amax[other] > 2 * channel_amax[channel]
            for other in labelled
        ):
            labelled.append(channel)
            direction = -1 if channel > 0.85 * len(channel_amax) else 1
            placement: Any = {
                "xytext": (6 * direction, 0),
                "textcoords": "offset points",
                "ha": "left" if direction > 0 else "right",
            }
            text = f"{channel}: {channel_amax[channel]:,.4g}"
            ax.annotate(
                text,
                (channel, channel_amax[channel]),
                color=TEXT_COLOR,
                size=8,
                va="center",
                bbox=LABEL_BACKGROUND,
                **placement,
            )


def _compute_magnitudes(x: Array) -> torch.Tensor:
    values = as_floats(x).cpu()
    if not values.numel():
        raise ValueError(f"inputs must not be empty, got shape {tuple(values.shape)}")
    return values.view(get_matrix_shape(values.shape)).float().abs()


def _compute_outlier_ratio(x: Array) -> float:
    """Return the overall amax divided by the median channel amax."""
    channel_amax = _compute_magnitudes(x).amax(0)
    return float((channel_amax.max() / channel_amax.median()).nan_to_num(0, 0))


def outputs(errors: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the SQNR of the layers' outputs against bits per value, from ``wb.sweep(..., inputs=...)``."""
    ax = pareto(summarize_output_errors(errors), ax=ax)
    prepare_axes(ax, "Error of the layers' outputs against size", height=0)
    for bound in (line for line in ax.lines if "bound" in str(line.get_label())):  # valid for weights only
        bound.set(visible=False, label="")
        ax.legend(loc="upper left", fontsize=8.5, edgecolor="none", labelcolor=TEXT_COLOR)
    ax.set_ylabel("output SQNR (dB), higher is better")
    return ax


def summarize_output_errors(errors: pd.DataFrame) -> pd.DataFrame:
    """Summarize a sweep by output SQNR, so that its Pareto front is that of the layer outputs."""
    validate_table(errors, {"tensor", "output_sqnr_db"}, "wb.sweep with inputs= (not its summary)")
    rows = select_shared_tensors(errors)
    rows = rows.assign(tensor=identify_tensors(rows).to_numpy())  # before signal_power is replaced
    return summarize(
        rows.assign(sqnr_db=rows["output_sqnr_db"], signal_power=1.0, mse=compute_output_noise_ratio)
    )
