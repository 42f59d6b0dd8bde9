"""Views of one quantized tensor: a histogram, a close-up of one row segment, and an error map.

Each view creates its artists once and then updates only their data, so that the inspector redraws quickly.
"""

from typing import Protocol

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.patches import Polygon
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from workbench.analysis.tensor_analysis import Float64Array, TensorAnalysis, TensorAnalyzer
from workbench.ops.arrays import Array
from workbench.plot.canvas import prepare_axes
from workbench.plot.formatting import format_decibels, truncate_name
from workbench.plot.style import BORDER_COLOR, MUTED_COLOR, TEXT_COLOR, get_family_style
from workbench.schemes import SchemeLike

HEIGHT_INCHES = 3.4
BIN_COUNT = 181
MAX_CLIPPED_BINS = 4  # each block's amax maps to an end level, whose bin would dominate the y axis
ERROR_AXIS_HEIGHT = 0.5  # of the histogram's lower half; the upper half has height 1
MAX_OVERFLOW_SPANS = 1.5  # maximum extent of the x axis beyond the levels, in units of their range
MAP_RANGE_DB = 12.0
# Light colours up to the mean, so that only above-average error stands out.
MAP_COLORS = LinearSegmentedColormap.from_list(
    "error", ["#ffffff", "#f4f1ec", "#f3d3a8", "#c8401e", "#2b0a12"]
)


class TensorView(Protocol):
    ax: Axes
    dynamic_artists: list[Artist]  # the artists that `update` changes; it also sets axis limits and labels

    def __init__(self, ax: Axes | None) -> None: ...

    def update(self, analysis: TensorAnalysis) -> None: ...


def histogram(x: Array, scheme: SchemeLike, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of ``x`` divided by its block scales, with the quantization levels.

    The lower half shows the squared error that each bin contributes.
    """
    return _plot_view(HistogramView(ax), TensorAnalyzer(x).analyze(scheme))


def close_up(
    x: Array, scheme: SchemeLike, around: tuple[int, int] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Plot 128 consecutive values of a row with their blocks' levels, ``around`` a (row, column) if given."""
    return _plot_view(CloseUpView(ax), TensorAnalyzer(x).analyze(scheme, around))


def error_map(x: Array, scheme: SchemeLike, *, ax: Axes | None = None) -> Axes:
    """Plot the mean squared error over the rows and columns of ``x``, relative to the whole tensor's."""
    return _plot_view(ErrorMapView(ax), TensorAnalyzer(x).analyze(scheme))


def _plot_view(view: TensorView, analysis: TensorAnalysis) -> Axes:
    view.update(analysis)
    title = view.ax.get_title("left")
    prepare_axes(
        view.ax,
        f"{truncate_name(str(analysis.scheme))}, {format_decibels(analysis.sqnr_db)}: {title.lower()}",
        HEIGHT_INCHES,
    )
    return view.ax


class HistogramView:
    def __init__(self, ax: Axes | None) -> None:
        self.ax = prepare_axes(ax, "Values on the grid", HEIGHT_INCHES)
        self.ax.set(ylim=(-ERROR_AXIS_HEIGHT, 1), ylabel="share in each bin")
        self.ax.set_yticks(
            [0.5, -ERROR_AXIS_HEIGHT / 2], ["of values", "of error²"], rotation=90, va="center"
        )
        self.ax.tick_params(axis="y", length=0)
        self.ax.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))
        self._values, self._errors = (
            Polygon([(0, 0)], linewidth=0, color=color) for color in (BORDER_COLOR, MUTED_COLOR)
        )
        self.ax.add_artist(self._values)
        self.ax.add_artist(self._errors)
        (self._levels,) = self.ax.plot([], [], solid_capstyle="butt")
        self.dynamic_artists: list[Artist] = [self._values, self._errors, self._levels]

    def update(self, analysis: TensorAnalysis) -> None:
        levels, sample = analysis.levels, analysis.sample
        normalized = sample.normalized
        has_scale = np.isfinite(normalized)
        normalized, span = normalized[has_scale], np.ptp(levels) or 1.0
        low = max(normalized.min(initial=levels[0]), levels[0] - MAX_OVERFLOW_SPANS * span)
        high = min(normalized.max(initial=levels[-1]), levels[-1] + MAX_OVERFLOW_SPANS * span)
        # Round to 1/20 of the level range, so that the axis is stable when the group size changes.
        low = levels[0] - span * (np.round((levels[0] - low) / span * 20) / 20 + 0.03)
        high = levels[-1] + span * (np.round((high - levels[-1]) / span * 20) / 20 + 0.03)
        bins = ((normalized - low) * (BIN_COUNT / (high - low))).clip(0, BIN_COUNT - 1).astype(int)
        squared_errors = np.square(sample.dequantized - sample.original)[has_scale]

        edges = np.linspace(low, high, BIN_COUNT + 1)
        self._values.set_xy(_build_histogram_polygon(edges, np.bincount(bins, minlength=BIN_COUNT), 1))
        self._errors.set_xy(
            _build_histogram_polygon(
                edges, np.bincount(bins, squared_errors, minlength=BIN_COUNT), -ERROR_AXIS_HEIGHT
            )
        )
        is_dense = len(levels) > 64
        self._levels.set_data(
            *_join_segments(levels, levels, -0.05 if is_dense else -ERROR_AXIS_HEIGHT, 0.1 if is_dense else 1)
        )
        self._levels.set(
            color=get_family_style(analysis.scheme.family).color, linewidth=0.5 if is_dense else 1.1
        )
        label = f"{'rotated ' if analysis.scheme.rotate else ''}value in units of its block's scale"
        label += ", zero point added" if not analysis.scheme.symmetric else ""
        self.ax.set(xlim=(low, high), xlabel=f"{label}; lines are the {len(levels):,} levels")


