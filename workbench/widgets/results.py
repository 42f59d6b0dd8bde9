"""The sweep builder's result tabs: plots, a summary table, and Python code that repeats the run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ipywidgets
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes
from PIL import Image

from workbench import plot
from workbench.plot.formatting import format_decibels
from workbench.plot.speed import split_benchmark_cases
from workbench.plot.sqnr_heatmap import list_heatmap_families
from workbench.sweeps import summarize
from workbench.widgets.components import add_css_class, describe_error, format_error_html
from workbench.widgets.images import create_image_widget, render_image, show_image

_CODE_TEMPLATE = Markup(
    '<button class="jupyter-button" onclick="navigator.clipboard.writeText(this.nextSibling.textContent)'
    ".then(() => this.textContent = 'Copied')\">Copy</button><pre>{}</pre>"
)


class ResultTabs:
    def __init__(self) -> None:
        self.pareto_image: Image.Image | None = None
        self.galleries = {title: _Gallery() for title in ("Pareto front", "Heat maps", "Tensors", "Speed")}
        self.table = add_css_class(ipywidgets.HTML(), "wb-table")
        self.python = add_css_class(ipywidgets.HTML(), "wb-code")
        pages = {title: gallery.widget for title, gallery in self.galleries.items()}
        pages |= {"Table": self.table, "Python": self.python}
        self.widget: Any = ipywidgets.Tab(
            list(pages.values()), titles=list(pages), layout={"display": "none"}
        )

    def clear(self) -> None:
        self.widget.layout.display, self.pareto_image = "none", None
        for gallery in self.galleries.values():
            gallery.show_plots([], "Drawn when the run ends.")
        self.table.value = self.python.value = ""

    def show_progress(self, errors: pd.DataFrame) -> pd.DataFrame:
        """Update the Pareto plot and the table, which are fast to draw, and return the summary."""
        summary = summarize(errors)
        self.pareto_image = next(
            iter(self.galleries["Pareto front"].show_plots([partial(plot.pareto, summary)])), None
        )
        self.table.value = _format_summary(summary).to_html(index=False, border=0)
        self.widget.layout.display = None
        return summary

    def show_results(self, errors: pd.DataFrame, speeds: pd.DataFrame | None) -> None:
        summary = self.show_progress(errors)
        heatmaps = [partial(plot.heatmap, summary, family) for family in list_heatmap_families(summary)]
        self.galleries["Heat maps"].show_plots(
            heatmaps, "A heat map needs a format at two group sizes or more."
        )
        self.galleries["Tensors"].show_plots([partial(plot.tensors, errors)])
        cases = [] if speeds is None else split_benchmark_cases(speeds)
        self.galleries["Speed"].show_plots(
            [partial(plot.throughput, rows) for rows in cases], "This run timed nothing."
        )

    def show_code(self, code: str) -> None:
        self.python.value = _CODE_TEMPLATE.format(code)


class _Gallery:
    def __init__(self) -> None:
        self.images: list[Any] = []
        self._note = ipywidgets.HTML()
        self.widget = ipywidgets.Box(layout={"flex_flow": "row wrap"})

    def show_plots(self, plots: Sequence[Callable[[], Axes]], empty_message: str = "") -> list[Image.Image]:
        try:
            rendered = [render_image(draw()) for draw in plots]
            self._note.value = (
                "" if rendered else Markup('<span class="wb-note">{}</span>').format(empty_message)
            )
        except Exception as error:  # a failure must not affect the other tabs
            rendered, self._note.value = [], format_error_html(describe_error(error))
        self.images += [create_image_widget() for _ in rendered[len(self.images) :]]
        for index, widget in enumerate(self.images):
            show_image(widget, rendered[index] if index < len(rendered) else None)
        self.widget.children = [*self.images, self._note]
        return rendered


def _format_summary(summary: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "scheme": summary["scheme"],
            "bits per value": summary["bits_per_value"].map("{:.3f}".format),
            "SQNR": summary["sqnr_db"].map(format_decibels),
            "worst tensor": summary["worst_sqnr_db"].map(format_decibels),
            "largest error": summary["max_error"].map("{:.3g}".format),
            "tensors": summary["tensors"],
            "failed": summary["failed_tensors"],
            "on the front": summary["pareto"].map({True: "yes", False: ""}),
        }
    )
