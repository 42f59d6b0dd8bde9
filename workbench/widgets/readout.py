"""The inspector's text readout: metrics of the current scheme and of each pin."""

import math
from collections.abc import Callable
from typing import Any

import ipywidgets
import pandas as pd
from markupsafe import Markup

from workbench.analysis.tensor_analysis import TensorAnalysis, TensorAnalyzer
from workbench.plot.formatting import format_decibels, truncate_name
from workbench.plot.style import get_family_style
from workbench.schemes import Scheme
from workbench.sweeps.summary import get_nominal_bits
from workbench.widgets.components import add_css_class, create_row, describe_error, format_error_html

_METRIC_TEMPLATE = Markup("<div><b>{}</b><span>{}</span></div>")
_SQNR_TOLERANCE_DB = 0.05


def format_metrics(analysis: TensorAnalysis, baseline: pd.DataFrame | None) -> list[tuple[str, str]]:
    """Return a (formatted value, caption) pair for each metric."""
    metrics = [
        (format_decibels(analysis.sqnr_db), "SQNR"),
        (f"{analysis.bits_per_value:.3f}", "bits per value"),
        (f"{analysis.max_error:.3g}", "largest error"),
    ]
    if baseline is None or math.isnan(analysis.sqnr_db):
        return metrics
    candidates = baseline[
        (get_nominal_bits(baseline) <= round(analysis.bits_per_value, 2)) & baseline["pareto"]
    ]
    if candidates.empty or candidates["sqnr_db"].iloc[-1] <= analysis.sqnr_db + _SQNR_TOLERANCE_DB:
        return [*metrics, ("on the front", f"none of {len(baseline)} usual schemes does better at this size")]
    best = candidates.iloc[-1]
    gap = "not exact" if best["sqnr_db"] == math.inf else f"{best['sqnr_db'] - analysis.sqnr_db:.1f} dB short"
    return [*metrics, (gap, f"of {best['scheme']}, the best usual scheme within this size")]


def render_readout(analysis: TensorAnalysis, baseline: pd.DataFrame | None) -> str:
    tiles = Markup().join(_METRIC_TEMPLATE.format(*metric) for metric in format_metrics(analysis, baseline))
    line = Markup('<div class="wb-figures">{}</div>').format(tiles)
    if fraction := analysis.sample.underflow_fraction:
        blocks = f"blocks too small for {analysis.scheme.scale} scales"
        return line + format_error_html(
            f"About {100 * fraction:.3g}% of the values are in {blocks}, and became zeros."
        )
    return line


def try_analyze(analyzer: TensorAnalyzer, scheme: Scheme) -> TensorAnalysis | str:
    """Return the analysis of `scheme`, or the error message if it cannot quantize the tensor."""
    try:
        return analyzer.analyze(scheme)
    except ValueError as error:
        return describe_error(error)


class PinRow:
    """A pinned scheme's row: a button that selects it, its metrics, and a button that unpins it."""

    def __init__(self, scheme: Scheme, on_select: Callable[[], None], on_remove: Callable[[], None]) -> None:
        self.scheme = scheme
        self.analysis: TensorAnalysis | str | None = None  # for the current tensor, or an error message
        self.select_button = add_css_class(ipywidgets.Button(tooltip=f"Return to {scheme}"), "wb-select-pin")
        self.select_button.layout.border_left = f"4px solid {get_family_style(scheme.family).color}"
        self.remove_button = ipywidgets.Button(icon="times", tooltip=f"Unpin {scheme}")
        self.select_button.on_click(lambda _: on_select())
        self.remove_button.on_click(lambda _: on_remove())
        self.metrics = ipywidgets.HTML()
        self.widget: Any = add_css_class(
            create_row(self.select_button, self.metrics, self.remove_button), "wb-pin"
        )

    def update(self, number: int, current: TensorAnalysis) -> None:
        self.select_button.description = f"{number}  {truncate_name(str(self.scheme))}"
        self.metrics.value = Markup().join(
            Markup("<span>{}</span>").format(cell) for cell in self.format_cells(current)
        )

    def format_cells(self, current: TensorAnalysis) -> list[str]:
        if self.analysis is None:
            return ["measuring…"]
        if isinstance(self.analysis, str):
            return [f"fails: {self.analysis}"]
        sqnr_db, bits = self.analysis.sqnr_db, self.analysis.bits_per_value
        sqnr_delta, bits_delta = sqnr_db - current.sqnr_db, bits - current.bits_per_value
        comparison = (
            f"{sqnr_delta:+.1f} dB and {bits_delta:+.3f} bits on the current"
            if math.isfinite(sqnr_delta)
            else ""
        )
        return [
            format_decibels(sqnr_db),
            f"{bits:.3f} bits",
            "the current scheme" if self.scheme == current.scheme else comparison,
        ]
