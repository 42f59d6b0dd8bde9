"""Mixtures of experts, against transformers' implementation with fake-quantized expert weights."""

import pytest
import torch

import workbench as wb
from tests.models.packed_models import (
    TOKENS,
    assert_close,
    build_causal_lm,
    compute_logits,
    fake_quantize_model,
)
from tests.models.tiny_models import CALIBRATION_IDS, RECOMMEND_OPTIONS, SCORING_IDS, compute_kl_per_position
from workbench.models.calibration import observers

SCHEME = "int4-g32-asym"
pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense")  # the routers


def build_moe_model(family="mixtral", **overrides):
    return build_causal_lm(family, **{"num_local_experts": 4, "num_experts_per_tok": 2} | overrides)


def fake_quantize_with_experts(model):
    reference = fake_quantize_model(model, SCHEME)
    for layer in reference.model.layers:
        experts = layer.mlp.experts
        for stack in (experts.gate_up_proj, experts.down_proj):
            for matrix in stack.data.mT if experts.is_transposed else stack.data:
                matrix.copy_(wb.fake_quantize(matrix, SCHEME))
    return reference


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # the second is transposed, and has biases
def test_experts_are_quantized_and_round_trip_through_export(family, tmp_path):
    with torch.inference_mode():
        model = build_moe_model(family)
    quantized, reference = (
        wb.quantize_model(model, SCHEME),
        fake_quantize_with_experts(build_moe_model(family)),
    )
    assert wb.coverage(quantized).query("quantized")["layer"].str.contains("experts").sum() == 2 * 4 * 2
    loaded = wb.load_quantized_model(wb.export(quantized, tmp_path / "model.safetensors"))
    for tokens in (TOKENS, TOKENS[:1, :1]):
        assert_close(compute_logits(quantized, tokens), compute_logits(reference, tokens))
        assert torch.equal(compute_logits(loaded, tokens), compute_logits(quantized, tokens))
    assert torch.equal(compute_logits(model), compute_logits(build_moe_model(family)))
    expected = float(compute_kl_per_position(model, reference, SCORING_IDS).mean())
    assert wb.evaluate(model, SCHEME, SCORING_IDS)["kl"].item() == pytest.approx(expected, rel=1e-3)


def test_recommended_plan_includes_experts():
    model = build_moe_model()
    plan = wb.recommend(model, 4.5, **RECOMMEND_OPTIONS, schemes=["int3", "int4", "int5"])
    assert 4.4 < plan.bits_per_value <= 4.5
    assert (plan.sensitivity["kind"] == "mlp.experts.down_proj").sum() == 2 * 4
    kl_per_position = compute_kl_per_position(model, wb.quantize_model(model, plan), SCORING_IDS)
    assert float(kl_per_position.mean()) == pytest.approx(plan.kl, rel=1e-3)
    with pytest.raises(ValueError, match="mixture of experts"):
        wb.recommend(model, target="compressed-tensors")


def test_unrouted_experts_are_calibrated_in_call_order(monkeypatch):
    model = build_moe_model(num_local_experts=16, num_experts_per_tok=1)
    last_calls, observe_inputs = [], observers.observe_inputs

    def record_and_observe(reference_model, batch, layers, visit):
        observe_inputs(
            reference_model, batch, layers, lambda *call: last_calls.append(call[2]) or visit(*call)
        )

    monkeypatch.setattr(observers, "observe_inputs", record_and_observe)
    token_ids = CALIBRATION_IDS[:3, :2]
    assert (
        compute_logits(wb.quantize_model(model, f"{SCHEME} + awq+gptq", calibration=token_ids))
        .isfinite()
        .all()
    )
    assert last_calls == [True] * 2 * (4 + 16 * 2)
    inputs = wb.capture(model, token_ids, layers="*.0.mlp.experts.*.down_proj")
    assert all(len(rows) for rows in inputs.values())
    assert sum(len(rows) for rows in inputs.values()) == token_ids.numel()
