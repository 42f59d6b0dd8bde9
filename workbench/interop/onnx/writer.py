"""Write a float model in QDQ form, with onnxruntime's arithmetic for scales and codes."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from workbench.exceptions import NonFiniteError
from workbench.interop.onnx.calibration import calibrate
from workbench.interop.onnx.graphs import (
    Batch,
    Graph,
    Source,
    Tensor,
    describe_node,
    get_attributes,
    get_channel_axis,
    get_optional_input,
    iter_nested_nodes,
)
from workbench.interop.onnx.placement import Placement
from workbench.interop.onnx.smoothing import compute_smoothing
from workbench.ops.affine import quantize_per_channel
from workbench.storage import FileType, write_file

_MIN_SCALE = float(np.finfo(np.float32).tiny)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_UINT8_ZERO_POINT = 128
_MAX_BIAS = 2**30  # half of int32, which leaves the other half for the accumulated products


def _is_own_output(path: Path) -> bool:
    """Recognize an output by its node names, which differ from those of onnxruntime's quantizer."""
    nodes = onnx.load(path, format="protobuf", load_external_data=False).graph.node
    conversions = [node for node in nodes if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    return bool(conversions) and all(
        node.name.startswith(f"{node.output[0]}_{node.op_type}") for node in conversions
    )


_QDQ_FILE = FileType("an ONNX model from quantize_static", _is_own_output)


def quantize_static(
    model: Source,
    path: str | os.PathLike[str],
    batches: Iterable[Batch] | None = None,
    *,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    method: str = "minmax",
    percentile: float = 99.999,
    per_channel: bool = True,
    reduce_range: bool = False,
    signed_weights: bool = False,
    exclude: Collection[str] = (),
) -> None:
    """Write `model` to `path` with uint8 asymmetric activations, 8-bit symmetric weights and int32 biases.

    Pass `batches` to calibrate on, or the `ranges` from `calibrate`. A layer that cannot be
    quantized is an error unless `exclude` names it.

    Weights are uint8 with zero point 128, because onnxruntime's uint8 x int8 GEMM saturates without VNNI.
    `signed_weights` stores them as int8. `reduce_range` stores int8 within [-64, 64], which cannot saturate.
    """
    if (batches is None) == (ranges is None):
        raise ValueError("Pass either batches to calibrate on or ranges from calibrate(), but not both.")
    sources = [] if isinstance(model, onnx.ModelProto) else [model]
    with write_file(path, _QDQ_FILE, sources=sources) as temporary_path:
        if batches is not None:
            ranges = calibrate(model, batches, method, percentile=percentile, exclude=exclude)
        graph = Graph(model)
        placement = Placement(graph, exclude)
        writer = _Writer(graph, placement, ranges or {}, per_channel, reduce_range, signed_weights)
        temporary_path.write_bytes(writer.rewrite_model().SerializeToString())


def _replace_tiny_scales(scale: Any) -> Tensor:
    return np.where(scale < _MIN_SCALE, 1, scale).astype(np.float32)


def _compute_activation_qparams(
    name: str, ranges: Mapping[str, tuple[float, float]]
) -> tuple[Tensor, Tensor]:
    if name not in ranges:
        raise ValueError(f"ranges has no entry for {name!r}; calibrate this model with the same `exclude`.")
    low, high = map(float, ranges[name])
    if not -np.inf < low <= high < np.inf:
        raise ValueError(f"The range of {name!r} must be finite with low <= high, got {ranges[name]}.")
    low, high = min(low, 0), max(high, 0)
    scale = (high - low) / 255
    if scale > _FLOAT32_MAX:
        raise ValueError(f"The range of {name!r} must have a finite float32 scale, got {ranges[name]}.")
    return _replace_tiny_scales(scale), np.array(round(-low / scale) if scale >= _MIN_SCALE else 0, np.uint8)


class _Writer:
    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        ranges: Mapping[str, tuple[float, float]],
        per_channel: bool,
        reduce_range: bool,
        signed_weights: bool,
    ) -> None:
        self._graph, self._placement = graph, placement
        self._per_channel, self._max_code = per_channel, 64 if reduce_range else 127
        self._signed_weights = signed_weights or reduce_range
        self._qparams = {
            name: _compute_activation_qparams(observed_name, ranges)
            for name, observed_name in placement.activations.items()
        }
        self._multipliers: dict[str, Tensor] = {}
        for name in placement.smoothable if per_channel else ():
            if smoothing := compute_smoothing(name, ranges):
                self._multipliers[name] = smoothing.multipliers
                self._qparams[name] = _compute_activation_qparams(name, {name: smoothing.range})
        self._nodes: list[NodeProto] = []
        self._used_names = {
            *graph.consumers,
            *graph.producers,
            *graph.inputs,
            *(node.name for node in graph.nodes),
        }
        self._used_names |= {tensor.name for tensor in graph.model.graph.initializer}

    def rewrite_model(self) -> onnx.ModelProto:
        graph, layer_outputs = self._graph, {node.output[0] for node in self._placement.layers}
        dequantized = {name: name for name in self._placement.results}
        for node in graph.nodes:
            if node.output[0] in layer_outputs:
                if graph.is_constant(node.input[1]):
                    self._quantize_constants(node)
                for index, name in enumerate(node.input[:2]):
                    if name in self._qparams and name not in dequantized:
                        dequantized[name] = self._quantize_operand(name)
                    node.input[index] = dequantized.get(name, name)
            self._nodes.append(node)
            # The dequantized tensor takes the original name, so consumers and graph outputs are unchanged.
            for index, name in enumerate(node.output):
                if name in self._placement.results:
                    node.output[index] = self._make_unique_name(f"{name}_float")
                    self._add_qdq_pair(name, node.output[index], name)
        return self._remove_unused()

    def _quantize_operand(self, name: str) -> str:
        """Add a QDQ pair and return its output name. The float tensor remains for its other consumers."""
        source, result = name, self._make_unique_name(f"{name}_dequantized")
        if name in self._multipliers:
            source = self._make_unique_name(f"{name}_smoothed")
            self._add_node(
                "Mul", [name, self._add_initializer(f"{name}_multipliers", self._multipliers[name])], source
            )
        self._add_qdq_pair(name, source, result)
        return result

    def _add_qdq_pair(self, tensor_name: str, source: str, result: str) -> None:
        qparam_names = self._add_qparams(tensor_name, *self._qparams[tensor_name])
        codes_name = self._make_unique_name(f"{tensor_name}_quantized")
        self._add_node("QuantizeLinear", [source, *qparam_names], codes_name)
        self._add_node("DequantizeLinear", [codes_name, *qparam_names], result)

    def _quantize_constants(self, layer: NodeProto) -> None:
        graph, bias_name, attributes = self._graph, get_optional_input(layer, 2), get_attributes(layer)
        weight: Tensor = graph.get_constant(layer.input[1]) * np.float32(attributes.get("alpha", 1))
        if layer.input[0] in self._multipliers:
            weight = weight / self._multipliers[layer.input[0]][:, None]
        axis = get_channel_axis(layer, weight.ndim)
        channel_count = weight.shape[axis]
        bias = (
            graph.get_constant(bias_name) * np.float64(attributes.get("beta", 1))
            if graph.is_constant(bias_name)
            else None
        )
        if not (np.isfinite(weight).all() and (bias is None or np.isfinite(bias).all())):
            raise NonFiniteError(f"{describe_node(layer)} has a NaN or an infinity in its weight or bias.")

        is_per_channel = self._per_channel and (layer.op_type == "Conv" or weight.ndim == 2)
        reduced_axes = (
            tuple(index for index in range(weight.ndim) if index != axis) if is_per_channel else None
        )
        scale = _replace_tiny_scales(np.abs(weight).max(reduced_axes) / np.float64(self._max_code))
        input_scale = self._qparams[layer.input[0]][0]
        if bias is not None:
            rows = np.broadcast_to(bias, (*bias.shape[:-1], channel_count)).reshape(-1, channel_count)
            bias = rows[0] if len(rows) == 1 else rows
            # Near-zero weights would make the bias scale so small that the bias codes overflow int32.
            bias_amax = np.abs(rows).max(0 if is_per_channel else None)
            scale = _replace_tiny_scales(
                np.maximum(scale, np.maximum(bias_amax / _MAX_BIAS, 2 * _MIN_SCALE) / input_scale)
            )
            bias_scale = input_scale * scale
            if not np.isfinite(bias_scale).all():
                raise NonFiniteError(f"The bias scale of {describe_node(layer)} overflows float32.")
            codes = np.rint(bias / bias_scale).astype(np.int32)
            layer.input[2] = self._add_dequantized_constant(bias_name, codes, bias_scale, bias.ndim - 1)
        scales = np.broadcast_to(scale, channel_count)
        codes = quantize_per_channel(weight, scales, [0] * channel_count, axis, np.int8, rule="onnx")
        if not self._signed_weights:
            codes = codes.view(np.uint8) ^ np.uint8(_UINT8_ZERO_POINT)
        layer.input[1] = self._add_dequantized_constant(layer.input[1], codes, scale, axis)
        folded_attributes = ("alpha",) if bias is None else ("alpha", "beta")
        for attribute in layer.attribute:
            if attribute.name in folded_attributes:
                attribute.f = 1

    def _add_dequantized_constant(self, name: str, codes: Tensor, scale: Tensor, axis: int) -> str:
        zero_point = _UINT8_ZERO_POINT if codes.dtype == np.uint8 else 0
        qparam_names = self._add_qparams(name, scale, np.full(scale.shape, zero_point, codes.dtype))
        result, attributes = (
            self._make_unique_name(f"{name}_dequantized"),
            {"axis": axis} if scale.ndim else {},
        )
        self._add_node(
            "DequantizeLinear",
            [self._add_initializer(f"{name}_quantized", codes), *qparam_names],
            result,
            **attributes,
        )
        return result

    def _add_qparams(self, name: str, scale: Tensor, zero_point: Tensor) -> list[str]:
        return [
            self._add_initializer(f"{name}_scale", scale),
            self._add_initializer(f"{name}_zero_point", zero_point),
        ]

    def _add_initializer(self, name: str, array: Tensor) -> str:
        name = self._make_unique_name(name)
        self._graph.model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def _add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> None:
        self._nodes.append(
            helper.make_node(
                op_type, inputs, [output], self._make_unique_name(f"{output}_{op_type}"), **attributes
            )
        )

    def _make_unique_name(self, base_name: str) -> str:
        names = (f"{base_name}_{count}" if count else base_name for count in itertools.count())
        name = next(name for name in names if name not in self._used_names)
        self._used_names.add(name)
        return name

    def _remove_unused(self) -> onnx.ModelProto:
        """Remove dead nodes and initializers, including the float weights that have no consumer left."""
        model, live_names, nodes = self._graph.model, {*self._graph.outputs, *self._graph.inputs}, []
        for node in reversed(self._nodes):
            if not live_names.isdisjoint(node.output):
                nodes.append(node)
                live_names.update(
                    name for reader in (node, *iter_nested_nodes(node)) for name in reader.input
                )
        # Edited in place, so that metadata and sparse initializers are kept.
        for field in (model.graph.input, model.graph.initializer, model.graph.value_info):
            for index in reversed(range(len(field))):
                if field[index].name not in live_names:
                    del field[index]
        node_count = len(model.graph.node)
        model.graph.node.extend(reversed(nodes))
        del model.graph.node[:node_count]
        model.ir_version = max(model.ir_version, 4)  # before that, every constant had to be an input too
        return model
