"""The kernels' runtime environment: threads, instruction set, disk cache and generated code."""

from collections.abc import Callable
from contextlib import ExitStack

from workbench.ops.backend import DEVICE_TYPES, load_backend
from workbench_kernels.cpu.launcher import get_thread_count as get_thread_count
from workbench_kernels.disk_cache import get_cache_directory as get_cache_directory
from workbench_kernels.lanes.target import describe_instruction_set as describe_instruction_set


def disassemble_kernels(call: Callable[[], object]) -> list[str]:
    """Run `call`, and return a titled assembly listing for each distinct kernel that it launched."""
    backends = [load_backend(device_type) for device_type in DEVICE_TYPES]
    with ExitStack() as stack:
        recordings = [stack.enter_context(backend.record_launches()) for backend in backends]
        call()
    listings = []
    for backend, launches in zip(backends, recordings, strict=True):
        for body, options, text in map(backend.disassemble_kernel, dict.fromkeys(launches)):
            listings.append(f"# {body.__module__}.{body.__name__}({', '.join(map(repr, options))})\n{text}")
    return listings
