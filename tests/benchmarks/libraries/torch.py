"""Torch's own operators, which call FBGEMM and oneDNN."""

from functools import partial

import torch

from tests.benchmarks.cases import Case, build_cast_case, build_checker, build_matmul_case
from tests.benchmarks.torch_tools import make_input_tensor
from tests.benchmarks.workloads import Cast, IntMatmul, Linear, PerTensor, PointwiseConv, RequantizedMatmul

ENGINES = ("fbgemm", "onednn", "qnnpack")  # without VNNI the first two saturate


def build_cast_cases(workload):
    """The embedding operators keep a scale and an offset for each row, so a group is made a row."""
    width = {"int4": "4bit", "int8": "byte"}.get(workload.format)
    if width and workload.dtype == "f32":
        pair = (getattr(torch.ops.quantized, f"embedding_bag_{width}_{op}") for op in ("prepack", "unpack"))
        yield build_cast_case(
            workload, f"embedding_bag_{width}", make_input_tensor(workload).view(-1, workload.group), *pair
        )


def build_per_tensor_cases(workload):
    x, options = make_input_tensor(workload), (workload.scale, workload.zero_point, torch.quint8)
    direct = partial(torch.quantize_per_tensor, x, *options)
    run = direct if workload.dtype == "f32" else lambda: torch.quantize_per_tensor(x.float(), *options)
    yield Case("quantize_per_tensor", run, build_checker(workload))


def build_int_matmul_cases(workload):
    a, weight = torch.from_numpy(workload.make_input()), torch.from_numpy(workload.make_weight())
    yield build_matmul_case(workload, "_int_mm", partial(torch._int_mm, a), weight.T.clone)

    one, zero = torch.ones(1), torch.zeros(1, dtype=torch.int64)

    def qlinear(packed):  # it has no int32 output; with unit scales the floats are the sums
        return torch.ops.onednn.qlinear_pointwise(
            a, 1.0, 0, packed, one, zero, None, 1.0, 0, torch.float32, "none", [], ""
        )

    pack = partial(torch.ops.onednn.qlinear_prepack, weight, a.shape)
    yield build_matmul_case(workload, "oneDNN qlinear", qlinear, pack)


def make_quantized_operands(workload):
    wrap = torch._make_per_tensor_quantized_tensor
    x = wrap(torch.from_numpy(workload.make_input()), workload.input_scale, workload.input_zero_point)
    return x, wrap(torch.from_numpy(workload.make_weight()), workload.weight_scale, 0)


def build_requantized_matmul_cases(workload):
    x, weight = make_quantized_operands(workload)
    for engine in ENGINES:
        torch.backends.quantized.engine = engine  # packed weights remember it
        packed = torch.ops.quantized.linear_prepack(weight, None)
        run = partial(
            torch.ops.quantized.linear, x, packed, workload.output_scale, workload.output_zero_point
        )
        yield Case(f"quantized linear ({engine})", run, build_checker(workload))


def build_conv_cases(workload):
    """Its results are channels-last in memory, so the NCHW case includes a layout conversion."""
    is_channels_last, (x, weight) = workload.layout == "NHWC", make_quantized_operands(workload)
    x = x.permute(0, 3, 1, 2) if is_channels_last else x

    def convolve(packed):
        result = torch.ops.quantized.conv2d(x, packed, workload.output_scale, workload.output_zero_point)
        return result.permute(0, 2, 3, 1) if is_channels_last else result.contiguous()

    for engine in ENGINES:
        torch.backends.quantized.engine = engine
        packed = torch.ops.quantized.conv2d_prepack(weight, None, [1, 1], [0, 0], [1, 1], 1)
        yield Case(f"quantized conv2d ({engine})", partial(convolve, packed), build_checker(workload))


def build_linear_cases(workload):
    if (workload.format, workload.activations) != ("int4", "bf16"):
        return
    x = make_input_tensor(workload)
    codes, scales, values = workload.make_int4_weight()
    packed = torch._convert_weight_to_int4pack_for_cpu(torch.from_numpy(codes).flatten(1).int(), 1)
    scales_and_offsets = torch.zeros(*scales.T.shape, 2, dtype=torch.bfloat16)
    scales_and_offsets[..., 0] = torch.from_numpy(scales.T)

    def multiply(copy):
        return torch._weight_int4pack_mm_for_cpu(x, copy[0], workload.group, copy[1])

    yield build_matmul_case(
        workload, "int4pack_mm", multiply, lambda: (packed.clone(), scales_and_offsets.clone()), values
    )
    dense = torch.from_numpy(values).bfloat16
    yield build_matmul_case(workload, "dense bf16", partial(torch.nn.functional.linear, x), dense, values)


CASES = {
    Cast: build_cast_cases,
    PerTensor: build_per_tensor_cases,
    IntMatmul: build_int_matmul_cases,
    RequantizedMatmul: build_requantized_matmul_cases,
    PointwiseConv: build_conv_cases,
    Linear: build_linear_cases,
}
