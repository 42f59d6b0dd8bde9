"""The sweep builder widget: configures a grid, runs it, and shows and exports the results."""

import re
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Any

import ipywidgets
import pandas as pd
from markupsafe import Markup, escape

from workbench.ops.devices import Device, validate_device
from workbench.plot.formatting import format_count
from workbench.progress import redirect_progress
from workbench.schemes import SchemeLike
from workbench.sources import Source
from workbench.sweeps import Sweep
from workbench.sweeps.grid import Group, to_list
from workbench.sweeps.summary import select_schemes_to_benchmark
from workbench.timing import benchmark
from workbench.widgets.components import (
    BackgroundWorker,
    SourceSelector,
    add_css_class,
    create_root_widget,
    create_row,
    describe_error,
    format_error_html,
    toggle_css_class,
)
from workbench.widgets.exporter import Exporter
from workbench.widgets.images import build_static_mimebundle
from workbench.widgets.results import ResultTabs
from workbench.widgets.toggle_group import ToggleGroup

FORMATS = (
    *("int", "int-asym", "int-asym-search", "fp", "lloyd", "mxfp4", "mxfp6", "mxfp8", "nvfp4", "nf4"),
    *("q4_0", "q4_k", "iq4_nl", "q8_0"),
)
GROUPS = (16, 32, 64, 128, 256, "row", (32, 32), (128, 128), "tensor")
REDRAW_SECONDS = 2.0
# Commas and spaces separate names, except inside a codebook's brackets.
_SCHEME_NAME_PATTERN = re.compile(r"(?:\[.*?\]|[^\s,])+")


