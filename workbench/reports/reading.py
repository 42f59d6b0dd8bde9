"""Reading of saved tables, including CSV files that a spreadsheet has re-saved."""

import os
import re
from pathlib import Path

import pandas as pd

from workbench.progress import UNFINISHED_KEYS
from workbench.reports.runs import RUN_COLUMN
from workbench.reports.writers.data import FORMAT_VERSION, VERSION_KEY
from workbench.sources.csv_table import read_table_cells
from workbench.sources.stored import check_file_has_data
from workbench.storage.csv_escaping import unescape_cell
from workbench.storage.parquet import verify_checksum

_TEXT_COLUMNS = {
    *("run", "tensor", "layer", "scheme", "format", "family", "block", "operation", "status"),
    *("method", "activations", "kind", "text", "calibration"),
}
_INTEGER_COLUMNS = {
    *("bits", "group", "rows", "columns", "values", "flushed_blocks", "batch", "threads"),
    *("tokens", "windows", "channels", "dense_bits", "counted"),
}
_METRIC_COLUMN_PATTERN = re.compile(
    r"mse|bias|cosine|kl|.*_(db|ms|s|error|power|share|diff|value|limit|dense)"
)
# A row without one of these is truncated, or is not a result.
_NON_EMPTY_COLUMNS = {"tensor", "scheme", "status", "values"}
_INTEGER_PATTERN = r"-?\d+(\.0)?"  # not 1.000, which may have a thousands separator
_FLOAT_PATTERN = r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)"
_BOOLEANS = {"true": True, "false": False}


def read_table(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Read a table that `wb.report` wrote as Parquet or CSV. Only Parquet restores its `attrs`."""
    file = Path(path).expanduser()
    check_file_has_data(file)
    if file.suffix.lower() == ".parquet":
        return _read_parquet(file)
    if file.suffix.lower() in (".csv", ".tsv", ".txt"):
        return _restore_unfinished_attrs(_read_csv(file))
    raise ValueError(
        f"path must be a .parquet or .csv file, got {file}; save the table in one of those formats."
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet table. Version 1 files, and files that another program re-saved, have no checksum."""
    import pyarrow as pa

    content = path.read_bytes()
    try:
        verify_checksum(content)
        table = pd.read_parquet(pa.BufferReader(content), engine="pyarrow", page_checksum_verification=True)
    except Exception as error:  # pyarrow and pandas raise arbitrary exceptions on corrupted metadata
        raise ValueError(
            f"{path} is incomplete, corrupted or not a Parquet file ({error}); copy or save it again."
        ) from error
    if (version := table.attrs.pop(VERSION_KEY, FORMAT_VERSION)) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format {version}, and this workbench reads up to {FORMAT_VERSION}; upgrade it."
        )
    return table


def _restore_unfinished_attrs(table: pd.DataFrame) -> pd.DataFrame:
    """Move the columns that mark a partial table in a CSV file back to its attrs."""
    keys = [key for key in UNFINISHED_KEYS if key in table]

    def get_attrs(rows: pd.DataFrame) -> dict[str, int]:
        return {key: int(rows[key].max()) for key in keys if rows[key].notna().any()}

    if keys and RUN_COLUMN in table:
        table.attrs["runs"] = {label: get_attrs(rows) for label, rows in table.groupby(RUN_COLUMN)}
    else:
        table.attrs.update(get_attrs(table))
    return table.drop(columns=keys)


def _read_csv(path: Path) -> pd.DataFrame:
    cells = _read_csv_cells(path)
    text_names = cells.columns.intersection(list(_TEXT_COLUMNS))
    stripped = cells.drop(columns=text_names).map(str.strip)
    # Metrics have fractional parts, so commas are decimal marks if no metric has a decimal point.
    measurements = stripped.filter(regex=f"^({_METRIC_COLUMN_PATTERN.pattern})$").to_numpy()
    has_decimal_points = any("." in text for text in measurements.flat)
    table: dict[str, pd.Series] = {name: cells[name].map(unescape_cell) for name in cells.columns}
    for name in stripped.columns:
        texts = stripped[name][stripped[name] != ""]
        numbers = texts if has_decimal_points or name in _INTEGER_COLUMNS else texts.str.replace(",", ".")
        is_valid = numbers.str.fullmatch(_INTEGER_PATTERN if name in _INTEGER_COLUMNS else _FLOAT_PATTERN)
        if is_valid.all():
            table[name] = numbers.map(float).astype(float).reindex(cells.index)
            if name in _INTEGER_COLUMNS:
                table[name] = table[name].astype(
                    "Int64" if name == "batch" or table[name].hasnans else "int64"
                )
        elif name in _INTEGER_COLUMNS or _METRIC_COLUMN_PATTERN.fullmatch(name):
            line_number = is_valid.index[~is_valid][0]
            raise ValueError(
                f"{path}, line {line_number}, has {texts[line_number][:40]!r} in column {name!r}, which must "
                f"hold {'integers' if name in _INTEGER_COLUMNS else 'numbers'}; save them with one decimal "
                "mark and no thousands separators or percent signs, or read the file with pandas.read_csv."
            )
        elif texts.str.lower().isin(_BOOLEANS).all():
            table[name] = stripped[name].str.lower().map(_BOOLEANS)
    return pd.DataFrame(table).reset_index(drop=True)


def _read_csv_cells(path: Path) -> pd.DataFrame:
    cells = read_table_cells(path)
    for name in cells.columns.intersection(list(_TEXT_COLUMNS - {"tensor", "layer", "run"})):
        cells[name] = cells[name].str.strip()
    cells = cells[cells["scheme"].str.lower() != "scheme"]  # repeated headers of concatenated files
    for name in cells.columns.intersection(list(_NON_EMPTY_COLUMNS)):
        if len(lines := cells.index[cells[name] == ""]):
            raise ValueError(f"{path}, line {lines[0]}, has no {name}; complete the line or remove it.")
    return cells
