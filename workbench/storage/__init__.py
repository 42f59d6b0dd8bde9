"""File input and output. Every output goes through `write_file` or `write_directory`."""

from workbench.storage.atomic_write import (
    MANIFEST_NAME,
    check_output_directory,
    check_output_file,
    write_directory,
    write_file,
)
from workbench.storage.bundled import get_bundled_directory, is_wheel_install
from workbench.storage.overwrite_checks import (
    FileType,
    OverwriteError,
    PathLike,
    check_distinct_paths,
    read_prefix,
)

__all__ = [
    "MANIFEST_NAME",
    "FileType",
    "OverwriteError",
    "PathLike",
    "check_distinct_paths",
    "check_output_directory",
    "check_output_file",
    "get_bundled_directory",
    "is_wheel_install",
    "read_prefix",
    "write_directory",
    "write_file",
]
