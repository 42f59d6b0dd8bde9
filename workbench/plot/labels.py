"""Non-overlapping labels for points and lines."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.transforms import Bbox, IdentityTransform
from numpy.typing import NDArray

from workbench.plot.canvas import escape_plot_text
from workbench.plot.formatting import truncate_name
from workbench.plot.style import BORDER_COLOR, TEXT_COLOR

FONT_POINTS = 8.5
ROW_POINTS = 11.5
GAP_POINTS = 12.0
LEGEND_WIDTH_GAPS = 2.8  # width of a leader line and a line sample, in units of GAP_POINTS
LABEL_BACKGROUND = {
    "facecolor": "white",
    "edgecolor": "none",
    "pad": 0,
}  # hides grid lines

Floats = NDArray[np.float64]


def separate_positions(preferred: Floats, pitch: float, low: float, high: float) -> Floats:
    """Return positions near the ascending ``preferred``, at least ``pitch`` apart, in [low, high]."""
    offsets = pitch * np.arange(len(preferred))
    residuals = preferred - offsets
    upper_envelope = np.maximum.accumulate(residuals)
    lower_envelope = np.minimum.accumulate(residuals[::-1])[::-1]
    return np.asarray(np.clip((upper_envelope + lower_envelope) / 2, low, high - offsets[-1]) + offsets)


def select_separated_indices(heights: Floats, max_count: int) -> NDArray[np.intp]:
    """Return the indices of the ``max_count`` ascending heights with the largest gap to the previous one."""
    gaps = np.diff(heights, prepend=-np.inf)
    return np.sort(np.argsort(-gaps, kind="stable")[:max_count])


class PointLabels(Artist):
    """Labels left of an ascending sequence of points, one per row, clear of the line ``avoid``.

    The layout is computed at draw time, so it is valid for any axes size and after zooming.
    """

    def __init__(self, ax: Axes, points: Floats, names: Sequence[str], avoid: Line2D) -> None:
        super().__init__()
        self.set(zorder=4, in_layout=False)
        self._ax, self._points, self._avoid = ax, points, avoid
        self.texts = [
            Text(
                text=escape_plot_text(truncate_name(name)),
                fontsize=FONT_POINTS,
                color=TEXT_COLOR,
                ha="right",
                va="center_baseline",
            )
            for name in names
        ]
        for text in self.texts:
            text.set(figure=ax.figure, transform=IdentityTransform(), bbox=LABEL_BACKGROUND)

    def draw(self, renderer: RendererBase) -> None:
        box = self._ax.bbox
        pitch, gap = np.asarray(renderer.points_to_pixels(np.array([ROW_POINTS, GAP_POINTS])))
        pixels = self._ax.transData.transform(self._points)
        visible_indices = np.flatnonzero([box.contains(x, y) for x, y in pixels])
        visible_indices = visible_indices[
            select_separated_indices(pixels[visible_indices, 1], int(box.height / pitch))
        ]
        for index, text in enumerate(self.texts):
            text.set_visible(index in visible_indices)
        if len(visible_indices) == 0:
            return

        rows = separate_positions(pixels[visible_indices, 1], pitch, box.y0 + pitch / 2, box.y1 - pitch / 2)
        line = self._ax.transData.transform(self._avoid.get_xydata())
        width = max(self.texts[index].get_window_extent(renderer).width for index in visible_indices)
        for index, row in zip(visible_indices.tolist(), rows, strict=True):
            text, (x, y) = self.texts[index], pixels[index]
            right = min(x, np.interp(row - pitch / 2, pixels[:, 1], pixels[:, 0])) - gap
            crossing_start, crossing_end = np.interp(
                [row - pitch / 2, row + pitch / 2], line[:, 1], line[:, 0]
            )
            if crossing_start < right and right - width - gap < crossing_end:
                right = crossing_start - gap / 4
            right = max(right, box.x0 + width + gap / 4)
            leader = Line2D([right + gap / 6, x], [row, y], color=BORDER_COLOR, linewidth=0.6)
            leader.draw(renderer)
            text.set_position((right, row))
            text.draw(renderer)


class LineEndLabels(Artist):
    """Labels right of the axes, each aligned with the end of its line where space allows."""

    def __init__(self, ax: Axes, lines: Sequence[Line2D]) -> None:
        super().__init__()
        self.set_clip_on(False)
        self._ax, self._lines = ax, sorted(lines, key=lambda line: np.asarray(line.get_ydata())[-1])
        self.texts = [
            Text(text=str(line.get_label()), fontsize=FONT_POINTS, color=TEXT_COLOR, va="center_baseline")
            for line in self._lines
        ]
        for text in self.texts:
            text.set(figure=ax.figure, transform=IdentityTransform())

    def get_window_extent(self, renderer: RendererBase | None = None) -> Bbox:
        """Return the labels' bounding box, so that the layout engine reserves space for them."""
        box, gap = self._ax.bbox, GAP_POINTS * self._ax.figure.dpi / 72
        longest = sorted(self.texts, key=lambda text: len(text.get_text()))[-5:]
        width = max((text.get_window_extent(renderer).width for text in longest), default=0)
        return Bbox.from_extents(box.x1, box.y0, box.x1 + LEGEND_WIDTH_GAPS * gap + width, box.y1)

    def draw(self, renderer: RendererBase) -> None:
        if not self._lines:
            return
        box = self._ax.bbox
        pitch, gap = np.asarray(renderer.points_to_pixels(np.array([ROW_POINTS, GAP_POINTS])))
        ends = self._ax.transData.transform([np.asarray(line.get_xydata())[-1] for line in self._lines])
        visible_indices = select_separated_indices(ends[:, 1], max(1, int(box.height / pitch)))
        rows = separate_positions(ends[visible_indices, 1], pitch, box.y0 + pitch / 2, box.y1 - pitch / 2)
        for index, text in enumerate(self.texts):
            text.set_visible(index in visible_indices)
        for index, row in zip(visible_indices.tolist(), rows, strict=True):
            line, (x, y), start = self._lines[index], ends[index], box.x1 + 0.7 * gap
            leader = Line2D([x, box.x1, start], [y, y, row], color=BORDER_COLOR, linewidth=0.5)
            line_sample = Line2D(
                [start, box.x1 + (LEGEND_WIDTH_GAPS - 0.3) * gap],
                [row, row],
                color=line.get_color(),
                linewidth=1.6,
            )
            line_sample.set_linestyle(line.get_linestyle())
            self.texts[index].set_position((box.x1 + LEGEND_WIDTH_GAPS * gap, row))
            for artist in (leader, line_sample, self.texts[index]):
                artist.draw(renderer)
