"""Weights that already lie on a scheme's grid are not rounded a second time."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import workbench as wb
from tests.models.packed_models import (
    assert_close,
    build_causal_lm,
    build_seeded,
    compute_logits,
    fake_quantize_model,
)
from tests.models.tiny_models import SCORING_IDS

INPUTS = torch.randn(40, 256, generator=torch.Generator().manual_seed(0))
SIMPLE_SCALE_SCHEMES = [
    *("int2-g32", "int3-g32", "int4", "int8", "int4-tensor", "int4-5x48", "int4-g32-f32", "int4-g32-f16"),
    *("int4-g32-asym", "int3-g100-asym", "int4-g32-search", "int4-g32-stochastic", "iq4_nl", "ternary"),
    *("mxint8", "mxfp4", "e2m1-g32-search", "deepspeed_int4", "nf4", "q4_0"),
]


class FakeQuantize(nn.Module):
    def __init__(self, scheme):
        super().__init__()
        self.scheme = scheme

    def forward(self, weight):
        return wb.fake_quantize(weight, self.scheme)


def build_linear(dtype=torch.float32):
    layer = build_seeded(nn.Linear, 256, 24).to(dtype)
    layer.weight.data[2] = 0
    return layer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", ["int3-g32", "int8-g32-asym", "lloyd3", "q4_k", "nvfp4", "int4-g32-had32"])
def test_parametrized_weight_is_reproduced(scheme, dtype):
    layer = parametrize.register_parametrization(build_linear(dtype), "weight", FakeQuantize(scheme))
    assert torch.equal(wb.quantize_model(layer, scheme).weight, layer.weight)


@pytest.mark.parametrize("method", ["rtn", "hqq", "gptq", "awq+search"])
def test_parametrization_chain_is_reproduced_by_every_method(method):
    layer = nn.utils.parametrizations.weight_norm(build_seeded(nn.Linear, 256, 24))
    parametrize.register_parametrization(layer, "weight", FakeQuantize("lloyd3"))
    assert_close(
        wb.quantize_model(layer, "lloyd3", method=method, calibration=INPUTS)(INPUTS), layer(INPUTS), 1e-5
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scheme", SIMPLE_SCALE_SCHEMES)
def test_weight_on_grid_is_reproduced(scheme, dtype):
    layer = fake_quantize_model(build_linear(dtype), scheme)
    # A bfloat16 weight determines its scales only to within its own rounding.
    dequantized = wb.quantize_model(layer, scheme).quantized_weight.dequantize()
    torch.testing.assert_close(dequantized, layer.weight.float(), rtol=torch.finfo(dtype).eps / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("first", "second"),
    [("int3-g32", "int4-g32"), ("int4", "int8-g64"), ("int8-g32-asym",) * 2, ("int4-g32-had32",) * 2],
)
def test_weight_on_contained_grid_is_reproduced(first, second):
    layer = fake_quantize_model(build_linear(), first)
    assert_close(wb.quantize_model(layer, second).weight, layer.weight, 1e-6)


def test_weight_off_grid_is_rounded_to_nearest():
    layer = fake_quantize_model(build_linear(), "int3-g32")
    layer.weight.data[-2, -1] += 1e-3
    assert torch.equal(
        wb.quantize_model(layer, "int3-g32").weight, wb.fake_quantize(layer.weight, "int3-g32")
    )


@pytest.mark.parametrize(("family", "scheme"), [("gpt2", "int3-g32"), ("llama", "nvfp4")])
def test_fake_quantized_language_model_has_no_error(family, scheme):
    model = fake_quantize_model(build_causal_lm(family), scheme)
    assert_close(compute_logits(wb.quantize_model(model, scheme)), compute_logits(model), 1e-5)
    assert wb.evaluate(model, scheme, SCORING_IDS)["kl"].item() < 1e-10
    assert wb.sensitivity(model, scheme, SCORING_IDS)["kl"].sum() < 1e-10


@pytest.mark.parametrize("normalize", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_spectral_norm_uses_evaluation_weight_and_keeps_its_state(normalize):
    layer = normalize(build_linear()).train()
    state, reference = copy.deepcopy(layer.state_dict()), copy.deepcopy(layer).eval()
    reference(INPUTS)
    assert torch.equal(wb.quantize_model(layer, "int8").weight, wb.fake_quantize(reference.weight, "int8"))
    assert all(torch.equal(state[name], tensor) for name, tensor in layer.state_dict().items())
    assert all(module.training for module in layer.modules())


def test_pruned_weight_and_bias_are_recomputed_after_an_update():
    layer = prune.l1_unstructured(prune.l1_unstructured(build_linear(), "weight", 0.5), "bias", 0.5)
    with torch.no_grad():
        layer.weight_orig.neg_()
    weight = wb.fake_quantize(layer.weight_orig * layer.weight_mask, "int8")
    assert_close(wb.quantize_model(layer, "int8")(INPUTS), INPUTS @ weight.T + layer.bias)
