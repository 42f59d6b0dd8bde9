"""Parquet and CSV writers for result tables."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from workbench.progress import UNFINISHED_KEYS
from workbench.reports.document import Kind
from workbench.reports.kinds import KINDS
from workbench.reports.runs import RUN_COLUMN, Run, group_tables_by_kind
from workbench.storage import FileType, read_prefix, write_file
from workbench.storage.csv_escaping import escape_cell
from workbench.storage.parquet import serialize_table

FORMAT_VERSION = 2
VERSION_KEY = "format_version"
_ATTRS_KEY = b"PANDAS_ATTRS"  # the metadata that pandas.read_parquet restores as attrs
_MAX_HEADER_BYTES = 1 << 16
_UNESCAPED_COLUMNS = {"block"}  # "32" round-trips without escaping


def write_data(runs: Mapping[str, Run], path: Path) -> None:
    tables_of_kinds = list(group_tables_by_kind(runs))
    outputs = list_data_outputs(path, [kind for kind, _ in tables_of_kinds])
    with ExitStack() as stack:  # no file is replaced until all are complete
        for output, (_, tables) in zip(outputs, tables_of_kinds, strict=True):
            if path.suffix.lower() == ".csv":
                tables = {label: _add_unfinished_columns(table) for label, table in tables.items()}
            table = _concatenate_runs(tables) if len(runs) > 1 else next(iter(tables.values()))
            DATA_WRITERS[path.suffix.lower()](table, stack.enter_context(write_file(*output)))


def list_data_outputs(path: Path, kinds: Sequence[Kind]) -> list[tuple[Path, FileType]]:
    """List the output files: `path` for the first kind of table, and `STEM-KIND` for each other kind.

    The user did not name those other files, so each may overwrite only a table of its own kind.
    """

    def build_file_type(description: str, accepted_kinds: Sequence[Kind]) -> FileType:
        def matches(existing_path: Path) -> bool:
            columns = _read_result_columns(existing_path, path.suffix.lower())
            return any(kind.columns <= columns for kind in accepted_kinds)

        return FileType(description, matches)

    return [(path, build_file_type("a table of results", KINDS))] + [
        (path.with_stem(f"{path.stem}-{kind.name}"), build_file_type(f"a table of {kind.name}", [kind]))
        for kind in kinds[1:]
    ]


def _read_result_columns(path: Path, suffix: str) -> set[str]:
    """Read the column names. The set is empty for a plan file, or a Parquet file from another program."""
    if suffix == ".csv":
        header = read_prefix(path, _MAX_HEADER_BYTES).splitlines()[0].decode("utf-8-sig")
        columns = set(re.findall(r"\w+", header))
        return set() if VERSION_KEY in columns else columns
    import pyarrow.parquet as pq

    schema = pq.read_schema(path)
    return set(schema.names) if VERSION_KEY in json.loads(schema.metadata[_ATTRS_KEY]) else set()


def _add_unfinished_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Store the attrs of a partial table as columns, so that its CSV does not read back as complete."""
    return table.assign(**{key: table.attrs[key] for key in UNFINISHED_KEYS if key in table.attrs})


def _concatenate_runs(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    concatenated = pd.concat(tables, names=[RUN_COLUMN]).reset_index(RUN_COLUMN).reset_index(drop=True)
    concatenated.attrs = {"runs": {label: table.attrs for label, table in tables.items()}}
    return concatenated


def _write_parquet(table: pd.DataFrame, path: Path) -> None:
    import pyarrow as pa

    attrs = json.dumps({**table.attrs, VERSION_KEY: FORMAT_VERSION}, default=str)
    table.attrs = {}  # recent versions of pyarrow would store a second copy
    arrow_table = pa.Table.from_pandas(table, preserve_index=False)
    metadata = arrow_table.schema.metadata | {_ATTRS_KEY: attrs}
    path.write_bytes(serialize_table(arrow_table.replace_schema_metadata(metadata)))


def _write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` as UTF-8 with a byte order mark, which Excel needs to detect the encoding."""
    text_columns = [
        name for name in table.select_dtypes(exclude=["number", "bool"]) if name not in _UNESCAPED_COLUMNS
    ]
    escaped = table.assign(**{str(name): table[name].map(escape_cell) for name in text_columns})
    escaped.rename(columns=escape_cell).to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n")


DATA_WRITERS: dict[str, Callable[[pd.DataFrame, Path], None]] = {
    ".parquet": _write_parquet,
    ".csv": _write_csv,
}
