"""Fixtures for the whole suite."""

import os

import numba
import pytest

from workbench_kernels.cpu.launcher import get_thread_count

pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(scope="session", autouse=True)
def _isolate_tuning_log(tmp_path_factory):
    """Redirect the tuning log, so that no test or subprocess reads or writes the user's."""
    os.environ["WORKBENCH_TUNING_LOG"] = str(tmp_path_factory.mktemp("tuning") / "tuning.jsonl")


@pytest.fixture
def on_one_thread():
    """A function that runs a call with the kernels limited to one thread."""

    def call_on_one_thread(function, *arguments, **options):
        previous_thread_count = get_thread_count()
        numba.set_num_threads(1)
        try:
            return function(*arguments, **options)
        finally:
            numba.set_num_threads(previous_thread_count)

    return call_on_one_thread
