"""compressed-tensors checkpoints under the rules by which vLLM fuses projections."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import workbench as wb
from tests.models.packed_models import (
    VOCABULARY_SIZE,
    assert_close,
    build_causal_lm,
    build_seeded,
    compute_logits,
)
from workbench.models.loading.fused_projections import group_fused_projections

FORMAT = "compressed-tensors"
CALIBRATION_TOKENS, EVALUATION_TOKENS = torch.randint(
    VOCABULARY_SIZE, (2, 4, 24), generator=torch.Generator().manual_seed(1)
)
GROUPS = [
    [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"],
    [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up")],
]


def build_model_with_unequal_amax():
    model = build_causal_lm(num_hidden_layers=1)
    model.model.layers[0].self_attn.k_proj.weight.data *= 7
    model.model.layers[0].mlp.up_proj.weight.data *= 3
    return model


def export_tensors(quantized, directory):
    return load_file(wb.export(quantized, directory, FORMAT) / "model.safetensors")


def read_quantization_config(directory):
    return json.loads((directory / "config.json").read_text())["quantization_config"]


def decode_nvfp4(tensors, name, global_scale):
    packed, magnitudes = tensors[f"{name}.weight_packed"], torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).long()
    scales = tensors[f"{name}.weight_scale"].float().repeat_interleave(16, 1)
    return torch.cat([magnitudes, -magnitudes])[codes] * scales / global_scale


@pytest.mark.parametrize("method", ["rtn", "search", "hqq", "gptq"])
def test_nvfp4_weights_decode_with_largest_global_scale(tmp_path, method):
    model = build_model_with_unequal_amax()
    quantized = wb.quantize_model(model, "nvfp4", method=method, calibration=CALIBRATION_TOKENS)
    tensors = export_tensors(quantized, tmp_path)
    for group in GROUPS:
        global_scale = max(tensors[f"{name}.weight_global_scale"] for name in group)
        amax = max(model.get_submodule(name).weight.abs().max().item() for name in group)
        assert global_scale.item() == pytest.approx(6 * 448 / amax)
        for name in group:
            weight, original = decode_nvfp4(tensors, name, global_scale), model.get_submodule(name).weight
            assert_close(weight, quantized.get_submodule(name).quantized_weight.dequantize(), 1e-6)
            assert (weight - original).norm() < 0.2 * original.norm()


def test_bert_attention_shares_global_scale(tmp_path):
    config = transformers.BertConfig(
        vocab_size=320, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    tensors = export_tensors(
        wb.quantize_model(build_seeded(transformers.BertModel, config), "nvfp4"), tmp_path
    )
    keys = [
        f"encoder.layer.0.attention.self.{name}.weight_global_scale" for name in ("query", "key", "value")
    ]
    assert len({tensors[key].item() for key in keys}) == 1


def test_group_fused_projections_groups_only_siblings():
    names = ["0.q_proj", "0.o_proj", "0.v_proj", "1.q_proj", "0.w1", "0.w2", "0.w3"]
    expected = [["0.q_proj", "0.v_proj"], ["0.o_proj"], ["1.q_proj"], ["0.w1", "0.w3"], ["0.w2"]]
    assert group_fused_projections(names) == expected


def test_export_rejects_different_global_scales(tmp_path):
    quantized = wb.quantize_model(build_model_with_unequal_amax(), "nvfp4")
    state = quantized.state_dict()
    state[f"{GROUPS[0][1]}.quantized_weight.tensor_scale"] = torch.tensor(1.0)
    quantized.load_state_dict(state)
    with pytest.raises(ValueError, match=r"vLLM fuses .*k_proj.* one NVFP4 global scale"):
        wb.export(quantized, tmp_path / "model", FORMAT)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("scheme", ["int4-g32", "dense", "int8, int8 activations"])
@pytest.mark.parametrize("name", ["v_proj", "gate_proj"])
def test_export_rejects_different_schemes(tmp_path, name, scheme):
    quantized = wb.quantize_model(build_model_with_unequal_amax(), {"*": "int8", f"*.{name}": scheme})
    with pytest.raises(ValueError, match=rf"vLLM fuses .*{name}.* must have one scheme"):
        wb.export(quantized, tmp_path / "model", FORMAT)


def test_per_tensor_fp8_scales_of_fused_projections_are_written_per_row(tmp_path):
    quantized = wb.quantize_model(build_model_with_unequal_amax(), "e4m3-tensor", activations="e4m3")
    tensors = export_tensors(quantized, tmp_path)
    strategies = {
        name: group["weights"]["strategy"]
        for group in read_quantization_config(tmp_path)["config_groups"].values()
        for name in group["targets"]
    }
    assert {name for name in strategies if strategies[name] == "channel"} == {*GROUPS[0], *GROUPS[1]}
    for name in strategies:
        weight = tensors[f"{name}.weight"].float() * tensors[f"{name}.weight_scale"].float()
        assert torch.equal(weight, quantized.get_submodule(name).quantized_weight.dequantize())
    assert_close(
        compute_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)),
        compute_logits(quantized),
        0.1,
    )


def test_dense_linear_layers_are_listed_as_ignored(tmp_path):
    wb.export(
        wb.quantize_model(build_model_with_unequal_amax(), {"*": "int8", "*.o_proj": "dense"}),
        tmp_path,
        FORMAT,
    )
    assert read_quantization_config(tmp_path)["ignore"] == ["model.layers.0.self_attn.o_proj", "lm_head"]


@pytest.mark.parametrize(
    "options",
    [{"bits": 4.5}, {"kl": 0.01}, {"bits": 6, "schemes": ["nvfp4", "mxfp8"]}],
    ids=str,
)
def test_recommend_gives_fused_projections_one_scheme(tmp_path, options):
    model = build_model_with_unequal_amax()
    plan = wb.recommend(
        model,
        target=FORMAT,
        text=EVALUATION_TOKENS,
        calibration=CALIBRATION_TOKENS,
        compare=[],
        progress=False,
        **options,
    )
    assert [len({plan.choices[name] for name in group}) for group in GROUPS] == [1, 1]
    assert plan.bits_per_value <= options.get("bits", 32)
    quantized = wb.quantize_model(model, plan)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(wb.export(quantized, tmp_path, FORMAT))
    assert_close(compute_logits(loaded), compute_logits(quantized), 0.05)
