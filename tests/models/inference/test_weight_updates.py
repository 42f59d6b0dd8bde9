"""State dicts of quantized models, and writes to their weights."""

import contextlib

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import workbench as wb
from tests.models.packed_models import build_causal_lm


def quantize_linear(name, seed=0, **options):
    torch.manual_seed(seed)
    return wb.quantize_model(nn.Sequential(nn.Linear(32, 8)), name, **options)


def round_trip_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("saved", "loaded", "options"),
    [
        ("e2m1-g32", "int4-g32", {}),
        ("int4-g32", "int4-g32-had16", {}),
        ("int4-g32", "int4-g32", {"activations": "int8"}),
        ("int4-g32", "int4-g32", {"method": "awq", "calibration": torch.ones(4, 32)}),
        ("codebook[-1,0.5,2]", "codebook[0.5,1,2]", {}),
    ],
)
def test_state_dict_of_another_scheme_is_rejected_without_metadata(saved, loaded, options, strict):
    state = round_trip_safetensors(quantize_linear(saved).state_dict())
    model = quantize_linear(loaded, 1, **options)
    expected = model[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"0\.quantized_weight was saved with scheme_"):
        model.load_state_dict(state, strict=strict)
    assert torch.equal(model[0].weight, expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("name", ["nvfp4", "lloyd3", "codebook[-1,0.5,2]", "int4-stochastic"])
def test_state_dict_loads_after_forward_pass(name, assign):
    source, model, x = quantize_linear(name), quantize_linear(name, 1), torch.ones(2, 32)
    with torch.no_grad():
        model(x)
        model.load_state_dict(round_trip_safetensors(source.state_dict()), assign=assign)
        assert torch.equal(model(x), source(x))


def test_version_1_state_dict_loads():
    source, model, x = quantize_linear("int4-g32"), quantize_linear("int4-g32", 1), torch.ones(2, 32)
    keys = "0.bias", "0.quantized_weight.codes", "0.quantized_weight.scales"
    state = {key: source.state_dict()[key] for key in keys}
    model.load_state_dict(state)
    assert torch.equal(model(x), source(x))
    with pytest.raises(RuntimeError, match=r"scales of torch\.bfloat16"):
        quantize_linear("int4-g32-f16").load_state_dict(state)


@pytest.mark.parametrize("token_count", [1, 3])
@pytest.mark.parametrize("write_method", ["data", "numpy", "replacement"])
@torch.no_grad()
def test_fused_model_reflects_writes_to_state_dict(write_method, token_count):
    other, tokens = build_causal_lm(), torch.arange(token_count)[None]
    for parameter in other.parameters():
        parameter.mul_(-1.5 if parameter.ndim == 2 else 1)
    model, source = (
        wb.quantize_model(dense, "mxfp4", head="int4-g32-asym") for dense in (build_causal_lm(), other)
    )
    state = model.state_dict()
    arrays = {key: value.view(torch.uint8).numpy() for key, value in state.items() if write_method == "numpy"}
    assert not torch.equal(model(tokens).logits, source(tokens).logits)
    for key, value in source.state_dict().items():
        if write_method == "data":
            state[key].data.copy_(value)
        elif write_method == "numpy":
            arrays[key][:] = value.view(torch.uint8).numpy()
        elif not key.endswith("codes"):
            module_name, _, name = key.rpartition(".")
            setattr(
                model.get_submodule(module_name), name, nn.Parameter(value) if name == "weight" else value
            )
        else:
            state[key].copy_(value)
    assert torch.equal(model(tokens).logits, source(tokens).logits)


WRITES = {
    "slice of data": lambda weight: weight.data.__setitem__(slice(4), 0),
    "index": lambda weight: weight.__setitem__([1, 2], 0),
    "row": lambda weight: weight[0].zero_(),
    "transpose": lambda weight: weight.T[1].mul_(2),
    "reshape": lambda weight: weight.detach().reshape(-1).fill_(1),
    "chunk": lambda weight: weight.chunk(2)[1].zero_(),
    "data assignment": lambda weight: setattr(weight, "data", torch.zeros(8, 32)),
    "out": lambda weight: torch.add(torch.ones(8, 32), 1, out=weight),
    "foreach": lambda weight: torch._foreach_zero_([weight]),
    "init": nn.init.xavier_uniform_,
    "numpy": lambda weight: weight.numpy().fill(0),
    "asarray": lambda weight: np.asarray(weight[:2]).fill(0),
    "dlpack": lambda weight: np.from_dlpack(weight).fill(0),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_write_to_layer_weight_raises(name, mode):
    weight = quantize_linear("int4-g32")[0].weight
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        WRITES[name](weight)


@pytest.mark.parametrize("weight", [torch.zeros(8, 32), nn.Parameter(torch.zeros(8, 32)), None])
def test_assignment_to_layer_weight_raises(weight):
    layer = quantize_linear("int4-g32")[0]
    with pytest.raises(RuntimeError, match="read-only"):
        layer.weight = weight


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_views_and_copies_of_layer_weight_have_its_values(mode):
    layer = quantize_linear("int4-g32")[0]
    weight, expected = layer.weight, layer.quantized_weight.tensor.dequantize()
    with mode():
        assert torch.equal(weight.T.contiguous().mul_(2), expected.T * 2)
        assert torch.equal(weight.double().add_(1), expected.double() + 1)
        assert torch.equal(torch.stack(list(weight[1:])), expected[1:])
        assert torch.equal(torch.zeros(8, 32).copy_(weight), expected)
        assert weight[2, 3].item() == expected[2, 3].item()
