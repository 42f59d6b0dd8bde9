"""The inspector's Pareto panel: the current and pinned schemes among those of the default sweep."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from workbench.analysis.tensor_analysis import TensorAnalysis
from workbench.plot.canvas import prepare_axes
from workbench.plot.style import FAMILY_STYLES, MUTED_COLOR, TEXT_COLOR, get_family_style

DEFAULT_BITS_RANGE, DEFAULT_DB_RANGE = (1.5, 9.5), (0.0, 50.0)
ZOOM_MARGIN_BITS, ZOOM_MARGIN_DB = 0.5, 4.0


class ParetoView:
    def __init__(self, ax: Axes) -> None:
        self.ax = prepare_axes(ax, "On the Pareto front", 0)
        ax.set(xlabel="bits per value, scales included", ylabel="SQNR (dB)")
        ax.grid(True)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        (self._front_line,) = ax.plot([], [], drawstyle="steps-post", color=TEXT_COLOR, linewidth=0.8)
        self._family_points = {
            family: ax.plot([], [], marker, color=color, markersize=4, markeredgewidth=0, alpha=0.6)[0]
            for family, (color, marker) in FAMILY_STYLES.items()
        }
        self._loading_text = ax.text(0.03, 0.92, "", transform=ax.transAxes, size=8.5, color=MUTED_COLOR)
        # Coloured text draws faster than a matplotlib legend.
        for index, (family, (color, _)) in enumerate(FAMILY_STYLES.items()):
            ax.text(
                0.62 + 0.2 * (index // 4),
                0.25 - 0.07 * (index % 4),
                family,
                color=color,
                size=7,
                weight="bold",
                transform=ax.transAxes,
            )
        self._markers: list[Artist] = []

    @property
    def dynamic_artists(self) -> list[Artist]:
        return [self._loading_text, self._front_line, *self._family_points.values(), *self._markers]

    def update(
        self,
        current: TensorAnalysis,
        baseline: pd.DataFrame | None,
        pins: Mapping[int, TensorAnalysis],
        is_zoomed: bool,
    ) -> None:
        self._update_baseline(baseline)
        self._set_limits([current, *pins.values()], baseline, is_zoomed)
        for artist in self._markers:
            artist.remove()
        x, y = self._get_position(current)
        color, marker = get_family_style(current.scheme.family)
        self._markers = [
            *self.ax.plot([x, x, -1], [-1e3, y, y], color=color, linewidth=0.8, linestyle=(0, (2, 2))),
            *self.ax.plot(
                x, y, "o", markersize=14, markerfacecolor="#ffffffb0", color=TEXT_COLOR, clip_on=False
            ),
            *(pin_artist for number, pin in pins.items() for pin_artist in self._draw_pin(pin, number)),
            *self.ax.plot(x, y, marker, markersize=7, color=color, clip_on=False),
        ]

    def _update_baseline(self, baseline: pd.DataFrame | None) -> None:
        self._loading_text.set_text("measuring the other schemes…" if baseline is None else "")
        for line in (self._front_line, *self._family_points.values()):
            line.set_data([], [])
        if baseline is not None:
            positions, families = (
                baseline[["bits_per_value", "sqnr_db"]].to_numpy(),
                baseline["family"].to_numpy(),
            )
            self._front_line.set_data(*positions[baseline["pareto"].to_numpy()].T)
            for family, points in self._family_points.items():
                points.set_data(*positions[families == family].T)

    def _set_limits(
        self, analyses: list[TensorAnalysis], baseline: pd.DataFrame | None, is_zoomed: bool
    ) -> None:
        """Set the axis limits in coarse steps, so that small changes move the point and not the axes."""
        bits = [analysis.bits_per_value for analysis in analyses]
        heights = [analysis.sqnr_db for analysis in analyses if math.isfinite(analysis.sqnr_db)]
        if is_zoomed and heights:
            self.ax.set(
                xlim=_compute_axis_limits(bits, ZOOM_MARGIN_BITS, 0.5),
                ylim=_compute_axis_limits(heights, ZOOM_MARGIN_DB, 2),
            )
            return
        if baseline is not None:
            bits += baseline["bits_per_value"].tolist()
            heights += [height for height in baseline["sqnr_db"] if math.isfinite(height)]
        (left, right), (low, high) = (
            _compute_axis_limits(bits, 0.2, 0.5),
            _compute_axis_limits(heights or [25.0], 0, 10),
        )
        self.ax.set_xlim(min(left, DEFAULT_BITS_RANGE[0]), max(right, DEFAULT_BITS_RANGE[1]))
        self.ax.set_ylim(min(low, DEFAULT_DB_RANGE[0]), max(high, DEFAULT_DB_RANGE[1]))

    def _get_position(self, analysis: TensorAnalysis) -> tuple[float, float]:
        """Return (bits per value, SQNR), with an infinite SQNR clamped to the top of the axes."""
        return analysis.bits_per_value, float(np.minimum(analysis.sqnr_db, self.ax.get_ylim()[1]))

    def _draw_pin(self, pin: TensorAnalysis, number: int) -> list[Artist]:
        """Draw a pin and its number. Each number has its own angle, since pins are often close together."""
        color, marker = get_family_style(pin.scheme.family)
        angle = math.radians(135 + 160 * (number - 1))
        label = self.ax.annotate(
            str(number),
            self._get_position(pin),
            (20 * math.cos(angle), 20 * math.sin(angle)),
            textcoords="offset points",
            size=7.5,
            weight="bold",
            color=TEXT_COLOR,
            ha="center",
            va="center",
            bbox={"boxstyle": "circle,pad=0.25", "facecolor": "white", "edgecolor": color},
            arrowprops={
                "arrowstyle": "-",
                "color": color,
                "linewidth": 0.8,
                "shrinkA": 6,
                "shrinkB": 0,
                "patchA": None,
            },
        )
        return [
            label,
            *self.ax.plot(*self._get_position(pin), marker, color=color, markersize=7, markeredgewidth=0),
        ]


def _compute_axis_limits(values: Sequence[float], margin: float, step: float) -> tuple[float, float]:
    return step * math.floor((min(values) - margin) / step), step * math.ceil((max(values) + margin) / step)
