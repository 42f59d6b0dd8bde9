"""Pretrained models, quantized, exported and evaluated in each program that loads them."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import workbench as wb
from tests.models.export import llama_cpp
from tests.models.packed_models import TEXT, assert_close, compute_logits, fake_quantize_model
from workbench.models.loading.pretrained import load_model, load_tokenizer

pytestmark = pytest.mark.hub
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tokenize_sample_text(name):
    return load_tokenizer(name)(TEXT, return_tensors="pt").input_ids


@pytest.mark.parametrize(
    "name", [SMOLLM, "distilbert/distilgpt2", "google-bert/bert-base-uncased", "microsoft/resnet-50"]
)
def test_native_export_and_fake_quantized_reference_match_quantized_model(tmp_path, name):
    inputs = torch.randn(2, 3, 96, 96) if "resnet" in name else tokenize_sample_text(name)
    quantized = wb.quantize_model(name, "int4-g64-asym", head="int8")
    expected = compute_logits(quantized, inputs)
    assert_close(
        expected, compute_logits(fake_quantize_model(load_model(name), "int4-g64-asym", "int8"), inputs)
    )
    loaded = wb.load_quantized_model(wb.export(quantized, tmp_path / "model.safetensors"))
    assert torch.equal(compute_logits(loaded, inputs), expected)


def test_transformers_loads_compressed_tensors(tmp_path):
    quantized = wb.quantize_model(SMOLLM, {"*": "int4-g64-asym", "*.down_proj": "int6-g64"})
    directory = wb.export(quantized, tmp_path / "model", "compressed-tensors")
    assert transformers.AutoConfig.from_pretrained(directory).dtype is torch.bfloat16
    loaded = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokens = tokenize_sample_text(directory)
    assert_close(compute_logits(loaded, tokens), compute_logits(quantized, tokens))


@pytest.mark.parametrize(
    ("name", "file_names"),
    [
        (
            "sentence-transformers/all-MiniLM-L6-v2",
            ["modules.json", "1_Pooling/config.json", "tokenizer.json"],
        ),
        ("google/vit-base-patch16-224", ["preprocessor_config.json"]),
    ],
)
def test_compressed_export_downloads_auxiliary_files(tmp_path, name, file_names):
    quantized = wb.quantize_model(name, {"*": "int8", "*.projection": "dense"} if "vit" in name else "int8")
    wb.export(quantized, tmp_path, "compressed-tensors")
    for file_name in file_names:
        assert (tmp_path / file_name).read_bytes() == Path(hf_hub_download(name, file_name)).read_bytes()


@llama_cpp.needs_llama_cpp
def test_llama_cpp_loads_gguf(tmp_path):
    quantized = wb.quantize_model(
        SMOLLM, {"*": "q4_0", "*.down_proj": "q4_k", "*.v_proj": "q8_0"}, head="q8_0"
    )
    path = wb.export(quantized, tmp_path / "model.gguf")
    assert llama_cpp.tokenize_text(path, TEXT) == tokenize_sample_text(SMOLLM)[0].tolist()
    scores = llama_cpp.compute_log_probabilities(path, TEXT * 3, window=48, windows=2)
    assert llama_cpp.compute_kl(quantized, *scores) < llama_cpp.compute_kl(load_model(SMOLLM), *scores) / 10
