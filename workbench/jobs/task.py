"""The callable that is submitted to an executor, and its serialization."""

import io
import os
import pickle
import platform
import uuid
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numba
import torch

from workbench.jobs.code_hash import compute_code_hash
from workbench.jobs.job import Job
from workbench.ops.runtime import get_thread_count


def _get_process_id() -> tuple[str, int]:
    return platform.node(), os.getpid()


@dataclass
class Task:
    """A single-threaded call that returns a job's list of results or, with `key_only`, its cache key."""

    job: Job[Any]
    key_only: bool
    caller_id: tuple[str, int] = field(default_factory=_get_process_id)

    __name__ = "workbench"  # the label in Dask's dashboard

    def __call__(self) -> list[Any] | str:
        # Parallelism comes from the executor's workers. Also, torch's thread pool hangs in a forked process.
        if self.caller_id != _get_process_id():
            torch.set_num_threads(1)
        previous_thread_count = get_thread_count()
        numba.set_num_threads(1)  # thread-local
        try:
            return self.job.compute_cache_key() if self.key_only else list(self.job.run())
        finally:
            numba.set_num_threads(previous_thread_count)

    def __dask_tokenize__(self) -> str:
        """Return a unique token, so that Dask neither hashes the inputs nor reuses an equal task's result."""
        return uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the fields as opaque bytes, which a scheduler forwards without unpickling them."""
        buffer, module_name = io.BytesIO(), self.job.module_name
        _TensorPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(vars(self))
        return partial, (_run_serialized_task, module_name, compute_code_hash(module_name), buffer.getvalue())


def _run_serialized_task(module_name: str, caller_code_hash: str, pickled_fields: bytes) -> list[Any] | str:
    if (code_hash := compute_code_hash(module_name)) != caller_code_hash:
        raise ValueError(
            f"The worker on {platform.node()} runs another version of the workbench (code hash {code_hash}, "
            f"expected {caller_code_hash}), so its results may differ; install this version there, and "
            "restart the worker."
        )
    return Task(**pickle.loads(pickled_fields))()


class _TensorPickler(pickle.Pickler):
    """Pickles only a tensor's elements. torch sends a view's whole storage, and moves it to shared memory."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        raw_bytes = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return _rebuild_tensor, (raw_bytes, value.dtype, tuple(value.shape), value.device)


def _rebuild_tensor(raw_bytes: Any, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> Any:
    return torch.from_numpy(raw_bytes).view(dtype).view(shape).to(device)
