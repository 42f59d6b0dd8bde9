"""Types and error handling shared by the file readers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from math import prod
from pathlib import Path, PureWindowsPath
from typing import Any, Self

import torch

from workbench.ops.memory import empty
from workbench.sources.roles import Role
from workbench.sources.tensors import FileChangedError, TensorEntry

_LFS_POINTER_START = b"version https://git-lfs"
_MAX_REASON_LENGTH = 120


@dataclass
class Contents:
    """The result of a file reader."""

    entries: dict[str, TensorEntry] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)  # derived from the file's structure
    is_model: bool = False  # the file's structure identifies it as a model


@dataclass(frozen=True)
class FileSnapshot:
    """A file's path, size and modification time when it was opened. Another process can unpickle it."""

    path: Path
    signature: tuple[int, int]  # size in bytes, modification time in nanoseconds

    @classmethod
    def from_path(cls, path: Path) -> Self:
        return cls(path.absolute(), _get_file_signature(path))

    @property
    def size(self) -> int:
        return self.signature[0]

    def get_verified_path(self) -> Path:
        if _get_file_signature(self.path) != self.signature:
            raise FileChangedError(
                f"{self.path} has changed since it was opened (overwritten or truncated); load it again."
            )
        return self.path

    def read_tensor(self, offset: int, shape: tuple[int, ...], dtype_name: str) -> torch.Tensor:
        """Copy a tensor from the file. A memory map would raise SIGBUS once the file was truncated."""
        dtype = getattr(torch, dtype_name)
        buffer = empty((prod(shape) * dtype.itemsize,), torch.uint8)
        with self.get_verified_path().open("rb") as file:
            file.seek(offset)
            byte_count = file.readinto(buffer.numpy().data)
        self.get_verified_path()  # a write during the read would leave a mix of two versions
        if byte_count < len(buffer):
            raise build_corrupt_file_error(
                self.path, "a checkpoint", f"no tensor of shape {shape} fits at offset {offset}"
            )
        return buffer.view(dtype).view(shape) if byte_count else empty(shape, dtype)


class LazyFileHandle:
    """The cached result of `opener(path)`. After unpickling, the file is opened again."""

    def __init__(self, file: FileSnapshot, opener: Callable[[Path], Any]) -> None:
        self.file, self._opener = file, opener
        self._handle: Any = None

    def get_handle(self) -> Any:
        path, handle = self.file.get_verified_path(), self._handle
        if handle is None:
            handle = self._handle = self._opener(path)
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.file, self._opener)


def _get_file_signature(path: Path) -> tuple[int, int]:
    stat_result = path.stat()
    return stat_result.st_size, stat_result.st_mtime_ns


def check_file_has_data(path: Path) -> None:
    """Reject an empty file or a Git LFS pointer, for which the parsers give misleading errors."""
    with path.open("rb") as file:
        prefix = file.read(len(_LFS_POINTER_START))
    if not prefix:
        raise ValueError(f"{path} is empty; download or save it again.")
    if prefix == _LFS_POINTER_START:
        raise ValueError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull` in its repository.")


def resolve_referenced_file(referring_path: Path, name: str) -> Path:
    """Resolve a relative path in `referring_path`, which must stay inside its directory.

    The check is lexical, because the hub's cache makes every file a symbolic link to a blob.
    """
    relative_path = PureWindowsPath(name)  # parses both separators, and drive letters
    if relative_path.anchor or ".." in relative_path.parts:
        raise ValueError(
            f"{referring_path} points outside its directory, to {name}; keep its data in that directory."
        )
    return referring_path.parent / name


def build_corrupt_file_error(path: Path, file_description: str, reason: object) -> ValueError:
    detail = " ".join(str(reason).split())[:_MAX_REASON_LENGTH] or type(reason).__name__
    return ValueError(
        f"{path} is incomplete or is not {file_description} ({detail}); download or save it again."
    )


@contextmanager
def translate_parse_errors(path: Path, file_description: str) -> Iterator[None]:
    """Convert any exception to ValueError. Parsers raise arbitrary types on a corrupted file."""
    try:
        yield
    except Exception as error:
        raise build_corrupt_file_error(path, file_description, error) from error


def import_optional_dependency(name: str, extra: str, path: Path) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise ValueError(
            f'{path} needs the {name} package; in a clone, run pip install ".[{extra}]".'
        ) from None
