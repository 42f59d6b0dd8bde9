"""Launch kernels through the CUDA driver API, on the caller's stream.

A launch is one driver call with one buffer of packed arguments. It neither allocates nor synchronizes, so a
CUDA graph can capture it.
"""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

from workbench_kernels.cuda import compiler
from workbench_kernels.cuda.arguments import TENSOR_MAP_BYTES
from workbench_kernels.cuda.compiler import CompiledKernel, Kernel
from workbench_kernels.cuda.hopper import has_dependent_launch

_MAX_ARGUMENT_BYTES = 4096
_MAX_THREAD_BLOCKS = 2**31 - 1


class CudaStream(NamedTuple):
    device: int
    handle: int


class DeviceProperties(NamedTuple):
    architecture: int  # such as 90
    sm_count: int
    shared_bytes: int  # the maximum per thread block


@cache
def _get_driver() -> Any:
    from cuda.bindings import driver

    _check_result(driver.cuInit(0))
    return driver


def _check_result(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"A CUDA driver call failed with {result[0].name}.")
    return result[-1]


@cache
def get_device_properties(device: int) -> DeviceProperties:
    driver = _get_driver()
    names = "COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT"
    major, minor, sm_count, shared_bytes = (
        _check_result(
            driver.cuDeviceGetAttribute(
                getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
            )
        )
        for name in (*names, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    )
    return DeviceProperties(10 * major + minor, sm_count, shared_bytes)


@cache
def _get_primary_context(device: int) -> int:
    """Retain the device's primary context, which torch also uses."""
    return int(_check_result(_get_driver().cuDevicePrimaryCtxRetain(device)))


@contextlib.contextmanager
def _use_context(device: int) -> Iterator[None]:
    _check_result(_get_driver().cuCtxPushCurrent(_get_primary_context(device)))
    try:
        yield
    finally:
        _check_result(_get_driver().cuCtxPopCurrent())


class _LaunchState(threading.local):
    recorded_launches: list[tuple[Kernel, CompiledKernel]] | None = None  # kept only while recording

    def __init__(self) -> None:
        self.arguments = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        # Given a pointer to the one parameter, the driver inserts the padding that its alignment needs.
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.arguments))
        self.kernel_parameters = ctypes.addressof(self._pointers)


_launch_state = _LaunchState()


@contextlib.contextmanager
def record_launches() -> Iterator[list[tuple[Kernel, CompiledKernel]]]:
    """Yield a list to which every kernel that this thread launches is appended."""
    recorded_launches: list[tuple[Kernel, CompiledKernel]] = []
    _launch_state.recorded_launches = recorded_launches
    try:
        yield recorded_launches
    finally:
        _launch_state.recorded_launches = None


def launch(
    stream: CudaStream, kernel: Kernel, thread_block_count: int, thread_count: int, arguments: bytes
) -> None:
    driver = _get_driver()
    # The current context can be another device's, or null on a new thread.
    if int(driver.cuCtxGetCurrent()[1]) != _get_primary_context(stream.device):
        with _use_context(stream.device):
            launch(stream, kernel, thread_block_count, thread_count, arguments)
        return
    if thread_block_count > _MAX_THREAD_BLOCKS:
        raise ValueError(
            f"The tensor is too large for one launch on the GPU: it needs {thread_block_count:,} thread "
            "blocks, and the maximum is 2^31 - 1. Split it along its rows."
        )
    state, parameter_bytes = _launch_state, len(arguments) + -len(arguments) % 8
    function, compiled = _load_function(stream.device, kernel, parameter_bytes)
    if state.recorded_launches is not None:
        state.recorded_launches.append((kernel, compiled))
    state.arguments.raw = arguments
    is_dependent = kernel.is_dependent and has_dependent_launch(compiled.architecture)
    config = _build_launch_config(
        stream.handle, thread_block_count, thread_count, compiled.shared_bytes, is_dependent
    )
    _check_result(driver.cuLaunchKernelEx(config, function, state.kernel_parameters, 0))


@lru_cache(maxsize=4096)
def _build_launch_config(
    stream: int, thread_block_count: int, thread_count: int, shared_bytes: int, is_dependent: bool
) -> Any:
    driver = _get_driver()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = thread_block_count, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = thread_count, 1, 1
    config.hStream, config.sharedMemBytes = driver.CUstream(stream), shared_bytes
    if is_dependent:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class TensorMap(NamedTuple):
    """An array as TMA reads it, innermost axis first. Elements outside `sizes` read as zeros."""

    element_bytes: int  # 1 or 8
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all axes but the first; multiples of 16
    box: tuple[int, ...]  # the sizes of one copy, each at most 256
    is_swizzled: bool  # in rows of 128 bytes


@lru_cache(maxsize=4096)
def encode_tensor_map(device: int, address: int, tensor_map: TensorMap) -> bytes:
    """Return the descriptor that a kernel takes as an argument. `address` is a multiple of 16."""
    driver, (element_bytes, sizes, byte_strides, box, is_swizzled) = _get_driver(), tensor_map
    with _use_context(device):
        descriptor = _check_result(
            driver.cuTensorMapEncodeTiled(
                getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * element_bytes}"),
                *(len(sizes), address),
                *([driver.cuuint64_t(number) for number in numbers] for numbers in (sizes, byte_strides)),
                *([driver.cuuint32_t(number) for number in numbers] for numbers in (box, [1] * len(box))),
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                getattr(
                    driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{'128B' if is_swizzled else 'NONE'}"
                ),
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
    return ctypes.string_at(descriptor.getPtr(), TENSOR_MAP_BYTES)


@cache
def _load_function(device: int, kernel: Kernel, parameter_bytes: int) -> tuple[Any, CompiledKernel]:
    driver = _get_driver()
    compiled = compiler.compile_kernel(kernel, parameter_bytes, get_device_properties(device).architecture)
    module = _check_result(driver.cuModuleLoadData(compiler.link_cubin(compiled)))
    function = _check_result(driver.cuModuleGetFunction(module, compiled.entry.encode()))
    max_shared_attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check_result(driver.cuFuncSetAttribute(function, max_shared_attribute, compiled.shared_bytes))
    return function, compiled
