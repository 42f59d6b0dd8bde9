"""Read the records of a data file: JSON Lines, JSON, CSV, Parquet or plain text."""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from workbench.models.data.records import is_message

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


def read_records(path: Path, character_limit: int) -> Iterator[Any]:
    """Yield records lazily. A plain text file is one string of at most `character_limit` characters."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _read_parquet(path)
        return
    encoding_message = f"{path} is not UTF-8 text; decompress it or save it as UTF-8."
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(character_limit)
            if "\0" in text:
                raise ValueError(encoding_message)
            file.seek(0)
            if suffix in _DELIMITERS:
                yield from _read_csv(path, file, _DELIMITERS[suffix])
            elif suffix in _JSON_LINES_SUFFIXES or _starts_with_json_line(text):
                yield from _read_json_lines(path, file)
            elif suffix == ".json":
                yield from _split_array(_parse_json(path, file.read(), 1))
            else:
                yield text
    except UnicodeDecodeError:
        raise ValueError(encoding_message) from None


def _starts_with_json_line(text: str) -> bool:
    """Detect JSON Lines by content, since datasets are often published under another suffix."""
    first_line = text.lstrip().partition("\n")[0]
    try:
        return isinstance(json.loads(first_line), dict)
    except json.JSONDecodeError:
        return False


def _read_json_lines(path: Path, file: TextIO) -> Iterator[Any]:
    for line_number, line in enumerate(file, 1):
        if line.strip():
            yield _parse_json(path, line.rstrip(), line_number)


def _parse_json(path: Path, text: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise ValueError(f"{path}, line {line_number}, is not valid JSON: {error.msg}.") from None


def _split_array(value: Any) -> list[Any]:
    """Return the records of a JSON file. An array of messages or of token ids is one record."""
    has_records = isinstance(value, list) and value and not (is_message(value[0]) or type(value[0]) is int)
    return list(value) if has_records else [value]


def _read_csv(path: Path, file: TextIO, delimiter: str) -> Iterator[str]:
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [name.strip().lower() for name in next(reader, [])]
        if header.count("text") != 1:
            raise ValueError(
                f"{path} must have one column named 'text' in its first row, split at {delimiter!r}; "
                f"got {header!r:.120}. Rename the column, or pass it as a list."
            )
        for row in reader:
            if any(row) and len(row) != len(header):
                raise csv.Error(f"{len(row)} cells under a header of {len(header)}")
            if any(row):
                yield row[header.index("text")]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}, is not valid CSV: {error}.") from None


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            for record_batch in file.iter_batches(1024):
                yield from record_batch.to_pylist()
    except pyarrow.ArrowInvalid as error:
        raise ValueError(f"{path} is not a valid Parquet file: {error}") from None
