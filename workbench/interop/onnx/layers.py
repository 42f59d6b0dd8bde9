"""Conv, Gemm and MatMul on the integer kernels."""

from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from workbench.interop.onnx.graphs import Tensor, UnsupportedModelError, get_attributes, get_channel_axis
from workbench.interop.onnx.qparams import QParams
from workbench.interop.onnx.windows import SlidingWindow
from workbench.ops.matmul.conv import int_conv2d, prepack_conv2d
from workbench.ops.matmul.integer import Requantize, ScaleToFloat, int_matmul, prepack

_MAX_PRODUCT = 255 * 255


class Operand(NamedTuple):
    """The input of a DequantizeLinear."""

    name: str
    qparams: QParams
    codes: Tensor | None  # None unless the input is a constant


class IntegerLayer:
    """Maps the codes of the tensors in `inputs` to codes with `output_qparams`, or to floats.

    `bias` is added to the int32 accumulators if it has their scale and cannot overflow them. Otherwise
    `has_float_bias` is set, and `inputs` ends with the dequantized bias, which is added after scaling.
    """

    def __init__(
        self,
        node: NodeProto,
        x: Operand,
        weight: Operand,
        bias: Operand | None,
        output_qparams: QParams | None,
    ) -> None:
        self._attributes, self._is_conv = get_attributes(node), node.op_type == "Conv"
        _validate_operands(node, x, weight)
        self._zero_points = int(x.qparams.zero_point), _collapse_to_scalar(weight.qparams.zero_point)
        self._packed: Any = None
        codes = weight.codes
        if codes is not None and self._is_conv:
            self._kernel = codes.shape[2:]
            self._packed = prepack_conv2d(codes if codes.ndim == 4 else codes[:, :, None])
        elif codes is not None and codes.ndim == 2:
            self._packed = prepack(codes.T if self._attributes.get("transB") else codes)
        self.inputs = [x.name] if self._packed else [x.name, weight.name]

        accumulator_scale = (
            np.float32(self._attributes.get("alpha", 1)) * x.qparams.scale * weight.qparams.scale
        )
        has_bias = len(node.input) > 2 and bool(node.input[2])
        integer_bias = self._get_integer_bias(node, bias, codes, accumulator_scale)
        self._bias = 0 if integer_bias is None else _collapse_to_scalar(integer_bias)
        self.has_float_bias = has_bias and integer_bias is None
        self.inputs += node.input[2:] * self.has_float_bias
        self.requantizes = output_qparams is not None and not self.has_float_bias
        self._epilogue: Requantize | ScaleToFloat = ScaleToFloat(_collapse_to_scalar(accumulator_scale))
        if output_qparams and self.requantizes:
            self._epilogue = Requantize(
                _collapse_to_scalar(accumulator_scale / output_qparams.scale),
                int(output_qparams.zero_point),
                output_qparams.dtype,
            )

    def _get_integer_bias(
        self, node: NodeProto, bias: Operand | None, weight: Tensor | None, accumulator_scale: Tensor
    ) -> Tensor | None:
        if bias is None or bias.codes is None or weight is None or self._attributes.get("beta", 1) != 1:
            return None
        channel_count, bias_codes = (
            weight.shape[get_channel_axis(node, weight.ndim)],
            bias.codes.astype(np.int64),
        )
        if (
            bias_codes.shape not in ((), (1,), (channel_count,), (1, channel_count))
            or bias.qparams.zero_point.any()
        ):
            return None
        fits_int32 = np.abs(bias_codes).max() + weight.size // channel_count * _MAX_PRODUCT < 2**31
        return (
            bias_codes.ravel()
            if fits_int32 and np.allclose(bias.qparams.scale, accumulator_scale, rtol=1e-6, atol=0)
            else None
        )

    def __call__(self, x: Tensor, *other_inputs: Tensor) -> Any:
        result = self._convolve(x) if self._is_conv else self._multiply(x, self._packed or other_inputs[0])
        if not self.has_float_bias:
            return result
        bias = other_inputs[-1].reshape(-1, *[1] * (x.ndim - 2)) if self._is_conv else other_inputs[-1]
        return result + self._attributes.get("beta", 1) * bias

    def _convolve(self, x: Tensor) -> Any:
        window, is_1d = SlidingWindow(self._attributes, x.shape[2:], self._kernel), x.ndim == 3
        result = int_conv2d(
            x[:, :, None] if is_1d else x,
            self._packed,
            stride=[1] * is_1d + window.strides,
            padding=(0, window.pads[0], 0, window.pads[1]) if is_1d else window.pads,
            dilation=[1] * is_1d + window.dilations,
            groups=self._attributes.get("group", 1),
            x_zero_point=self._zero_points[0],
            weight_zero_point=self._zero_points[1],
            bias=self._bias,
            epilogue=self._epilogue,
        )
        return result[:, :, 0] if is_1d else result

    def _multiply(self, a: Tensor, b: Any) -> Any:
        a = a.T if self._attributes.get("transA") else a
        if not self._packed:
            b = b.T if self._attributes.get("transB") else b
            if b.ndim == 1:
                return self._multiply(a, b[:, None])[..., 0]
            if b.ndim > 2:
                batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
                a, b = (np.broadcast_to(operand, (*batch_shape, *operand.shape[-2:])) for operand in (a, b))
                results = np.stack([self._multiply(a[index], b[index]) for index in np.ndindex(batch_shape)])
                return results.reshape(*batch_shape, *results.shape[1:])
        a_zero_point, b_zero_point = self._zero_points
        rows = a.reshape(-1, a.shape[-1])
        result = int_matmul(
            rows,
            b,
            a_zero_point=a_zero_point,
            b_zero_point=b_zero_point,
            bias=self._bias,
            epilogue=self._epilogue,
        )
        return result.reshape(*a.shape[:-1], b.shape[1])


def _collapse_to_scalar(values: Tensor) -> Any:
    """Return a Python scalar if all values are equal, which is cheaper to pass to a kernel."""
    first = values.flat[0]
    return first.item() if (values == first).all() else np.array(values)


def _validate_operands(node: NodeProto, x: Operand, weight: Operand) -> None:
    codes, qparams = weight.codes, weight.qparams
    if x.qparams.dtype.itemsize > 1 or qparams.dtype.itemsize > 1:
        raise UnsupportedModelError(f"its operands are not 8-bit, got {x.qparams.dtype} and {qparams.dtype}")
    if x.qparams.scale.ndim:
        raise UnsupportedModelError("its input has per-channel scales")
    if node.op_type == "Conv" and (codes is None or codes.ndim > 4):
        raise UnsupportedModelError("its weight is not a constant with one or two spatial axes")
    if qparams.scale.ndim and (
        codes is None or codes.ndim == 1 or qparams.axis % codes.ndim != get_channel_axis(node, codes.ndim)
    ):
        raise UnsupportedModelError("its weight's scales are not per output channel")
