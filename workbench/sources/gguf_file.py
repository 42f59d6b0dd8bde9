"""Read a GGUF file lazily. Quantized tensors are dequantized to float32."""

import os
import re
import struct
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from workbench.sources.quantized_checkpoints import build_already_quantized_error
from workbench.sources.stored import (
    Contents,
    FileSnapshot,
    import_optional_dependency,
    translate_parse_errors,
)
from workbench.sources.tensors import TensorEntry

_UNQUANTIZED_DTYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
_SUPPORTED_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
# The types of metadata, by their numbers in the specification.
_UINT32, _STRING, _ARRAY = 4, 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_TYPE_KEYS = ("general.type", "general.architecture")
# By the value of one of those keys: a description, and a pattern that all tensor names match.
_NON_MODEL_TYPES = {
    "imatrix": ("an importance matrix (imatrix) of activation statistics", r"\.(in_sum2|counts)$"),
    "adapter": ("a LoRA adapter", r"\.lora_[ab]$"),
    "controlvector": ("a control vector", r"^direction\.\d+$"),
}
_TRUNCATED_MESSAGE = "its header declares more data than the file contains"


class _TensorInfo(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int  # from the start of the data


def read_gguf(path: Path) -> Contents:
    gguf, snapshot, contents = (
        import_optional_dependency("gguf", "models", path),
        FileSnapshot.from_path(path),
        Contents(),
    )
    with translate_parse_errors(path, "a GGUF file"), path.open("rb") as file:
        header = _Header(file, snapshot.size)
        layouts = [
            _get_tensor_layout(gguf, tensor, snapshot.size - header.data_start) for tensor in header.tensors
        ]
    _reject_non_model(path, header)
    for (name, shape, _, offset), (type_name, byte_shape) in zip(header.tensors, layouts, strict=True):
        start, is_big_endian = header.data_start + offset, header.is_big_endian
        if dtype := _UNQUANTIZED_DTYPES.get(type_name):
            read = partial(snapshot.read_tensor, start, shape, dtype)
            entry = TensorEntry(shape, dtype, partial(_read_byte_swapped, read) if is_big_endian else read)
        elif is_big_endian or not hasattr(gguf.quants, type_name):
            raise build_already_quantized_error(
                str(path), f"{name} is {'big-endian ' * is_big_endian}{type_name}"
            )
        else:
            read = partial(snapshot.read_tensor, start, byte_shape, "uint8")
            entry = TensorEntry(
                shape,
                "float32",
                partial(_read_dequantized, path, read, type_name),
                quantized_dtype=type_name.lower(),
            )
        contents.entries[name] = entry
    return contents


def _reject_non_model(path: Path, header: "_Header") -> None:
    """Reject the auxiliary files, such as LoRA adapters, that llama.cpp also stores as GGUF."""
    declared_types = {header.strings.get(key) for key in _TYPE_KEYS}
    for file_type, (description, name_pattern) in _NON_MODEL_TYPES.items():
        has_matching_names = all(re.search(name_pattern, tensor.name) for tensor in header.tensors)
        if file_type in declared_types or (header.tensors and has_matching_names):
            raise ValueError(f"{path} is {description}, not a model's weights; pass the model's GGUF file.")


def _get_tensor_layout(gguf: Any, tensor: _TensorInfo, data_byte_count: int) -> tuple[str, tuple[int, ...]]:
    """Return the tensor's type name, and its shape with the last axis in bytes."""
    if tensor.type_id not in set(gguf.GGMLQuantizationType):  # from a newer version or a fork
        return f"ggml's type {tensor.type_id}", ()
    ggml_type = gguf.GGMLQuantizationType(tensor.type_id)
    byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape or (1,), ggml_type)
    if tensor.offset + prod(byte_shape) > data_byte_count:
        raise ValueError(_TRUNCATED_MESSAGE)
    return ggml_type.name, byte_shape


