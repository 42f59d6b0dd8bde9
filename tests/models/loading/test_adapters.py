"""PEFT models: base layers are quantized and adapters are kept."""

import copy

import peft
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
from tests.models.tiny_models import RECOMMEND_OPTIONS, SCORING_IDS, compute_kl_per_position
from workbench.models.plans.plan import resolve_plan

pytestmark = pytest.mark.filterwarnings("error:.*stay dense")

SCHEME = "int4-g32"
LORA = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
CONFIGS = {
    "lora": ("llama", peft.LoraConfig(target_modules="all-linear", **LORA)),
    "dora": ("llama", peft.LoraConfig(target_modules=["q_proj"], use_dora=True, **LORA)),
    "conv1d": ("gpt2", peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, **LORA)),
    "head": ("llama", peft.LoraConfig(target_modules=["lm_head", "embed_tokens", "v_proj"], **LORA)),
    "saved": ("llama", peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"], **LORA)),
    "ia3": ("llama", peft.IA3Config(init_ia3_weights=False, task_type="CAUSAL_LM")),
}


def build_models(name):
    """Return a PEFT model, and a dense reference with the same adapters on fake-quantized base weights."""
    family, config = CONFIGS[name]
    base = build_causal_lm(family, tie_word_embeddings=False)
    reference = peft.get_peft_model(fake_quantize_model(base, SCHEME), copy.deepcopy(config)).eval()
    model = peft.get_peft_model(base, copy.deepcopy(config)).eval()
    reference.load_state_dict({k: x for k, x in model.named_parameters() if x.requires_grad}, strict=False)
    return model, reference


@pytest.mark.parametrize("name", CONFIGS)
def test_quantize_model_quantizes_base_layers_and_keeps_adapters(name):
    model, reference = build_models(name)
    quantized = wb.quantize_model(model, SCHEME)
    assert_close(compute_logits(quantized), compute_logits(reference))
    result = wb.evaluate(model, SCHEME, SCORING_IDS).iloc[0]
    assert result["bits_per_value"] == 4.5
    assert result["kl"] == pytest.approx(
        float(compute_kl_per_position(model, reference, SCORING_IDS).mean()), rel=1e-3
    )


def test_adapters_of_quantized_model_train_generate_and_save(tmp_path):
    model, reference = build_models("lora")
    quantized = wb.quantize_model(model, SCHEME)
    for variant in (quantized, reference):
        variant(TOKENS, labels=TOKENS).loss.backward()
    gradients = {name: x.grad for name, x in quantized.named_parameters() if x.requires_grad}
    assert len(gradients) == 28
    for name, gradient in gradients.items():
        assert_close(gradient, reference.get_parameter(name).grad, 1e-3)
    assert torch.equal(*(m.generate(TOKENS[:1], max_new_tokens=4) for m in (quantized, reference)))
    quantized.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(build_causal_lm(tie_word_embeddings=False), tmp_path)
    assert torch.equal(compute_logits(reloaded), compute_logits(model))


def test_peft_model_is_planned_and_edited_by_original_layer_names():
    model, _ = build_models("lora")
    plan = wb.recommend(model, 5, schemes=["int4", "int8"], **RECOMMEND_OPTIONS)
    assert len(plan.table) == 14
    assert plan.edit("*.v_proj", "int6").table["scheme"].eq("int6-row").sum() == 2
    assert wb.coverage(wb.quantize_model(model, {"*.v_proj": SCHEME}))["quantized"].sum() == 2
    options = {"tokens": 32, "window": 16}
    perplexities = [
        wb.evaluate(m, "dense", **options)["perplexity"].item() for m in (model, model.base_model.model)
    ]
    assert perplexities[0] == perplexities[1]


def test_prompt_tuning_is_quantized_but_not_evaluated():
    model = peft.get_peft_model(
        build_causal_lm(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    assert wb.coverage(wb.quantize_model(model, SCHEME))["quantized"].sum() == 14
    with pytest.raises(ValueError, match="virtual tokens"):
        wb.evaluate(model, SCHEME, SCORING_IDS)


def test_plan_for_base_model_applies_to_peft_model():
    model, reference = build_models("lora")
    assert_close(
        compute_logits(wb.quantize_model(model, resolve_plan(build_causal_lm(), SCHEME))),
        compute_logits(reference),
    )


def test_layer_under_parameter_adapter_stays_dense():
    config = peft.LoraConfig(target_modules=[], target_parameters=["up_proj.weight"], **LORA)
    model = peft.get_peft_model(build_causal_lm(), config).eval()
    with pytest.warns(UserWarning, match="target_parameters"):
        assert_close(compute_logits(wb.quantize_model(model, "int8")), compute_logits(model), 0.05)
