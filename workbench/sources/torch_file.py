"""Read what `torch.save` wrote, with torch's weights-only unpickler, so that none of its code is run."""

import argparse
import pickle
import re
import struct
import sys
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import chain
from operator import getitem
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch

from workbench.ops.arrays import as_tensor, make_contiguous
from workbench.sources.roles import Role, is_module_state_dict
from workbench.sources.stored import Contents, FileSnapshot, build_corrupt_file_error, translate_parse_errors
from workbench.sources.tensors import TensorEntry, map_to_canonical_names

_FILE_DESCRIPTION = "a file from torch.save"
# The keys under which training scripts save the model, in order of preference.
_MODEL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "module",
    "net",
    "network",
    "weights",
)
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_MAX_NESTING_DEPTH = 32
_safe_globals_lock = threading.Lock()  # torch has one list of allowed classes per process

KeyPath = tuple[Any, ...]


def read_torch(path: Path) -> Contents:
    """Read a checkpoint. Nested keys are joined by dots, without the prefix that leads to the model."""
    snapshot = FileSnapshot.from_path(path)
    root = _load_without_data(path)
    is_lazy = root is not None
    root, contents = root if is_lazy else _load_weights_only(path, "cpu"), Contents()
    model_key_path = _find_model_key_path(root)
    contents.is_model = is_module_state_dict(_get_nested_value(root, model_key_path))
    tensors: dict[str, torch.Tensor] = {}
    # The model comes first, so that it keeps its names if its dict or its tensors are saved twice.
    visited_ids: set[int] = set()
    subtrees = (
        _iterate_tensors(_get_nested_value(root, keys), keys, visited_ids)
        for keys in dict.fromkeys([model_key_path, ()])
    )
    for keys, value, is_optimizer_state in chain.from_iterable(subtrees):
        in_model = keys[: len(model_key_path)] == model_key_path
        name = ".".join(map(str, keys[len(model_key_path) :] if in_model else keys)) or path.stem
        if name in tensors:
            raise ValueError(f"{path} contains two tensors that would both be named {name}; rename one.")
        if not _is_dense(value) or (value.is_meta and not is_lazy):
            contents.left_out[name] = "not a dense tensor with data"
            continue
        if value.nbytes > max(snapshot.size, value.untyped_storage().nbytes()):
            raise build_corrupt_file_error(
                path, _FILE_DESCRIPTION, f"{name} declares the shape {tuple(value.shape)}"
            )
        tensors[name] = value
        if is_optimizer_state or not in_model:
            contents.roles[name] = Role.TRAINING_STATE
    for name, canonical_name in map_to_canonical_names(tensors, _get_address).items():
        value = tensors[name]
        if canonical_name != name:
            contents.left_out[name] = f"tied to {canonical_name}"
        elif value.is_meta:
            contents.entries[name] = _build_lazy_entry(snapshot, value)
        else:
            contents.entries[name] = TensorEntry.from_tensor(value)
    return contents


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _load_without_data(path: Path) -> Any:
    """Load the object with meta tensors, or return None if their data cannot be read by file offset.

    torch's own lazy loading memory-maps the file, which raises SIGBUS if the file is then truncated.
    """
    if not (record_sizes := _read_record_sizes(path)):
        return None
    try:
        root = _load_weights_only(path, "meta")
    except ValueError:  # quantized tensors have no meta form; a full load reports any other error
        return None
    tensors = [
        value for _, value, _ in _iterate_tensors(root, (), set()) if _is_dense(value) and value.is_meta
    ]
    # torch computes the offsets from its own zip layout, so they are wrong in a file that was zipped again.
    is_located = all(
        record_sizes.get(_get_record_offset(tensor), -1) >= tensor.untyped_storage().nbytes()
        and not tensor.is_neg()
        for tensor in tensors
    )
    return root if is_located else None


def _read_record_sizes(path: Path) -> dict[int, int]:
    """Map the file offset of each uncompressed zip record to its size; empty if none is usable."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # saved by torch before 1.6
            return {}
        with translate_parse_errors(path, _FILE_DESCRIPTION), zipfile.ZipFile(file) as archive:
            members, record_sizes = archive.infolist(), {}
            byte_orders = {
                archive.read(member) for member in members if member.filename.endswith("/byteorder")
            }
            for member in members:
                if member.compress_type == zipfile.ZIP_STORED:
                    file.seek(member.header_offset)
                    field_lengths = _ZIP_LOCAL_HEADER.unpack(file.read(_ZIP_LOCAL_HEADER.size))
                    record_sizes[file.tell() + sum(field_lengths)] = member.file_size
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise ValueError(
            f"{path} is a TorchScript program, which is never run; save its state_dict() instead."
        )
    return record_sizes if byte_orders <= {sys.byteorder.encode()} else {}


def _get_record_offset(tensor: torch.Tensor) -> int:
    """Return the file offset of a meta tensor's storage, as torch.load records it, or -1."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", -1)


