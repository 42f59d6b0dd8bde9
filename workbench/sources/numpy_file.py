"""Read .npy and .npz files lazily, without unpickling."""

import zipfile
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy

from workbench.ops.arrays import as_tensor
from workbench.sources.stored import Contents, FileSnapshot, LazyFileHandle, translate_parse_errors
from workbench.sources.tensors import TensorEntry

_FILE_DESCRIPTION = "a NumPy file"
_MAX_COMPRESSION_RATIO = 1032  # the limit of zip's deflate


def read_npy(path: Path) -> Contents:
    """Read one tensor, named after the file."""
    snapshot = FileSnapshot.from_path(path)
    with translate_parse_errors(path, _FILE_DESCRIPTION), path.open("rb") as file:
        return Contents(
            {path.stem: TensorEntry(*_read_header(file, snapshot.size), partial(_read_npy_tensor, snapshot))}
        )


def read_npz(path: Path) -> Contents:
    archive, contents = LazyFileHandle(FileSnapshot.from_path(path), zipfile.ZipFile), Contents()
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        for member in archive.get_handle().infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                contents.left_out[name] = "not an array"
                continue
            compression_ratio = 1 if member.compress_type == zipfile.ZIP_STORED else _MAX_COMPRESSION_RATIO
            max_byte_count = min(
                member.file_size, compression_ratio * min(member.compress_size, archive.file.size)
            )
            with archive.get_handle().open(member) as file:
                contents.entries[name] = TensorEntry(
                    *_read_header(file, max_byte_count), partial(_read_npz_member, archive, member.filename)
                )
    return contents


def _read_header(file: IO[bytes], max_byte_count: int) -> tuple[tuple[int, ...], str]:
    """Read the shape and dtype, and check that the data fits in the file. NumPy would allocate first."""
    read_array_header = (
        npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    )
    shape, _, dtype = read_array_header(file)
    if min(shape, default=0) < 0 or (
        not dtype.hasobject and file.tell() + prod(shape) * dtype.itemsize > max_byte_count
    ):
        raise ValueError(f"its header declares an array of shape {shape}")
    return shape, _get_dtype_name(dtype)


def _get_dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype == "V2":  # NumPy has no bfloat16, and saves that of ml_dtypes and JAX as two opaque bytes
        return "bfloat16"
    return "float64" if dtype.kind == "f" and dtype.itemsize > 8 else dtype.name


def _read_npy_tensor(snapshot: FileSnapshot) -> torch.Tensor:
    with snapshot.get_verified_path().open("rb") as file:
        return _read_array(file, snapshot.path)


def _read_npz_member(archive: LazyFileHandle, name: str) -> torch.Tensor:
    with archive.get_handle().open(name) as file:
        return _read_array(file, archive.file.path)


def _read_array(file: IO[bytes], path: Path) -> torch.Tensor:
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        array = npy.read_array(file, allow_pickle=False)
    name = _get_dtype_name(array.dtype)
    if name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return as_tensor(array.astype(name, copy=False))
