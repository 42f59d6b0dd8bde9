"""The result store with GPU tensors."""

import pytest

from tests.vectors import make_gaussian
from workbench.sweeps import Sweep


@pytest.mark.usefixtures("gpu")
def test_store_key_uses_measurement_device_not_tensor_device(tmp_path):
    for package in ("pyarrow", "xxhash"):
        pytest.importorskip(package)

    def count_reused_rows(x, **options):
        sweep = Sweep(x, schemes=["int4-g32"], store=tmp_path, **options)
        sweep.finish(progress=False)
        return sweep.reused_rows

    x = make_gaussian(4, 64)
    assert count_reused_rows(x, device="cuda") == 0
    assert [count_reused_rows(x.cuda()), count_reused_rows(x), count_reused_rows(x.cuda(), device="cpu")] == [
        1,
        0,
        1,
    ]
