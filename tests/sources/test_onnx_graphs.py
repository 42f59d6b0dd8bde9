"""ONNX weights load with their source model's names and an out x in layout, for any graph structure."""

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.helper import make_node
from torch import nn

from tests.helpers import random_normal
from workbench.sources import load

WEIGHT = random_normal(6, 8)  # out x in


def build_graph(nodes, initializers=None, inputs=(), outputs=()):
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in (initializers or {}).items()]
    inputs, outputs = (list(map(helper.make_empty_tensor_value_info, names)) for names in (inputs, outputs))
    return helper.make_graph(nodes, "graph", inputs, outputs, tensors)


@pytest.fixture
def load_graph(tmp_path):
    def save_and_load(nodes, initializers=None):
        onnx.save(helper.make_model(build_graph(nodes, initializers)), tmp_path / "model.onnx")
        return load(tmp_path / "model.onnx")

    return save_and_load


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.stem = nn.Conv1d(8, 8, 3, padding=1)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 12, bias=has_bias), nn.ReLU(), nn.Linear(12, 8))
            for has_bias in (True, False)
        )
        self.attention = nn.MultiheadAttention(8, 2)
        self.lm_head = nn.Linear(8, 10, bias=False)

    def forward(self, token_ids):
        hidden = self.stem(self.embed(token_ids).transpose(1, 2)).transpose(1, 2)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.lm_head(self.attention(hidden, hidden, hidden)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("fold_constants", [True, False])
def test_torch_export_loads_like_its_module(fold_constants, tmp_path):
    model, path = Network().eval(), tmp_path / "model.onnx"
    example = (torch.zeros(2, 5, dtype=torch.int64),)
    torch.onnx.export(model, example, path, dynamo=False, do_constant_folding=fold_constants)
    tensors = load(path)
    torch.testing.assert_close(dict(tensors), dict(load(model)), rtol=0, atol=0)
    assert tensors.left_out["lm_head.weight"] == "output head"


@pytest.mark.filterwarnings("ignore")
def test_recurrent_weights_are_named_by_layer(tmp_path):
    model = nn.Sequential(nn.LSTM(4, 6, num_layers=2))
    torch.onnx.export(model, (torch.zeros(3, 1, 4),), tmp_path / "model.onnx", dynamo=False)
    expected = {name: (1, *shape) for name, shape in load(model).shapes.items()}
    assert load(tmp_path / "model.onnx").shapes == expected


def test_generated_names_come_from_metadata_bias_or_node(load_graph):
    nodes = [
        make_node("MatMul", ["x", "val_1"], ["a"], name="node_MatMul_1"),
        make_node("MatMul", ["x", "onnx::MatMul_2"], ["b"], name="MatMul_2"),
        make_node("Add", ["encoder.query.bias", "b"], ["c"]),
        make_node("MatMul", ["x", "3"], ["d"], name="MatMul_3"),
        make_node("MatMul", ["x", "onnx::MatMul_4"], ["e"], name="/mlp/MatMul"),
        make_node("MatMul", ["x", "mlp.weight"], ["f"], name="/mlp/MatMul_1"),
    ]
    nodes[0].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'h.0', 'h.0.up', 'linear']")
    stored_names = ["val_1", "onnx::MatMul_2", "3", "onnx::MatMul_4", "mlp.weight"]
    tensors = load_graph(
        nodes, {name: np.full((8, 6), float(index)) for index, name in enumerate(stored_names)}
    )
    expected = ["h.0.up.weight", "encoder.query.weight", "MatMul_3.weight", "mlp.weight (2)", "mlp.weight"]
    assert sorted(tensors, key=lambda name: tensors[name][0, 0]) == expected


INDICES = {"shape": np.int64([-1, 6]), "zero": np.int64([0]), "two": np.int64([2])}
PATHS_TO_MATMUL = {
    "reshape": (WEIGHT.T.ravel(), [make_node("Reshape", ["w", "shape"], ["operand"])]),
    "flatten": (WEIGHT.T.reshape(8, 2, 3), [make_node("Flatten", ["w"], ["operand"])]),
    "split": (WEIGHT.T, [make_node("Split", ["w"], ["unused", "operand"], axis=1)]),
    "slice and transpose": (
        WEIGHT,
        [make_node("Slice", ["w", "zero", "two"], ["part"]), make_node("Transpose", ["part"], ["operand"])],
    ),
    "unsqueeze and transpose": (
        WEIGHT,
        [
            make_node("Unsqueeze", ["w", "zero"], ["batch"]),
            make_node("Transpose", ["batch"], ["operand"], perm=[0, 2, 1]),
        ],
    ),
    "scale": (WEIGHT.T, [make_node("Mul", ["scale", "w"], ["operand"])]),
    "concat": (WEIGHT.T, [make_node("Concat", ["w", "w"], ["operand"], axis=1)]),
    "fake quantization": (
        WEIGHT.T,
        [
            make_node("QuantizeLinear", ["w", "scale"], ["codes"]),
            make_node("DequantizeLinear", ["codes", "scale"], ["operand"]),
        ],
    ),
    "branch output": (
        WEIGHT.T,
        [
            make_node(
                "If",
                ["x"],
                ["operand"],
                then_branch=build_graph([make_node("Identity", ["w"], ["result"])], outputs=["result"]),
            )
        ],
    ),
}


