"""`run_jobs` with a job type that is unrelated to sweeps."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from workbench.jobs.executors import run_jobs
from workbench.jobs.hashing import hash_content


@dataclass(frozen=True)
class UppercaseJob:
    name: str
    has_inputs_in_memory: bool
    module_name = "workbench.jobs"
    input_element_count = 1

    def load_inputs(self):
        return self

    def compute_cache_key(self):
        return hash_content(self.name)

    def run(self, cache=None):
        if cache and cache.may_contain(self):
            yield cache.load_results(self, self.compute_cache_key())[0]
        else:
            yield self.name.upper()


class SingleEntryCache:
    def may_contain(self, job):
        return job.name == "b"

    def load_results(self, job, cache_key):
        return {hash_content("b"): "cached"}[cache_key], None


@pytest.mark.parametrize("has_inputs_in_memory", [False, True])
@pytest.mark.parametrize("worker_count", [0, 2])
def test_run_jobs_delivers_cached_and_computed_results(worker_count, has_inputs_in_memory):
    jobs, results = [UppercaseJob(name, has_inputs_in_memory) for name in "abc"], []
    with ThreadPoolExecutor(worker_count) if worker_count else nullcontext() as executor:
        list(run_jobs(jobs, results.append, executor, SingleEntryCache()))
    assert sorted(results) == ["A", "C", "cached"]
