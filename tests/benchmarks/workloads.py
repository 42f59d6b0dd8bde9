"""Benchmark workloads: their inputs, result checks and minimum time at the hardware limits.

Inputs are seeded NumPy arrays, so every library's process builds the same ones.
"""

from dataclasses import dataclass, field
from math import isqrt, prod
from typing import NamedTuple

import ml_dtypes
import numpy as np

MATRIX_SIZE = 4096
COLD_BYTES = 256 << 20  # several times the usual last-level cache
ITEM_BYTES = {"f32": 4, "bf16": 2}


class Format(NamedTuple):
    group: int
    bits_per_value: float
    min_sqnr_db: float  # about half a decibel under a correct round trip of normal values


# The integer formats are asymmetric, as their peers are.
FORMATS = {
    "int2": Format(128, 2.14, 5.4),
    "int3": Format(128, 3.15, 12.8),
    "int4": Format(128, 4.16, 19.4),
    "int8": Format(128, 8.19, 42.5),  # lower, since bfloat16 arithmetic costs a decibel here
    "e4m3": Format(128, 8.13, 31.0),
    "mxfp4": Format(32, 4.25, 18.2),
    "nvfp4": Format(16, 4.5, 19.9),
    "nf4": Format(64, 4.5, 20.2),
    "q4_0": Format(32, 4.5, 20.8),
    "q8_0": Format(32, 8.5, 44.4),
    "q4_k": Format(256, 4.5, 22.4),
    "iq4_nl": Format(32, 4.5, 21.8),
}


class CheckResult(NamedTuple):
    is_correct: bool
    detail: str


def make_normal(shape, dtype="f32", seed=0):
    """Return normally distributed float32 values that are exactly representable in `dtype`."""
    x = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return x.astype(ml_dtypes.bfloat16).astype(np.float32) if dtype == "bf16" else x


def sum_squares(x):
    return np.square(x).sum(dtype=np.float64)


def check_sqnr(actual, expected, min_sqnr_db):
    with np.errstate(divide="ignore"):
        sqnr_db = 10 * np.log10(
            sum_squares(expected) / sum_squares(actual.reshape(expected.shape) - expected)
        )
    return CheckResult(bool(sqnr_db >= min_sqnr_db), f"{sqnr_db:.1f} dB")


class Workload:
    """The base workload. Subclasses define `name`, `read_bytes`, `written_bytes` and `check`."""

    operations = 0
    copies = 1  # repetitions per timed call, each on its own copy of the weights

    def estimate_min_seconds(self, limits):
        return limits.estimate_transfer_seconds(self.read_bytes, self.written_bytes)

    def format_rate(self, seconds):
        return f"{(self.read_bytes + self.written_bytes) / seconds / 1e9:.1f} GB/s"


@dataclass
class Cast(Workload):
    """A 4096 x 4096 matrix of `dtype` to packed codes and scales, or the reverse if `is_dequantize`."""

    format: str
    dtype: str
    is_dequantize: bool
    one_level: bool = field(default=False, kw_only=True)  # NVFP4 as its peers do it, with no tensor scale

    def __post_init__(self):
        self.group = FORMATS[self.format].group
        endpoints = [self.dtype, self.format]
        sizes = [
            MATRIX_SIZE**2 * ITEM_BYTES[self.dtype],
            int(MATRIX_SIZE**2 * FORMATS[self.format].bits_per_value / 8),
        ]
        step = -1 if self.is_dequantize else 1
        self.name = f"{'dequantize' if self.is_dequantize else 'quantize'} {' to '.join(endpoints[::step])}"
        self.name += ", one level" * self.one_level
        self.read_bytes, self.written_bytes = sizes[::step]

    def make_input(self):
        return make_normal((MATRIX_SIZE, MATRIX_SIZE), self.dtype)

    def check(self, round_trip):
        return check_sqnr(round_trip, self.make_input(), FORMATS[self.format].min_sqnr_db)


@dataclass
class BlockCast(Cast):
    """TileKernels' casts, with a float32 scale for each `block`."""

    block: tuple[int, int]

    def __post_init__(self):
        super().__post_init__()
        self.name += f", TileKernels {self.block[0]}x{self.block[1]}"


