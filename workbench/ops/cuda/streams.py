"""GPU validation, and access to torch's current CUDA stream."""

from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from workbench_kernels.cuda.launcher import CudaStream

_MIN_COMPUTE_CAPABILITY = 8, 0


def resolve_device(device: torch.device) -> torch.device:
    if not torch.cuda.is_available():
        cause = "it sees no GPU" if torch.version.cuda else "it was built without CUDA"
        raise ValueError(f"torch {torch.__version__} cannot run on {device}: {cause}. Use device='cpu'.")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: the last GPU is cuda:{torch.cuda.device_count() - 1}.")
    _check_gpu(index)
    return torch.device("cuda", index)


@cache
def _check_gpu(index: int) -> None:
    if find_spec("numba_cuda") is None:
        raise ValueError(
            "The kernels need numba-cuda to run on a GPU: install the extra 'cuda', or use the CPU."
        )
    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) < _MIN_COMPUTE_CAPABILITY:
        raise ValueError(
            f"The kernels need compute capability 8.0 or later, and cuda:{index} has {major}.{minor}."
        )


def get_current_stream(tensor: torch.Tensor) -> CudaStream:
    """Return torch's current stream on the tensor's GPU."""
    index = tensor.get_device()
    _check_gpu(index)
    # The public call builds a Stream, which takes longer than a launch. torch.compile uses this one too.
    return CudaStream(index, torch._C._cuda_getCurrentRawStream(index))


def finish_prepacking(tensor: torch.Tensor) -> None:
    """Synchronize the current stream, so that any other stream may read what it prepacked."""
    torch.cuda.current_stream(tensor.device).synchronize()


def to_device_vector(like: torch.Tensor, values: Any, dtype: torch.dtype) -> torch.Tensor:
    """Convert a scalar or an array to a contiguous vector on the device of `like`."""
    if isinstance(values, int | float):  # filled on the device, because a CUDA graph cannot upload it
        return like.new_full((1,), values, dtype=dtype)
    vector = values.detach() if isinstance(values, torch.Tensor) else torch.tensor(np.asarray(values, float))
    return vector.to(like.device, dtype).flatten().contiguous()
