"""Loading models and tokenizers, finding their layers, and measuring throughput."""

import json
import sys

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import workbench as wb
from tests.mock_hub import serve_mock_hub
from tests.models.packed_models import (
    TEXT,
    assert_close,
    build_byte_tokenizer,
    build_causal_lm,
    compute_logits,
)
from workbench.models.evaluation.throughput import measure_throughput
from workbench.models.loading.layers import find_layers, select_body_layers
from workbench.models.loading.pretrained import build_uninitialized_model, load_model, load_tokenizer


@pytest.fixture
def checkpoint_directory(tmp_path):
    build_causal_lm().bfloat16().save_pretrained(tmp_path)
    return tmp_path


def edit_config(checkpoint_directory, **overrides):
    path = checkpoint_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def test_directory_loads_as_float32_with_its_tokenizer(checkpoint_directory):
    model = load_model(checkpoint_directory)
    assert model.dtype is torch.float32
    assert_close(compute_logits(model), compute_logits(build_causal_lm()), 0.02)
    with pytest.raises(ValueError, match="pass tokenizer="):
        load_tokenizer(model)
    build_byte_tokenizer().save_pretrained(checkpoint_directory)
    for tokenizer in (load_tokenizer(model), load_tokenizer(build_causal_lm(), str(checkpoint_directory))):
        assert tokenizer.encode(TEXT) == build_byte_tokenizer().encode(TEXT)


def test_loaded_model_records_checkpoint_dtype_and_directory(checkpoint_directory, monkeypatch):
    build_byte_tokenizer().save_pretrained(checkpoint_directory)
    monkeypatch.chdir(checkpoint_directory.parent)
    model = load_model(checkpoint_directory.name)
    monkeypatch.chdir(checkpoint_directory)
    assert (model.checkpoint_dtype, model.checkpoint_directory) == (
        torch.bfloat16,
        checkpoint_directory.resolve(),
    )
    assert load_tokenizer(model).encode(TEXT) == build_byte_tokenizer().encode(TEXT)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_loaded_model_is_unaffected_by_later_writes_to_checkpoint(tmp_path, name):
    build_causal_lm().save_pretrained(tmp_path)
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(build_causal_lm().state_dict(), tmp_path / name)
    model = load_model(tmp_path)
    with (tmp_path / name).open("r+b") as file:
        file.write(bytes((tmp_path / name).stat().st_size))
    assert torch.equal(compute_logits(model), compute_logits(build_causal_lm()))


def commit_model(server, directory, marker):
    """Commit a model whose weights, generation config and tokenizer all contain `marker`."""
    model, tokenizer = build_causal_lm(), build_byte_tokenizer()
    model.model.norm.weight.data[0] = model.generation_config.max_length = tokenizer.model_max_length = marker
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return server.commit({path.name: path.read_bytes() for path in directory.iterdir()})


def test_hub_model_tokenizer_tables_and_plan_share_one_revision(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path / "cache", monkeypatch) as server:
        first = commit_model(server, tmp_path / "first", 11)
        model = load_model("owner/model")
        data = {"text": TEXT, "calibration": TEXT[::-1], "compare": []}
        plan = wb.recommend("owner/model", 5, schemes=["int4"], methods="rtn", **data)
        second = commit_model(server, tmp_path / "second", 22)
        assert (model.generation_config.max_length, load_tokenizer(model).model_max_length) == (11, 11)
        assert {plan.revision, *plan.comparison["revision"]} == {first}
        plan_path = plan.save(tmp_path / "plan.csv")
        assert wb.quantize_model("owner/model", plan_path).model.norm.weight[0] == 11
        assert wb.quantize_model("owner/model", plan_path, revision="main").model.norm.weight[0] == 22
        for name, revision, expected in (("", None, second), ("", first, first), (f"@{first}", None, first)):
            table = wb.evaluate(f"owner/model{name}", "int8", TEXT, revision=revision)
            assert table["revision"].item() == expected
            assert f"'owner/model@{expected}'" in table.attrs["call"]


