"""The check in front of every kernel. Kernels take raw addresses, so each argument must be a dense tensor."""

import contextlib
import ctypes
import mmap
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

from workbench.exceptions import NonFiniteError
from workbench_kernels.cpu.forking import forked

Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_TRACING_MODES = [getattr(_C._TorchDispatchModeKey, name) for name in ("PROXY", "FAKE", "FUNCTIONAL")]
_MIN_PROBED_BYTES = 1 << 16  # with less, the probe's system calls would take longer than a kernel


def as_tensor(x: Any) -> torch.Tensor:
    """Convert an argument to a dense strided tensor, on the same memory if possible, or raise."""
    prepare_kernel_call()
    if is_dense(x):
        tensor: torch.Tensor = x.detach() if x.requires_grad else x
        return tensor
    return _convert_tensor(x) if isinstance(x, torch.Tensor) else _convert_array(x)


def is_dense(x: Any) -> bool:
    """Return whether `x` is a tensor whose values can be read at its address, with its strides."""
    if type(x) not in _PLAIN_TYPES or x.is_nested or x.is_quantized or x.is_neg():
        return False
    try:
        storage, address = x.untyped_storage(), _C._data_address(x)
    except RuntimeError:  # a sparse tensor or a functorch wrapper has no storage
        return False
    if x.is_meta:
        raise ValueError("The tensor is on the meta device and has no values: load its weights first.")
    if not (x.is_cpu or x.is_cuda):
        return False
    end = x.nbytes + x.storage_offset() * x.itemsize if x.is_contiguous() else _get_end_offset(x)
    if not address or end > storage.nbytes():
        return not x.numel()
    return end < _MIN_PROBED_BYTES or storage.resizable() or x.is_cuda or _is_readable(address + end - 1)


def is_transformed() -> bool:
    """Return whether a tracer, a dispatch mode, forward-mode autograd or `torch.func` is active."""
    return bool(
        _python_dispatch._is_in_torch_dispatch_mode
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or _C._are_functorch_transforms_active()
    )


def is_traced() -> bool:
    """Return whether torch's operators are being recorded into a graph, or run on fake tensors."""
    return bool(_C._is_tracing() or (_python_dispatch._is_in_torch_dispatch_mode and _has_tracing_mode()))


def prepare_kernel_call() -> None:
    """Reject a tracer, which cannot record a kernel, and prevent a deadlock in a forked process."""
    if forked:
        _limit_torch_threads()
    if is_traced():
        raise RuntimeError(
            "A tracer (torch.jit.trace, make_fx, torch.export or FakeTensorMode) cannot record this call. "
            "Only linear, fake_quantize and dequantize on torch tensors can be traced: make other calls "
            "before tracing."
        )


def exclude_from_compile(function: Function) -> Function:
    """Act as `torch.compiler.disable`, without its cost on each call or its import of the compiler.

    At a graph break, torch.compile may free a tensor of which only the address is still in use.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def validate_finite_parts(parts: Mapping[str, torch.Tensor | None], description: str) -> None:
    """Reject non-finite parts. A GPU cast does not synchronize, and marks a bad block with a NaN scale."""
    for name, part in parts.items():
        if part is not None and part.is_floating_point() and not part.cpu().float().isfinite().all():
            raise NonFiniteError(
                f"The {name} of {description} must be finite, got a NaN or an infinity: the tensor that it "
                "was quantized from held one, or a value too large for the scale type."
            )


def _has_tracing_mode() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import, unless tracing

    return get_proxy_mode() is not None or any(map(_C._get_dispatch_mode, _TRACING_MODES))


def _limit_torch_threads() -> None:
    """Use one thread, since a forked process inherits OpenMP's pool without its threads."""
    if torch.get_num_threads() > 1:
        torch.set_num_threads(1)


os.register_at_fork(after_in_child=_limit_torch_threads)
if forked:
    _limit_torch_threads()


def _get_end_offset(tensor: torch.Tensor) -> int:
    """Return the number of bytes from the start of the storage to the end of the last element."""
    last_index = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset() + last_index + 1) * tensor.itemsize