@pytest.mark.parametrize("path_name", PATHS_TO_MATMUL)
def test_weight_is_found_behind_other_operators(path_name, load_graph):
    stored, nodes = PATHS_TO_MATMUL[path_name]
    nodes = [*nodes, make_node("MatMul", ["x", "operand"], ["y"])]
    tensors = load_graph(nodes, INDICES | {"w": stored, "scale": np.ones((1, 6), np.float32)})
    assert list(tensors) == ["w"]
    np.testing.assert_array_equal(tensors["w"], WEIGHT)


@pytest.mark.parametrize(
    ("equation", "stored"),
    [
        ("bi,io->bo", WEIGHT.T),
        ("...i, oi -> ...o", WEIGHT),
        ("bi,io", WEIGHT.T),
        ("bhd,hdo->bo", WEIGHT.T.reshape(2, 4, 6)),
    ],
)
def test_einsum_weight_has_contracted_axes_last(equation, stored, load_graph):
    tensors = load_graph([make_node("Einsum", ["x", "w"], ["y"], equation=equation)], {"w": stored})
    np.testing.assert_array_equal(tensors["w"], WEIGHT)


@pytest.mark.parametrize("group_count", [1, 2])
def test_transposed_convolution_has_one_row_per_output_channel(group_count, load_graph):
    kernel = random_normal(4, 3, 5)
    tensors = load_graph([make_node("ConvTranspose", ["x", "w"], ["y"], group=group_count)], {"w": kernel})
    outputs = torch.conv_transpose1d(torch.ones(1, 4, 1), torch.from_numpy(kernel), groups=group_count)
    torch.testing.assert_close(tensors["w"].sum(1), outputs[0].sum(1))


def test_subgraph_weights_resolve_in_their_own_scope(load_graph):
    branches = {
        "then_branch": build_graph([make_node("MatMul", ["x", "w"], ["a"])], {"w": WEIGHT.T}),
        "else_branch": build_graph([make_node("Gemm", ["x", "w"], ["a"], transB=1)], {"w": WEIGHT}),
    }
    body = build_graph([make_node("MatMul", ["x", "state"], ["b"])], inputs=["index", "condition", "state"])
    nodes = [
        make_node("If", ["x"], ["y"], **branches),
        make_node("Loop", ["count", "", "carried"], ["z"], body=body),
        make_node("Constant", [], ["flat"], value_floats=WEIGHT.T.ravel().tolist()),
        make_node("Reshape", ["flat", "shape"], ["matrix"]),
        make_node("MatMul", ["x", "matrix"], ["c"]),
        make_node("Custom", ["x", "custom"], ["d"], domain="example"),
    ]
    tensors = load_graph(nodes, INDICES | {"carried": WEIGHT.T, "custom": WEIGHT})
    assert set(tensors) == {"w", "w (2)", "carried", "flat", "custom"}
    for tensor in tensors.values():
        np.testing.assert_array_equal(tensor, WEIGHT)


def test_gathered_experts_are_weights_and_added_tables_are_not(load_graph):
    nodes = [
        make_node("Gather", ["experts", "x"], ["expert"]),
        make_node("Add", ["x", "positions"], ["hidden"]),
        make_node("MatMul", ["hidden", "expert"], ["y"]),
        make_node("MatMul", ["frequencies", "x"], ["angles"]),
    ]
    initializers = {
        "experts": random_normal(3, 8, 6),
        "positions": WEIGHT,
        "frequencies": random_normal(1, 4, 1),
    }
    assert load_graph(nodes, initializers).shapes == {"experts": (3, 6, 8)}


def test_integer_weight_behind_cast_is_rejected(load_graph):
    nodes = [make_node("Cast", ["w"], ["floats"], to=1), make_node("MatMul", ["x", "floats"], ["y"])]
    with pytest.raises(ValueError, match=r"already quantized \(w is int8"):
        load_graph(nodes, {"w": WEIGHT.astype(np.int8)})
