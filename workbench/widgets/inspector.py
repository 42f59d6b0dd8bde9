"""The inspector widget: shows the effect of a quantization scheme on one tensor."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import ipywidgets
import pandas as pd
from PIL import Image

from workbench import schemes
from workbench.analysis.tensor_analysis import TensorAnalysis, TensorAnalyzer
from workbench.ops.devices import Device, validate_device
from workbench.plot.formatting import truncate_name
from workbench.schemes import Scheme, SchemeLike
from workbench.sources import Source
from workbench.sweeps import Sweep, summarize
from workbench.sweeps.grid import to_list
from workbench.widgets.components import (
    BackgroundWorker,
    SourceSelector,
    add_css_class,
    create_root_widget,
    create_row,
    describe_error,
    dim_if_slow,
    format_error_html,
)
from workbench.widgets.images import build_static_mimebundle, create_image_widget, show_image
from workbench.widgets.inspector_renderer import InspectorRenderer
from workbench.widgets.readout import PinRow, format_metrics, render_readout, try_analyze
from workbench.widgets.scheme_controls import SchemeControls


class Inspector:
    """Widget for one tensor and scheme. Its controls are attributes: ``inspector.bits.value = 3`` redraws."""

    def __init__(
        self,
        source: Source,
        scheme: SchemeLike,
        tensor: str | None,
        pins: Iterable[SchemeLike],
        device: Device,
    ) -> None:
        self._device, self._scheme = validate_device(device), schemes.scheme(scheme)
        self._source_selector, self._controls = SourceSelector(source), SchemeControls()
        self._renderer, self._worker = InspectorRenderer(), BackgroundWorker()
        self._lock, self._is_changing = threading.RLock(), False
        self._analyzer: TensorAnalyzer | None = None
        self._baseline: pd.DataFrame | None = None  # the default sweep's summary, once measured
        self._last_render: tuple[TensorAnalysis, Image.Image] | None = None
        self._error_message = ""
        self._pins = [
            self._create_pin_row(pinned) for pinned in dict.fromkeys(map(schemes.scheme, to_list(pins)))
        ]

        self._build_layout()
        self._load_tensor_options()
        if tensor is not None and tensor not in self.tensor.options:
            raise ValueError(
                f"tensor must name a tensor of source, but {self.source.value} has no tensor {tensor!r}; "
                "see wb.load(source).shapes."
            )
        self.tensor.value = self.tensor.value if tensor is None else tensor
        self._observe_control(self.source, self._load_tensor_options)
        self._observe_control(self.tensor, self._clear_tensor_state)
        for control in self._controls.widgets:
            self._observe_control(control, partial(self._edit_scheme, control))
        for control in (self.close_up, self.zoom):
            self._observe_control(control, lambda: None)
        self.pin_button.on_click(lambda _: self.pin())
        self._apply_change(lambda: None)
        self.wait()

    def _build_layout(self) -> None:
        controls = self._controls
        self.format, self.bits, self.exponent, self.group = controls.widgets[:4]
        self.scale, self.rounding, self.rotation, self.search, self.name = controls.widgets[4:]
        self.source = self._source_selector.widget
        self.tensor = ipywidgets.Dropdown(description="tensor")
        self.pin_button = ipywidgets.Button(
            description="Pin", icon="thumbtack", tooltip="Keep this scheme for comparison"
        )
        self.close_up = ipywidgets.Dropdown(description="close-up", options=["middle row", "largest value"])
        self.zoom = ipywidgets.Checkbox(description="zoom the front")
        self.readout, self.picture = ipywidgets.HTML(), create_image_widget()
        self._pin_list = ipywidgets.VBox()
        self._results = ipywidgets.VBox([self.readout, self.picture, self._pin_list])
        name_row = add_css_class(ipywidgets.HBox([self.name, self.pin_button]), "wb-row")
        self.widget = create_root_widget(
            [
                create_row(add_css_class(self.source, "wb-wide"), add_css_class(self.tensor, "wb-wide")),
                *controls.rows,
                create_row(add_css_class(name_row, "wb-wide"), self.close_up, self.zoom),
                self._results,
            ]
        )

    @property
    def scheme(self) -> Scheme:
        """The scheme that the controls describe. Setting it updates them."""
        return self._scheme

    @scheme.setter
    def scheme(self, scheme: SchemeLike) -> None:
        self._apply_change(partial(setattr, self, "_scheme", schemes.scheme(scheme)))

    @property
    def pins(self) -> list[Scheme]:
        """The pinned schemes, ready for ``wb.sweep(schemes=...)`` or ``wb.benchmark``."""
        return [pin.scheme for pin in self._pins]

    def pin(self, scheme: SchemeLike | None = None) -> None:
        """Add a scheme, by default the current one, to the Pareto plot and to the list under it."""
        resolved = self._scheme if scheme is None else schemes.scheme(scheme)
        if resolved not in self.pins:
            self._apply_change(lambda: self._pins.append(self._create_pin_row(resolved)))

    def unpin(self, scheme: SchemeLike) -> None:
        resolved = schemes.scheme(scheme)
        self._apply_change(
            partial(setattr, self, "_pins", [pin for pin in self._pins if pin.scheme != resolved])
        )

    def wait(self) -> None:
        """Block until the Pareto front is drawn. It is measured in the background after a tensor change."""
        self._worker.wait()

    def _create_pin_row(self, scheme: Scheme) -> PinRow:
        return PinRow(scheme, partial(setattr, self, "scheme", scheme), partial(self.unpin, scheme))

    def _observe_control(self, control: Any, change: Callable[[], None]) -> None:
        control.observe(lambda _: self._apply_change(change), names="value")

    def _apply_change(self, change: Callable[[], object]) -> None:
        """Call `change` and redraw. Control updates that this causes do not trigger a nested change."""
        with self._lock:
            if self._is_changing:
                return
            self._is_changing = True
            try:
                with dim_if_slow(self._results):
                    change()
                    self._controls.show_scheme(self._scheme)
                    self._redraw()
            except Exception as error:  # Jupyter would hide it and keep the stale image
                self._show_error(describe_error(error))
            finally:
                self._is_changing = False

    def _edit_scheme(self, control: Any) -> None:
        self._scheme = self._controls.apply_edit(self._scheme, control)

    def _load_tensor_options(self) -> None:
        self._clear_tensor_state()
        self.tensor.options = []
        self.tensor.options = list(self._source_selector.load_tensors())
        self.tensor.index = 0

    def _clear_tensor_state(self) -> None:
        self._analyzer = self._baseline = self._last_render = None
        for pin in self._pins:
            pin.analysis = None

    def _redraw(self) -> None:
        if not self.tensor.options:  # the source failed to load: retry, which may raise again
            self._load_tensor_options()
        is_new_tensor = self._analyzer is None
        try:
            self._analyzer = self._analyzer or TensorAnalyzer(
                self._source_selector.load_tensors()[self.tensor.value], self._device
            )
            current = self._analyzer.analyze(
                self._scheme, self._analyzer.amax_index if self.close_up.index else None
            )
            self._render_analysis(self._analyzer, current)
        except ValueError as error:
            raise ValueError(f"{self._scheme} cannot store {self.tensor.value}: {error}") from error
        finally:
            if is_new_tensor and self._analyzer:
                self._worker.start(partial(self._measure_baseline, self._analyzer))

    def _render_analysis(self, analyzer: TensorAnalyzer, current: TensorAnalysis) -> None:
        for number, pin in enumerate(self._pins, 1):
            if pin.scheme == current.scheme:
                pin.analysis = current
            elif pin.analysis is None and self._baseline is not None:  # else _measure_baseline sets it
                pin.analysis = try_analyze(analyzer, pin.scheme)
            pin.update(number, current)
        # Send the text first, so that the browser lays it out while the image is rendered.
        self.readout.value = render_readout(current, self._baseline)
        self._pin_list.children = [pin.widget for pin in self._pins]
        self.pin_button.disabled = current.scheme in self.pins
        numbered = enumerate((pin.analysis for pin in self._pins), 1)
        pins = {number: analysis for number, analysis in numbered if isinstance(analysis, TensorAnalysis)}
        image = self._renderer.draw(current, self._baseline, pins, self.zoom.value)
        self._last_render, self._error_message = (current, image), ""
        show_image(self.picture, image)

    def _show_error(self, text: str) -> None:
        self._last_render, self._error_message = None, text
        show_image(self.picture, None)
        self.readout.value = format_error_html(text)
        self._pin_list.children, self.pin_button.disabled = [], True

    def _measure_baseline(self, analyzer: TensorAnalyzer) -> None:
        try:
            sweep = Sweep(analyzer.matrix, device=self._device)
            if any(analyzer is not self._analyzer for _ in sweep):
                return
            baseline = summarize(sweep.table())
            baseline.attrs = {}  # pandas would copy them at every redraw
            pins = [(pin, try_analyze(analyzer, pin.scheme)) for pin in self._pins]
            with self._lock:
                if analyzer is self._analyzer:
                    self._baseline = baseline
                    for pin, analysis in pins:
                        pin.analysis = analysis
                    if self._last_render:
                        self._render_analysis(analyzer, self._last_render[0])
        except Exception as error:  # exceptions on the worker thread are not displayed
            with self._lock:
                if analyzer is self._analyzer:
                    self._clear_tensor_state()  # so that the next change tries again
                    self._show_error(f"The Pareto front could not be measured: {describe_error(error)}")

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Return the live widget, and a static image for viewers without a kernel."""
        self.wait()
        widget_bundle = self.widget._repr_mimebundle_(**options)
        if self._last_render is None:
            return {**widget_bundle, "text/plain": self._error_message}
        current, image = self._last_render
        pins = (
            f"pin {pin.select_button.description}: {', '.join(filter(None, pin.format_cells(current)))}"
            for pin in self._pins
        )
        lines = [
            f"{truncate_name(str(current.scheme))} on {truncate_name(self.tensor.value, 60)}",
            "; ".join(map(" ".join, format_metrics(current, self._baseline))),
            *pins,
        ]
        return {**widget_bundle, **build_static_mimebundle(lines, image)}


def explore(
    source: Source = None,
    scheme: SchemeLike = "int4-g32",
    *,
    tensor: str | None = None,
    pins: Iterable[SchemeLike] = (),
    device: Device = "cpu",
) -> Inspector:
    """Create an inspector for the tensors of ``source``, which is anything that ``wb.load`` accepts.

    It opens on ``scheme`` and ``tensor`` (by default the first), with ``pins`` pinned for comparison.
    """
    return Inspector(source, scheme, tensor, pins, device)
