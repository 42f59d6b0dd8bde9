"""Detecting writes to a tensor, including those that do not advance its version counter.

A snapshot marks the tensor's storage copy-on-write. torch clears that mark on any request for a writable
pointer, through any alias, and copies nothing when the storage has no other owner. Memory that NumPy can
reach is written without such a request, so a snapshot keeps a copy of it and compares the bytes.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

_C: Any = torch._C
_is_copy_on_write = _C._is_cow_tensor
_marking_lock = threading.Lock()
os.register_at_fork(
    before=_marking_lock.acquire, after_in_parent=_marking_lock.release, after_in_child=_marking_lock.release
)


class Snapshot:
    """The state of some contiguous tensors. It holds no reference to them."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        with _marking_lock:
            self._states = [_record_state(tensor) for tensor in tensors]

    def matches(self, tensors: Sequence[Any]) -> bool:
        """Return whether these tensors are certain to be the recorded ones, unchanged."""
        states, index = self._states, 0  # `zip` and `enumerate` are slower
        try:
            for tensor in tensors:
                is_marked = (
                    _is_copy_on_write(tensor) and tensor.untyped_storage().write_token is states[index]
                )
                if not (is_marked or _matches_copy(tensor, states[index])):
                    return False
                index += 1
        except (AttributeError, RuntimeError):  # another library marked the storage, or there is none
            return False
        return True


def get_read_address(tensor: torch.Tensor) -> int:
    """Return `tensor.data_ptr()` for a kernel that only reads, without invalidating snapshots."""
    if not _is_copy_on_write(tensor):
        return tensor.data_ptr()
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


def move_to_torch_storage(tensor: torch.Tensor) -> bool:
    """Return whether torch alone can write the tensor's memory, after moving it there if it has no alias."""
    if _is_torch_storage(tensor):
        return True
    if _has_alias(tensor):
        return False
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.detach().clone()
    return True


def hold_storage(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor, or an alias if another thread's snapshot could move it while a kernel reads it."""
    return tensor if tensor.untyped_storage().resizable() else tensor.detach()


def _is_torch_storage(tensor: torch.Tensor) -> bool:
    """Return whether only torch can write the storage. Borrowed or exported memory is not resizable."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


def _has_alias(tensor: torch.Tensor) -> bool:
    """Return whether the storage has references besides the tensor and its own Python object."""
    return bool(_C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def _record_state(tensor: torch.Tensor) -> object:
    """Return a token that the storage carries until it is marked again, or else a copy of the bytes."""
    if not move_to_torch_storage(tensor):
        return bytearray(_view_bytes(tensor)) if tensor.is_cpu else None
    storage: Any = tensor.untyped_storage()
    if not (_is_copy_on_write(tensor) and hasattr(storage, "write_token")):
        storage.write_token = object()
        torch._lazy_clone(tensor.detach())
    return storage.write_token


def _matches_copy(tensor: torch.Tensor, state: object) -> bool:
    """Compare with a copy. Return False once no alias remains, so that the next snapshot uses a mark."""
    if not (isinstance(state, bytearray) and tensor.is_cpu and tensor.is_contiguous() and _has_alias(tensor)):
        return False
    return tensor.untyped_storage().nbytes() >= tensor.nbytes and state == _view_bytes(tensor)


def _view_bytes(tensor: torch.Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
