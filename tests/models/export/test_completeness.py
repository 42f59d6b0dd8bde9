"""An export contains what its source contained, and nothing that its consumer would discard."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import workbench as wb
from tests.models.packed_models import (
    assert_close,
    build_byte_tokenizer,
    build_causal_lm,
    build_seeded,
    compute_logits,
)

FORMAT = "compressed-tensors"
AUXILIARY_FILES = {
    "preprocessor_config.json": '{"size": 224}',
    "processor_config.json": "{}",
    "chat_template.jinja": "{{ messages }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "1_Pooling/config.json": "{}",
    "LICENSE": "terms",
}


def save_checkpoint(directory, model=None, **options):
    (model or build_causal_lm(num_hidden_layers=1)).save_pretrained(directory, **options)
    build_byte_tokenizer().save_pretrained(directory)
    return directory


def save_auxiliary_files(directory):
    for name, content in AUXILIARY_FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content)


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_exports_keep_checkpoint_dtype(tmp_path, dtype):
    model = build_causal_lm(num_hidden_layers=1).to(dtype)
    model.model.norm.weight.data.fill_(1)  # representable in every dtype
    quantized = wb.quantize_model(save_checkpoint(tmp_path / "source", model), "q8_0")
    reloaded = wb.load_quantized_model(wb.export(quantized, tmp_path / "model.safetensors"))
    assert torch.equal(compute_logits(reloaded), compute_logits(quantized))
    for exported_model in (quantized, reloaded):
        directory = wb.export(exported_model, tmp_path / "export", FORMAT, tokenizer=tmp_path / "source")
        tensors = load_file(directory / "model.safetensors")
        assert {tensor.dtype for key, tensor in tensors.items() if key.endswith(".weight")} == {dtype}
        loaded = transformers.AutoModelForCausalLM.from_pretrained(directory)
        assert loaded.dtype is dtype
        assert_close(compute_logits(loaded), compute_logits(quantized), 0.03)
    embedding = gguf.GGUFReader(wb.export(quantized, tmp_path / "model.gguf")).get_tensor(0)
    assert embedding.tensor_type.name == str(dtype).removeprefix("torch.").replace("loat", "").upper()


def test_compressed_export_of_reloaded_local_model_requires_tokenizer(tmp_path):
    source = save_checkpoint(tmp_path / "source")
    path = wb.export(wb.quantize_model(source, "int8"), tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"lacks its checkpoint's tokenizer\.json"):
        wb.export(wb.load_quantized_model(path), tmp_path / "export", FORMAT)
    assert not (tmp_path / "export").exists()


def test_compressed_export_sets_dtype_of_nested_configs(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=transformers.LlamaConfig(vocab_size=320, **sizes),
    )
    source = save_checkpoint(
        tmp_path / "source", build_seeded(transformers.LlavaForConditionalGeneration, config).bfloat16()
    )
    quantized = wb.quantize_model(source, {"*": "int8", "*.patch_embedding": "dense"})
    loaded, report = transformers.LlavaForConditionalGeneration.from_pretrained(
        wb.export(quantized, tmp_path / "export", FORMAT), output_loading_info=True
    )
    assert not any(report.values())
    assert "float32" not in (tmp_path / "export/config.json").read_text()
    assert_close(compute_logits(loaded), compute_logits(quantized), 0.03)


@pytest.mark.parametrize("load", [lambda path: path, transformers.AutoModelForCausalLM.from_pretrained])
def test_compressed_export_copies_auxiliary_files_and_no_source_weights(tmp_path, load):
    source = save_checkpoint(tmp_path / "source", max_shard_size="50KB")
    save_auxiliary_files(source)
    directory = wb.export(wb.quantize_model(load(source), "int8"), tmp_path / "export", FORMAT)
    shards = {name for name in list_files(source) if ".safetensors" in name}
    assert len(shards) > 2
    assert list_files(directory) == list_files(source) - shards | {"model.safetensors"}
    assert {name: (directory / name).read_text() for name in AUXILIARY_FILES} == AUXILIARY_FILES


def test_tokenizer_argument_replaces_source_tokenizer(tmp_path):
    source = save_checkpoint(tmp_path / "source")
    save_auxiliary_files(source)
    directory = wb.export(
        wb.quantize_model(source, "int8"), tmp_path / "export", FORMAT, tokenizer=build_byte_tokenizer()
    )
    assert transformers.AutoTokenizer.from_pretrained(directory).chat_template is None
    assert (directory / "preprocessor_config.json").exists()


def test_compressed_export_rejects_deleted_checkpoint(tmp_path):
    quantized = wb.quantize_model(save_checkpoint(tmp_path / "source"), "int8")
    shutil.rmtree(tmp_path / "source")
    with pytest.raises(FileNotFoundError, match="no longer exists"):
        wb.export(quantized, tmp_path / "export", FORMAT)


def test_compressed_export_keeps_multi_token_prediction_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", [r"^mtp.*"])
    source, weight = save_checkpoint(tmp_path / "source"), torch.randn(8, 8).bfloat16()
    tensors = {key: tensor.clone() for key, tensor in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"mtp.fc.weight": weight}, source / "model.safetensors", {"format": "pt"})
    directory = wb.export(wb.quantize_model(source, "int8"), tmp_path / "export", FORMAT)
    assert torch.equal(load_file(directory / "model.safetensors")["mtp.fc.weight"], weight)
    assert "mtp.fc" in json.loads((directory / "config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_second_export_removes_stale_files(tmp_path, has_manifest):
    source, directory = save_checkpoint(tmp_path / "source"), tmp_path / "export"
    save_auxiliary_files(source)
    for _ in range(2):
        wb.export(wb.quantize_model(source, "int8"), directory, FORMAT)
    if not has_manifest:  # as written by 0.2.0, which copied only the tokenizer
        for path in [*directory.glob(".*"), *directory.glob("*processor*"), directory / "LICENSE"]:
            path.unlink()
        shutil.rmtree(directory / "1_Pooling")
    (directory / "notes.txt").write_text("mine")
    wb.export(wb.quantize_model(build_causal_lm(), "int4-g32"), directory, FORMAT)
    assert list_files(directory) == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    }


def add_adapter(model):
    model.model.layers[0].mlp.adapter = nn.Linear(64, 64)


def add_parameter(model):
    model.model.layers[0].gain = nn.Parameter(torch.ones(64))


def add_bias(model):
    model.model.layers[0].mlp.down_proj.bias = nn.Parameter(torch.ones(64))


def remove_layer(model):
    del model.model.layers[1]


def replace_activation(model):
    model.model.layers[0].mlp.act_fn = nn.Tanh()


def override_forward(model):
    model.__class__ = type("Scaled", (type(model),), {"forward": lambda self, tokens: None})


@pytest.mark.parametrize("format", [FORMAT, "gguf"])
@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (add_adapter, r"has no model\.layers\.0\.mlp\.adapter\.bias"),
        (add_parameter, r"has no model\.layers\.0\.gain"),
        (add_bias, r"has no .*down_proj\.bias"),
        (remove_layer, r"has model\.layers\.1\..* got None"),
        (replace_activation, r"act_fn, got a Tanh"),
        (override_forward, r"forward\(\) of Scaled"),
    ],
)
def test_export_rejects_modules_that_config_does_not_describe(tmp_path, format, modify, message):
    model = build_causal_lm()
    modify(model)
    with pytest.raises(ValueError, match=message):
        wb.export(wb.quantize_model(model, "q8_0"), tmp_path / "export", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", [FORMAT, "gguf"])
def test_export_accepts_peft_adapter_only_after_merging(tmp_path, format):
    model = peft.get_peft_model(
        build_causal_lm(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    )
    for unmerged in (model, model.get_base_model()):
        with pytest.raises(ValueError, match="merge_and_unload"):
            wb.export(wb.quantize_model(unmerged, "q8_0"), tmp_path / "export", format)
    merged = wb.quantize_model(model.merge_and_unload(), "q8_0")
    assert wb.export(merged, tmp_path / "export", format, tokenizer=build_byte_tokenizer()).exists()


def test_native_export_of_modified_model_needs_its_architecture(tmp_path):
    model = build_causal_lm()
    replace_activation(model)
    quantized = wb.quantize_model(model, "int8")
    path = wb.export(quantized, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="pass model="):
        wb.load_quantized_model(path)
    assert torch.equal(compute_logits(wb.load_quantized_model(path, model)), compute_logits(quantized))


def test_compressed_export_accepts_disabled_pooler(tmp_path):
    config = transformers.BertConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=8)
    quantized = wb.quantize_model(transformers.BertModel(config, add_pooling_layer=False), "int8")
    assert not any(
        "pooler" in key for key in load_file(wb.export(quantized, tmp_path, FORMAT) / "model.safetensors")
    )