@dataclass
class DeepSpeedCast(Cast):
    """DeepSpeed's asymmetric quantizer. It takes and returns float16, which moves as many bytes as bf16."""

    def __post_init__(self):
        super().__post_init__()
        self.name = f"{self.name.replace('bf16', 'f16')}, DeepSpeed"


@dataclass
class StochasticCast(Cast):
    def __post_init__(self):
        super().__post_init__()
        self.name = f"stochastic {self.dtype} to {self.format}"

    def check(self, round_trip):
        """Stochastic rounding doubles the squared error, and a little more on an uneven grid."""
        return check_sqnr(round_trip, self.make_input(), FORMATS[self.format].min_sqnr_db - 3.5)


@dataclass
class PerTensor(Workload):
    """Affine quantization to uint8 with a given scale and zero point."""

    shape: tuple[int, int]
    dtype: str
    scale = 0.03
    zero_point = 128

    def __post_init__(self):
        self.name = f"per-tensor {self.dtype} {self.shape[0]}x{self.shape[1]}"
        self.written_bytes = prod(self.shape)
        self.read_bytes = self.written_bytes * ITEM_BYTES[self.dtype]

    def make_input(self):
        return make_normal(self.shape, self.dtype)

    def check(self, codes):
        exact = np.clip(self.make_input().astype(np.float64) / self.scale + self.zero_point, 0, 255)
        max_error = np.abs(codes - exact).max()
        return CheckResult(
            bool(max_error < 0.501), f"off by {max_error:.3f} steps"
        )  # libraries differ on near ties


@dataclass
class Sweep(Workload):
    """The error of twelve schemes, on one matrix of normal values or on every weight of a hub model."""

    model: str | None = None
    formats = ("int3", "int4", "int6", "int8", "e4m3", "e2m1")
    groups = (32, 64)
    written_bytes = 0

    def __post_init__(self):
        self.name = f"sweep {self.model.split('/')[-1] if self.model else '16M values'}"
        self.schemes = [(format, group) for group in self.groups for format in self.formats]

    @property
    def read_bytes(self):
        return sum(tensor.nbytes for tensor in self.make_input().values())

    def make_input(self):
        """Return in-memory torch tensors by name."""
        import torch

        from workbench.sources import load

        if self.model is None:
            return {"normal": torch.from_numpy(make_normal((MATRIX_SIZE, MATRIX_SIZE)))}
        return {name: tensor.clone() for name, tensor in load(self.model).items()}

    def check(self, squared_errors):
        """Compare each scheme's summed squared error with an estimate from every 17th group."""
        values = np.concatenate([tensor.float().numpy().ravel() for tensor in self.make_input().values()])
        expected = []
        for format, group in self.schemes:
            x = values.reshape(-1, group)[::17]
            expected.append(17 * sum_squares(_fake_quantize(x, format) - x))
        max_error_db = np.abs(10 * np.log10(np.divide(squared_errors, expected))).max()
        return CheckResult(bool(max_error_db < 0.6), f"within {max_error_db:.2f} dB")  # scale types differ


def _fake_quantize(x, format):
    """Quantize and dequantize `x` with one scale per row."""
    if format.startswith("int"):
        max_code = 2 ** int(format[3:]) - 1
        low, high = x.min(1, keepdims=True, initial=0), x.max(1, keepdims=True, initial=0)
        scale = (high - low) / max_code
        zero_point = np.rint(-low / scale)
        return (np.clip(np.rint(x / scale) + zero_point, 0, max_code) - zero_point) * scale
    dtype = {"e4m3": ml_dtypes.float8_e4m3fn, "e2m1": ml_dtypes.float4_e2m1fn}[format]
    scale = np.abs(x).max(1, keepdims=True) / float(ml_dtypes.finfo(dtype).max)
    return (x / scale).astype(dtype).astype(np.float32) * scale


