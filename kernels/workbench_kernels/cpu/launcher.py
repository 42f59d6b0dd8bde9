"""The launcher, which runs kernels on numba's thread pool.

A job is a kernel, its arguments and a work item count. A launch divides its jobs into chunks. Each thread
first processes its own contiguous range of chunks, for cache locality, and then steals from other threads.
Within a chunk the jobs advance in lockstep, so data that one job has read is still in cache for the next.
"""

import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.extending import intrinsic

from workbench_kernels.cpu.compiler import KERNEL_TYPE, KernelBody, Task, compile_function, specialize_kernel
from workbench_kernels.cpu.forking import forked
from workbench_kernels.lanes.argument_structs import Address, Int64, get_layout
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import CACHE_LINE_BYTES
from workbench_kernels.lanes.values import I64, Value, get_builder


class _LaunchHeader(NamedTuple):
    thread_count: Int64
    chunk_count: Int64
    step_count: Int64  # the maximum work item count of any job
    job_bytes: Int64
    scratch_bytes: Int64
    # One cache line per thread for its chunk counter (the first also holds the status), then the scratch.
    workspace: Address


_LAUNCH_HEADER = get_layout(_LaunchHeader)
_JOB_HEADER = struct.Struct("=3q")  # kernel address, work item count, size including the arguments
_ADDRESS = struct.Struct("=Q")
_SINGLE_THREADED = 1  # passed as the chunk: the worker runs alone, and must clear the counters itself
_kernels: dict[int, tuple[Any, ...]] = {}  # address -> (body, *options)


def pack_job(kernel: int, work_item_count: int, arguments: bytes) -> bytes:
    return pack_job_header(kernel, work_item_count, len(arguments)) + arguments


def pack_job_header(kernel: int, work_item_count: int, argument_bytes: int) -> bytes:
    return _JOB_HEADER.pack(kernel, work_item_count, _JOB_HEADER.size + argument_bytes)


@cache
def get_kernel_address(body: KernelBody, *options: Hashable) -> int:
    address = int(specialize_kernel(body, *options).address)
    _kernels[address] = body, *options
    return address


@contextlib.contextmanager
def record_launches() -> Iterator[list[tuple[Any, ...]]]:
    """Yield a list that, on exit, holds (body, *options) for each kernel that this thread launched."""
    kernels: list[tuple[Any, ...]] = []
    launches: list[bytes] = []
    _workspace.launches = launches
    try:
        yield kernels
    finally:
        _workspace.launches = None
    for jobs in launches:
        while jobs:
            address, _, size = _JOB_HEADER.unpack_from(jobs)
            kernels.append(_kernels[address])
            jobs = jobs[size:]


def launch_jobs(
    jobs: bytes, step_count: int, scratch_bytes: int = 0, chunk_count: int = 0, max_threads: int = 1 << 30
) -> int:
    """Run the jobs and return their status flags. Pass `chunk_count` if the kernels keep per-chunk sums."""
    thread_count = min(max_threads, get_thread_count()) if step_count > 1 < max_threads else 1
    return LaunchPlan(len(jobs), step_count, scratch_bytes, thread_count, chunk_count).run(jobs)


class LaunchPlan:
    """Precomputed launch parameters for jobs that run repeatedly with arguments of the same size.

    If numba's thread count is lowered later, each thread runs several workers.
    """

    def __init__(
        self, job_bytes: int, step_count: int, scratch_bytes: int, thread_count: int, chunk_count: int = 0
    ) -> None:
        self.thread_count = thread_count = max(
            1, min(step_count, thread_count, numba.config.NUMBA_NUM_THREADS)
        )
        scratch_bytes += CACHE_LINE_BYTES - scratch_bytes % CACHE_LINE_BYTES
        self.workspace_bytes = thread_count * (CACHE_LINE_BYTES + scratch_bytes)
        chunk_count = chunk_count or (1 if thread_count == 1 else min(step_count, 8 * thread_count))
        self._header = _LAUNCH_HEADER.pack(
            thread_count, chunk_count, step_count, job_bytes, scratch_bytes, 0
        )[: -_ADDRESS.size]
        self._worker, self._run_serial, self._run_parallel = _get_entry_points()

    def run(self, jobs: bytes) -> int:
        workspace = _workspace
        if workspace.launches is not None:
            workspace.launches.append(jobs)
        if workspace.size < self.workspace_bytes:
            workspace.grow(self.workspace_bytes)
        header = self._header + workspace.packed_address + jobs
        if self.thread_count == 1 or forked:
            return self._run_serial(header, 0, 0, _SINGLE_THREADED)
        return self._run_parallel(self._worker, header, self.thread_count, workspace.address)


def run_work_items(kernel: int, work_item_count: int, arguments: bytes) -> int:
    """Run one job that needs no scratch. A single work item is called directly, to avoid launch overhead."""
    if work_item_count != 1:
        return (
            launch_jobs(pack_job(kernel, work_item_count, arguments), work_item_count)
            if work_item_count
            else 0
        )
    if _workspace.launches is not None:
        _workspace.launches.append(pack_job(kernel, 1, b""))
    return _as_function(kernel)(arguments, 0, 0, 0)


