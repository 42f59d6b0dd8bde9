"""Parquet files with a checksum of the whole file.

Parquet's own checksums cover neither page headers nor the footer. This one is a value in the footer's
key-value metadata, computed over every byte of the file with its own digits set to zero.
"""

from typing import Any

_METADATA_KEY = "quant-workbench.checksum"
_PREFIX = b"quant-workbench:xxh3-128:"
_PLACEHOLDER = b"0" * 32


def serialize_table(table: Any, **options: Any) -> bytearray:
    """Serialize a pyarrow table as Parquet. `options` are passed to `ParquetWriter`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    stream = pa.BufferOutputStream()
    with pq.ParquetWriter(stream, table.schema, write_page_checksum=True, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_METADATA_KEY: _PREFIX + _PLACEHOLDER})
    content = bytearray(stream.getvalue())
    checksum_slice = _find_checksum_slice(content)
    assert checksum_slice is not None
    content[checksum_slice] = _compute_checksum(content, checksum_slice)
    return content


def verify_checksum(content: bytes) -> bool:
    """Return whether the file has a checksum. Raise ValueError if it does not match."""
    if (checksum_slice := _find_checksum_slice(content)) is None:
        return False
    if content[checksum_slice] != _compute_checksum(content, checksum_slice):
        raise ValueError("the checksum does not match")
    return True


def _find_checksum_slice(content: bytes | bytearray) -> slice | None:
    """Locate the checksum by a byte search, so that a corrupted footer is never parsed."""
    offset = content.rfind(_PREFIX)
    return None if offset < 0 else slice(offset + len(_PREFIX), offset + len(_PREFIX + _PLACEHOLDER))


def _compute_checksum(content: bytes | bytearray, checksum_slice: slice) -> bytes:
    import xxhash

    state, view = xxhash.xxh3_128(), memoryview(content)
    for part in (view[: checksum_slice.start], _PLACEHOLDER, view[checksum_slice.stop :]):
        state.update(part)
    return state.hexdigest().encode()