class SweepBuilder:
    """Widget for `wb.sweep`. Its controls are attributes; `errors` and `speeds` are the last run's tables."""

    def __init__(self, source: Source, grid: dict[str, list[Any]], device: Device) -> None:
        validate_device(device)
        self.errors: pd.DataFrame | None = None
        self.speeds: pd.DataFrame | None = None
        self._device, self._source_selector, self._worker = device, SourceSelector(source), BackgroundWorker()
        self._last_run: tuple[object, Sweep] | None = None  # (settings, sweep) of the last run
        self._cancel_event, self._is_running, self._is_initialized = threading.Event(), False, False
        self._result_message = self._grid_summary = ""

        self._build_layout()
        self.formats.value, self.bits.value, self.groups.value = grid["formats"], grid["bits"], grid["groups"]
        self.schemes.value = " ".join(map(str, grid["schemes"]))
        self.source.observe(lambda change: self._show_activity(f"Opening {change.new}"), names="value")
        for control in (self.source, self.schemes):
            control.observe(lambda _: self._update_controls(), names="value")
        self.run_button.on_click(lambda _: self.start())
        self.cancel_button.on_click(lambda _: self.cancel())
        self._is_initialized = True
        self._update_controls()

    def _build_layout(self) -> None:
        self.source = self._source_selector.widget
        self.formats = ToggleGroup("formats", FORMATS, self._update_controls)
        self.bits = ToggleGroup("bits", range(2, 9), self._update_controls)
        self.groups = ToggleGroup("groups", GROUPS, self._update_controls)
        self.schemes = ipywidgets.Text(
            description="also",
            placeholder="more schemes, such as int4-g64-had32 ternary",
            continuous_update=False,
        )
        self.timing = ipywidgets.Checkbox(description="time the best schemes too", indent=False)
        self.run_button = ipywidgets.Button(
            icon="play", button_style="primary", layout={"margin": "2px 2px 2px 72px"}
        )
        self.cancel_button = ipywidgets.Button(description="Cancel", icon="stop")
        self.progress = add_css_class(
            ipywidgets.FloatProgress(max=1, layout={"width": "160px"}), "wb-compact"
        )
        self.status, self.results = ipywidgets.HTML(), ResultTabs()
        self.export = Exporter(
            lambda: [table for table in (self.errors, self.speeds) if table is not None], self._show_code
        )
        self.widget = create_root_widget(
            [
                create_row(self.source),
                *(toggle_group.widget for toggle_group in (self.formats, self.bits, self.groups)),
                create_row(add_css_class(self.schemes, "wb-wide"), self.timing),
                create_row(self.run_button, self.cancel_button, self.progress, self.status),
                self.results.widget,
                self.export.widget,
            ]
        )

    @property
    def code(self) -> str:
        """Python that repeats the last run in full and writes its report."""
        if self.errors is None:
            raise ValueError("code is available only after a run; call run() first.")
        tables = {
            name: table
            for name, table in (("errors", self.errors), ("speeds", self.speeds))
            if table is not None
        }
        lines = ["import workbench as wb", ""]
        if self.errors.attrs["call"].startswith(("wb.sweep(source", "wb.sweep(wb.load(source")):
            lines.append("# source is the object that was given to the sweep builder.")
        lines += [f"{name} = {table.attrs['call']}" for name, table in tables.items()]
        return "\n".join([*lines, f"wb.report([{', '.join(tables)}], {self.export.path.value!r})"])

    def start(self) -> None:
        """Start the sweep in the background, as the Run button does. A cancelled sweep resumes."""
        if self._is_running:
            return
        try:
            if not self._can_continue():
                self._last_run = self._get_settings(), self._create_sweep()
                self.errors = self.speeds = None
                self.progress.value = 0
                self.results.clear()
        except Exception as error:  # Jupyter hides exceptions in widget callbacks
            self.status.value = format_error_html(describe_error(error))
            return
        self._cancel_event.clear()
        self._is_running, self._result_message = True, "Starting; kernels compile on their first use…"
        self.export.reset()
        self._update_controls()
        self._worker.start(self._run_sweep)

    def cancel(self) -> None:
        """Stop after the current step, and keep the rows so far."""
        self._cancel_event.set()
        self.cancel_button.disabled = True

    def wait(self) -> None:
        """Block until the run has ended. Interrupting the kernel cancels the run."""
        try:
            self._worker.wait()
        except KeyboardInterrupt:
            self.cancel()
            raise

    def run(self) -> "SweepBuilder":
        """Run the sweep to its end and return the builder, so that a cell displays it with its results."""
        self.start()
        self.wait()
        return self

    def _get_settings(self) -> tuple[str, dict[str, list[Any]]]:
        grid = {"formats": self.formats.value, "bits": self.bits.value, "groups": self.groups.value}
        schemes = _SCHEME_NAME_PATTERN.findall(self.schemes.value)
        return self.source.value, (grid if grid["formats"] else {}) | (
            {"schemes": schemes} if schemes else {}
        )

    def _create_sweep(self) -> Sweep:
        grid: dict[str, Any] = self._get_settings()[1]
        if not grid:
            raise ValueError("formats and schemes are both empty. Choose a format, or name a scheme.")
        if empty_axes := [axis for axis, values in grid.items() if not values]:
            raise ValueError(f"{empty_axes[0]} is empty. Choose at least one of the {empty_axes[0]}.")
        return Sweep(self._source_selector.load_tensors(), **grid, device=self._device)

    def _can_continue(self) -> bool:
        return (
            self._matches_last_run()
            and self._last_run is not None
            and self._last_run[1].finished_rows < self._last_run[1].total_rows
        )

    def _matches_last_run(self) -> bool:
        return self._last_run is not None and self._last_run[0] == self._get_settings()

    def _update_controls(self) -> None:
        if not self._is_initialized:
            return
        is_valid = True
        try:
            sweep = self._last_run[1] if self._last_run and self._matches_last_run() else self._create_sweep()
            tensor_count = sweep.total_rows // len(sweep.schemes)
            self._grid_summary = (
                f"{format_count(len(sweep.schemes), 'scheme')} on {format_count(tensor_count, 'tensor')}."
            )
            outdated_note = "" if self.errors is None else " The results below are of an earlier grid."
            self.status.value = (
                self._result_message
                if self._matches_last_run()
                else escape(self._grid_summary + outdated_note)
            )
        except Exception as error:  # Jupyter hides exceptions in widget callbacks
            self.status.value, is_valid = format_error_html(describe_error(error)), False
        toggle_buttons = (
            button
            for toggle_group in (self.formats, self.bits, self.groups)
            for button in toggle_group.buttons.values()
        )
        for control in (self.source, self.schemes, self.timing, *toggle_buttons):
            control.disabled = self._is_running
        self.run_button.description = "Continue" if self._can_continue() and not self._is_running else "Run"
        self.run_button.disabled = self._is_running or not is_valid
        self.cancel_button.disabled = not self._is_running
        self.progress.layout.display = None if self._matches_last_run() else "none"
        self.export.widget.layout.display = "none" if self._is_running or self.errors is None else None
        toggle_css_class(self.results.widget, "wb-outdated", not self._matches_last_run())

    def _run_sweep(self) -> None:
        assert self._last_run
        sweep, is_timed = self._last_run[1], self.timing.value
        try:
            self._measure_errors(sweep)
            if is_timed:
                self._measure_speeds(sweep)
            self._result_message = escape(f"Done: {self._grid_summary}")
        except CancelledError:
            kept_note = f"kept {sweep.finished_rows:,} of {format_count(sweep.total_rows, 'row')}"
            timings = "no timings" if self.speeds is None else format_count(len(self.speeds), "timing")
            self._result_message = escape(f"Cancelled: {kept_note}{f', and {timings}' * is_timed}.")
        except Exception as error:  # exceptions on the worker thread are not displayed
            self._result_message = format_error_html(
                f"Stopped after {format_count(sweep.finished_rows, 'row')}: {describe_error(error)}"
            )
        try:
            if sweep.finished_rows:
                self.errors = sweep.table()
                self.results.show_results(self.errors, self.speeds)
                self._show_code()
        except Exception as error:
            self._result_message = format_error_html(
                f"The results could not be shown: {describe_error(error)}"
            )
        self._is_running = False
        self._update_controls()

    def _measure_errors(self, sweep: Sweep) -> None:
        next_redraw_time = time.monotonic() + REDRAW_SECONDS / 4
        with closing(iter(sweep)) as steps:
            for fraction in steps:
                self._show_progress(
                    fraction, f"{sweep.finished_rows:,} of {format_count(sweep.total_rows, 'row')}"
                )
                if sweep.finished_rows == sweep.total_rows:
                    continue
                self._raise_if_cancelled()
                if time.monotonic() > next_redraw_time:
                    self.results.show_progress(sweep.table())
                    next_redraw_time = time.monotonic() + REDRAW_SECONDS

    def _measure_speeds(self, sweep: Sweep) -> None:
        schemes = select_schemes_to_benchmark(self.results.show_progress(sweep.table()))

        def on_progress(fraction: float) -> None:
            self._show_progress(fraction, f"Timing {format_count(len(schemes), 'scheme')}")
            if fraction < 1:
                self._raise_if_cancelled()

        on_progress(0)
        try:
            with redirect_progress(on_progress):
                self.speeds = benchmark(schemes, device=self._device)
        except Exception as error:
            partial_table = getattr(error, "partial_table", None)
            self.speeds = None if partial_table is None or partial_table.empty else partial_table
            raise

    def _raise_if_cancelled(self) -> None:
        if self._cancel_event.is_set():
            raise CancelledError

    def _show_progress(self, fraction: float, text: str) -> None:
        self.progress.value = fraction
        self._show_activity(text)

    def _show_activity(self, activity: str) -> None:
        self.status.value = escape(f"{activity}…")

    def _show_code(self) -> None:
        if self.errors is not None:
            self.results.show_code(self.code)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Return the live widget, and a static image for viewers without a kernel."""
        source, grid = self._get_settings()
        lines = [
            f"A sweep of {source}",
            *(f"{axis}: {', '.join(map(str, values))}" for axis, values in grid.items()),
            Markup(self.status.value).striptags(),
        ]
        pareto_image = self.results.pareto_image if self._matches_last_run() else None
        return {**self.widget._repr_mimebundle_(**options), **build_static_mimebundle(lines, pareto_image)}


def sweep_builder(
    source: Source = None,
    formats: Iterable[SchemeLike] = ("int", "int-asym", "fp", "mxfp4", "nvfp4", "nf4"),
    bits: Iterable[int] = (3, 4, 8),
    groups: Iterable[Group] = (32, 128),
    schemes: Iterable[SchemeLike] = (),
    *,
    device: Device = "cpu",
) -> SweepBuilder:
    """Create a widget for ``wb.sweep``, preset to these arguments. Nothing runs until Run is clicked."""
    blocks = [
        "row" if group == -1 else tuple(group) if isinstance(group, list) else group
        for group in to_list(groups)
    ]
    grid = {"formats": to_list(formats), "bits": to_list(bits), "groups": blocks, "schemes": to_list(schemes)}
    return SweepBuilder(source, grid, device)
