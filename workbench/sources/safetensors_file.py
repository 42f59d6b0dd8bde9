"""Read one safetensors file lazily."""

import json
import re
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

from workbench.sources.stored import Contents, FileSnapshot, check_file_has_data, translate_parse_errors
from workbench.sources.tensors import TensorEntry

_FILE_DESCRIPTION = "a safetensors file"
_HEADER_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the safetensors library has the same limit
_DTYPE_PREFIXES = {"BF": "bfloat", "F": "float", "I": "int", "U": "uint", "C": "complex", "BOOL": "bool"}
_DTYPE_SUFFIXES = {"F8_E4M3": "fn", "F8_E8M0": "fnu"}


def read_safetensors(path: Path) -> Contents:
    """Read the header. The library memory-maps the file, and does not expose the tensors' offsets."""
    from workbench.ops.file_format import VERSION_KEY

    snapshot, entries = FileSnapshot.from_path(path), {}
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        metadata, specs, data_start = _read_header(path)
        data_end = 0
        for name, spec in sorted(specs.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = tuple(spec["shape"]), _get_dtype_name(spec["dtype"])
            start, data_end = data_end, data_end + _count_bytes(shape, spec["dtype"])
            if spec["data_offsets"] != [start, data_end]:
                raise ValueError(f"the offsets of {name} do not match its shape")
            entries[name] = TensorEntry(
                shape, dtype, partial(snapshot.read_tensor, data_start + start, shape, dtype)
            )
        if data_start + data_end != snapshot.size:
            raise ValueError(
                f"its header describes {data_start + data_end} bytes, and it has {snapshot.size}"
            )
    if VERSION_KEY in metadata:
        raise ValueError(f"{path} contains quantized tensors, not weights; use load_quantized.")
    return Contents({name: entries[name] for name in specs})


def is_workbench_output(path: Path) -> bool:
    """Return whether this package wrote the file, which then contains quantized tensors."""
    from workbench.ops.file_format import VERSION_KEY

    check_file_has_data(path)
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        return VERSION_KEY in _read_header(path)[0]


def _read_header(path: Path) -> tuple[dict[str, str], dict[str, Any], int]:
    """Read the metadata, the spec of each tensor, and the file offset of the data."""
    with path.open("rb") as file:
        header_length = int.from_bytes(file.read(_HEADER_LENGTH_BYTES), "little")
        if header_length > _MAX_HEADER_BYTES:
            raise ValueError(f"its header length is {header_length} bytes")
        specs = json.loads(file.read(header_length))
    return dict(specs.pop("__metadata__", None) or {}), specs, _HEADER_LENGTH_BYTES + header_length


def _count_bytes(shape: tuple[int, ...], dtype_code: str) -> int:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"it has a tensor of shape {shape}")
    bit_width = 8 if dtype_code == "BOOL" else int(re.findall(r"\d+", dtype_code)[0])
    return prod(shape) * bit_width // 8


def _get_dtype_name(code: str) -> str:
    """Convert a safetensors dtype to torch's name, such as "BF16" to "bfloat16"."""
    prefix = max((prefix for prefix in _DTYPE_PREFIXES if code.startswith(prefix)), key=len, default="")
    return _DTYPE_PREFIXES.get(prefix, "") + code.removeprefix(prefix).lower() + _DTYPE_SUFFIXES.get(code, "")
