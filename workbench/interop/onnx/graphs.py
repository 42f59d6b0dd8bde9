"""Read an ONNX model and query its graph."""

import copy
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper, version_converter

from workbench.ops.arrays import Array, as_tensor
from workbench.sources.stored import check_file_has_data, translate_parse_errors

Source: TypeAlias = str | os.PathLike[str] | onnx.ModelProto
Batch: TypeAlias = Array | Mapping[str, Array]
Tensor: TypeAlias = NDArray[Any]

LAYER_OP_TYPES = ("Conv", "Gemm", "MatMul")
_MIN_OPSET = 13  # the first with per-channel scales
_STANDARD_DOMAINS = ("", "ai.onnx")


class UnsupportedModelError(ValueError):
    """Part of an ONNX model cannot be quantized, or cannot run on the integer kernels."""


class Graph:
    """A private copy of a model, at opset 13 or later."""

    def __init__(self, source: Source) -> None:
        self.model = _read_model(source)
        graph = self.model.graph
        self.nodes = list(graph.node)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {value.name: value for value in graph.input if value.name not in self._constants}
        self.outputs = [value.name for value in graph.output]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            if get_op_type(node) == "Constant" and node.attribute[0].name == "value":
                self._constants[node.output[0]] = node.attribute[0].t
            if get_op_type(node) == "Identity" and node.input[0] in self._constants:
                self._constants[node.output[0]] = self._constants[node.input[0]]
            for name in {name for reader in (node, *iter_nested_nodes(node)) for name in reader.input}:
                self.consumers[name].append(node)

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def get_constant(self, name: str) -> Tensor:
        return numpy_helper.to_array(self._constants[name])

    def get_sole_consumer(self, name: str, *op_types: str) -> NodeProto | None:
        """Return the only consumer of a tensor that is not a graph output, if its type is in `op_types`."""
        consumers = self.consumers[name]
        is_sole_use = len(consumers) == 1 and name not in self.outputs
        return consumers[0] if is_sole_use and get_op_type(consumers[0]) in op_types else None

    def infer_element_types(self) -> dict[str, int]:
        """Return the element types by tensor name, for the tensors that shape inference resolves."""
        graph = onnx.shape_inference.infer_shapes(self.model).graph
        values = *graph.input, *graph.value_info, *graph.output
        types = {value.name: value.type.tensor_type.elem_type for value in values}
        return types | {name: tensor.data_type for name, tensor in self._constants.items()}


def build_input_feed(inputs: Mapping[str, onnx.ValueInfoProto], batch: Batch) -> dict[str, Tensor]:
    """Validate a batch and return NumPy arrays by input name. Floats are cast to the declared dtype."""
    if not isinstance(batch, Mapping):
        batch = {next(iter(inputs)): batch}
    if set(batch) != set(inputs):
        raise ValueError(f"The model's inputs are {list(inputs)}, but the batch gives {list(batch)}.")
    arrays = {}
    for name, value_info in inputs.items():
        tensor, tensor_type = as_tensor(batch[name]), value_info.type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        is_float_conversion = tensor.is_floating_point() and dtype.kind == "f"
        array = tensor.float().numpy().astype(dtype, copy=False) if is_float_conversion else tensor.numpy()
        if array.dtype != dtype:
            raise TypeError(f"Input {name!r} must be {dtype}, got {array.dtype}.")
        expected_shape = [axis.dim_value if axis.dim_value > 0 else "any" for axis in tensor_type.shape.dim]
        if tensor_type.HasField("shape") and (
            len(expected_shape) != array.ndim
            or any(
                expected not in ("any", actual)
                for expected, actual in zip(expected_shape, array.shape, strict=True)
            )
        ):
            raise ValueError(
                f"Input {name!r} must have shape ({', '.join(map(str, expected_shape))}), got {array.shape}."
            )
        arrays[name] = array
    return arrays


def get_op_type(node: NodeProto) -> str:
    """Return the operator type, prefixed with its domain unless that is the standard one."""
    return node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def get_node_name(node: NodeProto) -> str:
    return node.name or node.output[0]


def describe_node(node: NodeProto) -> str:
    return f"{get_op_type(node)} {get_node_name(node)!r}"


def get_attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def get_optional_input(node: NodeProto, index: int) -> str:
    return node.input[index] if index < len(node.input) else ""


def get_channel_axis(layer: NodeProto, weight_rank: int) -> int:
    """Return the output-channel axis of a layer's weight."""
    return 0 if layer.op_type == "Conv" or get_attributes(layer).get("transB") else weight_rank - 1


def iter_nested_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """Yield the nodes of the node's subgraphs (branches or loop body), recursively."""
    for attribute in node.attribute:
        for nested_node in attribute.g.node:
            yield nested_node
            yield from iter_nested_nodes(nested_node)


def _read_model(source: Source) -> onnx.ModelProto:
    name = "The model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    model = copy.deepcopy(source) if isinstance(source, onnx.ModelProto) else _load_file(Path(source))
    versions = [opset.version for opset in model.opset_import if opset.domain in _STANDARD_DOMAINS]
    if not (model.graph.node and versions):
        raise ValueError(f"{name} is empty or incomplete: it holds no ONNX graph.")
    return version_converter.convert_version(model, _MIN_OPSET) if versions[0] < _MIN_OPSET else model


def _load_file(path: Path) -> onnx.ModelProto:
    check_file_has_data(path)
    with translate_parse_errors(path, "an ONNX model"):  # also reports missing external data
        return onnx.load(path)
