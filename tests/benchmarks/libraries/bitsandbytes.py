"""bitsandbytes' NF4 kernels, as shipped in its wheel."""

import sys
from copy import deepcopy
from functools import partial

import torch

from tests.benchmarks.cases import as_array, build_cast_case, build_matmul_case
from tests.benchmarks.torch_tools import make_input_tensor
from tests.benchmarks.workloads import Cast, Linear

sys.modules["kernels"] = None  # with that package importable, bitsandbytes fetches a kernel from the hub
from bitsandbytes import functional, matmul_4bit  # noqa: E402


def quantize(x, group):
    return functional.quantize_4bit(x, blocksize=group, quant_type="nf4")


def dequantize(quantized):
    return functional.dequantize_4bit(*quantized)


def build_cast_cases(workload):
    if workload.format == "nf4":
        yield build_cast_case(
            workload, "nf4", make_input_tensor(workload), partial(quantize, group=workload.group), dequantize
        )


def build_linear_cases(workload):
    if workload.activations != "bf16":
        return
    x = make_input_tensor(workload)
    quantized = quantize(torch.from_numpy(workload.make_weight()).bfloat16(), workload.group)
    values = as_array(dequantize(quantized))
    if functional.has_avx512bf16():  # its fused kernel needs these instructions and a layout of its own
        quantized = functional._convert_weight_packed_for_cpu(*quantized)
    pack = partial(deepcopy, quantized)
    yield build_matmul_case(workload, "matmul_4bit (nf4)", lambda copy: matmul_4bit(x, *copy), pack, values)


CASES = {Cast: build_cast_cases, Linear: build_linear_cases}
