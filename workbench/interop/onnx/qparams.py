"""The scales and zero points of QuantizeLinear and DequantizeLinear nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from workbench.interop.onnx.graphs import (
    Graph,
    Tensor,
    UnsupportedModelError,
    get_attributes,
    get_optional_input,
)
from workbench.ops import affine


@dataclass(frozen=True, eq=False)
class QParams:
    scale: Tensor  # 0-D, or 1-D with one scale per index along `axis`
    zero_point: Tensor
    axis: int

    def quantize(self, x: Tensor) -> Any:
        if self.scale.ndim:
            return affine.quantize_per_channel(x, self.scale, self.zero_point, self.axis, self.dtype, "onnx")
        return affine.quantize_per_tensor(x, self.scale, self.zero_point, self.dtype, "onnx")

    def dequantize(self, codes: Tensor) -> Any:
        if codes.itemsize == 1 and not self.scale.ndim:
            return affine.dequantize_per_tensor(codes, self.scale, self.zero_point)
        shape = [-1 if axis == self.axis % codes.ndim else 1 for axis in range(codes.ndim)]
        centered = codes.astype(np.int64) - self.zero_point.reshape(shape)
        return centered.astype(np.float32) * self.scale.reshape(shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.zero_point.dtype

    def is_equivalent_to(self, other: "QParams") -> bool:
        """Return whether both are per-tensor and map every value to the same code."""
        if self.scale.ndim or other.scale.ndim or self.dtype != other.dtype:
            return False
        return bool(self.scale == other.scale and self.zero_point == other.zero_point)


def read_qparams(graph: Graph, node: NodeProto) -> QParams:
    attributes, zero_point_name = get_attributes(node), get_optional_input(node, 2)
    if not all(graph.is_constant(name) for name in node.input[1:] if name):
        raise UnsupportedModelError("its scale or zero point is not a constant")
    scale, source = graph.get_constant(node.input[1]), node.input[0]
    if zero_point_name:
        zero_point = graph.get_constant(zero_point_name)
    elif node.op_type == "QuantizeLinear":
        dtype = helper.tensor_dtype_to_np_dtype(attributes.get("output_dtype") or TensorProto.UINT8)
        zero_point = np.zeros(scale.shape, dtype)
    else:
        element_type = graph.infer_element_types().get(source) or TensorProto.UINT8
        zero_point = np.zeros(scale.shape, helper.tensor_dtype_to_np_dtype(element_type))
    if scale.dtype != np.float32 or zero_point.dtype not in (np.uint8, np.int8, np.int32):
        raise UnsupportedModelError(f"{zero_point.dtype} codes with {scale.dtype} scales are not supported")
    if attributes.get("block_size"):
        raise UnsupportedModelError(
            f"blocked scales are not supported, got block_size={attributes['block_size']}"
        )
    if not (np.isfinite(scale) & (scale > 0)).all():
        raise UnsupportedModelError("its scale is not positive and finite")
    if scale.size == 1:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    return QParams(scale, zero_point, attributes.get("axis", 1))
