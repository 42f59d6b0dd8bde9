"""Lower a QDQ model to a list of steps on the integer kernels, and run it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import NodeProto

from workbench.interop.onnx.graphs import (
    LAYER_OP_TYPES,
    Batch,
    Graph,
    Source,
    Tensor,
    UnsupportedModelError,
    build_input_feed,
    describe_node,
    get_attributes,
    get_node_name,
    get_op_type,
    get_optional_input,
)
from workbench.interop.onnx.layers import IntegerLayer, Operand
from workbench.interop.onnx.operators import DATA_MOVEMENT_OPERATORS, FLOAT_LAYERS, OPERATORS
from workbench.interop.onnx.qparams import QParams, read_qparams
from workbench.ops.arrays import is_numpy


class _Step(NamedTuple):
    run: Callable[..., Any]
    inputs: list[str]
    output: str


class IntegerModel:
    """A QDQ model with prepacked weights. Call it with an array, or a dict of arrays by input name.

    It returns an array, or a dict if the model has several outputs. `integer_layers` lists the layers on
    the integer kernels, and `float_layers` gives the reason for each of the others.
    """

    def __init__(self, model: Source, *, allow_float: bool = False) -> None:
        graph = Graph(model)
        planner = _Planner(graph, allow_float)
        self.integer_layers, self.float_layers = planner.integer_layers, planner.float_layers
        self._inputs, self._outputs = graph.inputs, graph.outputs
        # A backward liveness pass removes the steps that fusion made dead, and finds each tensor's last use.
        live_names, self._steps = set(graph.outputs), list[tuple[_Step, set[str]]]()
        for step in reversed(planner.steps.values()):
            if step.output in live_names:
                self._steps.insert(0, (step, set(step.inputs) - live_names - {""}))
                live_names.update(step.inputs)
        self._constants = {name: planner.get_constant(name) for name in live_names}

    def __repr__(self) -> str:
        return f"IntegerModel({len(self.integer_layers)} integer layers, {len(self.float_layers)} in float)"

    def __call__(self, batch: Batch) -> Any:
        values: dict[str, Any] = self._constants | build_input_feed(self._inputs, batch)
        for step, dead_names in self._steps:
            values[step.output] = np.asarray(step.run(*(values[name] for name in step.inputs)))
            for name in dead_names:
                del values[name]
        first_input = next(iter(batch.values())) if isinstance(batch, Mapping) else batch
        results = {
            name: values[name] if is_numpy(first_input) else torch.tensor(values[name])
            for name in self._outputs
        }
        return results if len(results) > 1 else results[self._outputs[0]]


def load(model: Source, *, allow_float: bool = False) -> IntegerModel:
    """Read a QDQ model to run on the integer kernels.

    One `UnsupportedModelError` lists every unsupported operator. It also lists every Conv, Gemm or MatMul
    that cannot run on integers, unless `allow_float` permits those to run in float32.
    """
    return IntegerModel(model, allow_float=allow_float)


class _Planner:
    def __init__(self, graph: Graph, allow_float: bool) -> None:
        self._graph, self._allow_float = graph, allow_float
        self.steps: dict[str, _Step] = {}  # by output
        self.integer_layers: list[str] = []
        self.float_layers: dict[str, str] = {}
        self._qparams: dict[str, QParams] = {}  # by the output of each QuantizeLinear and DequantizeLinear
        self._errors: list[str] = []
        conversions = [
            node for node in graph.nodes if get_op_type(node) in ("QuantizeLinear", "DequantizeLinear")
        ]
        self._visit_nodes(conversions, self._read_qparams)
        self._visit_nodes(graph.nodes, self._plan_node)
        if self._errors:
            raise UnsupportedModelError("\n  ".join(["Cannot run this model:", *self._errors]))

    def get_constant(self, name: str) -> Tensor | None:
        return self._graph.get_constant(name) if self._graph.is_constant(name) else None

    def _visit_nodes(self, nodes: list[NodeProto], visit: Callable[[NodeProto], None]) -> None:
        for node in nodes:
            try:
                visit(node)
            except UnsupportedModelError as error:
                self._errors.append(f"{describe_node(node)}: {error}")

    def _read_qparams(self, node: NodeProto) -> None:
        self._qparams[node.output[0]] = read_qparams(self._graph, node)

    def _add_step(self, run: Callable[..., Any], inputs: Any, output: str) -> None:
        self.steps[output] = _Step(run, list(inputs), output)

    def _plan_node(self, node: NodeProto) -> None:
        op_type, output = get_op_type(node), node.output[0]
        if output in self.steps or self._graph.is_constant(output):
            return
        if op_type in ("QuantizeLinear", "DequantizeLinear"):
            if qparams := self._qparams.get(output):
                self._add_step(
                    qparams.quantize if op_type == "QuantizeLinear" else qparams.dequantize,
                    node.input[:1],
                    output,
                )
        elif op_type in LAYER_OP_TYPES:
            self._plan_layer(node)
        elif op_type not in OPERATORS:
            raise UnsupportedModelError("the operator is not supported")
        elif any(node.output[1:]):
            raise UnsupportedModelError("only its first output is supported")
        else:
            run, inputs = partial(OPERATORS[op_type], get_attributes(node)), list(node.input)
            source, codes_name = self._find_operand(inputs[0]), self._find_quantized_output(output)
            if (
                op_type in DATA_MOVEMENT_OPERATORS
                and source
                and codes_name
                and source.qparams.is_equivalent_to(self._qparams[codes_name])
            ):
                inputs[0], output = source.name, codes_name
            self._add_step(run, inputs, output)

    def _plan_layer(self, node: NodeProto) -> None:
        x, weight, bias = (self._find_operand(get_optional_input(node, index)) for index in range(3))
        codes_name = self._find_quantized_output(node.output[0]) or self._find_clipped_output(node.output[0])
        try:
            if not (x and weight):
                raise UnsupportedModelError(f"its {'weight' if x else 'input'} is not quantized")
            layer = IntegerLayer(node, x, weight, bias, self._qparams.get(codes_name))
        except UnsupportedModelError as error:
            if not self._allow_float:
                raise UnsupportedModelError(f"{error} (allow_float=True runs it in float32)") from None
            self.float_layers[get_node_name(node)] = str(error)
            self._add_step(
                partial(FLOAT_LAYERS[node.op_type], get_attributes(node)), node.input, node.output[0]
            )
        else:
            self.integer_layers.append(get_node_name(node))
            self._add_step(layer, layer.inputs, codes_name if layer.requantizes else node.output[0])

    def _find_operand(self, name: str) -> Operand | None:
        """Return the quantized operand that the tensor `name` is dequantized from, or None."""
        node = self._graph.producers.get(name)
        if name not in self._qparams or node is None or node.op_type != "DequantizeLinear":
            return None
        source = node.input[0]
        codes = self.get_constant(source)
        if source in self._qparams:  # some tools keep float weights, and quantize them in the graph
            float_weight = self.get_constant(self._graph.producers[source].input[0])
            codes = None if float_weight is None else self._qparams[source].quantize(float_weight)
        return Operand(source, self._qparams[name], codes)

    def _find_quantized_output(self, name: str) -> str:
        """Return the name of the tensor's codes if its sole consumer quantizes it per tensor, or ""."""
        node = self._graph.get_sole_consumer(name, "QuantizeLinear")
        qparams = self._qparams.get(node.output[0]) if node else None
        return node.output[0] if node and qparams and not qparams.scale.ndim else ""

    def _find_clipped_output(self, name: str) -> str:
        """Apply `_find_quantized_output` through a Relu or Clip that saturation makes redundant."""
        node = self._graph.get_sole_consumer(name, "Relu", "Clip")
        if node is None or not (codes_name := self._find_quantized_output(node.output[0])):
            return ""
        if not all(self._graph.is_constant(bound) for bound in node.input[1:] if bound):
            return ""
        qparams, limits = self._qparams[codes_name], np.iinfo(self._qparams[codes_name].dtype)
        extreme_codes = np.array([limits.min, limits.max], qparams.dtype)
        clipped = OPERATORS[node.op_type](
            {}, qparams.dequantize(extreme_codes), *map(self.get_constant, node.input[1:])
        )
        return codes_name if (qparams.quantize(clipped) == extreme_codes).all() else ""
