"""Progress reporting, and the partial table of a measurement that stopped early."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# The attrs that mark a partial table. Each counts what is missing.
UNFINISHED_KEYS = ("unfinished_rows", "unfinished_schemes")

_partial_table: "pd.DataFrame | None" = None
_progress_callback: ContextVar[Callable[[float], None] | None] = ContextVar("progress_callback", default=None)


def create_progress_bar(label: str, total: int, enabled: bool) -> AbstractContextManager[Any]:
    """Create a bar that appears after half a second and is removed on completion.

    Callers may use only its `update` and `n`.
    """
    if _progress_callback.get() or not enabled:
        return nullcontext(_ProgressCounter(total, _progress_callback.get()))
    from tqdm.auto import tqdm  # a minimal GPU host may not have it

    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(desc=label, total=total, delay=0.5, leave=False, bar_format=bar_format)


@contextmanager
def redirect_progress(callback: Callable[[float], None]) -> Iterator[None]:
    """Pass the completed fraction to `callback` instead of showing a bar. It may raise to stop the work."""
    token = _progress_callback.set(callback)
    try:
        yield
    finally:
        _progress_callback.reset(token)


@contextmanager
def keep_partial_table(build_table: "Callable[[], pd.DataFrame]") -> Iterator[None]:
    """If the block raises, save `build_table()` as the exception's `partial_table`, and raise it again.

    An interrupt must still stop the program, or the next statement would take the table as complete.
    """
    global _partial_table
    try:
        yield
    except BaseException as error:
        table = vars(error)["partial_table"] = _partial_table = build_table()
        if len(table):
            error.add_note(f"wb.get_partial_table() returns the rows that were finished ({len(table):,}).")
        raise


def get_partial_table() -> "pd.DataFrame":
    """Return the finished rows of the last measurement that an interrupt or an error stopped.

    `attrs["unfinished_rows"]`, or `attrs["unfinished_schemes"]` for a benchmark, counts what is missing.
    """
    if _partial_table is None:
        raise ValueError("There is no partial table: no measurement in this process has stopped early.")
    return _partial_table


@dataclass
class _ProgressCounter:
    total: int
    callback: Callable[[float], None] | None
    n: float = 0

    def update(self, n: float = 1) -> None:
        self.n += n
        if self.callback:
            self.callback(self.n / self.total)
