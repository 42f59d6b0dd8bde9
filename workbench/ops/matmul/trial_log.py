"""The append-only tuning log, with one JSON object per line. docs/tuning.md lists the fields."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

VERSION = 2  # version 1 has no checksum


def get_path() -> Path:
    if override := os.environ.get("WORKBENCH_TUNING_LOG"):
        return Path(override)
    import platformdirs

    return platformdirs.user_data_path("quant-workbench") / "tuning.jsonl"


def append_entry(entry: Mapping[str, Any]) -> None:
    path = get_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    # One unbuffered write does not interleave with others, and the first newline ends any truncated line.
    entry = {"version": VERSION, **entry}
    line = f"\n{json.dumps(entry | {'crc32': _compute_checksum(entry)})}\n".encode()
    try:
        with path.open("ab", buffering=0) as file:
            while line:  # after a short write, the next one raises the cause
                line = line[file.write(line) :]
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _compute_checksum(entry: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(entry).encode())


def _is_valid(entry: dict[str, Any]) -> bool:
    """Check the entry's version and checksum, and remove the checksum from it."""
    if "crc32" not in entry:
        return entry.get("version") == 1
    return bool(entry.pop("crc32") == _compute_checksum(entry) and entry.get("version") == VERSION)


def read_entries(containing: bytes = b"{") -> Iterator[dict[str, Any]]:
    """Yield the valid entries, oldest first. Only lines that include `containing` are parsed."""
    try:
        lines = get_path().read_bytes().splitlines()
    except FileNotFoundError:
        return
    for line in lines:
        try:
            entry = json.loads(line) if containing in line else None
        except ValueError:  # a truncated or corrupted line
            continue
        if isinstance(entry, dict) and _is_valid(entry):
            yield entry