def _read_byte_swapped(read: Callable[[], torch.Tensor]) -> torch.Tensor:
    tensor = read()
    return tensor.reshape(-1, 1).view(torch.uint8).flip(1).view(tensor.dtype).view(tensor.shape)


def _read_dequantized(path: Path, read: Callable[[], torch.Tensor], type_name: str) -> torch.Tensor:
    gguf = import_optional_dependency("gguf", "models", path)
    return torch.from_numpy(gguf.quants.dequantize(read().numpy(), gguf.GGMLQuantizationType[type_name]))


class _Header:
    """A parser for the tensor locations, which skips the other metadata.

    gguf's reader creates an array for each token of a vocabulary, which takes seconds, and follows a
    corrupted count past the end of the file until memory runs out.
    """

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        prefix = file.read(6)
        if prefix[:4] != b"GGUF":
            raise ValueError("it does not start with GGUF")
        self.is_big_endian = prefix[4:] == bytes(2)  # the version is a small number
        self._file, self._file_size, self._offset = file, file_size, file.seek(4)
        self._byte_order = ">" if self.is_big_endian else "<"
        self.strings: dict[str, str] = {}
        version, tensor_count, field_count = self._read_integers("IQQ")
        if version not in _SUPPORTED_VERSIONS:
            raise ValueError(f"its version must be one of {_SUPPORTED_VERSIONS}, got {version}")
        alignment = _DEFAULT_ALIGNMENT
        for _ in self._build_bounded_range(field_count):
            key, (value_type,) = self._read_string(), self._read_integers("I")
            if (key, value_type) == ("general.alignment", _UINT32):
                (alignment,) = self._read_integers("I")
            elif key in _TYPE_KEYS and value_type == _STRING:
                self.strings[key] = self._read_string()
            else:
                self._skip_values(value_type, 1)
        self.tensors = [self._read_tensor_info() for _ in self._build_bounded_range(tensor_count)]
        if len({tensor.name for tensor in self.tensors}) < tensor_count:
            raise ValueError("two of its tensors have the same name")
        self.data_start = self._offset + -self._offset % alignment

    def _read_tensor_info(self) -> _TensorInfo:
        name, (rank,) = self._read_string(), self._read_integers("I")
        *sizes, type_number, offset = self._read_integers(f"{rank}QIQ")
        return _TensorInfo(name, tuple(sizes[::-1]), type_number, offset)  # the file reverses the axes

    def _skip_values(self, value_type: int, count: int) -> None:
        if value_type == _STRING:
            for _ in self._build_bounded_range(count):
                self._skip_bytes(*self._read_integers("Q"))
        elif value_type == _ARRAY:
            for _ in self._build_bounded_range(count):
                self._skip_values(*self._read_integers("IQ"))
        else:
            self._skip_bytes(count * _SCALAR_BYTES[value_type])

    def _build_bounded_range(self, count: int) -> range:
        """Return `range(count)` if that many items, of at least eight bytes each, fit in the file."""
        if 8 * count > self._file_size - self._offset:
            raise ValueError(_TRUNCATED_MESSAGE)
        return range(count)

    def _read_string(self) -> str:
        return self._read_bytes(*self._read_integers("Q")).decode()

    def _read_integers(self, format_codes: str) -> tuple[int, ...]:
        struct_format = self._byte_order + format_codes
        return struct.unpack(struct_format, self._read_bytes(struct.calcsize(struct_format)))

    def _read_bytes(self, byte_count: int) -> bytes:
        self._advance_offset(byte_count)
        return self._file.read(byte_count)

    def _skip_bytes(self, byte_count: int) -> None:
        self._advance_offset(byte_count)
        self._file.seek(byte_count, os.SEEK_CUR)

    def _advance_offset(self, byte_count: int) -> None:
        self._offset += byte_count
        if self._offset > self._file_size:
            raise ValueError(_TRUNCATED_MESSAGE)
