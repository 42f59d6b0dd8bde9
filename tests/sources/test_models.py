import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import workbench as wb
from workbench.sources import load

GPT = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 50}
BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 2, "num_layers": 1, "vocab_size": 50}
WHISPER = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}

# class name -> config, the number of weights expected
ARCHITECTURES = {
    "GPT2LMHeadModel": (GPT, 4),
    "OpenAIGPTLMHeadModel": (GPT, 4),
    "ImageGPTForCausalImageModeling": (GPT, 4),
    "GPTBigCodeForCausalLM": (GPT, 4),  # GPT-2's names on ordinary linear layers
    "LlamaForCausalLM": (BERT | {"vocab_size": 50}, 7),
    "BertForMaskedLM": (BERT | {"vocab_size": 50}, 6),
    "T5ForConditionalGeneration": (T5, 16),
    "ViTForImageClassification": (BERT, 7),
    "WhisperForConditionalGeneration": (WHISPER, 18),
    "ResNetForImageClassification": (RESNET, 5),
}


def build_tiny_model(architecture):
    model_class = getattr(transformers, architecture)
    return model_class(model_class.config_class(**ARCHITECTURES[architecture][0]))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_module_directory_and_file_load_same_out_by_in_weights(architecture, tmp_path):
    model = build_tiny_model(architecture)
    from_module = load(model)
    assert from_module.name == architecture
    assert len(from_module) == ARCHITECTURES[architecture][1]
    assert from_module.keys() | from_module.left_out.keys() == model.state_dict().keys()
    for name, weight in from_module.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        assert weight.shape == from_module.shapes[name]
        assert torch.equal(weight, layer.weight.T if isinstance(layer, Conv1D) else layer.weight.flatten(1))

    assert load(model.state_dict()).left_out == from_module.left_out
    copies = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    for state in (model.state_dict(), dict(model.named_parameters()), copies):
        weights = {name: torch.as_tensor(weight) for name, weight in load(state).items()}
        torch.testing.assert_close(weights, dict(from_module), rtol=0, atol=0)

    model.save_pretrained(tmp_path, save_original_format=False)
    torch.testing.assert_close(dict(load(tmp_path)), dict(from_module), rtol=0, atol=0)
    (tmp_path / "config.json").unlink()
    torch.testing.assert_close(dict(load(tmp_path / "model.safetensors")), dict(from_module), rtol=0, atol=0)


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(4, 6),
        nn.LSTM(4, 6),
        nn.MultiheadAttention(8, 2),
        nn.Sequential(Conv1D(6, 4), nn.LayerNorm((2, 6)), nn.ConvTranspose1d(2, 3, 5), nn.Conv1d(3, 2, 5)),
    ],
)
def test_state_dict_loads_like_its_module(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "model.pt")
    for source in (model.state_dict(), tmp_path / "model.pt"):
        torch.testing.assert_close(dict(load(source)), dict(load(model)), rtol=0, atol=0)


def test_state_dict_roles_follow_ties_and_biases():
    layers = {"w": nn.Embedding(9, 4), "embed_state": nn.Linear(3, 4), "lm_head": nn.Linear(4, 9, bias=False)}
    model = nn.ModuleDict(layers | {"embeddings": nn.ModuleList([nn.Embedding(5, 4)])})
    model.lm_head.weight = model.w.weight
    assert list(load(dict(model.state_dict()))) == list(load(model)) == ["embed_state.weight"]


def test_quantized_state_dict_excludes_scales():
    model = nn.Sequential(wb.quantize_model(nn.Sequential(nn.Linear(64, 8)), "int4-g32"), nn.Linear(8, 4))
    assert list(load(dict(model.state_dict()))) == list(load(model)) == ["1.weight"]


def test_filtered_state_dict_keeps_conv1d_orientation():
    model = build_tiny_model("GPT2LMHeadModel")
    weights = dict(load(model))
    filtered_state = {name: model.state_dict()[name] for name in weights}
    torch.testing.assert_close(dict(load(filtered_state)), weights, rtol=0, atol=0)


def test_dict_of_loaded_weights_or_activations_is_not_transposed():
    weights = dict(load(build_tiny_model("GPT2LMHeadModel")))
    activations = {name: torch.ones(8, weight.shape[1]) for name, weight in weights.items()}
    for values in (weights, activations | {"lm_head.weight": torch.ones(2, 4, 32)}):
        tensors = load(values)
        assert all(tensors[name] is value for name, value in values.items())


