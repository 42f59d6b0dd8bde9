"""Plain formulas under torch.compile, in the forms that its CPU backend optimizes best."""

from functools import partial

import torch

from tests.benchmarks.cases import Case, build_cast_case, build_checker
from tests.benchmarks.torch_tools import compile_static, make_input_tensor
from tests.benchmarks.workloads import BlockCast, Cast, DeepSpeedCast, PerTensor, Sweep

# largest value, smallest normal value, mantissa bits
SMALL_FLOATS = {"e4m3": (448.0, 2.0**-6, 3), "e2m1": (6.0, 1.0, 1)}
FLOAT32_EXPONENT_MASK = 0x7F800000


def quantize_to_integers(groups, bits):
    max_code = 2**bits - 1
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    scale = (high - low) / max_code
    inverse = 1 / scale
    zero_point = (-low * inverse).round()
    return ((groups * inverse).round() + zero_point).clamp(0, max_code), scale, zero_point


def build_cast_cases(workload):
    if workload.format not in ("int4", "int8"):
        return
    x, bits = make_input_tensor(workload).view(-1, workload.group), int(workload.format[3:])
    dtype = x.dtype

    def encode(groups):
        levels, scale, zero_point = quantize_to_integers(groups.float(), bits)
        if bits == 4:  # pairing a group's halves keeps the loads contiguous
            first, second = levels.chunk(2, 1)
            levels = first + 16 * second
        return levels.to(torch.uint8), scale, zero_point

    def decode(quantized):
        codes, scale, zero_point = quantized
        parts = (codes & 15, codes >> 4) if bits == 4 else (codes,)
        return torch.cat([((part.float() - zero_point) * scale).to(dtype) for part in parts], 1)

    yield build_cast_case(workload, "formula", x, compile_static(encode), compile_static(decode))


def build_block_cast_cases(workload):
    x, (rows, columns) = make_input_tensor(workload), workload.block

    def encode(blocks):
        float_blocks = blocks.float()
        scale = float_blocks.abs().amax((1, 3), keepdim=True) / SMALL_FLOATS["e4m3"][0]
        return (float_blocks * (1 / scale)).to(torch.float8_e4m3fn), scale

    def decode(quantized):
        return (quantized[0].float() * quantized[1]).to(x.dtype)

    blocks = x.view(len(x) // rows, rows, -1, columns)
    yield build_cast_case(workload, "formula", blocks, compile_static(encode), compile_static(decode))


def build_per_tensor_cases(workload):
    inverse, zero_point = 1 / workload.scale, workload.zero_point

    def formula(x):
        return (x.float() * inverse + zero_point).round().clamp(0, 255).to(torch.uint8)

    yield Case(
        "formula", partial(compile_static(formula), make_input_tensor(workload)), build_checker(workload)
    )


def fake_quantize(groups, format):
    if format.startswith("int"):
        levels, scale, zero_point = quantize_to_integers(groups, int(format[3:]))
        return (levels - zero_point) * scale
    largest, smallest_normal, mantissa_bits = SMALL_FLOATS[format]
    scale = groups.abs().amax(1, keepdim=True) / largest
    scaled = groups * (1 / scale)
    binade = (scaled.view(torch.int32) & FLOAT32_EXPONENT_MASK).view(torch.float32)
    step = binade.clamp(min=smallest_normal) / 2**mantissa_bits
    return (scaled / step).round() * step * scale


def build_sweep_cases(workload):
    tensors = [tensor.flatten() for tensor in workload.make_input().values()]

    def compute_errors(values, format, group):
        groups = values.view(-1, group).float()
        error = fake_quantize(groups, format) - groups
        return error.square().sum(1).sum(), error.abs().amax(1).amax()

    def compute_all_errors(values, measure=compute_errors):
        return [measure(values, *scheme) for scheme in workload.schemes]

    def check(rows):
        return workload.check(torch.tensor(rows)[..., 0].sum(0).numpy())

    variants = {
        "formula, a graph a scheme": partial(compute_all_errors, measure=compile_static(compute_errors)),
        "formula, one graph": compile_static(compute_all_errors),
    }
    for label, variant in variants.items():
        yield Case(label, lambda variant=variant: [variant(values) for values in tensors], check)


CASES = {
    Cast: build_cast_cases,
    DeepSpeedCast: build_cast_cases,
    BlockCast: build_block_cast_cases,
    PerTensor: build_per_tensor_cases,
    Sweep: build_sweep_cases,
}