@cache
def _as_function(kernel: int) -> Callable[[bytes, int, int, int], int]:
    int64 = ctypes.c_int64
    return ctypes.PYFUNCTYPE(int64, ctypes.c_char_p, int64, int64, int64)(kernel)


def get_thread_count() -> int:
    """Return numba's thread count for this thread, or 1 in a forked child, which has no thread pool."""
    _get_entry_points()
    return 1 if forked else int(numba.get_num_threads())


class _Workspace(threading.local):
    launches: list[bytes] | None = None  # set only inside `record_launches`

    def __init__(self) -> None:
        self.grow(0)

    def grow(self, size: int) -> None:
        self.memory = np.empty(size + 2 * CACHE_LINE_BYTES, np.uint8)
        self.size, self.address = size, self.memory.ctypes.data + -self.memory.ctypes.data % CACHE_LINE_BYTES
        self.packed_address = _ADDRESS.pack(self.address)


_workspace = _Workspace()
# Created at import, because threads that start concurrently each run `_get_entry_points`.
_workqueue_lock = threading.Lock()


def _run_worker(task: Task) -> Value:
    """Process chunks until none remain. `task.work_item` is the thread index."""
    header, builder = task.arguments.read(_LaunchHeader), get_builder()
    jobs, counters = task.arguments.get_cursor(), header.workspace.view(I64)
    scratch = (
        header.workspace + header.thread_count * CACHE_LINE_BYTES + task.work_item * header.scratch_bytes
    )
    scratch.view(I64)[0] = 0  # lets a kernel detect its first work item on this thread
    status, cursor, owner = Variable(0), Variable(0), Variable(0)
    with if_then(task.chunk.equals(_SINGLE_THREADED)):
        header.workspace.clear(header.thread_count * CACHE_LINE_BYTES)

    def claim_chunk() -> Value:
        # The atomic operation also flushes the previous chunk's non-temporal stores.
        claimed = builder.atomic_rmw(
            "add", (counters + owner.value * (CACHE_LINE_BYTES // 8)).ir, I64(1), "seq_cst"
        )
        first: Value = owner.value * header.chunk_count // header.thread_count
        return first + Value(claimed)

    for attempt in loop(0, header.thread_count):
        owner.value = (task.work_item + attempt) % header.thread_count
        for chunk in loop(
            claim_chunk(),
            (owner.value + 1) * header.chunk_count // header.thread_count,
            next_index=claim_chunk,
        ):
            for step in loop(
                chunk * header.step_count // header.chunk_count,
                (chunk + 1) * header.step_count // header.chunk_count,
            ):
                for start in loop(0, header.job_bytes, next_index=lambda: cursor.value):
                    kernel, work_item_count, size = ((jobs + start).view(I64)[field] for field in range(3))
                    cursor.value = start + size
                    work_item = step * work_item_count // header.step_count
                    with if_then((step + 1) * work_item_count // header.step_count > work_item):
                        arguments = jobs + start + _JOB_HEADER.size
                        status.value |= _call_kernel(
                            kernel, arguments.address, scratch.address, work_item, chunk
                        )
    builder.atomic_rmw("or", (counters + 1).ir, status.value.ir, "seq_cst")
    return status.value


def _call_kernel(kernel: Value, *arguments: Value) -> Value:
    function = get_builder().inttoptr(kernel.ir, KERNEL_TYPE.as_pointer())
    return Value(get_builder().call(function, [argument.ir for argument in arguments]))


def _type_call_worker(typing: Any, worker: Any, header: Any, thread: Any) -> Any:
    def codegen(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], KERNEL_TYPE.as_pointer())
        return builder.call(function, [values[1], I64(0), values[2], I64(0)])

    return numba.int64(numba.int64, numba.int64, numba.int64), codegen


_call_worker = intrinsic(_type_call_worker)


def _run_workers(worker: int, header: int, thread_count: int, counters: Any) -> Any:
    for word in range(thread_count * CACHE_LINE_BYTES // 8):
        counters[word] = 0
    for thread in numba.prange(thread_count):
        _call_worker(worker, header, thread)
    return counters[1]


@cache
def _get_entry_points() -> tuple[int, Callable[..., int], Callable[..., int]]:
    # Starting numba's OpenMP pool overwrites the starting thread's thread count, which torch shares.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(numba.get_num_threads).result()
    worker, int64, bytes_pointer = get_kernel_address(_run_worker), ctypes.c_int64, ctypes.c_char_p
    signature = "int64(int64, int64, int64, CPointer(int64))"
    compiled = compile_function(_run_workers, "launch", signature, parallel=True)
    run_parallel: Callable[..., int] = ctypes.CFUNCTYPE(int64, int64, bytes_pointer, int64, int64)(
        compiled.address
    )

    def run_parallel_locked(*arguments: Any) -> int:
        with _workqueue_lock:  # the workqueue layer aborts the process if two threads launch at once
            return run_parallel(*arguments)

    run_serial = ctypes.CFUNCTYPE(int64, bytes_pointer, int64, int64, int64)(worker)
    return worker, run_serial, run_parallel_locked if numba.threading_layer() == "workqueue" else run_parallel
