"""onnxruntime: graphs of one operator, whose weights it packs once, and its native quantizers."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import _pybind_state as native
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

from tests.benchmarks.cases import Case, build_cast_case, build_checker, get_thread_count
from tests.benchmarks.workloads import (
    MATRIX_SIZE,
    Cast,
    IntMatmul,
    Linear,
    PerTensor,
    PointwiseConv,
    RequantizedMatmul,
)

CONTRIB = "com.microsoft"


def build_session_call(operator, x, constants, output_dtype, copies=1, **attributes):
    """Return a call that applies the operator to `x` once for each copy of the constants."""

    def get_tensor_type(dtype):
        return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    nodes, initializers, outputs = [], [], []
    for copy in range(copies):
        names = [f"constant_{copy}_{position}" for position in range(len(constants))]
        for name, constant in zip(names, constants, strict=True):
            # Equal constants would be merged and stay in cache. Copy 0, the one checked, is not rolled.
            initializers.append(numpy_helper.from_array(np.roll(constant, copy), name))
        nodes.append(helper.make_node(operator, ["x", *names], [f"y_{copy}"], **attributes))
        outputs.append(helper.make_tensor_value_info(f"y_{copy}", get_tensor_type(output_dtype), None))
    inputs = [helper.make_tensor_value_info("x", get_tensor_type(x.dtype), x.shape)]
    model = helper.make_model(
        helper.make_graph(nodes, operator, inputs, outputs, initializers),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_thread_count()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {"x": x}
    return lambda: session.run(None, feed)[0]


def build_nf4_case(workload):
    codes = np.zeros(MATRIX_SIZE**2 // 2, np.uint8)
    scales = np.zeros(MATRIX_SIZE**2 // workload.group, np.float32)
    nf4 = MatMulBnb4Quantizer.NF4

    def encode(x):
        native.quantize_matmul_bnb4(codes, x, scales, workload.group, nf4, MATRIX_SIZE, MATRIX_SIZE)
        return [codes, scales]

    def decode(constants):  # the matmul is the only available decoder
        layout = {"K": MATRIX_SIZE, "N": MATRIX_SIZE, "block_size": workload.group, "quant_type": nf4}
        identity = np.eye(MATRIX_SIZE, dtype=np.float32)
        return build_session_call("MatMulBnb4", identity, constants, np.float32, domain=CONTRIB, **layout)().T

    return build_cast_case(workload, "quantize_matmul_bnb4", workload.make_input(), encode, decode)


def build_int8_decode_case(workload):
    groups = workload.make_input().reshape(-1, workload.group)
    scales = np.abs(groups).max(1) / 127
    codes = np.rint(groups / scales[:, None]).astype(np.int8)
    run = build_session_call("DequantizeLinear", codes, [scales], np.float32, axis=0)
    return Case("DequantizeLinear", run, build_checker(workload))


def build_cast_cases(workload):
    if workload.name == "quantize f32 to nf4":
        yield build_nf4_case(workload)
    if workload.name == "dequantize int8 to f32":
        yield build_int8_decode_case(workload)


def build_per_tensor_cases(workload):
    if workload.dtype == "f32":
        constants = [np.float32(workload.scale), np.uint8(workload.zero_point)]
        yield Case(
            "QuantizeLinear",
            build_session_call("QuantizeLinear", workload.make_input(), constants, np.uint8),
            build_checker(workload),
        )


def build_int_matmul_cases(workload):
    """Without VNNI its u8 x s8 kernel saturates; the same weights offset into u8 give exact sums."""
    b = workload.make_weight().T.copy()
    variants = {"u8 x s8": [b], "u8 x u8": [b.view(np.uint8) ^ 128, np.uint8(0), np.uint8(128)]}
    for label, constants in variants.items():
        run = build_session_call("MatMulInteger", workload.make_input(), constants, np.int32, workload.copies)
        yield Case(f"MatMulInteger {label}", run, build_checker(workload))


def build_requantized_cases(workload, operator, weight, **attributes):
    """Yield the same two operand variants as `build_int_matmul_cases`."""
    variants = {"u8 x s8": (weight, np.int8(0)), "u8 x u8": (weight.view(np.uint8) ^ 128, np.uint8(128))}
    for label, (codes, zero_point) in variants.items():
        constants = [
            *(np.float32(workload.input_scale), np.uint8(workload.input_zero_point)),
            *(codes, np.float32(workload.weight_scale), zero_point),
            *(np.float32(workload.output_scale), np.uint8(workload.output_zero_point)),
        ]
        run = build_session_call(operator, workload.make_input(), constants, np.uint8, **attributes)
        yield Case(f"{operator} {label}", run, build_checker(workload))


def build_requantized_matmul_cases(workload):
    return build_requantized_cases(workload, "QLinearMatMul", workload.make_weight().T.copy())


def build_conv_cases(workload):
    options = {"domain": CONTRIB, "channels_last": 1} if workload.layout == "NHWC" else {}
    return build_requantized_cases(workload, "QLinearConv", workload.make_weight(), **options)


def build_linear_cases(workload):
    if (workload.format, workload.activations) != ("int4", "int8"):
        return
    codes, scales, values = workload.make_int4_weight()
    constants = [codes[..., 0::2] | codes[..., 1::2] << 4, scales]
    layout = {"K": workload.k, "N": workload.n, "bits": 4, "block_size": workload.group, "domain": CONTRIB}
    for label, level in (("int8", 4), ("f32", 0)):
        run = build_session_call(
            "MatMulNBits",
            workload.make_input(),
            constants,
            np.float32,
            workload.copies,
            accuracy_level=level,
            **layout,
        )
        yield Case(f"MatMulNBits ({label} activations)", run, build_checker(workload, values))


CASES = {
    Cast: build_cast_cases,
    PerTensor: build_per_tensor_cases,
    IntMatmul: build_int_matmul_cases,
    RequantizedMatmul: build_requantized_matmul_cases,
    PointwiseConv: build_conv_cases,
    Linear: build_linear_cases,
}
