"""Conversion of torch and NumPy arguments to contiguous tensors, and of results back to the input's type."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.backend import get_backend
from workbench.ops.memory import empty
from workbench.ops.validation import as_tensor as as_tensor

Array: TypeAlias = torch.Tensor | NDArray[Any]
KERNEL_DTYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}


def as_floats(x: Array) -> torch.Tensor:
    """Convert to a contiguous tensor of the same shape, in one of `KERNEL_DTYPES`."""
    tensor = as_tensor(x)
    if tensor.dtype in KERNEL_DTYPES:
        return tensor if tensor.is_contiguous() else make_contiguous(tensor)  # saves small casts a call
    if not tensor.is_floating_point():
        raise TypeError(f"Expected floating-point values, not {tensor.dtype}.")
    return as_dtype(tensor, torch.float32)


def as_number(name: str, value: Any) -> Any:
    """Convert a scalar or a one-element array to a Python number."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, torch.Tensor | np.ndarray) and (tensor := as_tensor(value)).numel() == 1:
        return tensor.item()
    raise ValueError(f"{name} must be a number or a one-element tensor, not {value!r}.")


def as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype is dtype else empty(tensor.shape, dtype, tensor).copy_(tensor)


def make_contiguous(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous():
        return tensor
    result = empty(tensor.shape, tensor.dtype, tensor)
    get_backend(tensor).copy(tensor, result)
    return result


def get_matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """Flatten every axis but the last, along which groups run, into rows."""
    if len(shape) == 2:  # slicing a torch.Size is slow
        return shape[0], shape[1]
    return (math.prod(shape[:-1]), shape[-1]) if shape else (1, 1)


def as_torch_dtype(dtype: Any) -> torch.dtype:
    if isinstance(dtype, torch.dtype):
        return dtype
    name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    resolved = getattr(torch, name, None)
    if dtype is None or not isinstance(resolved, torch.dtype):  # NumPy reads None as float64
        raise TypeError(
            f"dtype must be a type such as torch.float32, np.float16 or 'bfloat16', not {dtype!r}."
        )
    return resolved


def validate_result_dtype(dtype: Any) -> torch.dtype:
    """Parse the dtype of a dequantized result."""
    target_dtype = as_torch_dtype(dtype)
    if target_dtype not in KERNEL_DTYPES and target_dtype is not torch.float64:
        raise TypeError(f"Can dequantize to float64, float32, bfloat16 or float16, not {target_dtype}.")
    return target_dtype


def convert_result(result: torch.Tensor, as_numpy: bool) -> Any:
    """Return `result` as a NumPy array on the same memory if `as_numpy`, and otherwise unchanged."""
    if not as_numpy:
        return result
    if result.dtype is torch.bfloat16:
        if "bfloat16" not in np.sctypeDict:
            raise TypeError(
                "NumPy has no bfloat16 until ml_dtypes is imported: import it, or pass torch tensors."
            )
        return result.view(torch.int16).numpy().view("bfloat16")
    return result.numpy()


def is_numpy(x: Array) -> bool:
    return not isinstance(x, torch.Tensor)
