"""Atomic writing of files and directories."""

import json
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.storage.overwrite_checks import (
    FileType,
    OverwriteError,
    PathLike,
    has_file_type,
    list_files,
    validate_directory_target,
    validate_file_target,
)
from workbench.storage.staging import create_staging_directory, remove_abandoned_staging_directories

MANIFEST_NAME = ".quant-workbench-manifest.json"  # lists the files that write_directory wrote


@contextmanager
def write_file(
    path: PathLike, file_type: FileType | None, *, sources: Iterable[PathLike] = (), durable: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds.

    An overwritten file keeps its permissions, and a new file gets those of the umask.

    Args:
        file_type: the only type of non-empty file that may be overwritten; None for a private cache file.
        sources: paths that the output is computed from. Those that do not exist are ignored.
        durable: flush the file and its directory entry to the disk.

    Raises:
        OverwriteError: `path` is a source, is in the hub cache, or is not of `file_type`.
        OSError: writing failed, in any library. `filename` is `path`.
    """
    sources = list(sources)
    target = validate_file_target(path, file_type, sources)
    with create_staging_directory(target.parent, path) as (staging_directory, default_mode):
        temporary_path = staging_directory / target.name
        yield temporary_path
        validate_file_target(path, file_type, sources)  # it may have been created during a long write
        _prepare_replacement(temporary_path, target, default_mode, durable)
        temporary_path.replace(target)
    if durable:
        _sync_directory(target.parent)


@contextmanager
def write_directory(
    path: PathLike, directory_type: FileType, patterns: Collection[str], *, sources: Iterable[PathLike] = ()
) -> Iterator[Path]:
    """Yield an empty temporary directory, whose files move into `path` if the block succeeds.

    The files of an earlier output are replaced or removed. All other files in `path` are kept, and a name
    collision with one is an error. Permissions, `sources` and exceptions are as for `write_file`.

    Args:
        directory_type: recognizes a directory that contains an earlier output.
        patterns: glob patterns of the files that such an output consists of. They identify the files of an
            earlier output that has no manifest. Any other directory with a matching file is rejected.
    """
    sources = list(sources)
    target = validate_directory_target(path, directory_type, patterns, sources)
    parent = target if target.is_dir() else target.parent  # an existing directory may be a mount point
    if parent == target:
        remove_abandoned_staging_directories(target.parent, target.name)
    with create_staging_directory(parent, path) as (staging_directory, default_mode):
        temporary_directory = staging_directory / "output"
        temporary_directory.mkdir()
        yield temporary_directory
        validate_directory_target(path, directory_type, patterns, sources)
        names = list_files(temporary_directory, ["**/*"])
        previous_names = _list_previous_outputs(target, directory_type, patterns)
        for name in sorted(names):
            if name not in previous_names and os.path.lexists(target / name):
                raise OverwriteError(
                    f"Cannot write {os.fspath(path)}: its {name} is not from an earlier output and would be "
                    "overwritten. Choose another directory, or move that file."
                )
        (temporary_directory / MANIFEST_NAME).write_text(json.dumps(sorted(names)), encoding="utf-8")
        for name in (*names, MANIFEST_NAME):
            _prepare_replacement(temporary_directory / name, target / name, default_mode, durable=False)
        if not target.exists():
            temporary_directory.rename(target)
            return
        for name in previous_names - names:
            (target / name).unlink()
            for subdirectory in Path(name).parents[:-1]:
                with suppress(OSError):  # not empty
                    (target / subdirectory).rmdir()
        for name in (MANIFEST_NAME, *sorted(names)):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (temporary_directory / name).replace(target / name)


def check_output_file(
    path: PathLike, file_type: FileType | None, *, sources: Iterable[PathLike] = ()
) -> None:
    """Raise what `write_file` would raise on entry, before a long computation."""
    with create_staging_directory(validate_file_target(path, file_type, sources).parent, path):
        pass


def check_output_directory(
    path: PathLike, directory_type: FileType, patterns: Collection[str], *, sources: Iterable[PathLike] = ()
) -> None:
    """Raise what `write_directory` would raise on entry, before a long computation."""
    target = validate_directory_target(path, directory_type, patterns, sources)
    with create_staging_directory(target if target.is_dir() else target.parent, path):
        pass


def _list_previous_outputs(directory: Path, directory_type: FileType, patterns: Iterable[str]) -> set[str]:
    try:
        names = set(json.loads((directory / MANIFEST_NAME).read_bytes()))
    except (OSError, TypeError, ValueError):
        return list_files(directory, patterns) if has_file_type(directory, directory_type) else set()
    return names & list_files(directory, ["**/*"])  # so that no entry can refer outside the directory


def _prepare_replacement(temporary_path: Path, target: Path, default_mode: int, durable: bool) -> None:
    """Give the new file its permissions, and flush it if it replaces data."""
    with suppress(PermissionError):  # file systems without permissions, such as FAT
        temporary_path.chmod(default_mode)
    if durable or target.exists():
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
    with suppress(FileNotFoundError, PermissionError):
        if sys.platform != "win32":
            status = target.stat()
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):  # each change needs its own privilege
                    os.chown(temporary_path, *owner)
        shutil.copystat(target, temporary_path)  # the mode, and the access control list
        os.utime(temporary_path)


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
