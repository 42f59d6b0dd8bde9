"""The workbench, through its public API."""

from functools import partial

import torch

import workbench as wb
from tests.benchmarks.cases import Case, as_array, build_cast_case, build_checker, build_matmul_case
from tests.benchmarks.torch_tools import make_input_tensor
from tests.benchmarks.workloads import (
    BitMatmul,
    BlockCast,
    Cast,
    DeepSpeedCast,
    IntMatmul,
    Linear,
    PerTensor,
    PointwiseConv,
    RequantizedMatmul,
    StochasticCast,
    Sweep,
)
from workbench.interop import deepspeed, tilekernels


def build_scheme(format, group):
    if format.startswith("int"):
        return wb.scheme(format, group=group, symmetric=False)
    return wb.scheme(format, group=group) if format.startswith("e") else wb.scheme(format)


def build_cast_cases(workload, rounding="nearest"):
    x, scheme = make_input_tensor(workload), build_scheme(workload.format, workload.group)
    scheme = wb.scheme(scheme, rounding=rounding, scale_levels=1 if workload.one_level else None)
    yield build_cast_case(
        workload, "", x, lambda x: wb.quantize(x, scheme), lambda q: q.dequantize(dtype=x.dtype)
    )


def build_block_cast_cases(workload):
    encode = partial(tilekernels.cast, fmt=workload.format, block_size=workload.block)
    yield build_cast_case(
        workload,
        "",
        make_input_tensor(workload),
        encode,
        lambda q: tilekernels.cast_back(q, "bf16", workload.block),
    )


def build_deepspeed_cases(workload):
    x = make_input_tensor(workload).half()
    options = x.numel() // workload.group, int(workload.format[3:]), deepspeed.QuantizationType.Asymmetric
    yield build_cast_case(
        workload,
        "",
        x,
        lambda x: deepspeed.quantize(x, *options),
        lambda q: deepspeed.dequantize(*q, *options),
    )


def build_per_tensor_cases(workload):
    run = partial(wb.quantize_per_tensor, make_input_tensor(workload), workload.scale, workload.zero_point)
    yield Case("", run, build_checker(workload))


def build_sweep_cases(workload):
    schemes = [build_scheme(*pair) for pair in workload.schemes]

    def check(table):
        squared_errors = (table["mse"] * table["values"]).groupby(table["scheme"]).sum()
        return workload.check([squared_errors[str(scheme)] for scheme in schemes])

    yield Case("", partial(wb.sweep, workload.make_input(), schemes=schemes, progress=False), check)


def build_int_matmul_cases(workload):
    a, b = torch.from_numpy(workload.make_input()), torch.from_numpy(workload.make_weight()).T
    yield build_matmul_case(workload, "", partial(wb.int_matmul, a), lambda: wb.prepack(b.clone()))


def build_bit_matmul_cases(workload):
    a, w = (wb.bitpack(torch.from_numpy(bits), 1) for bits in (workload.make_input(), workload.make_weight()))
    yield Case("", partial(wb.bit_matmul, a, w), build_checker(workload))


def build_requantized_matmul_cases(workload):
    a, b = torch.from_numpy(workload.make_input()), wb.prepack(workload.make_weight().T)
    epilogue = wb.Requantize(workload.multiplier, workload.output_zero_point)
    run = partial(wb.int_matmul, a, b, a_zero_point=workload.input_zero_point, epilogue=epilogue)
    yield Case("", run, build_checker(workload))


def build_conv_cases(workload):
    x, weight = torch.from_numpy(workload.make_input()), wb.prepack_conv2d(workload.make_weight())
    options = {"layout": workload.layout, "x_zero_point": workload.input_zero_point}
    epilogue = wb.Requantize(workload.multiplier, workload.output_zero_point)
    yield Case("", partial(wb.int_conv2d, x, weight, epilogue=epilogue, **options), build_checker(workload))


def build_linear_cases(workload):
    pack = partial(
        wb.quantize, torch.from_numpy(workload.make_weight()), build_scheme(workload.format, workload.group)
    )
    activations = "int8" if workload.activations == "int8" else None
    multiply = partial(wb.linear, make_input_tensor(workload), activations=activations)
    yield build_matmul_case(workload, "", multiply, pack, as_array(pack().dequantize()))


CASES = {
    Cast: build_cast_cases,
    BlockCast: build_block_cast_cases,
    DeepSpeedCast: build_deepspeed_cases,
    StochasticCast: partial(build_cast_cases, rounding="stochastic"),
    PerTensor: build_per_tensor_cases,
    Sweep: build_sweep_cases,
    IntMatmul: build_int_matmul_cases,
    RequantizedMatmul: build_requantized_matmul_cases,
    PointwiseConv: build_conv_cases,
    BitMatmul: build_bit_matmul_cases,
    Linear: build_linear_cases,
}
