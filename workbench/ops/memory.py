"""Allocation of results.

A large `torch.empty` spends longer in page faults than a kernel spends filling it. NumPy requests huge
pages, and recently freed buffers are pooled, so a repeated call causes no page faults.
"""

import math
import weakref
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

LARGE_BYTES = 1 << 20
_MAX_POOLED_BYTES = 160 << 20
_ALIGNMENT = 64

# Every access is one atomic dict operation, so threads and finalizers need no lock.
_pool: dict[int, NDArray[np.uint8]] = {}


def empty(shape: Sequence[int], dtype: torch.dtype, like: torch.Tensor | None = None) -> torch.Tensor:
    """Allocate an uninitialized tensor on the device of `like`, or on the CPU."""
    if like is not None and like.is_cuda:
        return like.new_empty(shape, dtype=dtype)
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < LARGE_BYTES:
        prototype = _get_prototype(dtype)  # with unpacked sizes, twice as fast as torch.empty
        return prototype.new_empty(*shape) if shape else prototype.new_empty(())
    buffer = _acquire_buffer(byte_count)
    lease = buffer[:]  # the tensor and all its views keep this object alive
    weakref.finalize(lease, _release_buffer, buffer).atexit = False
    # Detached, because a view counts as an alias, and autograd forbids modifying an operator's view output.
    return torch.frombuffer(lease, dtype=dtype).view(shape).detach()


@cache
def _get_prototype(dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu")


def empty_like(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Allocate like a contiguous tensor. For small ones, `torch.empty_like` is the fastest call."""
    if tensor.numel() * dtype.itemsize < LARGE_BYTES:
        return torch.empty_like(tensor, dtype=dtype)
    return empty(tensor.shape, dtype, tensor)


def _acquire_buffer(byte_count: int) -> NDArray[np.uint8]:
    for key, buffer in reversed(_pool.copy().items()):
        if buffer.size == byte_count and _pool.pop(key, None) is not None:
            return buffer
    # The workload now uses other sizes, so pooled buffers would only raise its peak memory.
    _trim_pool(sum(buffer.size for buffer in _pool.copy().values()) - byte_count)
    padded = np.empty(byte_count + _ALIGNMENT, np.uint8)
    start = -padded.ctypes.data % _ALIGNMENT
    return padded[start : start + byte_count]


def _release_buffer(buffer: NDArray[np.uint8]) -> None:
    if buffer.size <= _MAX_POOLED_BYTES:
        _pool[id(buffer)] = buffer
        _trim_pool(_MAX_POOLED_BYTES)


def _trim_pool(max_bytes: int) -> None:
    """Free the oldest buffers until the pool holds at most `max_bytes`."""
    total_bytes = 0
    for key, buffer in reversed(_pool.copy().items()):
        total_bytes += buffer.size
        if total_bytes > max_bytes:
            _pool.pop(key, None)
