"""Follow each constant of an ONNX graph to the operators that consume it."""

from collections import ChainMap, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from workbench.sources.tensors import TensorEntry
from workbench.sources.weights import permute_entry, reshape_entry, transpose_entry

# The output is the first input, or a part of it, with the trailing axes in the same order.
_FORWARDING_OPERATORS = {
    *(
        "Identity",
        "Cast",
        "CastLike",
        "QuantizeLinear",
        "DequantizeLinear",
        "Dropout",
        "Neg",
        "Clip",
        "Round",
    ),
    *("Slice", "Split", "SplitToSequence", "SequenceAt", "Squeeze", "Unsqueeze", "Expand", "Tile", "Pad"),
}
# These compute a weight from stored tensors if all their inputs are constant, as in weight normalization.
_COMBINING_OPERATORS = {"Add", "Sub", "Mul", "Div", "Where", "Concat", "Sum", "Tanh", "Sign", "Abs"}


class Value(NamedTuple):
    """A value's name, qualified by its graph because sibling subgraphs may define the same name."""

    graph_index: int
    name: str


@dataclass(frozen=True)
class Node:
    proto: Any
    inputs: list[Value]
    outputs: list[Value]
    has_constant_inputs: bool

    @property
    def operator(self) -> str:
        return str(self.proto.op_type)

    def get_attribute(self, name: str) -> Any:
        """Return the attribute's proto, or None."""
        return next((attribute for attribute in self.proto.attribute if attribute.name == name), None)


class Use(NamedTuple):
    node: Node
    input_index: int
    entry: TensorEntry  # the constant, after the transposes and reshapes that precede this node


class Dataflow:
    """The constants of a graph and its subgraphs, and the consumers of every value."""

    def __init__(self, onnx: Any, graph: Any) -> None:
        self._onnx, self._graph_count = onnx, 0
        self.constants: dict[Value, Any] = {}  # the TensorProto of each initializer and Constant node
        self.initializers: set[Value] = set()
        self.sparse_names: list[str] = []
        self.consumers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        self._aliases: dict[Value, list[Value]] = defaultdict(list)  # across subgraph boundaries
        self._constant_values: set[Value] = set()  # independent of the model's inputs
        self._add_graph(graph, ChainMap(), None)

    def iterate_uses(self, value: Value, entry: TensorEntry) -> Iterator[Use]:
        """Yield every consumer of the constant, directly or through operators that only rearrange it."""
        pending, visited = [(value, entry)], {value}
        for value, entry in pending:
            successors = [(alias, entry) for alias in self._aliases.get(value, ())]
            for node, input_index in self.consumers.get(value, ()):
                yield Use(node, input_index, entry)
                if (forwarded := self._forward_entry(node, input_index, entry)) is not None:
                    successors += [(output, forwarded) for output in node.outputs]
            for successor in successors:
                if successor[0] not in visited:
                    visited.add(successor[0])
                    pending.append(successor)

    def _forward_entry(self, node: Node, input_index: int, entry: TensorEntry) -> TensorEntry | None:
        """Return the entry as the node outputs it, or None if the output is not a form of that constant."""
        rank = len(entry.shape)
        if node.operator in _COMBINING_OPERATORS:
            is_matrix = sum(size > 1 for size in entry.shape) > 1  # not a broadcast scale
            return entry if is_matrix and node.has_constant_inputs else None
        if input_index != 0:
            return None
        if node.operator == "Gather":  # an expert from a stack, or fixed rows; otherwise an embedding lookup
            return entry if rank > 2 or node.has_constant_inputs else None
        if node.operator == "Transpose" and rank > 1:
            permutation = node.get_attribute("perm")
            axes = tuple(permutation.ints) if permutation else (1, 0)
            if sorted(axes) == list(range(rank)):
                return permute_entry(entry, axes)
            return transpose_entry(entry) if axes and axes[-1] != len(axes) - 1 else entry
        if node.operator == "Flatten":
            axis = attribute.i if (attribute := node.get_attribute("axis")) else 1
            return reshape_entry(entry, (prod(entry.shape[:axis]), prod(entry.shape[axis:])))
        if node.operator == "Reshape":
            shape = self._resolve_shape(node, entry.shape)
            return reshape_entry(entry, shape) if shape else entry
        return entry if node.operator in _FORWARDING_OPERATORS else None

    def _resolve_shape(self, node: Node, input_shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """Return the output shape of a Reshape, if it is stored and applies to the entire constant."""
        tensor = self.constants.get(node.inputs[-1])
        if tensor is None or tensor.data_type != self._onnx.TensorProto.INT64 or tensor.external_data:
            return None
        sizes = self._onnx.numpy_helper.to_array(tensor).ravel().tolist()
        sizes = [size or prod(input_shape[axis : axis + 1]) for axis, size in enumerate(sizes)]
        inferred_size = prod(input_shape) // max(1, abs(prod(sizes)))
        shape = tuple(inferred_size if size < 0 else size for size in sizes)
        return shape if prod(shape) == prod(input_shape) else None

    def _add_graph(self, graph: Any, outer_scope: ChainMap[str, Value], parent: Node | None) -> None:
        graph_index, self._graph_count = self._graph_count, self._graph_count + 1
        names = [item.name for item in (*graph.input, *graph.initializer)]
        names += [name for proto in graph.node for name in proto.output]
        scope = outer_scope.new_child({name: Value(graph_index, name) for name in names})

        def resolve_names(names: Any) -> list[Value]:
            return [scope.get(name, Value(graph_index, name)) for name in names]

        initializers = {scope[tensor.name]: tensor for tensor in graph.initializer}
        self.constants |= initializers
        self.initializers.update(initializers)
        self._constant_values.update(initializers)
        self.sparse_names += [tensor.values.name for tensor in graph.sparse_initializer]
        for proto in graph.node:
            # An omitted optional input has an empty name.
            is_constant = self._constant_values.issuperset(resolve_names(filter(None, proto.input)))
            node = Node(proto, resolve_names(proto.input), resolve_names(proto.output), is_constant)
            self._add_node(node)
            for attribute in proto.attribute:
                for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self._add_graph(subgraph, scope, node)
        if parent:
            # Loop and Scan pass their last inputs to the body's last inputs, and likewise the outputs.
            inputs = resolve_names(item.name for item in graph.input)
            outputs = resolve_names(item.name for item in graph.output)
            for sources, targets in ((parent.inputs, inputs), (outputs, parent.outputs)):
                for source, target in zip(sources[::-1], targets[::-1], strict=False):
                    self._aliases[source].append(target)

    def _add_node(self, node: Node) -> None:
        for input_index, value in enumerate(node.inputs):
            self.consumers[value].append((node, input_index))
        if node.has_constant_inputs:
            self._constant_values.update(node.outputs)
        if node.operator != "Constant" or not node.outputs:
            return
        for attribute in node.proto.attribute:
            if attribute.name == "value":
                self.constants[node.outputs[0]] = attribute.t
            elif attribute.name in ("value_floats", "value_ints"):
                values = attribute.floats or attribute.ints
                data_type = self._onnx.TensorProto.FLOAT if attribute.floats else self._onnx.TensorProto.INT64
                self.constants[node.outputs[0]] = self._onnx.helper.make_tensor(
                    "", data_type, [len(values)], values
                )
            elif attribute.name == "sparse_value":
                self.sparse_names.append(node.outputs[0].name)