def _get_address(tensor: torch.Tensor) -> int:
    """Return the first element's file offset for a meta tensor, and its memory address otherwise."""
    if tensor.is_meta:
        return _get_record_offset(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    return tensor.data_ptr()


def _build_lazy_entry(snapshot: FileSnapshot, tensor: torch.Tensor) -> TensorEntry:
    shape, strides, dtype = tuple(tensor.shape), tensor.stride(), TensorEntry.from_tensor(tensor).dtype
    last_index = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    element_count = last_index + 1 if tensor.numel() else 0
    read_elements = partial(snapshot.read_tensor, _get_address(tensor), (element_count,), dtype)
    return TensorEntry(shape, dtype, partial(_read_strided, read_elements, shape, strides))


def _read_strided(
    read_elements: Callable[[], torch.Tensor], shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return make_contiguous(read_elements().as_strided(shape, strides))


def _load_weights_only(path: Path, device: str) -> Any:
    try:
        with (
            _safe_globals_lock,
            torch.serialization.safe_globals(_list_safe_globals()),
            warnings.catch_warnings(action="ignore"),
        ):
            return torch.load(path, map_location=device, weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        if not (match := re.search(r"GLOBAL (\S+)", str(error))):
            raise build_corrupt_file_error(
                path, _FILE_DESCRIPTION, "it is not a pickle of plain weights"
            ) from None
        raise ValueError(
            f"{path} contains a pickled {match[1]}, and code from a checkpoint is never run; "
            "save only the weights, with torch.save(model.state_dict(), path)."
        ) from None
    except Exception as error:
        raise build_corrupt_file_error(path, _FILE_DESCRIPTION, error) from error


def _list_safe_globals() -> list[Any]:
    """List the globals to allow for training metadata: options, paths, and NumPy 1 and 2 arrays."""
    constructors: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    numpy_1_aliases = [
        (constructor, f"numpy.core.multiarray.{constructor.__name__}") for constructor in constructors
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdSU"}
    required_globals = [
        argparse.Namespace,
        PosixPath,
        np.ndarray,
        np.dtype,
        *dtypes,
        *constructors,
        *numpy_1_aliases,
    ]
    # Exiting torch's context removes its globals, so omit those that the user has already allowed.
    return [
        candidate for candidate in required_globals if candidate not in torch.serialization.get_safe_globals()
    ]


def _find_model_key_path(root: Any) -> KeyPath:
    model_key_path: KeyPath = ()
    while isinstance(root, Mapping) and len(model_key_path) < _MAX_NESTING_DEPTH:
        candidate_keys = (key for key in _MODEL_KEYS if isinstance(root.get(key), Mapping))
        if (
            key := next((key for key in candidate_keys if any(_iterate_tensors(root[key], (), set()))), None)
        ) is None:
            break
        model_key_path, root = (*model_key_path, key), root[key]
    return model_key_path


def _get_nested_value(root: Any, keys: KeyPath) -> Any:
    return reduce(getitem, keys, root)


def _iterate_tensors(
    value: Any, keys: KeyPath, visited_ids: set[int]
) -> Iterator[tuple[KeyPath, torch.Tensor, bool]]:
    """Yield each tensor's key path, the tensor, and whether it is optimizer state. Cycles are skipped."""
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        yield keys, _as_tensor(value), False
    elif (
        isinstance(value, Mapping | list | tuple)
        and id(value) not in visited_ids
        and len(keys) < _MAX_NESTING_DEPTH
    ):
        visited_ids.add(id(value))
        is_optimizer = isinstance(value, Mapping) and "param_groups" in value
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            for key_path, tensor, is_optimizer_state in _iterate_tensors(child, (*keys, key), visited_ids):
                yield key_path, tensor, is_optimizer_state or is_optimizer


def _as_tensor(value: Any) -> torch.Tensor:
    return value.detach() if isinstance(value, torch.Tensor) else as_tensor(value)
