"""Evaluation, sensitivity and planning on models from the hub."""

import numpy as np
import pytest
import torch

import workbench as wb
from workbench.models.loading.pretrained import load_model, load_tokenizer

pytestmark = pytest.mark.hub

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_sensitivity_ranking_matches_measured_kl():
    model = load_model("distilbert/distilgpt2")
    table = wb.sensitivity(model, "int4-g64-asym", tokens=512)
    single_layer_plans = [{name: "int4-g64-asym"} for name in table["layer"]]
    measured = wb.evaluate(model, single_layer_plans, tokens=512)["kl"]
    assert table["kl"].rank().corr(measured.rank()) > 0.9
    assert np.median(table["kl"] / measured) == pytest.approx(1, abs=0.2)


def test_recommend_has_under_quarter_of_nvfp4_kl():
    plan = wb.recommend(SMOLLM2, bits=4.5, compare=["nvfp4"])
    assert plan.bits_per_value <= 4.5
    assert plan.kl < plan.comparison["kl"][1] / 4


def test_capture_finds_massive_activation():
    ax = wb.plot.outliers(wb.capture(SMOLLM2, tokens=128, layers="*.down_proj"))
    assert "layers.11.mlp.down_proj" in ax.get_title("left")


def test_recommend_plans_bert_from_padded_batch():
    name = "google-bert/bert-base-uncased"
    gpt2_tokenizer = load_tokenizer("distilbert/distilgpt2")
    torch.manual_seed(0)
    ids = load_model("distilbert/distilgpt2").generate(
        torch.randint(9000, (32, 1)), do_sample=True, max_length=48
    )
    inputs = load_tokenizer(name)(
        gpt2_tokenizer.batch_decode(ids, skip_special_tokens=True), padding=True, return_tensors="pt"
    )
    plan = wb.recommend(name, bits=4.5, inputs=inputs, compare=["nvfp4"])
    assert plan.kl < plan.comparison["kl"][1] / 2
