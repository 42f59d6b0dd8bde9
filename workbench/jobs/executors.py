"""Execution of jobs, serially or on any `concurrent.futures.Executor`."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from workbench.jobs.job import Job, JobCache, Result
from workbench.jobs.task import Task
from workbench.sources.tensors import FileChangedError

_MAX_ELEMENTS_IN_FLIGHT = 1 << 28  # of the inputs that are sent to workers
_MAX_RUNNING_TASKS = 4096
_POLL_SECONDS = 0.2  # on Windows, Ctrl-C does not interrupt a wait without a timeout
_FILE_ACCESS_ERRORS = FileNotFoundError, PermissionError, FileChangedError


def validate_executor(executor: Any) -> Executor | None:
    """Return `executor`, or the executor of a Dask client."""
    executor = executor.get_executor() if hasattr(executor, "get_executor") else executor
    if executor is not None and not hasattr(executor, "submit"):
        raise ValueError(
            f"executor must be a concurrent.futures.Executor or a Dask client, got {executor!r}."
        )
    return executor  # type: ignore[no-any-return]


@contextmanager
def connect_dask_executor(address: str, timeout_s: float = 10) -> Iterator[Executor]:
    """Connect to the Dask scheduler at `address`, and yield its executor."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise ValueError('A scheduler needs Dask: in the clone, run pip install ".[dask]".') from None
    try:
        client: Any = Client(address, timeout=timeout_s, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Dask scheduler answers at {address} ({error}); start one with `dask scheduler`."
        ) from error
    # Dask logs a traceback for every operation that a lost connection interrupts.
    logger = logging.getLogger("distributed.client")
    previous_level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with client:
            if not client.nthreads():
                print(f"Waiting for workers; start them with `dask worker {address}`.", file=sys.stderr)
            yield client.get_executor()
    except KilledWorker as error:
        raise ChildProcessError(
            "One task killed every worker that ran it; give the workers more memory."
        ) from error
    finally:
        logger.setLevel(previous_level)


def run_jobs(
    jobs: Iterable[Job[Result]],
    on_result: Callable[[Result], None],
    executor: Executor | None = None,
    cache: JobCache[Result] | None = None,
) -> Generator[None, None, None]:
    """Run `jobs`, pass each cached or computed result to `on_result`, and yield after each step.

    `on_result` runs in the iterating thread, and is responsible for storing new results. On an error or when
    the generator is closed, pending tasks are cancelled and completed results are still delivered.
    """
    if executor is not None:
        yield from _run_on_executor(jobs, on_result, executor, cache)
        return
    for job in jobs:
        for result in job.run(cache):
            on_result(result)
            yield


class _Request(NamedTuple):
    job: Job[Any]
    key_only: bool  # compute only the cache key, for a lookup
    sends_inputs: bool

    @property
    def sent_element_count(self) -> int:
        return self.job.input_element_count if self.sends_inputs else 0


def _run_on_executor(
    jobs: Iterable[Job[Result]],
    on_result: Callable[[Result], None],
    executor: Executor,
    cache: JobCache[Result] | None,
) -> Generator[None, None, None]:
    pending = deque(
        _Request(job, cache is not None and cache.may_contain(job), job.has_inputs_in_memory) for job in jobs
    )
    running: dict[Future[Any], _Request] = {}
    completed: SimpleQueue[Future[Any]] = SimpleQueue()
    elements_in_flight = 0

    def resume_from_cache(request: _Request, cache_key: str) -> None:
        assert cache is not None
        cached_result, remaining_job = cache.load_results(request.job, cache_key)
        on_result(cached_result)
        if remaining_job is not None:
            pending.appendleft(request._replace(job=remaining_job, key_only=False))

    try:
        while pending or running:
            while (
                pending
                and completed.empty()
                and len(running) < _MAX_RUNNING_TASKS
                and elements_in_flight < _MAX_ELEMENTS_IN_FLIGHT
            ):
                request = pending.popleft()
                if request.sends_inputs and request.key_only:
                    resume_from_cache(request, request.job.compute_cache_key())
                    yield
                    continue
                future: Future[Any] = executor.submit(
                    Task(request.job.load_inputs() if request.sends_inputs else request.job, request.key_only)
                )
                running[future] = request
                elements_in_flight += request.sent_element_count
                future.add_done_callback(completed.put)
            try:
                future = completed.get(timeout=_POLL_SECONDS if running else 0)
            except Empty:
                continue
            request = running.pop(future)
            elements_in_flight -= request.sent_element_count
            if future.cancelled():
                raise ConnectionError(
                    f"The executor dropped {request.job.name!r}: it has stopped, or lost its scheduler."
                )
            if isinstance(future.exception(), _FILE_ACCESS_ERRORS) and not request.sends_inputs:
                pending.append(request._replace(sends_inputs=True))  # the worker cannot read the file
            elif request.key_only:
                resume_from_cache(request, future.result())
            else:
                for result in future.result():
                    on_result(result)
            yield
    finally:
        started = [future for future in running if not future.cancel()]
        for future in started:
            if future.done() and not running[future].key_only and not future.exception():
                for result in future.result():
                    on_result(result)
