"""An on-disk cache of result rows, as a directory of Parquet files.

Files are immutable, written atomically and uniquely named, so no lock is needed, and a kill or a full disk
leaves no partial file. Small files are merged into a new one, and deleted only after it has been synced.
"""

import os
import uuid
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from workbench.storage import write_file
from workbench.storage.parquet import serialize_table, verify_checksum

Columns: TypeAlias = dict[str, NDArray[Any]]
StorePath: TypeAlias = str | os.PathLike[str]

FORMAT_VERSION = 2  # version 1 has no checksum of the whole file
_VERSION_KEY = b"quant-workbench.store"
_SMALL_FILE_ROW_LIMIT, _MAX_SMALL_FILES = 20_000, 128


class ResultStore:
    """The rows in one `namespace`, such as "errors", that were computed by the code with `code_hash`.

    The hash is stored in the column `kernel_version`.
    """

    def __init__(self, path: StorePath, namespace: str, code_hash: str) -> None:
        if not os.fspath(path):
            raise ValueError("store must be the path of a directory, got an empty string.")
        root = Path(path).expanduser().absolute()
        if root.exists() and not root.is_dir():
            raise ValueError(f"store must be a directory, but {root} is a file; pass another path.")
        self._directory, self._code_hash = root / namespace, code_hash
        self._small_files: dict[Path, Any] = {}
        self._batches: dict[str, list[Columns]] = defaultdict(list)
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._build_write_error(error) from error
        self._read_files()

    def iterate_batches(self) -> Iterable[Columns]:
        return (batch for batches in self._batches.values() for batch in batches)

    def find_rows(self, key: str, column_names: Sequence[str]) -> Columns:
        """Return the key's rows that have all of `column_names`. Concurrent writers may duplicate a row."""
        batches = [
            batch for batch in self._batches.get(key, ()) if all(name in batch for name in column_names)
        ]
        return {
            name: np.concatenate([batch[name] for batch in batches] or [np.empty(0)]) for name in column_names
        }

    def add_rows(self, key: str, columns: Mapping[str, Any]) -> None:
        """Write rows under `key`. Once this returns, they survive a kill of the process."""
        import pyarrow as pa

        row_count = len(next(iter(columns.values())))
        table = pa.table(
            {**columns, "key": [key] * row_count, "kernel_version": [self._code_hash] * row_count}
        )
        try:
            self._write_file(table, durable=False)
        except OSError as error:
            raise self._build_write_error(error) from error
        self._batches[key].append({name: np.asarray(column) for name, column in columns.items()})
        if len(self._small_files) >= _MAX_SMALL_FILES:
            self.merge_small_files()

    def merge_small_files(self) -> None:
        """Replace the small files by one file. If that fails, they remain valid."""
        import pyarrow as pa

        if len(self._small_files) < 2:
            return
        files, self._small_files = self._small_files, {}
        # Skip files that another writer has already merged, or their rows would be duplicated.
        files = {path: table for path, table in files.items() if path.exists()}
        with suppress(OSError, pa.ArrowException):
            self._write_file(pa.concat_tables(files.values(), promote_options="default"), durable=True)
            for path in files:
                path.unlink(missing_ok=True)

    def _write_file(self, table: Any, durable: bool) -> None:
        path = self._directory / f"rows-{uuid.uuid4().hex}.parquet"
        versioned_table = table.replace_schema_metadata({_VERSION_KEY: str(FORMAT_VERSION)})
        with write_file(path, None, durable=durable) as temporary_path:
            temporary_path.write_bytes(serialize_table(versioned_table, write_statistics=False))
        if len(table) < _SMALL_FILE_ROW_LIMIT:
            self._small_files[path] = table

    def _build_write_error(self, error: OSError) -> OSError:
        return OSError(
            error.errno,
            f"Cannot write to the store {self._directory.parent} ({error.strerror or error}). "
            "Its rows are intact: fix the cause and run again to resume.",
            error.filename,
        )

    def _read_files(self) -> None:
        seen_paths: set[Path] = set()
        # List until nothing is new: a file that disappears was merged into a new one.
        while paths := set(self._directory.glob("rows-*.parquet")) - seen_paths:
            seen_paths |= paths
            for path in paths:
                with suppress(FileNotFoundError):
                    self._read_file(path)

    def _read_file(self, path: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        content = path.read_bytes()
        try:
            has_checksum = verify_checksum(content)
            file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            table = file.read(use_threads=False)
            version = int(table.schema.metadata[_VERSION_KEY])
            if version <= FORMAT_VERSION:
                if version != 1 and not has_checksum:
                    raise ValueError("the checksum is missing")
                self._index_batches(table)
        except (OSError, pa.ArrowException, ValueError, TypeError, KeyError):
            warnings.warn(f"{path} is corrupted, so its rows are recomputed; delete it.", stacklevel=2)
            return
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} is a store of format {version}, and this workbench reads up to {FORMAT_VERSION}; "
                "upgrade it, or pass another directory."
            )
        # Merging a file without a checksum would mark its unverified rows as verified.
        if has_checksum and len(table) < _SMALL_FILE_ROW_LIMIT:
            self._small_files[path] = table

    def _index_batches(self, table: Any) -> None:
        """Split a file into the batches that it was merged from, each with only its original columns."""
        import pyarrow.compute as pc

        table = table.filter(pc.equal(table["kernel_version"], self._code_hash))
        if not len(table):
            return
        columns = {name: table[name].to_numpy() for name in table.column_names}
        null_masks = {name: table[name].is_null().to_numpy() for name in columns if table[name].null_count}
        boundary_masks = [column[1:] != column[:-1] for column in (columns["key"], *null_masks.values())]
        starts = [0, *np.flatnonzero(np.logical_or.reduce(boundary_masks)) + 1]
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
            batch = {name: column[start:stop] for name, column in columns.items() if name not in null_masks}
            # Slice before converting: NumPy would turn an integer column with nulls into floats.
            batch |= {
                name: table[name][start:stop].to_numpy() for name in null_masks if not null_masks[name][start]
            }
            self._batches[columns["key"][start]].append(batch)
