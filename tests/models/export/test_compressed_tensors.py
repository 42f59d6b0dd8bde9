"""compressed-tensors checkpoints, loaded and scored by transformers."""

import pytest
import torch
import transformers

import workbench as wb
from tests.models.packed_models import (
    TEXT,
    assert_close,
    build_byte_tokenizer,
    build_causal_lm,
    build_seeded,
    compute_logits,
)
from workbench.models.export import compressed_tensors
from workbench.models.export.targets import COMPRESSED_TENSORS
from workbench.models.loading.layers import find_layers
from workbench.models.planning.candidates import list_options

FORMAT = "compressed-tensors"


def export_and_reload(quantized, directory, model_class=transformers.AutoModelForCausalLM):
    compute_logits(quantized)  # exporting must not depend on what a forward pass prepacks
    model, loading_info = model_class.from_pretrained(
        wb.export(quantized, directory, FORMAT), output_loading_info=True
    )
    assert not any(loading_info.values()), loading_info
    return model


@pytest.mark.parametrize(
    "plan",
    [
        "int4-g32-asym",
        {"*": "int3-g32", "*.[qkv]_proj": "int5-row-asym", "*.o_proj": "q4_0", "*.down_proj": "dense"},
        {
            "*": "int8-tensor",
            "*.0.*.down_proj": "e4m3",
            "*.o_proj": "e4m3-24x32",
            "*.[qkv]_proj": "int4-g128",
        },
    ],
    ids=str,
)
def test_transformers_logits_match_quantized_model(tmp_path, plan):
    quantized = wb.quantize_model(build_causal_lm(), plan)
    loaded = export_and_reload(quantized, tmp_path / "model")
    for _ in range(2):  # transformers decompresses during the first pass
        assert_close(compute_logits(loaded), compute_logits(quantized))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_microscaled_weights_round_trip(tmp_path, dtype):
    plan = {"*": "mxfp4", "*.0.*.o_proj": "mxfp6", "*.1.*.o_proj": "mxfp8", "*.mlp.*": "nvfp4"}
    quantized = wb.quantize_model(build_causal_lm().to(dtype), plan)
    loaded = export_and_reload(quantized, tmp_path / "model")
    assert_close(compute_logits(loaded), compute_logits(quantized), 0.03)
    for name in wb.coverage(quantized).query("quantized")["layer"]:
        expected = quantized.get_submodule(name).quantized_weight.dequantize()
        assert_close(loaded.get_submodule(name).weight.float(), expected, 2**-7 * ("mlp" in name))


def test_quantized_head_is_exported_unless_tied(tmp_path):
    quantized = wb.quantize_model(build_causal_lm(tie_word_embeddings=False), "int4-g32-asym", head="int8")
    assert_close(compute_logits(export_and_reload(quantized, tmp_path / "model")), compute_logits(quantized))
    with pytest.raises(ValueError, match="tied head must stay dense"):
        wb.export(
            wb.quantize_model(build_causal_lm(), "int4-g32-asym", head="int8"), tmp_path / "tied", FORMAT
        )


@pytest.mark.parametrize("name", ["int8", "e4m3"])
def test_loaded_model_quantizes_activations(tmp_path, name):
    model = build_causal_lm(num_hidden_layers=1)
    plan = {"*.[qkv]_proj": name, "*.down_proj": name}
    quantized = wb.quantize_model(model, plan, activations=f"{name}-f32")
    loaded, weights_only = export_and_reload(quantized, tmp_path / "model"), wb.quantize_model(model, plan)
    errors = [
        (compute_logits(other) - compute_logits(quantized)).square().mean()
        for other in (loaded, weights_only)
    ]
    assert errors[0] < errors[1] / 5


def test_bert_round_trips(tmp_path):
    config = transformers.BertConfig(
        vocab_size=320, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    quantized = wb.quantize_model(build_seeded(transformers.BertForMaskedLM, config), "int4-g32-asym")
    loaded = export_and_reload(quantized, tmp_path / "model", transformers.AutoModelForMaskedLM)
    assert_close(compute_logits(loaded), compute_logits(quantized))


def test_export_keeps_unused_generation_settings(tmp_path):
    model = build_causal_lm(num_hidden_layers=1)
    model.generation_config.temperature = 0.6
    assert (
        export_and_reload(wb.quantize_model(model, "int8"), tmp_path / "model").generation_config.temperature
        == 0.6
    )


def test_export_copies_tokenizer_of_local_checkpoint(tmp_path):
    build_causal_lm().save_pretrained(tmp_path / "original")
    build_byte_tokenizer().save_pretrained(tmp_path / "original")
    quantized = wb.quantize_model(tmp_path / "original", "int4-g32-asym")
    tokenizer = transformers.AutoTokenizer.from_pretrained(wb.export(quantized, tmp_path / "packed", FORMAT))
    assert tokenizer.encode(TEXT) == build_byte_tokenizer().encode(TEXT)
    with pytest.raises(ValueError, match="is also the input"):
        wb.export(quantized, tmp_path / "original", FORMAT)


@pytest.mark.parametrize(
    ("family", "plan", "message"),
    [
        ("llama", "nf4", r"q_proj and 13 more: it supports integers .* but not nf4"),
        ("llama", "int4-g64-asym", "down_proj and 1 more: .* 64 does not divide 96"),
        ("llama", "int4-g32-asym + hadamard", "rotation"),
        ("llama", "int4-g32-asym, mxfp8 activations", "not mxfp8"),
        ("gpt2", "int4-g32-asym", "not Conv1D"),
        ("rwkv", "int8", "cannot load a Rwkv"),
        pytest.param(
            "mamba", "int8", "cannot load a Mamba", marks=pytest.mark.filterwarnings("ignore:.*stay dense")
        ),
    ],
)
def test_unsupported_plan_is_rejected_before_writing(tmp_path, family, plan, message):
    with pytest.raises(ValueError, match=message):
        wb.export(wb.quantize_model(build_causal_lm(family), plan), tmp_path / "model", FORMAT)
    assert not list(tmp_path.iterdir())


def test_planner_lists_only_supported_candidates():
    (layer,) = find_layers(torch.nn.Linear(576, 64))
    candidates = list_options(layer, COMPRESSED_TENSORS, None, None, None)
    assert {candidate.scheme.group for candidate in candidates} == {32, 64, -1}
    assert not list_options(layer, COMPRESSED_TENSORS, None, ["awq"], None)


def test_previous_export_is_replaced_only_on_success(tmp_path, monkeypatch):
    first, second = (wb.quantize_model(build_causal_lm(), name) for name in ("int4-g32-asym", "int8"))
    wb.export(first, tmp_path, FORMAT)
    (tmp_path / "notes.txt").write_text("mine")
    previous_files = {file.name: file.read_bytes() for file in tmp_path.iterdir()}

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(compressed_tensors, "save_file", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            wb.export(second, tmp_path, FORMAT)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == previous_files
    assert_close(compute_logits(export_and_reload(second, tmp_path)), compute_logits(second))
    assert (tmp_path / "notes.txt").read_text() == "mine"