class FileCreatingPickle:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_pickled_hub_weights_load_unless_they_contain_code(checkpoint_directory, monkeypatch):
    (checkpoint_directory / "model.safetensors").unlink()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: checkpoint_directory)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "can_generate", classmethod(lambda _: False))
    torch.save(build_causal_lm().state_dict(), checkpoint_directory / "pytorch_model.bin")
    assert torch.equal(compute_logits(load_model("someone/old")), compute_logits(build_causal_lm()))
    torch.save(
        {"model.norm.weight": FileCreatingPickle(checkpoint_directory / "ran")},
        checkpoint_directory / "pytorch_model.bin",
    )
    with pytest.raises(ValueError, match="never run"):
        load_model("someone/old")
    assert not (checkpoint_directory / "ran").exists()


def test_hub_kernels_in_config_are_disabled():
    text = {"hidden_size": 32, "num_hidden_layers": 1, "vocab_size": 64, "intermediate_size": 32}
    vision = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 32}
    config_dict = transformers.Gemma3Config(text_config=text, vision_config=vision).to_dict()
    config_dict["architectures"] = ["Gemma3Model"]
    config_dict["attn_implementation"] = {"text_config": "flash_attention_2"}
    assert build_uninitialized_model(config_dict).config.text_config._attn_implementation == "sdpa"


def test_load_model_never_runs_checkpoint_code(checkpoint_directory):
    (checkpoint_directory / "own.py").write_text(f"open({str(checkpoint_directory / 'ran')!r}, 'w')")
    edit_config(
        checkpoint_directory, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    )
    assert type(load_model(checkpoint_directory)).__name__ == "LlamaForCausalLM"
    edit_config(checkpoint_directory, model_type="own")
    with pytest.raises(ValueError, match="never run"):
        load_model(checkpoint_directory)
    assert not (checkpoint_directory / "ran").exists()


def test_load_model_rejects_missing_tensor(checkpoint_directory):
    tensors = {
        key: tensor.clone() for key, tensor in load_file(checkpoint_directory / "model.safetensors").items()
    }
    del tensors["model.norm.weight"]
    save_file(tensors, checkpoint_directory / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"such as model\.norm\.weight"):
        load_model(checkpoint_directory)


def test_load_model_reports_invalid_path_config_or_missing_package(checkpoint_directory, monkeypatch):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_model(checkpoint_directory / "absent")
    with pytest.raises(FileNotFoundError, match="not a directory with a config"):
        load_model(checkpoint_directory / "model.safetensors")
    edit_config(checkpoint_directory, intermediate_size=32)
    with pytest.raises(ValueError, match=r"down_proj.weight has the shape \(64, 96\), and not \(64, 32\)"):
        load_model(checkpoint_directory)
    edit_config(checkpoint_directory, intermediate_size="wide")
    with pytest.raises(ValueError, match=r"config\.json of .* is not valid.*intermediate_size"):
        load_model(checkpoint_directory)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"\[models\]"):
        load_model(checkpoint_directory)


def test_find_layers_reports_shape_block_kind_and_ties():
    layers = {layer.name: layer for layer in find_layers(build_causal_lm("gpt2"))}
    up_projection, x = layers["transformer.h.1.mlp.c_fc"], torch.randn(2, 3, 64)
    assert (up_projection.shape, up_projection.block, up_projection.kind) == (
        (256, 64),
        "transformer.h.1",
        "mlp.c_fc",
    )
    assert_close(
        up_projection.unfold_input(x) @ up_projection.weight.T + up_projection.module.bias,
        up_projection.module(x).flatten(0, 1),
    )
    assert layers["lm_head"].tied_to == ("transformer.wte",)
    assert layers["lm_head"] not in select_body_layers(list(layers.values()))
    assert len(select_body_layers(find_layers(nn.ModuleDict({"classifier": nn.Linear(4, 2)})))) == 1


def test_measure_throughput_respects_short_context():
    model, lengths = build_causal_lm("gpt2", n_positions=20), []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert min(measure_throughput(model, prefill_count=1)) > 0
    assert lengths == [9, 9] + [1] * 11


def test_measure_throughput_reruns_sequence_without_kv_cache():
    config = transformers.OpenAIGPTConfig(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=20)
    model, lengths = transformers.OpenAIGPTLMHeadModel(config).eval(), []
    model.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    assert min(measure_throughput(model, prefill_count=1)) > 0
    assert lengths == [9, *range(9, 21)]
