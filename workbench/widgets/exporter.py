"""The sweep builder's export controls: path, report format and buttons."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets
import pandas as pd
from markupsafe import escape

from workbench.reports.runs import group_into_runs, group_tables_by_kind
from workbench.reports.writing import FORMATS, check_report_paths, report
from workbench.widgets.components import add_css_class, create_row, describe_error, format_error_html

SUFFIXES_BY_FORMAT = {
    name: next(suffix for suffix in FORMATS if FORMATS[suffix] == name) for name in FORMATS.values()
}


class Exporter:
    """Export never overwrites. It lists the existing files, and shows a separate Replace button."""

    def __init__(
        self, get_tables: Callable[[], list[pd.DataFrame]], on_path_change: Callable[[], None]
    ) -> None:
        self._get_tables, self._on_path_change = get_tables, on_path_change
        self._listed_paths: list[Path] = []
        self.path = ipywidgets.Text(description="report", value="report.html")
        self.kind = add_css_class(ipywidgets.Dropdown(options=SUFFIXES_BY_FORMAT), "wb-compact")
        self.button = ipywidgets.Button(description="Export", icon="download")
        self.replace_button = ipywidgets.Button(description="Replace", button_style="warning")
        self.message = ipywidgets.HTML()
        self.widget: Any = ipywidgets.VBox(
            [create_row(self.path, self.kind, self.button), self.message, self.replace_button]
        )
        self.path.observe(lambda _: self._handle_path_change(), names="value")
        self.kind.observe(lambda _: self._handle_format_change(), names="value")
        self.button.on_click(lambda _: self._export_report(confirmed_paths=[]))
        self.replace_button.on_click(lambda _: self._confirm_overwrite())
        self.reset()

    def reset(self) -> None:
        self._listed_paths, self.message.value = [], ""
        self.replace_button.layout.display = "none"

    def _handle_path_change(self) -> None:
        if (suffix := Path(self.path.value).suffix) in SUFFIXES_BY_FORMAT.values():
            self.kind.value = suffix
        self.reset()
        self._on_path_change()

    def _handle_format_change(self) -> None:
        text = self.path.value
        self.path.value = (text.removesuffix(Path(text).suffix) or "report") + self.kind.value

    def _confirm_overwrite(self) -> None:
        if self._listed_paths:  # empty at the second click of a double click
            self._export_report(self._listed_paths)

    def _export_report(self, confirmed_paths: list[Path]) -> None:
        self.reset()
        try:
            path, tables = Path(self.path.value).expanduser(), self._get_tables()
            paths = check_report_paths(
                [path], [kind for kind, _ in group_tables_by_kind(group_into_runs(tables))]
            )
            existing_paths = [output_path for output_path in paths if output_path.exists()]
            if set(existing_paths) - set(confirmed_paths):
                self._listed_paths, self.replace_button.layout.display = existing_paths, None
                verb = "exists" if len(existing_paths) == 1 else "exist"
                names = " and ".join(map(str, existing_paths))
                self.message.value = format_error_html(
                    f"{names} {verb}. Click Replace, or choose another name."
                )
                return
            self.message.value = escape(f"Writing {self.path.value}…")
            report(tables, path)
            self.message.value = escape(f"Wrote {' and '.join(map(str, paths))}.")
        except Exception as error:  # Jupyter hides exceptions in widget callbacks
            self.message.value = format_error_html(describe_error(error))
