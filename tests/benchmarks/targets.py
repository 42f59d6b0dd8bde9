"""The performance targets of each workload.

A target's `evaluate` takes our time, the peers with correct results and the time at the hardware limit. It
returns (whether the target is met, the measurement), or None if no matching peer was timed.
"""

import re
from dataclasses import dataclass

PARITY_RATIO = 0.95  # within 5% counts as parity


def find_fastest(results, pattern=""):
    matching = (result for result in results if re.search(pattern, result.title))
    return min(matching, key=lambda result: result.seconds, default=None)


@dataclass
class MinSpeedup:
    factor: float
    peer_label: str = "the fastest peer"
    pattern: str = ""  # selects peers by title

    def __str__(self):
        return (
            f"level with {self.peer_label}"
            if self.factor == PARITY_RATIO
            else f"{self.factor:.3g}x {self.peer_label}"
        )

    def evaluate(self, seconds, peers, limit):
        peer = find_fastest(peers, self.pattern)
        return peer and (peer.seconds / seconds >= self.factor, f"{peer.seconds / seconds:.2f}x")


@dataclass
class MaxLimitRatio:
    factor: float

    def __str__(self):
        return f"within {self.factor:.3g}x of the limit"

    def evaluate(self, seconds, peers, limit):
        return seconds / limit <= self.factor, f"{seconds / limit:.2f}x"


@dataclass
class MaxPeerOverhead:
    microseconds: float
    pattern: str

    def __str__(self):
        return f"within {self.microseconds:g} us of {self.pattern}"

    def evaluate(self, seconds, peers, limit):
        if peer := find_fastest(peers, self.pattern):
            gap = (seconds - peer.seconds) * 1e6
            return gap <= self.microseconds, f"{gap:+.1f} us"
        return None


@dataclass
class MaxLatency:
    microseconds: float

    def __str__(self):
        return f"under {self.microseconds:g} us"

    def evaluate(self, seconds, peers, limit):
        return seconds * 1e6 < self.microseconds, f"{seconds * 1e6:.1f} us"


_EAGER_TORCHAO = ("eager torchao", "torchao eager")
_MATMUL_NBITS = ("MatMulNBits", "MatMulNBits")
_BF16_KERNELS = ("torch's and bitsandbytes' 4-bit kernels", "int4pack|bitsandbytes")

# A workload has the targets of every pattern that matches its whole name.
TARGETS = {
    r"sweep .*": [MinSpeedup(20, *_EAGER_TORCHAO), MinSpeedup(2, "the compiled formula", "compiled")],
    r"(de)?quantize (?!.*(q4_k|iq4_nl)).*|per-tensor .* 4096x4096": [
        MinSpeedup(PARITY_RATIO),
        MaxLimitRatio(1.5),
    ],
    r"quantize .* to e4m3": [MinSpeedup(2, "compiled torchao", "torchao compiled")],
    r"quantize .* to (mxfp4|nvfp4|nf4).*": [MinSpeedup(10), MinSpeedup(40, *_EAGER_TORCHAO)],
    r"quantize .* to (q4_k|iq4_nl)": [MinSpeedup(5, "ggml", "ggml")],
    r"stochastic .*": [MinSpeedup(1 / 1.5, "nearest", "nearest")],
    r"per-tensor f32 2x81": [MaxPeerOverhead(5, "torch quantize_per_tensor")],
    r"int_matmul (to uint8 )?(512x512x512|2048x2048x2048)": [MinSpeedup(PARITY_RATIO)],
    r"int_conv2d 1x1 NCHW .*": [MinSpeedup(1.5, "QLinearConv", "QLinearConv")],
    r"int_matmul 32x.*": [MinSpeedup(1.15)],
    r"int_matmul 1x.*": [MinSpeedup(1)],
    r"bit_matmul 1024x1024x8192": [MinSpeedup(1.5, "numkong", "numkong"), MaxLimitRatio(1 / 0.9)],
    r"bit_matmul 32x32x1024": [MaxLatency(5)],
    r"linear int4 x int8 1x.*": [MinSpeedup(1.3, *_MATMUL_NBITS)],
    r"linear int4 x int8 (16|512)x4096x4096": [MinSpeedup(2, *_MATMUL_NBITS)],
    r"linear int4 x bf16 1x.*": [MinSpeedup(1.3, *_BF16_KERNELS)],
    r"linear int4 x bf16 16x.*": [MinSpeedup(1.5, *_BF16_KERNELS)],
    r"linear int4 x bf16 512x.*": [MinSpeedup(0.9, "dense bf16", "dense")],
    r"linear (?!int4).* cold": [MaxLimitRatio(1 / 0.7)],
}


def get_targets(workload):
    return [
        target for pattern, row in TARGETS.items() if re.fullmatch(pattern, workload.name) for target in row
    ]
