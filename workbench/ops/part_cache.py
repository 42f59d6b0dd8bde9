"""Values computed from the parts of a quantized tensor, and recomputed after any write to those parts."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import torch

from workbench.ops.snapshots import Snapshot

if TYPE_CHECKING:
    from workbench.ops.tensors import QuantizedTensor

Value = TypeVar("Value")


class PartCache(Generic[Value]):
    """Quantized tensors on the same storages share one value, which lives as long as those storages."""

    def __init__(self, build: Callable[["QuantizedTensor", Value | None], Value]) -> None:
        """`build` also receives any outdated value, which it may update in place. It must not keep a part."""
        self._build = build
        self._entries: dict[Hashable, tuple[Snapshot, Value]] = {}

    def get(self, q: "QuantizedTensor") -> Value:
        entry = q.cache_entries.get(self)
        if entry is None or not entry[0].matches(q.sorted_parts):
            entry = q.cache_entries[self] = self._get_shared_entry(q)
        value: Value = entry[1]
        return value

    def refresh(self, q: "QuantizedTensor") -> None:
        """Recompute the value now if it exists and is outdated."""
        if _build_key(q) in self._entries:
            self.get(q)

    def _get_shared_entry(self, q: "QuantizedTensor") -> tuple[Snapshot, Value]:
        outdated = self._entries.get(_build_key(q))
        if outdated is not None and outdated[0].matches(q.sorted_parts):
            return outdated
        value = self._build(q, None if outdated is None else outdated[1])
        entry = Snapshot(q.sorted_parts), value
        key = _build_key(q)  # a snapshot may move a part to another storage
        if key not in self._entries:
            self._evict_with(q.sorted_parts, key)
        self._entries[key] = entry
        return entry

    def _evict_with(self, parts: Sequence[torch.Tensor], key: Hashable) -> None:
        def evict() -> None:
            self._entries.pop(key, None)
            for finalizer in finalizers:
                finalizer.detach()

        finalizers = [weakref.finalize(part.untyped_storage(), evict) for part in parts]
        for finalizer in finalizers:
            finalizer.atexit = False


def _build_key(q: "QuantizedTensor") -> Hashable:
    key: list[Hashable] = [str(q.scheme), q.shape]
    for part in q.sorted_parts:
        key += id(part.untyped_storage()), part.storage_offset()
    return tuple(key)