@dataclass
class Matmul(Workload):
    """M x K activations times N x K weights, packed beforehand. Cold weights come from main memory."""

    m: int
    n: int
    k: int
    cold: bool

    def set_attributes(self, kind, weight_bits, input_bytes):
        self.name = f"{kind} {self.m}x{self.n}x{self.k}{' cold' if self.cold else ''}"
        self.operations = 2 * self.m * self.n * self.k
        weight_bytes = int(self.n * self.k * weight_bits / 8)
        self.read_bytes = weight_bytes + self.m * self.k * input_bytes
        self.written_bytes = self.m * self.n * 4
        self.copies = COLD_BYTES // weight_bytes if self.cold else 1
        self.checked_rows = slice(None, None, self.m // 16 + 1)

    def estimate_min_seconds(self, limits):
        compute_seconds = self.operations / self.get_peak_gop_per_s(limits) / 1e9
        return max(compute_seconds, super().estimate_min_seconds(limits) if self.cold else 0)

    def get_peak_gop_per_s(self, limits):
        return limits.int8_gop_per_s

    def format_rate(self, seconds):
        return super().format_rate(seconds) if self.m == 1 else f"{self.operations / seconds / 1e9:.0f} GOP/s"


@dataclass
class IntMatmul(Matmul):
    """uint8 times int8 into exact sums, over the full range of both."""

    activations = "int8"

    def __post_init__(self):
        self.set_attributes("int_matmul", weight_bits=8, input_bytes=1)

    def make_input(self):
        return np.random.default_rng(0).integers(0, 256, (self.m, self.k), np.uint8)

    def make_weight(self):
        return np.random.default_rng(1).integers(-128, 128, (self.n, self.k), np.int8)

    def check(self, sums):
        exact = self.make_input()[self.checked_rows].astype(np.float64) @ self.make_weight().T.astype(
            np.float64
        )
        mismatch_fraction = np.mean(sums[self.checked_rows] != exact.astype(sums.dtype))
        return CheckResult(
            bool(mismatch_fraction == 0),
            f"{mismatch_fraction:.1%} of sums differ" if mismatch_fraction else "exact",
        )


@dataclass
class BitMatmul(IntMatmul):
    """Zeros and ones, both packed beforehand, into popcounts of their AND."""

    def __post_init__(self):
        self.set_attributes("bit_matmul", weight_bits=1, input_bytes=1 / 8)

    def get_peak_gop_per_s(self, limits):
        return limits.bit_gop_per_s

    def make_input(self):
        return super().make_input() & 1

    def make_weight(self):
        return super().make_weight().view(np.uint8) & 1


@dataclass
class RequantizedMatmul(IntMatmul):
    """An integer matmul with an input zero point, requantized to uint8."""

    input_scale, weight_scale = 2.0**-6, 2.0**-7
    input_zero_point, output_zero_point = 120, 128

    def __post_init__(self):
        self.set_attributes("int_matmul to uint8", weight_bits=8, input_bytes=1)
        self.written_bytes = self.m * self.n
        self.multiplier = 0.007 / self.k**0.5  # spreads the sums over the codes
        self.output_scale = self.input_scale * self.weight_scale / self.multiplier

    def check(self, codes):
        return self.check_rows(codes[self.checked_rows], self.make_input()[self.checked_rows])

    def check_rows(self, codes, rows):
        sums = (rows.astype(np.float64) - self.input_zero_point) @ self.make_weight().reshape(
            self.n, self.k
        ).T
        max_error = np.abs(codes - np.clip(sums * self.multiplier + self.output_zero_point, 0, 255)).max()
        return CheckResult(
            bool(max_error < 0.501), f"off by {max_error:.3f} steps"
        )  # libraries differ on near ties


@dataclass
class PointwiseConv(RequantizedMatmul):
    """A 1x1 convolution of a square image of M pixels and K channels. Its result keeps the layout."""

    layout: str

    def __post_init__(self):
        super().__post_init__()
        self.side = isqrt(self.m)
        self.name = f"int_conv2d 1x1 {self.layout} {self.k}x{self.side}x{self.side} to {self.n}"

    def make_input(self):
        image = super().make_input().reshape(1, self.side, self.side, self.k)
        return image if self.layout == "NHWC" else image.transpose(0, 3, 1, 2).copy()

    def make_weight(self):
        return super().make_weight()[..., None, None]

    def check(self, codes):
        pixels = codes.reshape(self.m, self.n) if self.layout == "NHWC" else codes.reshape(self.n, self.m).T
        return self.check_rows(pixels, super().make_input())


@dataclass
class Linear(Matmul):
    """Low-bit weights times "f32" or "bf16" activations, or float32 quantized to "int8" in the call."""

    format: str
    activations: str

    def __post_init__(self):
        self.group = FORMATS[self.format].group
        self.dtype = "bf16" if self.activations == "bf16" else "f32"
        kind = f"linear {self.format} x {self.activations}"
        self.set_attributes(kind, FORMATS[self.format].bits_per_value, ITEM_BYTES[self.dtype])

    def make_input(self):
        return make_normal((self.m, self.k), self.dtype)

    def make_weight(self):
        return make_normal((self.n, self.k), seed=1)

    def get_peak_gop_per_s(self, limits):
        if self.activations != "int8":
            return getattr(limits, f"{self.activations}_gop_per_s")
        is_narrow = FORMATS[self.format].bits_per_value < 5  # four bits or fewer, and their scales
        return limits.int4_gop_per_s if is_narrow else limits.int8_gop_per_s

    def make_int4_weight(self):
        """Return codes (N x groups x group, offset by 8), scales and values, for peers with no quantizer."""
        groups = self.make_weight().reshape(self.n, -1, self.group)
        scales = (np.abs(groups).max(2, keepdims=True) / 7).astype(ml_dtypes.bfloat16).astype(np.float32)
        levels = np.rint(groups / scales)
        return (levels + 8).astype(np.uint8), scales[..., 0], (levels * scales).reshape(self.n, self.k)

    def check(self, output, dequantized_weight):
        expected = self.make_input()[self.checked_rows] @ dequantized_weight.T
        min_sqnr_db = {"f32": 90, "bf16": 45, "int8": 38}[self.activations]
        return check_sqnr(output[self.checked_rows], expected, min_sqnr_db)


def _iterate_workloads():
    for format in ("int4", "int8", "e4m3", "mxfp4", "nvfp4", "nf4", "q4_0", "q8_0"):
        for dtype in ("f32",) if format.startswith("q") else ("f32", "bf16"):  # ggml takes float32 only
            yield Cast(format, dtype, is_dequantize=False)
            yield Cast(format, dtype, is_dequantize=True)
    yield Cast("nvfp4", "f32", is_dequantize=False, one_level=True)
    for is_dequantize in (False, True):
        yield from (
            BlockCast("e4m3", "bf16", is_dequantize, block)
            for block in ((1, 128), (128, 1), (128, 128), (32, 32))
        )
        yield from (DeepSpeedCast(format, "bf16", is_dequantize) for format in ("int4", "int8"))
    yield from (StochasticCast(format, "f32", is_dequantize=False) for format in ("int4", "e4m3", "nf4"))
    yield from (Cast(format, "f32", is_dequantize=False) for format in ("q4_k", "iq4_nl"))
    yield from (
        PerTensor((MATRIX_SIZE, MATRIX_SIZE), "f32"),
        PerTensor((MATRIX_SIZE, MATRIX_SIZE), "bf16"),
        PerTensor((2, 81), "f32"),
    )
    yield from (Sweep(), Sweep("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for m, side in ((512, 512), (2048, 2048), (32, MATRIX_SIZE), (1, 2048), (1, MATRIX_SIZE)):
        yield IntMatmul(m, side, side, cold=False)
    yield IntMatmul(1, MATRIX_SIZE, MATRIX_SIZE, cold=True)
    yield from (RequantizedMatmul(side, side, side, cold=False) for side in (512, 2048))
    yield from (PointwiseConv(128 * 128, 64, 32, False, layout) for layout in ("NCHW", "NHWC"))
    yield from (BitMatmul(1024, 1024, 8192, cold=False), BitMatmul(32, 32, 1024, cold=False))
    for activations in ("int8", "bf16"):
        for m, cold in ((1, True), (1, False), (16, False), (512, False)):
            yield Linear(m, MATRIX_SIZE, MATRIX_SIZE, cold, "int4", activations)
    for n, k in ((576, 1536), (768, 3072), (11008, MATRIX_SIZE)):  # layers of real models
        yield Linear(16, n, k, False, "int4", "int8")
    for format in ("mxfp4", "nvfp4", "nf4", "q4_0", "int2", "int3", "e4m3"):
        yield Linear(1, MATRIX_SIZE, MATRIX_SIZE, True, format, "int8")


WORKLOADS = {workload.name: workload for workload in _iterate_workloads()}
