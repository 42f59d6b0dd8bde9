"""A real model from its hub name, through `recommend` and `export`, to llama.cpp."""

import pytest

import workbench as wb
from tests.interop.test_onnx_defaults import SENTENCES
from tests.models.export import llama_cpp
from tests.models.packed_models import TEXT
from workbench.models.loading.pretrained import load_model, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.hub
@llama_cpp.needs_llama_cpp
def test_recommended_plan_runs_in_llama_cpp(tmp_path):
    model, tokenizer = load_model(MODEL), load_tokenizer(MODEL)
    options = {"schemes": ["iq4_nl", "q5_0"], "compare": [], "progress": False}
    plan = wb.recommend(model, bits=5, target="gguf", text=TEXT, calibration=" ".join(SENTENCES), **options)
    assert plan.bits_per_value <= 5
    assert len(set(plan.choices.values())) == 2
    quantized = wb.quantize_model(model, plan, head="q8_0")
    path = wb.export(quantized, tmp_path / "model.gguf")

    assert llama_cpp.tokenize_text(path, TEXT) == tokenizer.encode(TEXT)
    assert model.generation_config.eos_token_id in llama_cpp.read_stop_token_ids(path)
    scores = llama_cpp.compute_log_probabilities(path, TEXT * 3, window=48, windows=2)
    kl = llama_cpp.compute_kl(model, *scores)
    assert kl < 0.15
    assert llama_cpp.compute_kl(quantized, *scores) < kl / 5  # nonzero due to llama.cpp's 8-bit activations
