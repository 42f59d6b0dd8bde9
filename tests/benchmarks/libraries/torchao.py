"""torchao, eager and, where it compiles on the CPU, under torch.compile."""

import torch
from torchao.prototype.mx_formats import kernels as mx_kernels
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
from torchao.quantization import quant_primitives as primitives
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

from tests.benchmarks.cases import Case, build_cast_case
from tests.benchmarks.torch_tools import compile_static, make_input_tensor
from tests.benchmarks.workloads import Cast, Sweep

EAGER_ONLY = ("mxfp4", "nf4")


def build_integer_codec(bits, group, dtype):
    block, grid = (1, group), (torch.uint8, 0, 2**bits - 1)

    def encode(x):
        scale, zero_point = primitives.choose_qparams_affine(
            x, primitives.MappingType.ASYMMETRIC, block, *grid
        )
        return primitives.quantize_affine(x, block, scale, zero_point, *grid), scale, zero_point

    def decode(quantized):
        codes, scale, zero_point = quantized
        return primitives.dequantize_affine(codes, block, scale, zero_point, *grid, output_dtype=dtype)

    return encode, decode


def add_nibble_packing(encode, decode):
    def packed_encode(x):
        codes, *parameters = encode(x)
        first, second = codes.chunk(2, 1)
        return first | second << 4, *parameters

    def packed_decode(quantized):
        codes, *parameters = quantized
        return decode((torch.cat([codes & 15, codes >> 4], 1), *parameters))

    return packed_encode, packed_decode


def build_codec(format, group, dtype):
    """Return (encoder, decoder) for a matrix with one group per row, or None for an unsupported format."""
    if format.startswith("int"):
        return build_integer_codec(int(format[3:]), group, dtype)

    def encode_e4m3(x):
        scale = primitives._choose_scale_float8(x, [1, group])
        return primitives._quantize_affine_float8(x, scale), scale

    def encode_e2m1(x):
        scale = x.abs().amax(1, keepdim=True) / 6
        return mx_kernels.f32_to_f4_unpacked(x / scale), scale

    return {
        "e4m3": (encode_e4m3, lambda quantized: primitives._dequantize_affine_float8(*quantized, dtype)),
        "e2m1": (encode_e2m1, lambda quantized: mx_kernels.f4_unpacked_to_f32(quantized[0]) * quantized[1]),
        "mxfp4": (lambda x: MXTensor.to_mx(x, torch.float4_e2m1fn_x2, group), lambda q: q.dequantize(dtype)),
        "nvfp4": (lambda x: NVFP4Tensor.to_nvfp4(x), lambda q: q.dequantize(dtype)),
        "nf4": (lambda x: to_nf4(x, group), lambda q: q.get_original_weight()),
    }.get(format)


def build_cast_cases(workload):
    x = make_input_tensor(workload).view(-1, workload.group)
    if pair := build_codec(workload.format, workload.group, x.dtype):
        pair = add_nibble_packing(*pair) if workload.format == "int4" else pair
        yield build_cast_case(workload, "eager", x, *pair)
        if workload.format not in EAGER_ONLY:
            yield build_cast_case(workload, "compiled", x, *map(compile_static, pair))


def build_sweep_cases(workload):
    tensors = workload.make_input()
    codecs = [(group, *build_codec(format, group, torch.float32)) for format, group in workload.schemes]

    def run_sweep():
        squared_errors, max_errors = torch.zeros(2, len(tensors), len(codecs))
        for row, tensor in enumerate(tensors.values()):
            values = tensor.float()
            for column, (group, encode, decode) in enumerate(codecs):
                groups = values.view(-1, group)
                error = decode(encode(groups)) - groups
                squared_errors[row, column], max_errors[row, column] = error.square().sum(), error.abs().max()
        return squared_errors

    yield Case("eager loop", run_sweep, lambda squared_errors: workload.check(squared_errors.sum(0).numpy()))


CASES = {Cast: build_cast_cases, Sweep: build_sweep_cases}
