"""Figure creation and shared axes styling. Avoids pyplot, so that plotting changes no global state."""

import io
from collections.abc import Sequence
from typing import Any, Literal

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import LogLocator, NullLocator

from workbench.plot.formatting import escape_unprintable
from workbench.plot.style import BORDER_COLOR, GRID_COLOR, MUTED_COLOR, TEXT_COLOR, WARNING_COLOR

WIDTH_INCHES = 9.0
NOTEBOOK_DPI = 100


def encode_figure(ax: Axes, image_format: Literal["png", "svg", "tiff"], dpi: int | None = None) -> bytes:
    """Encode the root figure of ``ax`` as the bytes of an image file."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    buffer = io.BytesIO()
    figure.savefig(buffer, format=image_format, dpi=dpi or "figure")
    return buffer.getvalue()


class NotebookAxes(Axes):
    """Axes that display their figure as a notebook cell's value, with any matplotlib backend."""

    def _repr_png_(self) -> bytes:
        return encode_figure(self, "png")


def create_figure(width: float, height: float, **options: Any) -> Figure:
    figure = Figure(figsize=(width, height), dpi=NOTEBOOK_DPI, facecolor="white", **options)
    FigureCanvasAgg(figure)
    return figure


def prepare_axes(
    ax: Axes | None, title: str, height: float, width: float = WIDTH_INCHES, legend_row: bool = False
) -> Axes:
    """Apply the shared style to ``ax``, or to new axes of the given size in inches if ``ax`` is None."""
    if ax is None:
        ax = create_figure(width, height, layout="constrained").add_subplot(axes_class=NotebookAxes)
    pad = 22 if legend_row else 9
    # An explicit y stops matplotlib from measuring every tick label to position the title.
    ax.set_title(
        escape_plot_text(title), loc="left", y=1, pad=pad, fontsize=11, fontweight="bold", color=TEXT_COLOR
    )
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(BORDER_COLOR)
    ax.tick_params(color=BORDER_COLOR, labelcolor=TEXT_COLOR, labelsize=8.5, grid_color=GRID_COLOR)
    ax.set_axisbelow(True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set(color=MUTED_COLOR, fontsize=9)
    return ax


def add_legend_row(ax: Axes, handles: Sequence[Any]) -> None:
    """Put the legend between the title and axes prepared with ``legend_row=True``."""
    ax.legend(
        handles=handles,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(handles),
        frameon=False,
        fontsize=8,
        labelcolor=TEXT_COLOR,
        borderpad=0,
        borderaxespad=0.4,
        handlelength=1.2,
        handletextpad=0.4,
        columnspacing=1.2,
    )


def add_notes(ax: Axes, notes: list[str]) -> None:
    """Add notes under the plot, such as which rows were omitted."""
    if notes:
        ax.annotate(
            escape_plot_text("\n".join(notes)),
            xy=(0.5, 0),
            xycoords=ax.xaxis.label,
            xytext=(0, -5),
            textcoords="offset points",
            ha="center",
            va="top",
            fontsize=8,
            color=WARNING_COLOR,
        )


def set_decimal_log_ticks(axis: Axis) -> None:
    """Label a log axis 1, 2, 5, 10, or with powers of ten if its range is wide. Set its limits first."""
    low, high = sorted(axis.get_view_interval())
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 2000 * low else (1,)))
    axis.set_major_formatter("{x:,g}")
    axis.set_minor_locator(NullLocator())


def escape_plot_text(text: str) -> str:
    """Escape dollar signs, which matplotlib parses as mathtext, and characters that the font lacks."""
    text = "\n".join(escape_unprintable(line, _has_glyph) for line in text.split("\n"))
    return text.replace("$", r"\$")


def _has_glyph(character: str) -> bool:
    fonts = (get_font(findfont(FontProperties(family=[family]))) for family in rcParams["font.family"])
    return character.isprintable() and any(font.get_char_index(ord(character)) for font in fonts)
