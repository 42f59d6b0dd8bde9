import math
import time

import numpy as np
import pytest
import torch

from workbench.experiments import race, sqnr_db


def test_sqnr_of_ten_percent_error_is_20_db():
    x = torch.linspace(-1, 1, 50)
    assert sqnr_db(x, (1.1 * x).numpy()) == pytest.approx(20, abs=1e-4)
    assert sqnr_db(x, x) == math.inf
    assert math.isnan(sqnr_db(np.zeros(3), np.ones(3)))
    with pytest.raises(ValueError, match="shapes differ"):
        sqnr_db(x, x[:, None])


def test_race_times_each_call_and_excludes_warm_up(monkeypatch):
    clock, costs = [0.0], {"slow": iter([9.0] + [0.03] * 99), "fast": iter([9.0] + [0.01] * 99)}
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    table = race({name: lambda name=name: clock.append(clock.pop() + next(costs[name])) for name in costs})
    assert list(table["candidate"]) == ["slow", "fast"]
    np.testing.assert_allclose(table[["median_ms", "spread_ms"]], [[30, 0], [10, 0]], atol=1e-6)
    with pytest.raises(ValueError, match="at least one call"):
        race({})
