"""Caches of calibrated weights. A cache holds the results for one reference model."""

import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from workbench.methods.layer import CalibratedWeight
from workbench.methods.layer_config import LayerConfig
from workbench.models.plans.plan import ResultKey


class CacheKey(NamedTuple):
    """Everything, other than the model, that determines a result. It is known before any forward pass."""

    layer_name: str
    config: LayerConfig
    inputs_digest: str  # from `LayerInputs.get_digest`; empty if the method uses no inputs


class CalibrationCache(Protocol):
    """The operations that calibration needs. A dict serves as an in-memory cache."""

    def __contains__(self, key: CacheKey, /) -> bool: ...

    def __getitem__(self, key: CacheKey, /) -> CalibratedWeight: ...

    def __setitem__(self, key: CacheKey, result: CalibratedWeight, /) -> None: ...


class TemporaryFileCache:
    """A cache on disk, so that memory does not grow with the number of candidate schemes.

    The file is unnamed, so other processes cannot write to it, and it is deleted if this process is killed.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[CacheKey, int] = {}

    def close(self) -> None:
        self._file.close()

    def __contains__(self, key: CacheKey) -> bool:
        return key in self._offsets

    def __getitem__(self, key: CacheKey) -> CalibratedWeight:
        self._file.seek(self._offsets[key])
        result: CalibratedWeight = pickle.load(self._file)
        return result

    def __setitem__(self, key: CacheKey, result: CalibratedWeight) -> None:
        self._offsets[key] = self._file.seek(0, os.SEEK_END)
        pickle.dump(result, self._file)


class CachedResults(Mapping[ResultKey, CalibratedWeight]):
    """A view of some cache entries by (layer name, config). Each result is read on access."""

    def __init__(self, cache: CalibrationCache, cache_keys: Mapping[ResultKey, CacheKey]) -> None:
        self._cache, self._cache_keys = cache, cache_keys

    def __contains__(self, key: object) -> bool:
        return key in self._cache_keys

    def __getitem__(self, key: ResultKey) -> CalibratedWeight:
        return self._cache[self._cache_keys[key]]

    def __iter__(self) -> Iterator[ResultKey]:
        return iter(self._cache_keys)

    def __len__(self) -> int:
        return len(self._cache_keys)
