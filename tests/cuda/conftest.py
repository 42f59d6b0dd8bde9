"""These tests run on the GPU if there is one, and otherwise on the simulated one."""

import pytest
import torch

from workbench.ops.cuda import launches

pytest.register_assert_rewrite("tests.cuda.checks")
HAS_GPU = torch.cuda.is_available()


class _CudaModule(pytest.Module):
    """A test module that is skipped, before it is imported, if `cuda.bindings` is not installed."""

    def collect(self):
        pytest.importorskip("cuda.bindings")
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _CudaModule.from_parent(parent, path=module_path)


@pytest.fixture
def verifies_wgmma():
    """Enable the first-use comparison of a wgmma kernel with mma.sync, as in production."""


@pytest.fixture(autouse=True)
def _trust_wgmma(request, monkeypatch):
    from tests.cuda.checks import ALL_KERNELS_VERIFIED  # after its assertions are registered for rewriting

    if "verifies_wgmma" not in request.fixturenames:
        monkeypatch.setattr(launches, "disk_cache", ALL_KERNELS_VERIFIED)


@pytest.fixture
def gpu():
    """Provide the "cuda" device. Yield the simulator, or None on a real GPU."""
    if HAS_GPU:
        yield None
        torch.cuda.synchronize()  # so that an asynchronous error fails the test that caused it
        return
    from tests.cuda.simulator.driver import simulate_gpu  # needs `cuda.bindings`

    with simulate_gpu() as simulator:
        yield simulator


@pytest.fixture
def simulator(gpu):
    if gpu is None:
        pytest.skip("needs the simulator's internal state")
    return gpu


@pytest.fixture
def real_gpu():
    if not HAS_GPU:
        pytest.skip("needs a GPU")
