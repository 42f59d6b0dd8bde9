"""Read a CSV or TSV file that holds only a matrix of numbers. Any other layout is rejected, not guessed."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.sources.stored import Contents
from workbench.sources.tensors import TensorEntry

_COMMENT = re.compile(r"#\s")  # np.savetxt's header and footer, but not a cell such as #N/A
_DECIMAL_COMMA_NUMBER = re.compile(r"\s*[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_UNAMBIGUOUS_DECIMAL_COMMA = re.compile(r"\d,(\d{1,2}|\d{4,})(?!\d)")  # 1,234 may be over a thousand
_INTEGER = re.compile(r'\s*"?\d+"?\s*')


def read_csv(path: Path) -> Contents:
    """Read one float32 tensor, named after the file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text; save it as "CSV UTF-8".') from None
    lines = {
        line_number: line
        for line_number, line in enumerate(text.split("\n"), start=1)
        if line.strip(" ") and not _COMMENT.match(line)
    }
    if not lines:
        raise ValueError(f"{path} contains no numbers; save the matrix again.")
    delimiter = next((symbol for symbol in ";\t" if symbol in next(iter(lines.values())).strip()), ",")
    if delimiter != "," and "." not in text and _UNAMBIGUOUS_DECIMAL_COMMA.search(text):
        lines = {line_number: line.replace(",", ".") for line_number, line in lines.items()}
    matrix = _parse_matrix(path, lines, delimiter)
    _reject_ambiguous_layout(path, lines, delimiter, matrix)
    with np.errstate(over="ignore"):  # a sweep marks values that overflow float32
        return Contents({path.stem: TensorEntry.from_tensor(torch.from_numpy(matrix.astype(np.float32)))})


def _parse_matrix(path: Path, lines: dict[int, str], delimiter: str) -> NDArray[np.float64]:
    current_line_number = 0

    def iterate_lines() -> Iterator[str]:
        nonlocal current_line_number
        for current_line_number in lines:
            yield lines[current_line_number]

    try:
        return np.loadtxt(iterate_lines(), delimiter=delimiter, comments=None, quotechar='"', ndmin=2)
    except ValueError as error:
        line = lines[current_line_number]
        if {"tensor", "scheme"} <= set(re.findall(r"\w+", line)):
            raise ValueError(f"{path} is a table of results, not a matrix; use wb.read_table.") from None
        reason = str(error).partition(" at row")[0]
        raise ValueError(
            f"{path}, line {current_line_number}, is not a row of numbers separated by {delimiter!r} "
            f"({reason}). Remove any title, header, row labels and empty cells, or "
            + _suggest_pandas("sep=..., decimal=..., header=..., index_col=...")
        ) from None


def _reject_ambiguous_layout(
    path: Path, lines: dict[int, str], delimiter: str, matrix: NDArray[np.float64]
) -> None:
    """Reject a file that parses as numbers but plausibly has a header, an index or decimal commas."""
    line_number, first_line = next(iter(lines.items()))
    separator = "" if delimiter == "," else f"sep={delimiter!r}, "
    if all(map(_DECIMAL_COMMA_NUMBER.fullmatch, lines.values())):
        raise ValueError(
            f"{path}, line {line_number}, is ambiguous: {first_line.strip()!r} could be two values or one "
            "with a decimal comma. Write the values with decimal points, or "
            + _suggest_pandas("header=None")
            + " For decimal commas, add sep=';', decimal=','."
        )
    if _could_be_labels(first_line.split(delimiter), matrix):
        raise ValueError(
            f"{path}, line {line_number}, is ambiguous: it could be values, a title or column numbers. "
            "Remove it if it is not data, write its values with decimal points if it is, or "
            + _suggest_pandas(f"{separator}header=0 or None")
        )
    first_column = [line.partition(delimiter)[0] for line in lines.values()]
    if len(first_column) > 1 and _could_be_labels(first_column, matrix.T):
        raise ValueError(
            f"{path} is ambiguous: its first column could be values or row numbers. "
            "Remove it if it is not data, write its values with decimal points if it is, or "
            + _suggest_pandas(f"{separator}header=None, index_col=0 or None")
        )


def _could_be_labels(cells: list[str], matrix: NDArray[np.float64]) -> bool:
    """Return whether the first row (`cells`) counts from 0, or is increasing integers above fractions."""
    labels, values = matrix[0], matrix[1:]
    if not values.size or not all(map(_INTEGER.fullmatch, cells)):
        return False
    is_default_index = np.array_equal(labels, np.arange(len(labels)))
    has_mostly_fractions = np.count_nonzero(values != np.floor(values)) > values.size / 2
    return bool(is_default_index or (has_mostly_fractions and (np.diff(labels) > 0).all()))


def _suggest_pandas(options: str) -> str:
    return f"read the file yourself and pass the array: pandas.read_csv(path, {options}).to_numpy(float)."
