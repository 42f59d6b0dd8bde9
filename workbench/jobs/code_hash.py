"""Hashes of source code, which invalidate cached results when the code that computed them changes.

Dependencies are derived from import statements, including those inside functions. The unit is a top-level
package such as `workbench.ops`, so modules that a package imports dynamically from itself are covered too.
"""

import hashlib
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

_ROOT_DIRECTORY = Path(__file__).parents[1]
_KERNEL_PACKAGE = "workbench_kernels"
# Parsing with `ast` would add hundreds of milliseconds to the import.
_FROM_IMPORT = re.compile(r"from (workbench[\w.]*) import (\([^)]*\)|.*)")
_PLAIN_IMPORT = re.compile(r"import (workbench[\w.]*)")


class _PackageSource(NamedTuple):
    digest: bytes
    imported_packages: frozenset[str]


@cache
def compute_code_hash(module_name: str) -> str:
    """Hash the package that contains `module_name`, and every package that it imports transitively.

    Call it at import, as `compute_code_hash(__name__)`: each package is read once per process, so the hash
    describes the loaded code even if the files change later. Third-party libraries are not covered.
    """
    digests = (_read_package(package).digest for package in find_dependencies(module_name))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def find_dependencies(module_name: str) -> list[str]:
    """Return the sorted names of the packages that `compute_code_hash(module_name)` covers."""
    packages = list(_resolve_packages(module_name))
    if not packages:
        raise ValueError(f"module_name must be in workbench or {_KERNEL_PACKAGE}, got {module_name!r}.")
    for package in packages:  # breadth-first search: the list grows during the loop
        packages += _read_package(package).imported_packages.difference(packages)
    return sorted(packages)


@cache
def _list_packages() -> frozenset[str]:
    """Return the names of the subpackages and modules directly under `workbench`."""
    names = [path.parent.name for path in _ROOT_DIRECTORY.glob("*/__init__.py")]
    names += [path.stem for path in _ROOT_DIRECTORY.glob("[!_]*.py")]
    return frozenset(f"workbench.{name}" for name in names)


def _resolve_packages(imported_name: str) -> frozenset[str]:
    """Return the top-level packages that an import of a dotted name gives access to."""
    components = imported_name.split(".")
    if components[0] != "workbench":
        return frozenset({_KERNEL_PACKAGE} & {components[0]})
    # `workbench` itself, or one of its lazily imported names, may lead to any package.
    return _list_packages() & {".".join(components[:2])} or _list_packages()


@cache
def _read_package(package: str) -> _PackageSource:
    """Hash a package's source, independently of its location and line endings, and list its imports."""
    spec = find_spec(package)
    assert spec is not None
    assert spec.origin is not None
    origin = Path(spec.origin)
    paths = origin.parent.rglob("*.py") if spec.submodule_search_locations else [origin]
    contents = {path.relative_to(origin.parent).as_posix(): path.read_bytes() for path in paths}
    source = b"\0".join(name.encode() + b"\0" + contents[name] for name in sorted(contents))
    source = source.replace(b"\r\n", b"\n")
    imported_names = _find_imports(source.decode(errors="replace"))
    imported_packages = frozenset(package for name in imported_names for package in _resolve_packages(name))
    return _PackageSource(hashlib.sha256(source).digest(), imported_packages)


def _find_imports(source: str) -> set[str]:
    """Return the dotted names that `source` imports from this project."""
    imported_names = set(_PLAIN_IMPORT.findall(source))
    for module_name, import_list in _FROM_IMPORT.findall(source):
        if module_name == "workbench":
            names = re.findall(r"\w+", re.sub(r"#.*|\bas \w+", "", import_list))
            imported_names.update(f"workbench.{name}" for name in names)
        else:
            imported_names.add(module_name)
    return imported_names
