"""The file format of quantized tensors: safetensors, with a description in its metadata.

docs/formats.md specifies it. Files of every earlier version must remain readable.
"""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from workbench.ops.validation import validate_finite_parts
from workbench.storage import FileType, OverwriteError, write_file

VERSION = 1
VERSION_KEY = "quant_workbench.version"
_TENSORS_KEY = "quant_workbench.tensors"
_ATTACHMENT_KEY = "quant_workbench.attachment"
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_FLOAT8_DTYPES = {str(dtype): dtype for dtype in (torch.float8_e4m3fn, torch.float8_e8m0fnu)}


class Record(NamedTuple):
    name: str | None  # None for a tensor that is saved on its own
    scheme: str
    shape: tuple[int, ...]
    parts: Mapping[str, torch.Tensor]
    from_numpy: bool


class Attachment(NamedTuple):
    """Additional content of a file, such as the unquantized part of a model."""

    description: Any  # JSON
    arrays: Mapping[str, torch.Tensor]


def _read_metadata_keys(path: Path) -> set[str]:
    """Read only the header, so that a truncated file is recognized too."""
    with path.open("rb") as file:
        header_size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
        return {_TENSORS_KEY, _ATTACHMENT_KEY} & set(json.loads(file.read(header_size))["__metadata__"])


TENSORS_FILE = FileType(
    "a file of quantized tensors", lambda path: _read_metadata_keys(path) == {_TENSORS_KEY}
)
MODEL_FILE = FileType("an exported model", lambda path: _ATTACHMENT_KEY in _read_metadata_keys(path))


def check_shadowing(path: str | os.PathLike[str]) -> None:
    """Reject a new model.safetensors beside other weights: transformers would load it instead of them."""
    target = Path(path).expanduser()
    if target.name == "model.safetensors" and not target.exists():
        for name in ("model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"):
            if target.with_name(name).exists():
                raise OverwriteError(
                    f"Cannot write {target}: it would be loaded instead of the {name} in its directory. "
                    "Choose another path."
                )


def write_records(
    records: list[Record], path: str | os.PathLike[str], attachment: Attachment | None = None
) -> None:
    from safetensors.torch import save_file

    check_shadowing(path)
    for record in records:
        validate_finite_parts(record.parts, record.name or f"a {record.scheme} tensor")
    arrays, seen_storages, metadata = {}, set(), {VERSION_KEY: str(VERSION)}
    # A record with no name, whose checksum covers the description in place of a scheme.
    attachment_records = (
        [Record(None, json.dumps(attachment[0]), (), attachment[1], False)] if attachment else []
    )
    for record in records + attachment_records:
        for name, part in record.parts.items():
            storage = part.untyped_storage().data_ptr()
            # Not every safetensors reader supports float8, and the writer rejects shared storage.
            array = part.view(torch.uint8) if str(part.dtype) in _FLOAT8_DTYPES else part
            arrays[_build_array_key(record.name, name)] = array.to("cpu", copy=storage in seen_storages)
            seen_storages.add(storage)
    metadata[_TENSORS_KEY] = json.dumps([_describe_record(record) for record in records])
    if attachment_records:
        metadata[_ATTACHMENT_KEY] = json.dumps([_describe_record(*attachment_records)])
    with write_file(path, MODEL_FILE if attachment else TENSORS_FILE) as temporary_path:
        save_file(arrays, temporary_path, metadata)


def read_records(path: Path) -> list[Record]:
    return _read_records(path, _TENSORS_KEY)


def read_attachment(path: Path) -> Attachment | None:
    records = _read_records(path, _ATTACHMENT_KEY)
    return Attachment(json.loads(records[0].scheme), records[0].parts) if records else None


def _describe_record(record: Record) -> dict[str, Any]:
    dtype_names = {name: str(part.dtype) for name, part in record.parts.items()}
    return record._asdict() | {"parts": dtype_names, "crc32": _compute_checksum(record)}


def _read_records(path: Path, key: str) -> list[Record]:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist or is not a file.")
    try:
        with safe_open(path, "pt") as file:
            metadata = {_ATTACHMENT_KEY: "[]"} | (file.metadata() or {})
            _check_version(path, metadata.get(VERSION_KEY))
            try:
                return [_load_record(entry, file) for entry in json.loads(metadata[key])]
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise build_corruption_error(path, error) from None
    except SafetensorError as error:
        raise build_corruption_error(path, error) from None


def build_corruption_error(path: Path, reason: object) -> ValueError:
    return ValueError(
        f"{path} is damaged, incomplete or not a safetensors file ({reason}); copy or save it again."
    )


def _check_version(path: Path, version: str | None) -> None:
    if version is None:
        raise ValueError(f"{path} was not written by save_quantized; open ordinary weights with load.")
    if not version.isdecimal() or int(version) < 1:
        raise build_corruption_error(path, f"its version is {version!r}")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version} and this release reads up to {VERSION}; "
            "upgrade quant-workbench."
        )


def _load_record(entry: dict[str, Any], file: Any) -> Record:
    parts = {}
    for name, dtype in entry["parts"].items():
        # safetensors memory-maps the file, and reading the mapping would crash after a truncation.
        part = file.get_tensor(_build_array_key(entry["name"], name)).clone()
        parts[name] = part.view(_FLOAT8_DTYPES[dtype]) if dtype in _FLOAT8_DTYPES else part
        if str(parts[name].dtype) != dtype:  # the checksum covers the bytes, not their type
            raise ValueError(f"{name} must have dtype {dtype}, got {parts[name].dtype}")
    record = Record(entry["name"], entry["scheme"], tuple(entry["shape"]), parts, entry["from_numpy"])
    if _compute_checksum(record) != entry["crc32"]:
        raise ValueError(f"the checksum of {record.name or 'its tensor'} does not match")
    return record


def _build_array_key(tensor_name: str | None, part_name: str) -> str:
    return part_name if tensor_name is None else f"{tensor_name}:{part_name}"


def _compute_checksum(record: Record) -> int:
    checksum = zlib.crc32(json.dumps([record.scheme, record.shape]).encode())
    for _, part in sorted(record.parts.items()):
        checksum = zlib.crc32(
            part.as_strided([part.numel()], [1]).view(torch.uint8).cpu().numpy().data, checksum
        )
    return checksum
