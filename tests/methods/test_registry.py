import pytest
import torch

import workbench as wb
from tests.methods.layers import make_layer
from workbench.methods.base import RoundingMethod, RoundingResult
from workbench.methods.layer_config import parse_layer_config, parse_method
from workbench.methods.registry import ROUNDING_METHODS, SCALING_METHODS
from workbench.ops.families.block_scaled import BlockScaledFamily


@pytest.fixture(autouse=True)
def clear_method_cache():
    yield
    parse_method.cache_clear()


def test_registered_methods_compose_without_other_changes(monkeypatch):
    def quantize_toward_zero(problem):
        assert problem.get_cholesky_factor().upper.shape == (80, 80)
        return RoundingResult(wb.quantize(problem.weight, problem.scheme, rounding="toward_zero"))

    monkeypatch.setitem(SCALING_METHODS, "double", lambda weight, moments, count, _: torch.full([count], 2.0))
    monkeypatch.setitem(
        ROUNDING_METHODS, "truncate", RoundingMethod(quantize_toward_zero, needs_hessian=True)
    )
    weight, x, _ = make_layer()
    result = wb.calibrate_weight(weight, "int4", "truncate+double", x)
    assert torch.equal(result.dequantize(), wb.fake_quantize(weight, "int4-toward_zero"))
    assert (result.input_scales == 0.5).all()
    assert parse_layer_config("int4 + truncate").steps.needs_inputs


@pytest.mark.parametrize("method", ["gptq", "hqq"])
def test_elementwise_method_rejects_family_without_the_capability(monkeypatch, method):
    monkeypatch.setattr(BlockScaledFamily, "rounds_elementwise", False)
    weight, x, _ = make_layer()
    with pytest.raises(ValueError, match=f"'{method}' requires a scheme that rounds elementwise, got int4"):
        wb.calibrate_weight(weight, "int4", method, x)
