"""A simulated GPU behind the CUDA driver API and `torch.cuda`."""

import contextlib
import ctypes
import time
from types import SimpleNamespace
from unittest.mock import patch

import torch
from cuda.bindings import driver

from tests.cuda.simulator import machine, tma
from tests.cuda.simulator.memory import GlobalMemory
from tests.cuda.simulator.parsing import parse
from tests.cuda.simulator.tensors import SimulatedTensors
from workbench.ops.cuda import streams
from workbench_kernels.cuda import compiler, launcher

_OK, _CONTEXT = driver.CUresult.CUDA_SUCCESS, 0xC0
_SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


class SimulatedGpu:
    """A mock driver. It reports three SMs, so that small GEMMs get the schedules of large ones."""

    def __init__(self, architecture):
        self.architecture, self.tensors = architecture, SimulatedTensors()
        self.stream, self.capturing, self.runs_kernels = 0, False, True
        self.launches = []  # the stream handle of each launch
        self._contexts = [0]

    def __getattr__(self, name):
        """Forward the bindings' types, which need no driver."""
        if not name.startswith(("CU", "cuuint")):
            raise AttributeError(name)
        return getattr(driver, name)

    def cuDeviceGetAttribute(self, attribute, device):
        return _OK, {
            "COMPUTE_CAPABILITY_MAJOR": self.architecture // 10,
            "COMPUTE_CAPABILITY_MINOR": self.architecture % 10,
            "MULTIPROCESSOR_COUNT": 3,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": _SHARED_BYTES[self.architecture],
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDevicePrimaryCtxRetain(self, device):
        return _OK, _CONTEXT

    def cuCtxGetCurrent(self):
        return _OK, self._contexts[-1]

    def cuCtxPushCurrent(self, context):
        self._contexts.append(context)
        return (_OK,)

    def cuCtxPopCurrent(self):
        return _OK, self._contexts.pop()

    def cuModuleLoadData(self, image):
        return _OK, image.decode()

    def cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in module
        return _OK, SimpleNamespace(listing=parse(module), max_shared_bytes=48 << 10)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        assert value <= _SHARED_BYTES[self.architecture]
        function.max_shared_bytes = value
        return (_OK,)

    def cuTensorMapEncodeTiled(self, data_type, rank, address, sizes, strides, box, _, __, swizzle, *modes):
        element_bytes = int(data_type.name.rpartition("UINT")[2]) // 8
        sizes, strides, box = ([int(number) for number in numbers] for numbers in (sizes, strides, box))
        encoded = tma.encode_tensor_map(address, element_bytes, sizes, strides, box, "128B" in swizzle.name)
        if encoded is None or self._contexts[-1] != _CONTEXT:
            return (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)
        buffer = ctypes.create_string_buffer(encoded)
        return _OK, SimpleNamespace(getPtr=lambda: ctypes.addressof(buffer))

    def cuLaunchKernelEx(self, config, function, kernel_parameters, extra):
        assert not extra, "a raw buffer would have to include the padding before an aligned parameter"
        block_count, thread_count, shared_bytes = config.gridDimX, config.blockDimX, config.sharedMemBytes
        listing, address = function.listing, ctypes.c_void_p.from_address(kernel_parameters).value
        parameters = ctypes.string_at(address, listing.parameter_bytes)
        is_valid = (
            block_count > 0
            and 0 < thread_count <= listing.max_threads
            and shared_bytes <= function.max_shared_bytes
        )
        if not (is_valid and self._contexts[-1] == _CONTEXT):
            return (driver.CUresult.CUDA_ERROR_INVALID_VALUE,)
        self.launches.append(int(config.hStream))
        if not self.runs_kernels:
            return (_OK,)
        with torch._C.DisableTorchFunction():
            memory = GlobalMemory(self.tensors.list_allocations())
            machine.run(
                listing, block_count, thread_count, shared_bytes, parameters, memory, config.numAttrs > 0
            )
        return (_OK,)


class _Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        self.timestamp = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.timestamp - self.timestamp)


def _clear_device_caches():
    for cached in (
        launcher.get_device_properties,
        launcher._get_primary_context,
        launcher._load_function,
        launcher.encode_tensor_map,
        streams._check_gpu,
    ):
        cached.cache_clear()


@contextlib.contextmanager
def simulate_gpu(architecture=90):
    gpu = SimulatedGpu(architecture)
    cuda_mocks = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "device": lambda device: contextlib.nullcontext(),
        "get_device_capability": lambda device=None: divmod(architecture, 10),
        "get_device_name": lambda device=None: "Simulated GPU",
        "is_current_stream_capturing": lambda: gpu.capturing,
        "current_stream": lambda device=None: SimpleNamespace(
            synchronize=lambda: gpu.tensors.synchronizations.append("synchronize")
        ),
        "Event": _Event,
        "_sleep": lambda cycles: None,
    }
    _clear_device_caches()
    try:
        with (
            patch.multiple(torch.cuda, **cuda_mocks),
            patch("torch._C._cuda_getCurrentRawStream", lambda device: gpu.stream, create=True),
            patch("torch._C._data_address", gpu.tensors.get_storage_address),
            patch.object(launcher, "_get_driver", lambda: gpu),
            patch.object(compiler, "link_cubin", lambda program: compiler.link_ptx(program).encode()),
            gpu.tensors,
        ):
            yield gpu
    finally:
        _clear_device_caches()
