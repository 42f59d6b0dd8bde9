"""Compilation of kernels with numba on first use, backed by the disk cache."""

import pickle
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

import numba
from llvmlite import binding, ir
from numba.core import serialize
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.sigutils import normalize_signature
from numba.extending import intrinsic

from workbench_kernels import disk_cache
from workbench_kernels.lanes.argument_structs import ArgumentReader
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import I64, Value, use_builder

KERNEL_TYPE = ir.FunctionType(I64, [I64] * 4)  # (arguments, scratch, work_item, chunk) -> status


class Task(NamedTuple):
    """The inputs of one kernel invocation."""

    arguments: ArgumentReader
    scratch: Pointer  # thread-local; its contents persist between tasks
    work_item: Value
    chunk: Value  # only one thread processes a chunk, so per-chunk sums need no synchronization


KernelBody = Callable[..., Value | None]
_bodies: dict[str, tuple[KernelBody, tuple[Hashable, ...]]] = {}


@cache
def specialize_kernel(body: KernelBody, *options: Hashable) -> Any:
    """Compile `body(task, *options)` to a numba C function. `body` may return status flags."""
    name = f"{body.__name__}_{disk_cache.compute_digest(repr((body.__module__, options)).encode())}"
    _bodies[name] = body, options

    def kernel(arguments: int, scratch: int, work_item: int, chunk: int) -> Any:
        return _call_traced_kernel(name, arguments, scratch, work_item, chunk)

    return compile_function(kernel, name, "int64(int64, int64, int64, int64)")


def trace_kernel(module: Any, name: str, body: KernelBody, options: tuple[Hashable, ...]) -> Any:
    """Trace `body` into a new function of the LLVM `module`."""
    function = ir.Function(module, KERNEL_TYPE, name)
    builder = ir.IRBuilder(function.append_basic_block())
    with use_builder(builder):
        start, scratch, work_item, chunk = map(Value, function.args)
        status = body(
            Task(
                ArgumentReader(Pointer.from_address(start)), Pointer.from_address(scratch), work_item, chunk
            ),
            *options,
        )
        builder.ret(I64(0) if status is None else status.to(I64).ir)
    return function


def _type_call_traced_kernel(
    typing: Any, name: Any, arguments: Any, scratch: Any, work_item: Any, chunk: Any
) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = trace_kernel(builder.module, name.literal_value, *_bodies[name.literal_value])
        function.linkage = "internal"
        function.attributes.add("noinline")  # otherwise numba's wrapper compiles a second copy
        return builder.call(function, values[1:])

    return numba.int64(name, arguments, scratch, work_item, chunk), codegen


_call_traced_kernel = intrinsic(prefer_literal=True)(_type_call_traced_kernel)


def compile_function(function: Callable[..., Any], name: str, signature: str, **options: bool) -> Any:
    """Compile `function` like `numba.cfunc`, and cache it on disk under `name`."""
    binding.initialize_native_asmparser()  # for the inline assembly in `add_in_place`
    function.__qualname__ = f"{name}_{disk_cache.build_key()}"
    compiled: Any = CFunc(function, normalize_signature(signature), locals={}, options=options)
    compiled._cache = _CacheFile(f"{name}.nbc")
    compiled.compile()
    return compiled


class _CacheFile(NamedTuple):
    """Replaces numba's cache, which has no checksum and would execute a corrupt file's machine code."""

    name: str

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (payload := disk_cache.read_entry(self.name)) is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        disk_cache.write_entry(self.name, serialize.dumps(result._reduce()))
