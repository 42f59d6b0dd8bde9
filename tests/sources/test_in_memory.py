import numpy as np
import pytest
import torch

from workbench.sources import load


@pytest.mark.parametrize("value", [torch.ones(3, 4, dtype=torch.bfloat16).T, np.ones((4, 3), np.float16)])
def test_single_tensor_is_returned_without_copy(value):
    tensors = load(value)
    assert tensors["tensor"] is value
    assert tensors.shapes == {"tensor": (4, 3)}


def test_dict_keeps_float_tensors_and_reports_the_rest():
    floats = {"wte.weight": torch.ones(4, 2), "bias": np.ones(3)}
    others = {"ids": np.arange(3), "step": 7, "codes": torch.ones(2).to(torch.float8_e4m3fn)}
    tensors = load(floats | others)
    assert list(tensors) == list(floats)
    assert tensors.left_out == {
        "ids": "not a float (int64)",
        "step": "not a tensor (int)",
        "codes": "already quantized (float8_e4m3fn)",
    }
    assert "ids" not in tensors
    with pytest.raises(KeyError, match="left out"):
        tensors["ids"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x: x.to("meta"), "layer.weight of tensors holds no data"),
        (lambda x: torch.nested.nested_tensor([x]), "layer.weight of tensors is a nested tensor"),
        (lambda x: x.to_sparse_csr(), "to_dense"),
    ],
)
def test_state_dict_with_unreadable_tensor_names_the_cause(convert, message):
    state = {"layer.weight": convert(torch.ones(4, 6)), "layer.bias": torch.ones(6)}
    with pytest.raises(ValueError, match=message):
        load(state)["layer.weight"]


def test_module_with_sparse_buffer_loads():
    model = torch.nn.Linear(4, 6)
    model.register_buffer("adjacency", torch.eye(4).to_sparse())
    assert list(load(model)) == ["weight"]


def test_keys_with_equal_string_form_are_rejected():
    with pytest.raises(ValueError, match="Two keys of tensors"):
        load({1: torch.ones(2), "1": torch.zeros(2)})


def test_loaded_tensors_pass_through():
    tensors = load()
    assert load(tensors) is tensors


def test_repr_counts_loaded_and_left_out_tensors():
    tensors = load({"a": torch.ones(40, 30), "b": torch.arange(2)})
    assert repr(tensors) == "<Tensors 'tensors': 1 tensor, 1,200 values; left out: 1 x not a float (int64)>"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "holds no tensors"),
        (torch.arange(3), "not a float"),
        ([1.0], "load a list"),
        ("", "empty string"),
    ],
)
def test_load_rejects_invalid_source(source, message):
    with pytest.raises(ValueError, match=message):
        load(source)
