"""The disk cache of compiled kernels, with a content-addressed directory and checksummed entries."""

import contextlib
import hashlib
import os
from functools import cache
from pathlib import Path

import llvmlite
import numba

from workbench_kernels.lanes import target


def compute_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _hash_sources(*packages: str) -> str:
    paths = (path for package in packages for path in sorted((Path(__file__).parent / package).rglob("*.py")))
    return compute_digest(*(path.read_bytes() for path in paths))


# Computed at import, so that they describe the loaded code even if the files change later.
_SOURCE_DIGEST, CUDA_SOURCE_DIGEST = _hash_sources("lanes", "codecs", "cpu"), _hash_sources("cuda")


@cache
def build_key() -> str:
    """Hash every kernel source, the target and the compiler. numba's key omits callees in other files."""
    return compute_digest(
        repr((_SOURCE_DIGEST, target.get_identity(), numba.__version__, llvmlite.__version__)).encode()
    )


def get_cache_directory() -> Path:
    if directory := os.environ.get("WORKBENCH_CACHE_DIR"):
        return Path(directory) / build_key()
    import platformdirs  # absent on a bare GPU host, which sets WORKBENCH_CACHE_DIR instead

    return platformdirs.user_cache_path("quant-workbench", appauthor=False) / build_key()


def read_entry(name: str) -> bytes | None:
    """Return the payload, or None if the file is missing or corrupt, as during a concurrent write."""
    try:
        checksum, _, payload = (get_cache_directory() / name).read_bytes().partition(b"\n")
    except OSError:
        return None
    return payload if checksum == compute_digest(payload).encode() else None


def write_entry(name: str, payload: bytes) -> None:
    with contextlib.suppress(OSError):  # a read-only or full disk only costs compile time
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        (get_cache_directory() / name).write_bytes(compute_digest(payload).encode() + b"\n" + payload)
