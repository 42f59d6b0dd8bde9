"""Rendering of the inspector's four panels, with blitting."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from PIL import Image

from workbench.analysis.tensor_analysis import TensorAnalysis
from workbench.plot.canvas import create_figure
from workbench.plot.tensor_views import CloseUpView, ErrorMapView, HistogramView, TensorView
from workbench.widgets.images import DPI
from workbench.widgets.pareto_view import ParetoView

LEFT_INCHES, RIGHT_INCHES = 5.6, 4.4
TOP_INCHES, BOTTOM_INCHES = 2.9, 2.4
MAX_CACHED_BACKGROUNDS = 8  # one per position of the bits slider


class InspectorRenderer:
    def __init__(self) -> None:
        self._views: list[TensorView] = [
            HistogramView(_create_axes(LEFT_INCHES, TOP_INCHES)),
            CloseUpView(_create_axes(LEFT_INCHES, BOTTOM_INCHES)),
            ErrorMapView(_create_axes(RIGHT_INCHES, BOTTOM_INCHES, right_margin=0.8)),
        ]
        self._pareto_view = ParetoView(_create_axes(RIGHT_INCHES, TOP_INCHES))
        self._panels = [_Panel(view.ax) for view in self._views]
        self._pareto_panel = _Panel(self._pareto_view.ax)

    def draw(
        self,
        analysis: TensorAnalysis,
        baseline: pd.DataFrame | None,
        pins: Mapping[int, TensorAnalysis],
        is_zoomed: bool,
    ) -> Image.Image:
        """Render all panels. `baseline` is the default sweep's summary, or None until it is measured."""
        for view in self._views:
            view.update(analysis)
        self._pareto_view.update(analysis, baseline, pins, is_zoomed)
        histogram, close_up, error_map = (
            panel.draw(view.dynamic_artists) for panel, view in zip(self._panels, self._views, strict=True)
        )
        pareto = self._pareto_panel.draw(self._pareto_view.dynamic_artists)
        image = Image.new("RGB", (histogram.width + pareto.width, histogram.height + close_up.height))
        corners = (0, 0), (histogram.width, 0), (0, histogram.height), histogram.size
        for panel, corner in zip((histogram, pareto, close_up, error_map), corners, strict=True):
            image.paste(panel, corner)
        return image


def _create_axes(width: float, height: float, right_margin: float = 0.15) -> Axes:
    """Create axes with fixed margins in inches; a layout engine would measure every label per redraw."""
    left, bottom, top = 0.68, 0.5, 0.38
    figure = create_figure(width, height)
    figure.set_dpi(DPI)
    return figure.add_axes(
        (left / width, bottom / height, 1 - (left + right_margin) / width, 1 - (bottom + top) / height)
    )


class _Panel:
    """Caches the rendered title, ticks and labels, which take longer to draw than the data."""

    def __init__(self, ax: Axes) -> None:
        self._ax = ax
        self._canvas: Any = ax.figure.canvas
        self._backgrounds: dict[Hashable, Any] = {}  # LRU cache, most recent last

    def draw(self, dynamic_artists: list[Artist]) -> Image.Image:
        ax = self._ax
        key = ax.get_xlim(), ax.get_ylim(), ax.get_xlabel(), ax.get_ylabel()
        if background := self._backgrounds.pop(key, None):
            self._canvas.restore_region(background)
        else:
            for artist in dynamic_artists:
                artist.set_visible(False)
            self._canvas.draw()
            background = self._canvas.copy_from_bbox(ax.figure.bbox)
        self._backgrounds = dict([*self._backgrounds.items(), (key, background)][-MAX_CACHED_BACKGROUNDS:])
        for artist in dynamic_artists:
            artist.set_visible(True)
            ax.draw_artist(artist)
        return Image.fromarray(np.asarray(self._canvas.buffer_rgba()))
