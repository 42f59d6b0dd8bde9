"""Locations of the sample data and the notebooks that ship with the package."""

from pathlib import Path

_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "_bundled"  # exists only in a wheel


def get_bundled_directory(name: str) -> Path:
    """Return the directory "data" or "notebooks", inside an installed wheel or at the root of a checkout."""
    return (_BUNDLED_DIRECTORY if is_wheel_install() else _BUNDLED_DIRECTORY.parents[1]) / name


def is_wheel_install() -> bool:
    return _BUNDLED_DIRECTORY.is_dir()