def test_conv1d_weights_are_views():
    layer = Conv1D(32, 32)
    weight = load(nn.Sequential(layer))["0.weight"]
    assert (weight.data_ptr(), weight.stride()) == (layer.weight.data_ptr(), (1, 32))
    assert not weight.requires_grad


def test_left_out_reports_reason_per_tensor():
    left_out = load(build_tiny_model("GPT2LMHeadModel")).left_out
    assert left_out["transformer.wte.weight"] == "embedding"
    assert left_out["transformer.ln_f.weight"] == "norm"
    assert left_out["transformer.h.0.mlp.c_fc.bias"] == "bias"
    assert left_out["lm_head.weight"] == "tied to transformer.wte.weight"


def test_everything_loads_all_tensors_except_tied_duplicates():
    tensors = load(build_tiny_model("GPT2LMHeadModel"), everything=True)
    assert list(tensors.left_out) == ["lm_head.weight"]
    assert tensors.shapes["transformer.wte.weight"] == (50, 32)
    assert tensors.shapes["transformer.h.0.attn.c_attn.weight"] == (96, 32)


def test_masks_and_heads_are_left_out_and_experts_stay_stacked(tmp_path):
    stored = {
        "h.0.attn.bias": torch.ones(1, 1, 8, 8),
        "h.0.experts.up.weight": torch.ones(4, 6, 8),
        "h.0.experts.down_proj": torch.ones(4, 8, 6),
        "lm_head.weight": torch.ones(9, 8),
    }
    save_file(stored, tmp_path / "model.safetensors")
    tensors = load(tmp_path)
    assert tensors.shapes == {"h.0.experts.up.weight": (4, 6, 8), "h.0.experts.down_proj": (4, 8, 6)}
    assert tensors.left_out == {"h.0.attn.bias": "attention mask", "lm_head.weight": "output head"}


@pytest.mark.parametrize("in_by_out", [False, True])
def test_experts_stored_in_by_out_are_transposed(in_by_out, tmp_path):
    experts = {"h.experts.gate_up_proj": torch.randn(2, 16, 8), "h.experts.down_proj": torch.randn(2, 8, 8)}
    stored = {name: x.mT.contiguous() if in_by_out else x for name, x in experts.items()}
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    torch.testing.assert_close(dict(load(tmp_path)), experts, rtol=0, atol=0)


def test_layer_type_takes_precedence_over_name():
    model = nn.ModuleDict({"embed": nn.Linear(4, 8), "table": nn.Embedding(9, 4), "rnn": nn.GRU(4, 4)})
    model.register_buffer("causal", torch.ones(4, 4))
    assert list(load(model)) == ["embed.weight", "rnn.weight_ih_l0", "rnn.weight_hh_l0"]


def test_single_layer_loads_even_if_named_like_a_head():
    assert list(load(nn.ModuleDict({"fc": nn.Linear(4, 2)}))) == ["fc.weight"]
    assert list(load(nn.Linear(4, 2))) == ["weight"]


def test_model_without_linear_weights_suggests_everything():
    with pytest.raises(ValueError, match=r"1 x embedding.*everything=True"):
        load(nn.Embedding(9, 4))


@pytest.mark.parametrize("model", [nn.Linear(4, 2, device="meta"), nn.LazyLinear(2)])
def test_module_without_data_is_rejected(model):
    with pytest.raises(ValueError, match="holds no data"):
        load(model)


@pytest.mark.parametrize(
    ("name", "dtype"), [("weight", torch.float8_e4m3fn), ("weight", torch.int8), ("qweight", torch.int32)]
)
def test_quantized_codes_are_rejected(tmp_path, name, dtype):
    stored = {f"up.{name}": torch.ones(8, 8).to(dtype), "up.unknown_factors": torch.ones(2, 2)}
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"already quantized .up.{name} is"):
        load(tmp_path, everything=True)


def test_unsupported_quantization_config_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(ValueError, match="already quantized"):
        load(tmp_path)


def test_torchao_module_is_rejected():
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    with pytest.raises(ValueError, match="already quantized"):
        load(model)
