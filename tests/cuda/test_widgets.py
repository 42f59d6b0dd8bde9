"""Both widgets show the same content with device="cuda" as on the CPU."""

from functools import partial

import pytest

pytest.importorskip("ipywidgets")

from markupsafe import Markup

import workbench as wb
from tests.cuda.checks import assert_same_metrics
from tests.vectors import make_gaussian
from workbench.sweeps import Sweep
from workbench.widgets import components, inspector
from workbench_kernels.cuda import launcher

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def _run_small_sweeps_synchronously(monkeypatch):
    """The simulator is slow and single-threaded."""
    monkeypatch.setattr(components.BackgroundWorker, "start", lambda self, task: task())
    monkeypatch.setattr(inspector, "Sweep", partial(Sweep, schemes=["int3-g32", "int4-g32"]))


def test_inspector_matches_cpu():
    x = make_gaussian(9, 203)
    with launcher.record_launches() as launched:
        on_gpu, on_cpu = (wb.explore({"x": x, "huge": 1e12 * x}, device=device) for device in ("cuda", "cpu"))
    assert launched
    for scheme in ("int4-g32-asym", "nvfp4", "int4-g32-had16"):
        on_gpu.scheme = on_cpu.scheme = scheme
        assert "SQNR" in on_gpu.readout.value
        assert on_gpu.readout.value == on_cpu.readout.value
    on_gpu.scheme, on_gpu.tensor.value = "int4-g32-f16", "huge"
    assert "too large for f16 scales" in Markup(on_gpu.readout.value).striptags()


def test_sweep_builder_matches_cpu():
    x = make_gaussian(9, 203)
    with launcher.record_launches() as launched:
        on_gpu, on_cpu = (
            wb.sweep_builder(x, ["int"], [3, 4], [32], device=device).run() for device in ("cuda", "cpu")
        )
    assert launched
    assert_same_metrics(on_gpu.errors, on_cpu.errors)
    assert "device='cuda:0'" in on_gpu.code
