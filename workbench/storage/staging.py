"""Locked temporary directories, in which outputs are written before they are moved to their destination."""

import errno
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.storage.overwrite_checks import PathLike

_STAGING_PREFIX = ".workbench-"
_STAGING_NAME = re.compile(r"\.workbench-[a-z0-9_]{8}")
_LOCK_PREFIX = ".lock-"
_MAX_STAGING_AGE_SECONDS = 24 * 3600
_WRITE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS}
_RUST_IO_ERROR = re.compile(r"(?:\(os error |Os \{ code: )(\d+)")  # safetensors and tokenizers
_NUMPY_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|Not enough free space")


@contextmanager
def create_staging_directory(parent: Path, destination: PathLike) -> Iterator[tuple[Path, int]]:
    """Yield a locked temporary directory in `parent`, and the mode that a new file gets there."""
    remove_abandoned_staging_directories(parent, Path(destination).name)
    directory = descriptor = None
    try:
        while descriptor is None:
            directory = Path(tempfile.mkdtemp(dir=parent, prefix=_STAGING_PREFIX))
            descriptor = _create_lock_file(directory)
        assert directory is not None
        yield directory, os.fstat(descriptor).st_mode & 0o777
    except Exception as error:
        if (code := _get_write_errno(error, directory or parent)) is None:
            raise
        raise OSError(code, os.strerror(code), os.fspath(destination)) from error
    finally:
        if descriptor is not None:
            os.close(descriptor)
        if directory is not None:
            shutil.rmtree(directory, ignore_errors=True)


def _get_write_errno(error: Exception, staging_directory: Path) -> int | None:
    """Return the errno of a failed write in the staging directory, or None if `error` has another cause."""
    if isinstance(error, OSError) and error.errno:
        if error.filename is None:
            return error.errno if error.errno in _WRITE_ERRNOS else None
        paths = (error.filename, error.filename2)  # a failed copy has its destination in filename2
        is_staged = any(Path(str(path)).is_relative_to(staging_directory) for path in paths if path)
        return error.errno if is_staged else None
    if (match := _RUST_IO_ERROR.search(str(error))) and int(match[1]) in _WRITE_ERRNOS:
        return int(match[1])
    return errno.ENOSPC if isinstance(error, OSError) and _NUMPY_SHORT_WRITE.search(str(error)) else None


def _get_lock_path(directory: Path) -> Path:
    """Return this host's lock file. Some network file systems do not share locks between hosts."""
    return directory / f"{_LOCK_PREFIX}{socket.gethostname()}"


def _create_lock_file(directory: Path) -> int | None:
    """Return the locked descriptor, or None if another writer removed the directory first."""
    lock_path = _get_lock_path(directory)
    descriptor = os.open(lock_path, os.O_RDWR | os.O_CREAT, 0o666)
    with suppress(OSError):  # where locks are unsupported, no other writer can acquire one either
        _lock_file(descriptor, blocking=True)
    if lock_path.exists():
        return descriptor
    os.close(descriptor)
    return None


def _lock_file(descriptor: int, blocking: bool) -> None:
    """Acquire an exclusive lock, which the operating system releases when the process ends."""
    if sys.platform == "win32":
        raise OSError(errno.ENOSYS, "flock is not available")
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))


def remove_abandoned_staging_directories(parent: Path, output_name: str) -> None:
    """Remove the directories of killed writers: by this host's lock if there is one, otherwise by age."""
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        if not _STAGING_NAME.fullmatch(directory.name):
            continue
        with suppress(OSError):  # locked by a running writer, already removed, or another user's
            if (lock_path := _get_lock_path(directory)).exists():
                with lock_path.open("rb+") as lock_file:
                    _lock_file(lock_file.fileno(), blocking=False)
                    shutil.rmtree(directory)
            elif time.time() - directory.stat().st_mtime > _MAX_STAGING_AGE_SECONDS:
                names = os.listdir(directory)
                if set(names) <= {output_name} or any(name.startswith(_LOCK_PREFIX) for name in names):
                    shutil.rmtree(directory)
