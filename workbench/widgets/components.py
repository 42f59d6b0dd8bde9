"""Components shared by the widgets: layout, error messages, source selection and background work."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import ipywidgets
import numba
from markupsafe import Markup

from workbench.ops.runtime import get_thread_count
from workbench.sources import Source, Tensors, load

SAMPLE_SOURCE = "sample"
DIM_DELAY_SECONDS = 0.35
_ERROR_TEMPLATE = Markup('<div role="alert" class="wb-error">{}</div>')


def create_root_widget(children: Iterable[Any]) -> Any:
    style = ipywidgets.HTML(f"<style>{files(__package__).joinpath('style.css').read_text('utf-8')}</style>")
    style.layout.display = "none"
    return add_css_class(ipywidgets.VBox([style, *children]), "wb-widget")


def add_css_class(widget: Any, class_name: str) -> Any:
    widget.add_class(class_name)
    return widget


def toggle_css_class(widget: Any, class_name: str, is_set: bool) -> None:
    (widget.add_class if is_set else widget.remove_class)(class_name)


@contextmanager
def dim_if_slow(widget: Any) -> Iterator[None]:
    """Dim `widget` once the body has run for `DIM_DELAY_SECONDS`, so that fast redraws do not flicker."""
    timer = threading.Timer(DIM_DELAY_SECONDS, toggle_css_class, (widget, "wb-outdated", True))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        toggle_css_class(widget, "wb-outdated", False)


def create_row(*children: Any) -> Any:
    return add_css_class(ipywidgets.HBox(children), "wb-row")


def describe_error(error: Exception) -> str:
    """Return the message of `error`, prefixed with its type unless it is a ValueError or OSError."""
    return str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"


def format_error_html(text: str) -> str:
    return _ERROR_TEMPLATE.format(text)


class SourceSelector:
    """A combo box that accepts a hub name or a path, and suggests the sources loaded before."""

    def __init__(self, source: Source) -> None:
        tensors = load(source)
        self._sources_by_name: dict[str, Source] = {SAMPLE_SOURCE: None, tensors.name: source}
        self._loaded = tensors.name, tensors
        self.widget = ipywidgets.Combobox(
            description="source",
            value=tensors.name,
            options=list(self._sources_by_name),
            placeholder="a hub name or a path, then Enter",
            continuous_update=False,
        )

    def load_tensors(self) -> Tensors:
        text = self.widget.value.strip() or SAMPLE_SOURCE
        if text != self._loaded[0]:
            self._loaded = text, load(self._sources_by_name.get(text, text))
            self._sources_by_name.setdefault(text, text)
            self.widget.options = list(self._sources_by_name)
        return self._loaded[1]


class BackgroundWorker:
    """Runs one task at a time on a worker thread, so that the controls stay responsive."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "workbench-widget")
        self._thread_count = get_thread_count()
        self._last_future: Future[None] | None = None

    def start(self, task: Callable[[], None]) -> None:
        def run_task() -> None:
            numba.set_num_threads(self._thread_count)  # numba's thread count is thread-local
            task()

        self._last_future = self._pool.submit(run_task)

    def wait(self) -> None:
        if self._last_future is not None:
            self._last_future.result()
