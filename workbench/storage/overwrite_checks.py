"""Checks that an output overwrites only an earlier output of the same type."""

import errno
import os
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_HUB_REPOSITORY_NAME = re.compile(r"(models|datasets|spaces)--.+")


class OverwriteError(FileExistsError, ValueError):
    """An output would overwrite a source, or a file of another type."""


class FileType(NamedTuple):
    """A type of output. `matches` tests by content whether an existing path is an output of this type."""

    description: str  # completes "it exists and is not ...", such as "a plan"
    matches: Callable[[Path], bool]  # an exception counts as False


def check_distinct_paths(paths: Iterable[Path]) -> None:
    resolved_paths: set[Path] = set()
    for path in paths:
        if path.resolve() in resolved_paths:
            raise OverwriteError(f"Cannot write {path}: two outputs have that path.")
        resolved_paths.add(path.resolve())


def read_prefix(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(byte_count)


def validate_file_target(path: PathLike, file_type: FileType | None, sources: Iterable[PathLike]) -> Path:
    target, prefix = _resolve_target(path, sources), f"Cannot write {os.fspath(path)}:"
    if not target.exists():
        return target
    if not target.is_file():
        raise OverwriteError(f"{prefix} it is a {'directory' if target.is_dir() else 'special file'}.")
    if file_type and target.stat().st_size and not has_file_type(target, file_type):
        raise OverwriteError(
            f"{prefix} it exists and is not {file_type.description}. Choose another path, or delete the file."
        )
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    return target


def validate_directory_target(
    path: PathLike, directory_type: FileType, patterns: Collection[str], sources: Iterable[PathLike]
) -> Path:
    target, prefix = _resolve_target(path, sources), f"Cannot write {os.fspath(path)}:"
    if target.exists() and not target.is_dir():
        raise OverwriteError(f"{prefix} it is a file, and {directory_type.description} is a directory.")
    if (names := list_files(target, patterns)) and not has_file_type(target, directory_type):
        raise OverwriteError(
            f"{prefix} it contains {min(names)} and is not {directory_type.description}. "
            "Choose another directory."
        )
    return target


def _resolve_target(path: PathLike, sources: Iterable[PathLike]) -> Path:
    """Resolve symbolic links, and reject a path that is a source or is inside the hub cache."""
    target, prefix = Path(os.path.realpath(os.path.expanduser(path))), f"Cannot write {os.fspath(path)}:"
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{prefix} the directory {target.parent} does not exist.")
    for source in map(os.path.expanduser, sources):
        if target.exists() and os.path.exists(source) and target.samefile(source):
            raise OverwriteError(f"{prefix} it is also the input {source}. Choose another path.")
    for parent in target.parents:
        if _HUB_REPOSITORY_NAME.fullmatch(parent.name) and (parent / "snapshots").is_dir():
            raise OverwriteError(f"{prefix} it is in the Hugging Face cache, {parent}. Choose another path.")
    return target


def has_file_type(path: Path, file_type: FileType) -> bool:
    try:
        return file_type.matches(path)
    except Exception:  # parsers raise arbitrary exceptions on files of other types
        return False


def list_files(directory: Path, patterns: Iterable[str]) -> set[str]:
    paths = (path for pattern in patterns for path in directory.glob(pattern) if not path.is_dir())
    return {path.relative_to(directory).as_posix() for path in paths}
