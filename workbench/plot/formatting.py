"""Formatting of numbers and names for display."""

import math
import re
from collections.abc import Callable, Iterable

_LONG_CODEBOOK_PATTERN = re.compile(r"^(codebook\[(?:[^,]*,){2})[^\]]{10,}\]")
_UNITS_BY_SUFFIX = {"_db": "dB", "_ms": "ms", "_steps": "grid steps"}
_AXIS_LABELS = {
    "batch": "batch size (rows)",
    "gb_per_s": "speed (GB/s)",
    "gop_per_s": "speed (GOP/s)",
    "group": "group size (values)",
    "mse": "mean squared error",
    "speedup_vs_dense": "speed (times dense torch)",
}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_name_list(names: Iterable[str], max_count: int = 3) -> str:
    """Join the first ``max_count`` distinct names, and append the count of the remaining ones."""
    distinct = list(dict.fromkeys(names))
    remaining_count = len(distinct) - max_count
    return ", ".join(distinct[:max_count]) + (f" and {remaining_count:,} more" if remaining_count > 0 else "")


def truncate_name(name: str, max_length: int = 44) -> str:
    """Truncate from the left, since tensor names differ at the end. A codebook's levels are elided first."""
    name = _LONG_CODEBOOK_PATTERN.sub(r"\1…]", escape_unprintable(name))
    return name if len(name) <= max_length else "…" + name[1 - max_length :]


def escape_unprintable(text: object, is_printable: Callable[[str], bool] = str.isprintable) -> str:
    """Escape line breaks, bidirectional overrides and other characters that could corrupt the layout."""
    text = str(text)
    if text.isascii() and text.isprintable():
        return text
    return "".join(
        character if is_printable(character) else character.encode("unicode_escape").decode()
        for character in text
    )


def format_decibels(sqnr_db: float, unit: str = " dB") -> str:
    if math.isnan(sqnr_db):
        return "no figure"
    return "exact" if sqnr_db == math.inf else f"{sqnr_db:.1f}{unit}"


def format_axis_label(column: str) -> str:
    """Convert a column name to an axis label with its unit: "median_ms" becomes "median (ms)"."""
    if column in _AXIS_LABELS:
        return _AXIS_LABELS[column]
    name, unit = next(
        (
            (column.removesuffix(suffix), unit)
            for suffix, unit in _UNITS_BY_SUFFIX.items()
            if column.endswith(suffix)
        ),
        (column, ""),
    )
    return name.replace("_", " ").replace("sqnr", "SQNR") + (f" ({unit})" if unit else "")
