"""Select the nodes and tensors of a float model to quantize."""

from collections.abc import Collection

from onnx import NodeProto, TensorProto

from workbench.interop.onnx.graphs import (
    LAYER_OP_TYPES,
    Graph,
    UnsupportedModelError,
    describe_node,
    get_node_name,
    get_op_type,
    get_optional_input,
    iter_nested_nodes,
)
from workbench.interop.onnx.operators import DATA_MOVEMENT_OPERATORS

_UNSUPPORTED_LAYERS = ("ConvTranspose", "DeformConv", "Einsum", "GRU", "LSTM", "RNN", "Attention")
_REQUANTIZING_LAYERS = ("Conv", "Gemm")  # a MatMul is scaled to float32, as by MatMulIntegerToFloat
_REQUANTIZED_OPERATORS = ("Add", "AveragePool", "GlobalAveragePool")


class Placement:
    """The layers and activations to quantize. Raises if an unsupported layer is not in `exclude`."""

    def __init__(self, graph: Graph, exclude: Collection[str]) -> None:
        exclude = {exclude} if isinstance(exclude, str) else set(exclude)
        if unknown_names := exclude - {get_node_name(node) for node in graph.nodes}:
            raise ValueError(f"exclude names nodes that the model does not have: {sorted(unknown_names)}.")
        if any(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in graph.nodes):
            raise UnsupportedModelError("The model is already quantized; start from the float model.")
        self._graph, self._types = graph, graph.infer_element_types()
        nodes = [node for node in graph.nodes if get_node_name(node) not in exclude]
        if errors := [
            f"{describe_node(node)}: {reason}"
            for node in nodes
            if (reason := self._explain_unsupported_node(node))
        ]:
            raise UnsupportedModelError(
                "\n  ".join(
                    ["Cannot quantize these layers; name them in `exclude` to leave them in float:", *errors]
                )
            )
        self.layers = [node for node in nodes if get_op_type(node) in LAYER_OP_TYPES]
        if not self.layers:
            raise UnsupportedModelError("The model has no Conv, Gemm or MatMul to quantize.")

        # Each maps a quantized tensor to the tensor whose range it uses. A result exists only as codes.
        self.results: dict[str, str] = {}
        for node in nodes:
            op_type, is_result = get_op_type(node), [name in self.results for name in node.input]
            # An Add with a float input stays in float: a mask's fill value would set its range.
            if op_type in _REQUANTIZING_LAYERS or (op_type in _REQUANTIZED_OPERATORS and all(is_result)):
                # Use the range after a Relu or Clip, so that saturation in requantization does the clipping.
                name = (graph.get_sole_consumer(node.output[0], "Relu", "Clip") or node).output[0]
                self.results[name] = name
            elif op_type in DATA_MOVEMENT_OPERATORS and is_result[0]:
                self.results[node.output[0]] = self.results[node.input[0]]
        # Any other operand is quantized for the layers alone, so a residual connection keeps its precision.
        operands = (name for node in self.layers for name in node.input[:2] if not graph.is_constant(name))
        self.activations = {name: name for name in operands} | self.results
        self.observed = list(dict.fromkeys(self.activations.values()))
        self.smoothable = {name for name in self.activations if name not in self.results}
        for node in self.layers:
            has_matrix = graph.is_constant(node.input[1]) and graph.get_constant(node.input[1]).ndim == 2
            if node.op_type != "MatMul" or not has_matrix:
                self.smoothable -= set(node.input)

    def _explain_unsupported_node(self, node: NodeProto) -> str:
        graph = self._graph
        if any(
            nested_node.op_type in LAYER_OP_TYPES + _UNSUPPORTED_LAYERS
            for nested_node in iter_nested_nodes(node)
        ):
            return "it has layers in a subgraph (a branch or loop)"
        if get_op_type(node) not in LAYER_OP_TYPES:
            is_layer = node.op_type in _UNSUPPORTED_LAYERS or any(
                op_type in node.op_type for op_type in LAYER_OP_TYPES
            )
            return "only Conv, Gemm and MatMul are quantized" * is_layer
        types = {self._types[name] for name in node.input if name in self._types}
        if types - {TensorProto.FLOAT, TensorProto.UNDEFINED}:
            return "it is not float32"
        if graph.is_constant(node.input[0]):
            return "its first operand is a constant"
        if node.op_type == "Conv" and not graph.is_constant(node.input[1]):
            return "its weight is not a constant"
        if (bias := get_optional_input(node, 2)) and node.op_type == "Conv" and not graph.is_constant(bias):
            return "its bias is not a constant"
        return ""