class CloseUpView:
    def __init__(self, ax: Axes | None) -> None:
        self.ax = prepare_axes(ax, "Values, and the levels they round to", HEIGHT_INCHES)
        self.ax.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 1.6, 3.2, 6.4, 10]))
        self.ax.yaxis.set_major_locator(MaxNLocator(4))
        (self._levels,) = self.ax.plot([], [], alpha=0.45, solid_capstyle="butt")
        (self._rounding_errors,) = self.ax.plot([], [], linewidth=1.6, solid_capstyle="butt")
        (self._values,) = self.ax.plot([], [], "o", color=TEXT_COLOR, markersize=2.6, markeredgewidth=0)
        self.dynamic_artists: list[Artist] = [self._levels, self._rounding_errors, self._values]

    def update(self, analysis: TensorAnalysis) -> None:
        (row, first_column), (original, dequantized, scale, offset) = analysis.segment_start, analysis.segment
        columns = first_column + np.arange(len(original))
        # The y range depends only on the input, so the points stay fixed when the scheme changes.
        y_limit = 1.15 * np.abs(original).max() or 1.0
        group_size = analysis.shape[1] if analysis.scheme.group < 0 else analysis.scheme.group
        starts = np.flatnonzero(np.diff(columns // group_size, prepend=-1))
        ends = np.append(starts[1:], len(columns))
        heights = scale[starts, None] * analysis.levels + offset[starts, None]
        blocks, _ = visible_indices = np.nonzero(np.abs(heights) <= y_limit)
        x_bounds = first_column - 0.5 + starts[blocks], first_column - 0.5 + ends[blocks]

        color = get_family_style(analysis.scheme.family).color
        self._levels.set_data(*_join_segments(*x_bounds, heights[visible_indices], heights[visible_indices]))
        self._levels.set(color=color, linewidth=1 if len(analysis.levels) <= 64 else 0.3)
        self._rounding_errors.set_data(*_join_segments(columns, columns, original, dequantized))
        self._rounding_errors.set_color(color)
        self._values.set_data(columns, original)
        self.ax.set(xlim=(first_column - 0.5, columns[-1] + 0.5), ylim=(-y_limit, y_limit))
        self.ax.set(
            xlabel=f"column of row {row}", ylabel="rotated value" if analysis.scheme.rotate else "value"
        )


class ErrorMapView:
    def __init__(self, ax: Axes | None) -> None:
        self.ax = prepare_axes(ax, "Where the error falls", HEIGHT_INCHES)
        self.ax.set(xlabel="column", ylabel="row")
        norm = Normalize(-MAP_RANGE_DB, MAP_RANGE_DB)
        self._image = self.ax.imshow(
            [[0.0]],
            cmap=MAP_COLORS,
            norm=norm,
            aspect="auto",
            interpolation="nearest",
            interpolation_stage="rgba",
        )
        colorbar_ax = prepare_axes(self.ax.inset_axes((1.025, 0, 0.025, 1)), "", HEIGHT_INCHES)
        ticks, label = [-MAP_RANGE_DB, 0, MAP_RANGE_DB], "dB from the mean error"
        self.ax.figure.colorbar(self._image, cax=colorbar_ax, ticks=ticks, label=label).outline.set_visible(
            False
        )
        for axis in (self.ax.xaxis, self.ax.yaxis):
            axis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        self.dynamic_artists: list[Artist] = [self._image]

    def update(self, analysis: TensorAnalysis) -> None:
        row_count, column_count = analysis.shape
        with np.errstate(all="ignore"):  # an exact result gives 0 / 0, and the map stays blank
            relative_db = 10 * np.log10(analysis.cell_mse / analysis.mse)
        self._image.set_data(relative_db.clip(-MAP_RANGE_DB, MAP_RANGE_DB))
        bottom, right = np.multiply(analysis.cell_shape, relative_db.shape)
        self._image.set_extent((0, right, bottom, 0))
        self.ax.set(xlim=(0, column_count), ylim=(row_count, 0))


def _build_histogram_polygon(edges: Float64Array, counts: ArrayLike, height: float) -> Float64Array:
    """Return the vertices of a histogram scaled to nearly ``height``, clipping the few tallest bins."""
    sorted_counts = np.sort(counts)
    max_count = min(sorted_counts[-1], 1.5 * sorted_counts[-1 - MAX_CLIPPED_BINS]) or sorted_counts[-1] or 1
    heights = np.minimum(0.95 * np.asarray(counts) / max_count, 1) * height
    return np.column_stack([np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1)])


def _join_segments(
    x0: ArrayLike, x1: ArrayLike, y0: ArrayLike, y1: ArrayLike
) -> tuple[Float64Array, Float64Array]:
    """Join segments into one NaN-separated line, which draws much faster than a LineCollection."""
    x0, x1, y0, y1, gap = np.broadcast_arrays(x0, x1, y0, y1, np.nan)
    return np.column_stack([x0, x1, gap]).ravel(), np.column_stack([y0, y1, gap]).ravel()
