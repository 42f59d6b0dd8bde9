"""The native checkpoint format, and the validation that all export formats share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.models.packed_models import TOKENS, assert_close, build_causal_lm, build_seeded, compute_logits
from workbench.methods.layer import CalibratedWeight
from workbench.models.export import native
from workbench.models.inference.module_replacement import replace_layers
from workbench.models.inference.modules import QuantizedWeight
from workbench.models.loading.layers import find_layers

SCHEME = "int4-g32-asym"
TEST_DIRECTORY = Path(__file__).parent


def build_custom_model():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 5)).eval()


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_mixed_plan_round_trips_exactly_after_forward_pass(tmp_path, family, dtype):
    plan = {"*": SCHEME, "*.0.mlp.*": "mxfp4", "*.1.mlp.*": f"{SCHEME} + hadamard, int8 activations"}
    quantized = wb.quantize_model(build_causal_lm(family).to(dtype), plan, head="int8")
    expected = compute_logits(quantized)
    loaded = wb.load_quantized_model(wb.export(quantized, tmp_path / "model.safetensors"))
    assert type(loaded) is type(quantized)
    assert torch.equal(compute_logits(loaded), expected)
    assert wb.coverage(loaded).equals(wb.coverage(quantized))
    assert loaded.lm_head.quantized_weight is loaded.get_input_embeddings().quantized_weight
    assert loaded.generate(TOKENS[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 14)


def test_export_keeps_dense_ties_and_downcasts_losslessly(tmp_path):
    quantized = wb.quantize_model(build_causal_lm().bfloat16().float(), SCHEME)
    path = wb.export(quantized, tmp_path / "model.safetensors")
    loaded = wb.load_quantized_model(path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert torch.equal(compute_logits(loaded), compute_logits(quantized))
    quantized_bytes = sum(q.nbytes for q in wb.load_quantized(path).values())
    header_size = int.from_bytes(path.read_bytes()[:8], "little")
    assert path.stat().st_size - header_size - quantized_bytes < 2.1 * sum(
        p.numel() for p in loaded.parameters()
    )


def build_model_with_input_scales():
    model = build_seeded(build_custom_model)
    conv, *_ = layers = find_layers(model)
    calibrated = CalibratedWeight(wb.quantize(conv.weight, SCHEME), torch.tensor([0.5, 1.0, 3.0]), None)
    return replace_layers(model, layers, {"0": QuantizedWeight(calibrated, "awq", torch.float32)})


IMAGES = torch.linspace(-1, 1, 96).view(2, 3, 4, 4)


@torch.no_grad()
def test_custom_model_requires_model_argument(tmp_path):
    quantized = build_model_with_input_scales()
    path = wb.export(quantized, tmp_path / "own.safetensors")
    assert torch.equal(wb.load_quantized_model(path, build_custom_model())(IMAGES), quantized(IMAGES))
    with pytest.raises(ValueError, match="pass model="):
        wb.load_quantized_model(path)
    with pytest.raises(ValueError, match=r"only one of them has 3\.bias"):
        wb.load_quantized_model(path, build_custom_model()[:3])
    with pytest.raises(ValueError, match="has a layer 0 of shape"):
        wb.load_quantized_model(path, nn.Sequential(nn.Conv2d(3, 9, 3)))


@torch.no_grad()
def test_format_version_1_loads():
    loaded = wb.load_quantized_model(TEST_DIRECTORY / "model_version_1.safetensors", build_custom_model())
    assert_close(loaded(IMAGES), torch.from_numpy(np.load(TEST_DIRECTORY / "model_version_1.npy")))


def test_load_rejects_corrupt_newer_or_non_model_file(tmp_path, monkeypatch):
    path = wb.export(build_model_with_input_scales(), tmp_path / "own.safetensors")
    file_bytes = path.read_bytes()
    data_offset = 8 + int.from_bytes(file_bytes[:8], "little")
    for content in (
        file_bytes[:-9],
        file_bytes[:data_offset] + b"\x55" + file_bytes[data_offset + 1 :],
        file_bytes.replace(b"awq", b"hqq"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"own\.safetensors is damaged"):
            wb.load_quantized_model(path, build_custom_model())
    path.unlink()
    wb.quantize(torch.ones(4, 32), SCHEME).save(path)
    with pytest.raises(ValueError, match="not a model"):
        wb.load_quantized_model(path)
    path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(native, "FORMAT_VERSION", 2)
        wb.export(build_model_with_input_scales(), path)
    with pytest.raises(ValueError, match="upgrade"):
        wb.load_quantized_model(path)


def test_invalid_export_arguments_write_nothing(tmp_path):
    quantized = build_model_with_input_scales()
    for model, name, format, message in (
        (build_custom_model(), "a.safetensors", None, "quantize_model first"),
        (quantized, "a", None, "pass format="),
        (quantized, "a", "onnx", "Unknown format"),
        (quantized, "", "safetensors", "is a directory"),
        (quantized, "a.gguf", None, "not for Sequential"),
        (quantized, "a", "compressed-tensors", "models of transformers"),
    ):
        with pytest.raises(ValueError, match=message):
            wb.export(model, tmp_path / name, format)
    assert not list(tmp_path.iterdir())
