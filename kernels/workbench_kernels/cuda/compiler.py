"""Compile a traced kernel body to machine code with numba-cuda. No step needs a GPU."""

import os
import pickle
from collections.abc import Callable, Hashable
from functools import cache
from importlib import metadata
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from workbench_kernels import disk_cache
from workbench_kernels.cuda import hopper
from workbench_kernels.cuda.arguments import TENSOR_MAP_ALIGNMENT, ParameterReader
from workbench_kernels.cuda.memory import SharedMemory
from workbench_kernels.cuda.ptx import GpuDialect
from workbench_kernels.lanes.values import I32, use_builder

MAX_THREADS = 512


class KernelContext(NamedTuple):
    """The first argument of every kernel body."""

    arguments: ParameterReader
    shared: SharedMemory
    architecture: int  # such as 90

    def wait_for_previous_kernel(self) -> None:
        """Order a dependent kernel's global accesses after its predecessor, and let its successor start."""
        if hopper.has_dependent_launch(self.architecture):
            hopper.allow_next_kernel()
            hopper.wait_for_previous_kernel()


Body = Callable[..., None]


class Kernel(NamedTuple):
    """A kernel specialization, traced as `body(context, *options)`."""

    body: Body
    options: tuple[Hashable, ...]
    # The maximum threads per block and the minimum resident blocks per SM, as in `__launch_bounds__`.
    launch_bounds: tuple[int, int] = MAX_THREADS, 1
    # Programmatic dependent launch: the body must call `wait_for_previous_kernel` before any global access.
    is_dependent: bool = False


class CompiledKernel(NamedTuple):
    lto_ir: bytes  # without link-time optimization, a division is a call that uses extra registers
    architecture: int
    entry: str
    shared_bytes: int


@cache
def compile_kernel(kernel: Kernel, parameter_bytes: int, architecture: int) -> CompiledKernel:
    """Compile the kernel for an argument buffer of `parameter_bytes`, or read it from the disk cache."""
    name = f"{get_cache_key(kernel, parameter_bytes)}_sm{architecture}.ltoir"
    if cached := disk_cache.read_entry(name):
        return CompiledKernel(*pickle.loads(cached))
    compiled = _trace(kernel, parameter_bytes, architecture)
    disk_cache.write_entry(name, pickle.dumps(tuple(compiled)))
    return compiled


def get_cache_key(kernel: Kernel, detail: Hashable) -> str:
    """Return a file name that changes with the kernel, its sources, the toolchain and `detail`."""
    key = disk_cache.CUDA_SOURCE_DIGEST, _get_toolchain_versions(), kernel.body.__module__, kernel[1:], detail
    return f"{kernel.body.__name__}_{disk_cache.compute_digest(repr(key).encode())}"


@cache
def _get_toolchain_versions() -> tuple[Hashable, ...]:
    """Identify numba-cuda, NVVM and nvJitLink. NVVM reports 2.0 in every toolkit, so file sizes count too."""
    from cuda.bindings import nvjitlink, nvvm
    from cuda.pathfinder import load_nvidia_dynamic_lib

    sizes = [os.path.getsize(str(load_nvidia_dynamic_lib(name).abs_path)) for name in ("nvvm", "nvJitLink")]
    return metadata.version("numba-cuda"), nvvm.ir_version(), nvjitlink.version(), *sizes


def _trace(kernel: Kernel, parameter_bytes: int, architecture: int) -> CompiledKernel:
    """Emit the kernel's LLVM function directly, since numba cannot declare a grid-constant parameter."""
    vars(np).setdefault("row_stack", np.vstack)  # numba-cuda 0.30 needs it, and NumPy 2.5 dropped it
    from numba.cuda.cudadrv import nvvm

    entry = kernel.body.__name__  # the name that a profiler shows
    module = ir.Module(entry)
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    buffer_type = ir.ArrayType(I32, parameter_bytes // 4)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [buffer_type.as_pointer()]), entry)
    builder = ir.IRBuilder(function.append_basic_block())
    with use_builder(builder, GpuDialect()):
        shared = SharedMemory()
        kernel.body(
            KernelContext(ParameterReader(function.args[0], shared), shared, architecture), *kernel.options
        )
    builder.ret_void()
    nvvm.set_cuda_kernel(function)
    # With the register limit of two resident thread blocks, other architectures spill.
    nvvm.set_launch_bounds(
        function, (kernel.launch_bounds[0], kernel.launch_bounds[1] if architecture == 90 else 1)
    )
    module.add_named_metadata("nvvm.annotations", [function, "grid_constant", module.add_metadata([I32(1)])])
    # NVVM parses LLVM 7 before sm_100, where `byval` takes no type; llvmlite always writes one.
    attributes = f"byval{f'({buffer_type})' * (architecture >= 100)} align {TENSOR_MAP_ALIGNMENT}"
    source = str(module).replace(f"({buffer_type}* ", f"({buffer_type}* {attributes} ", 1)
    options = {"arch": f"compute_{architecture}{_get_architecture_suffix(architecture)}", "gen-lto": None}
    return CompiledKernel(bytes(nvvm.compile_ir(source, **options)), architecture, entry, shared.size)


def _get_architecture_suffix(architecture: int) -> str:
    return "a" if architecture == 90 else ""


def link_cubin(compiled: CompiledKernel) -> bytes:
    """Link a cubin. The driver could JIT-compile PTX instead, but only if it is as new as the toolkit."""
    return _link(compiled, "cubin")


def link_ptx(compiled: CompiledKernel) -> str:
    """Link the PTX from which the cubin is assembled."""
    return _link(compiled, "ptx").decode().rstrip("\0")


def _link(compiled: CompiledKernel, output_format: str) -> bytes:
    digest = disk_cache.compute_digest(compiled.lto_ir, repr(_get_toolchain_versions()).encode())
    name = f"{digest}.{output_format}"
    if (code := disk_cache.read_entry(name)) is None:
        from cuda.core import Linker, LinkerOptions, ObjectCode

        target = f"sm_{compiled.architecture}{_get_architecture_suffix(compiled.architecture)}"
        options = LinkerOptions(arch=target, link_time_optimization=True, ptx=output_format == "ptx" or None)
        code = bytes(Linker(ObjectCode.from_ltoir(compiled.lto_ir), options=options).link(output_format).code)
        disk_cache.write_entry(name, code)
    return code
