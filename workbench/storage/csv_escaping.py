"""Escaping of CSV cells, so that a spreadsheet reads them as text."""

import re

# Text that a spreadsheet parses as a formula, a number, a date or a boolean, after any leading apostrophes.
_NON_TEXT_PATTERN = r"'*(?:\s*[-=+@]|[\t\r]|[.\s]*\d[-\d\s.,:/eE+%]*$|(?i:true|false)$)"


def escape_cell(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and re.match(_NON_TEXT_PATTERN, cell) else cell


def unescape_cell(cell: str) -> str:
    return cell[1:] if re.match("'" + _NON_TEXT_PATTERN, cell) else cell
