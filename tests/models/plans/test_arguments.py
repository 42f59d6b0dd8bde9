"""Every argument takes effect or raises, and caches are invalidated when their inputs change."""

import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models.packed_models import build_causal_lm, compute_logits
from tests.models.tiny_models import (
    CALIBRATION_IDS,
    IMAGES,
    RECOMMEND_OPTIONS,
    SCORING_IDS,
    build_resnet,
    compute_kl_per_position,
    get_nonuniform_llama,
)
from workbench.models.data import sampling
from workbench.models.loading.reference_model import ReferenceModel
from workbench.models.plans.plan import resolve_plan


def test_dense_with_activations_quantizes_only_inputs():
    reference = copy.deepcopy(get_nonuniform_llama())
    for module in reference.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, args: wb.fake_quantize(args[0], "int2"))
    table = wb.evaluate(get_nonuniform_llama(), ["dense"], SCORING_IDS, activations=[None, "int2"])
    assert table[["scheme", "activations"]].to_numpy().tolist() == [["dense", ""], ["dense", "int2-row"]]
    assert table["kl"].tolist() == pytest.approx(
        [0, float(compute_kl_per_position(get_nonuniform_llama(), reference, SCORING_IDS).mean())], rel=1e-3
    )


def test_dense_with_activations_matches_packed_convolutions():
    model = build_resnet()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.data = wb.fake_quantize(layer.weight.data.flatten(1), "int8").view_as(layer.weight)
    dense, packed = wb.evaluate(model, ["dense", "int8"], IMAGES, activations="int4")["kl"]
    assert dense == pytest.approx(packed, rel=0.02)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wb.evaluate(m, "dense", SCORING_IDS, methods="gptq"), "method 'gptq' has no effect"),
        (lambda m: wb.evaluate(m, "int4 + hqq", SCORING_IDS, methods="gptq"), "method 'gptq' has no effect"),
        (
            lambda m: wb.evaluate(m, "w8a8", SCORING_IDS, activations="int4"),
            "activations='int4' has no effect",
        ),
        (lambda m: wb.evaluate(m, "dense, int2 activations", SCORING_IDS), "dense layer takes no"),
        (
            lambda m: wb.evaluate(m, "int4", SCORING_IDS, calibration=CALIBRATION_IDS),
            "calibration= has no effect",
        ),
        (
            lambda m: wb.sensitivity(m, "int4", SCORING_IDS, calibration=CALIBRATION_IDS),
            "calibration= has no effect",
        ),
        (lambda m: wb.quantize_model(m, "int4", calibration=CALIBRATION_IDS), "calibration= has no effect"),
        (lambda m: wb.quantize_model(m, "int4 + hqq", method="awq"), "method 'awq' has no effect"),
        (lambda m: wb.quantize_model(m, {"*": "int4", "*.v_proj": "dense + gptq"}), "dense layer takes no"),
        (lambda m: wb.recommend(m, schemes=["w8a8"], activations="int4"), "activations='int4' has no effect"),
        (lambda m: resolve_plan(m, "dense").edit("*.v_proj", activations="int8"), "has no effect"),
        (lambda m: wb.evaluate(m, "int4", SCORING_IDS, revision="main"), "requires a hub name"),
        (lambda _: wb.evaluate(build_resnet(), "int4", IMAGES, window=4), "window=4 applies to text"),
    ],
)
def test_argument_without_effect_is_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(get_nonuniform_llama())


def scale_attention(model):
    model.model.layers[0].self_attn.scaling = 9.0


def edit_config(model):
    model.config.sliding_window = 10


def scale_rotary_frequencies(model):
    model.model.rotary_emb.inv_freq *= 3


def add_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, inputs, output: -output)


@pytest.mark.parametrize("edit_model", [scale_attention, edit_config, scale_rotary_frequencies, add_hook])
def test_sample_cache_misses_after_edit_that_keeps_weights(monkeypatch, tmp_path, edit_model):
    def sample_tokens():
        return sampling.sample_tokens(ReferenceModel(model), "scoring", (4, 32), 0, False)

    model = build_causal_lm("mistral")
    fingerprint, before = ReferenceModel(model).fingerprint, sample_tokens()
    edit_model(model)
    after = sample_tokens()
    monkeypatch.setattr(sampling, "get_text_cache_directory", lambda: tmp_path)
    assert torch.equal(after, sample_tokens())
    assert not torch.equal(after, before)
    assert ReferenceModel(model).fingerprint != fingerprint


def test_fingerprint_ignores_calls_and_checkpoint_location(tmp_path):
    model = build_causal_lm()
    model.save_pretrained(tmp_path / "first")
    model.save_pretrained(tmp_path / "second")
    assert ReferenceModel(tmp_path / "first").fingerprint == ReferenceModel(tmp_path / "second").fingerprint
    fingerprint = ReferenceModel(model).fingerprint
    model(SCORING_IDS, output_hidden_states=True)
    model.generate(SCORING_IDS[:1], max_new_tokens=2)
    assert ReferenceModel(model.train()).fingerprint == fingerprint


def test_stochastic_plan_records_its_seed(tmp_path):
    plan = wb.recommend(
        get_nonuniform_llama(), 5, schemes=["int4-stochastic"], methods="rtn", seed=7, **RECOMMEND_OPTIONS
    )
    assert set(plan.table["scheme"]) == {"int4-row-stochastic-seed7"}
    assert (
        wb.evaluate(get_nonuniform_llama(), plan.save(tmp_path / "plan.csv"), SCORING_IDS)["kl"].item()
        == plan.kl
    )
    first, second = (wb.quantize_model(get_nonuniform_llama(), "int4-stochastic") for _ in range(2))
    assert not torch.equal(compute_logits(first), compute_logits(second))
    assert torch.equal(
        compute_logits(wb.quantize_model(get_nonuniform_llama(), wb.coverage(first)["scheme"][1])),
        compute_logits(first),
    )


def test_evaluate_seeds_stochastic_activations_and_restores_generator():
    def measure_kl(seed):
        return wb.evaluate(
            get_nonuniform_llama(), "int8", SCORING_IDS, activations="int4-stochastic", seed=seed
        )["kl"].item()

    get_nonuniform_llama()
    generator_state, expected = torch.get_rng_state(), measure_kl(0)
    assert torch.equal(torch.get_rng_state(), generator_state)
    torch.rand(1)
    assert measure_kl(0) == expected != measure_kl(1)