def _is_readable(address: int) -> bool:
    """Probe an address with a system call, which returns EFAULT where a load would raise SIGBUS."""
    descriptors = os.pipe()
    try:
        with contextlib.suppress(OSError):
            return bool(os.write(descriptors[1], (ctypes.c_char * 1).from_address(address)))
        return False
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _convert_tensor(x: torch.Tensor) -> torch.Tensor:
    if type(x) not in _PLAIN_TYPES:
        return _convert_subclass(x)
    if not (x.is_cpu or x.is_cuda):
        raise ValueError(
            f"The tensor is on {x.device}, and the kernels run on the CPU and on CUDA: pass tensor.cpu()."
        )
    if x.is_nested:
        raise ValueError("The tensor is nested: pass each of tensor.unbind(), or a padded tensor.")
    if x.layout is not torch.strided:
        raise ValueError(f"The tensor's layout is {x.layout}: pass tensor.to_dense().")
    if x.is_quantized:
        raise TypeError(f"The tensor's dtype is {x.dtype}: pass tensor.dequantize() or tensor.int_repr().")
    if _C._functorch.is_functorch_wrapped_tensor(x) or torch._is_functional_tensor(x):
        raise ValueError(
            "The tensor belongs to a torch.func transform, which only linear and fake_quantize support: "
            "make this call outside the transform."
        )
    if x._is_zerotensor():
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    if x.is_neg():
        return as_tensor(torch._neg_view(x)).neg()
    expected_bytes, storage_bytes = _get_end_offset(x), x.untyped_storage().nbytes()
    if _C._data_address(x) and expected_bytes <= storage_bytes:
        raise ValueError("The tensor is memory-mapped from a file that has been truncated: load it again.")
    raise ValueError(
        f"The tensor's storage was freed or resized: shape {tuple(x.shape)} needs {expected_bytes} bytes, "
        f"got {storage_bytes}."
    )


def _convert_subclass(x: torch.Tensor) -> torch.Tensor:
    subclass = type(x)
    if torch.nn.parameter.is_lazy(x):
        raise ValueError(f"The {subclass.__name__} has no values until its module has run once.")
    if subclass.dequantize is not torch.Tensor.dequantize:  # as torchao's tensors and our layers' weights do
        with torch.no_grad():
            values = x.dequantize()
        if type(values) in _PLAIN_TYPES and values.shape == x.shape:
            return as_tensor(values)
    elif subclass.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with _C.DisableTorchFunctionSubclass():
            return as_tensor(x.detach())
    raise TypeError(
        f"Expected a dense tensor, got the subclass {subclass.__name__}, whose values the kernels cannot "
        "read: convert it to torch.Tensor first, as full_tensor() does for a DTensor."
    )


def validate_array(x: Any) -> None:
    """Reject a NumPy array that has masked values or that maps a truncated file."""
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise ValueError(
            f"The array has {np.count_nonzero(x.mask)} masked values, which cannot be quantized: "
            "pass array.filled(0), or array.compressed() to omit them."
        )
    owner = x
    while (base := getattr(owner, "base", getattr(owner, "obj", None))) is not None:
        if isinstance(base, mmap.mmap):
            _validate_mapping(base, getattr(owner, "offset", 0))
        owner = base


def _validate_mapping(mapping: mmap.mmap, array_offset: int) -> None:
    if mapping.closed:
        raise ValueError("The array is memory-mapped from a file that has been closed: load it again.")
    expected_bytes = array_offset - array_offset % mmap.ALLOCATIONGRANULARITY + len(mapping)
    with contextlib.suppress(OSError):  # an anonymous mapping has no file
        if mapping.size() < expected_bytes:
            raise ValueError(
                "The array is memory-mapped from a file that has been truncated: "
                f"expected {expected_bytes} bytes, got {mapping.size()}."
            )


def _convert_array(x: Any) -> torch.Tensor:
    if not isinstance(x, np.ndarray | np.generic):
        raise TypeError(f"Expected a torch tensor or a NumPy array, not {type(x).__name__}.")
    if x.dtype.kind not in "biuf" and x.dtype.name != "bfloat16":
        raise TypeError(f"Expected floating-point values of 16 to 64 bits, not {x.dtype}.")
    if x.base is not None or type(x) is not np.ndarray:
        validate_array(x)
    array: NDArray[Any] = np.asarray(x, x.dtype.newbyteorder("="))
    if not array.flags.aligned or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.copy()
    if array.dtype.name == "bfloat16":  # from ml_dtypes
        return _convert_array(array.view(np.int16)).view(torch.bfloat16)
    if array.flags.writeable:
        return torch.from_numpy(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the kernels only read it
        return torch.from_numpy(array)
