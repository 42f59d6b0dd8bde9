"""The interfaces that `run_jobs` requires of a job and of its cache."""

from collections.abc import Iterator
from typing import Any, Protocol, Self, TypeVar

Result = TypeVar("Result", covariant=True)


class Job(Protocol[Result]):
    """An independent, picklable unit of work that runs identically in this process and on a worker."""

    @property
    def name(self) -> str:
        """The label in error messages."""

    @property
    def module_name(self) -> str:
        """The module that implements the job. A worker must have the same code hash for it."""

    @property
    def input_element_count(self) -> int:
        """The size of the inputs, which limits how many jobs are sent to workers at a time."""

    @property
    def has_inputs_in_memory(self) -> bool:
        """Whether the job contains its inputs, rather than references to files."""

    def load_inputs(self) -> Self:
        """Return a copy that contains its inputs, for a worker that cannot read the files."""

    def compute_cache_key(self) -> str:
        """Read the inputs and hash everything that the results depend on, except the code."""

    def run(self, cache: "JobCache[Any] | None" = None) -> Iterator[Result]:
        """Yield the results in batches, starting with those in `cache`.

        Only a serial run passes `cache`, so that the key and the results share one read of the inputs.
        """


class JobCache(Protocol[Result]):
    """The stored results of one type of job. Only the calling process accesses it."""

    def may_contain(self, job: Any) -> bool:
        """Return False if a cheap test shows that `job` has no results here, which saves hashing it."""

    def load_results(self, job: Any, cache_key: str) -> tuple[Result, Any]:
        """Return the results under `cache_key`, and the job that computes the remaining ones, or None."""
