"""Benchmark the GPU kernels against torch: `python -m tests.benchmarks.gpu [TABLE]`.

Both results are checked first, and times are device times. A cast or a sweep is one call after a flush of
the L2 cache. A GEMM is a call's share of a CUDA graph that cycles through several times the cache's size of
weights, as a model's layers do.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch

import workbench as wb
from workbench.hardware import limits, machine
from workbench.hardware.clock import time_call
from workbench.ops.devices import validate_device

GROUP_SIZE = 128
# The weight shapes of Llama-3-8B, with q, k and v fused.
LLAMA_SHAPES = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
CYCLED_BYTES, MAX_COPY_COUNT = 240 << 20, 32
SWEEP_GRID = [(bits, group) for bits in (3, 4, 6, 8) for group in (32, 64, 128)]


# One call, or a list of calls to capture in a graph.
Calls = Callable[[], object] | list[Callable[[], object]]


class Peer(NamedTuple):
    name: str
    target: float | None  # the required speedup over this peer
    prepare: Callable[[], Calls]  # checks its result, and returns what to time
    time_fraction: float = 1.0  # scales the peer's time


class Workload(NamedTuple):
    name: str
    run: Calls
    peers: list[Peer]


def assert_close(actual, expected, tolerance):
    actual, expected = actual.double(), expected.double()
    assert (actual - expected).norm() <= tolerance * expected.norm(), "wrong result"


def verify_call(call, expected, tolerance, as_values=lambda result: result):
    assert_close(as_values((call[0] if isinstance(call, list) else call)()), expected, tolerance)
    return call


def quantize_in_torch(x, group, max_level, dtype):
    """Quantize in plain torch, packing 4-bit codes two per byte."""
    blocks = x.float().unflatten(1, (-1, group))
    scales = (blocks.abs().amax(2, keepdim=True) / max_level).bfloat16()
    scaled = (blocks / scales).flatten(1)
    if dtype.is_floating_point:
        return scaled.clamp(-max_level, max_level).to(dtype), scales
    codes = scaled.round().clamp(-max_level - 0.5, max_level - 0.5).to(torch.int8)
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4 if max_level < 8 else codes), scales


def dequantize_in_torch(codes, scales, max_level):
    levels = torch.stack([codes << 4 >> 4, codes >> 4], 2) if max_level < 8 else codes
    return (levels.float().view(len(codes), scales.shape[1], -1) * scales).flatten(1).bfloat16()


def compute_mse(x, max_level, group):
    blocks = x.float().unflatten(1, (-1, group))
    scales = (blocks.abs().amax(2, keepdim=True) / max_level).bfloat16().float()
    return (
        ((blocks / scales).round().clamp(-max_level - 0.5, max_level - 0.5) * scales - blocks).square().mean()
    )


def list_casts(x, compile_function):
    copy = partial(torch.empty_like(x).copy_, x)
    torch_formats = {
        "e4m3": (448.0, torch.float8_e4m3fn),
        "int8": (127.5, torch.int8),
        "int4": (7.5, torch.int8),
    }
    for name in [*torch_formats, "mxfp4", "nvfp4", "nf4"]:
        scheme = wb.scheme(name, group=GROUP_SIZE) if name in torch_formats else wb.scheme(name)
        q = wb.quantize(x, scheme)
        dequantized = q.dequantize(x.dtype)
        assert_close(dequantized, wb.fake_quantize(x.cpu(), scheme).to(x.device), 0)
        quantize_peers, dequantize_peers = (
            [Peer("copy", 0.85, lambda: copy, (x.nbytes + q.nbytes) / (2 * x.nbytes))] for _ in range(2)
        )
        if name in torch_formats and compile_function:
            max_level, dtype = torch_formats[name]
            forward = partial(compile_function(quantize_in_torch), x, GROUP_SIZE, max_level, dtype)
            backward = compile_function(dequantize_in_torch)
            # Fused, torch does not round a scale to bfloat16 before it divides, so some codes differ.
            tolerance = 0.5 * float((dequantized - x).float().norm() / x.float().norm())
            quantize_peers.append(
                Peer(
                    "torch.compile",
                    1,
                    partial(
                        verify_call,
                        forward,
                        dequantized,
                        2 * tolerance,
                        lambda pair, max_level=max_level: dequantize_in_torch(*pair, max_level),
                    ),
                )
            )
            dequantize_peers.append(
                Peer(
                    "torch.compile",
                    1,
                    partial(
                        verify_call,
                        partial(backward, *quantize_in_torch(x, GROUP_SIZE, max_level, dtype), max_level),
                        dequantized,
                        2 * tolerance,
                    ),
                )
            )
        yield Workload(f"{scheme} from bf16", partial(wb.quantize, x, scheme), quantize_peers)
        yield Workload(f"{scheme} to bf16", partial(q.dequantize, x.dtype), dequantize_peers)


def list_sweeps(x, compile_function):
    run = partial(wb.sweep, x, schemes=[f"int{bits}-g{group}" for bits, group in SWEEP_GRID], progress=False)
    expected = torch.tensor(run()["mse"].tolist()).log()
    max_levels = {bits: torch.tensor(2 ** (bits - 1) - 0.5, device=x.device) for bits, _ in SWEEP_GRID}

    def build_peer(name, target, error_function):
        def compute_errors():
            return torch.stack(
                [error_function(x, max_levels[bits], group) for bits, group in SWEEP_GRID]
            ).cpu()

        return Peer(name, target, partial(verify_call, compute_errors, expected, 1e-2, torch.log))

    peers = [build_peer("eager torch", 20, compute_mse)]
    yield Workload(
        f"sweep of {len(SWEEP_GRID)} schemes",
        run,
        peers + ([build_peer("torch.compile", 2, compile_function(compute_mse))] if compile_function else []),
    )


def cycle_weights(function, *tensors, max_count=MAX_COPY_COUNT):
    """Return calls of `function` on distinct copies of `tensors`."""
    count = min(max_count, CYCLED_BYTES // sum(tensor.nbytes for tensor in tensors) + 1)
    return [partial(function, *(tensor.clone() for tensor in tensors)) for _ in range(count)]


def cycle_quantized(x, q, max_count=MAX_COPY_COUNT, activations=None):
    def run(copy):
        return wb.linear(x, copy, activations=activations)

    calls = cycle_weights(
        lambda *parts: dict(zip(q.parts, parts, strict=True)), *q.parts.values(), max_count=max_count
    )
    return [partial(run, wb.QuantizedTensor(q.scheme, q.shape, call())) for call in calls]


def cycle_torch_int4(x, q):
    """Call tinygemm, which takes codes from 0 to 15, the first in the high nibble, and subtracts 8."""
    codes, scales = q.parts["codes"] ^ 0x88, q.parts["scales"].T
    packed = torch._convert_weight_to_int4pack(codes << 4 | codes >> 4, 8)
    qparams = torch.stack([scales, torch.zeros_like(scales)], 2).contiguous()
    return cycle_weights(
        lambda *operands: torch._weight_int4pack_mm(x, operands[0], GROUP_SIZE, operands[1]), packed, qparams
    )


def list_weight_only_gemms(shapes, targets, max_count, device):
    """`targets` maps a row count to the speedup over bf16 cuBLAS."""
    for output_count, depth in shapes:
        q = wb.quantize(create_normal(output_count, depth, device), "int4", group=GROUP_SIZE)
        dequantized = q.dequantize()
        for row_count, target in targets.items():
            x, count = create_normal(row_count, depth, device), max_count if row_count <= 64 else 2
            check = partial(verify_call, expected=x.float() @ dequantized.T, tolerance=1e-2)
            dense = cycle_weights(
                partial(torch.nn.functional.linear, x), dequantized.bfloat16(), max_count=count
            )
            peers = [Peer("bf16 cuBLAS", target, partial(check, dense * (count // len(dense))))]
            if row_count <= 16:
                peers.append(
                    Peer("torch int4", 1, lambda x=x, q=q, check=check: check(cycle_torch_int4(x, q)))
                )
            name = f"int4 weights, {row_count} x {output_count} x {depth}"
            yield Workload(name, check(cycle_quantized(x, q, count)), peers)


def list_integer_gemms(size, device):
    for name, low, high, target in [("int8", -128, 128, 1), ("1-bit", 0, 2, 6)]:
        a, w = torch.randint(low, high, (2, size, size), dtype=torch.int8, device=device)
        check = partial(verify_call, expected=a.double() @ w.double().T, tolerance=0)
        ours = (
            partial(wb.int_matmul, a, wb.prepack(w.T))
            if low
            else partial(wb.bit_matmul, wb.bitpack(a, 1), wb.bitpack(w, 1))
        )
        peer = Peer("torch._int_mm", target, partial(check, [partial(torch._int_mm, a, w.T)] * 4))
        yield Workload(f"{name} GEMM, {size} cubed", check([ours] * 4), [peer])


def quantize_rows(x):
    scales = x.float().abs().amax(1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


def list_quantized_input_gemms(size, compile_function, device):
    """Our time includes quantizing the bfloat16 inputs."""
    x, weight = create_normal(size, size, device), create_normal(size, size, device).flip(0)
    dense = Peer("bf16 cuBLAS", 1, lambda: [partial(torch.nn.functional.linear, x, weight)] * 4)
    for name, activations in [
        ("int8", "int8"),
        ("int4-g128", "int8"),
        ("e4m3-128x128", "e4m3-g128"),
        ("e4m3", "e4m3"),
    ]:
        q, peers = wb.quantize(weight, name), [dense]
        expected = wb.fake_quantize(x.float(), activations) @ q.dequantize().T
        if name == "e4m3" and compile_function:
            codes, scales = q.parts["codes"].view(torch.float8_e4m3fn).T, q.parts["scales"].float().T

            def multiply(x_codes, x_scales, codes=codes, scales=scales):
                return torch._scaled_mm(x_codes, codes, x_scales, scales, out_dtype=torch.bfloat16)

            check = partial(verify_call, expected=expected, tolerance=5e-2)
            cast_rows = compile_function(quantize_rows)
            calls = {
                "torch._scaled_mm after a compiled cast": lambda cast_rows=cast_rows: multiply(*cast_rows(x)),
                "torch._scaled_mm alone": partial(multiply, *quantize_rows(x)),
            }
            peers += [Peer(peer, 0.9, partial(check, [call] * 4)) for peer, call in calls.items()]
        calls = [partial(wb.linear, x, q, activations=activations)] * 4
        yield Workload(f"{name} x {activations}, {size} cubed", verify_call(calls, expected, 1e-2), peers)


def create_normal(row_count, column_count, device):
    torch.manual_seed(row_count)
    return torch.randn(row_count, column_count, device=device).bfloat16()


def measure_microseconds(calls, flusher, seconds):
    if not isinstance(calls, list):
        return 1e6 * time_call(calls, flusher.flush, seconds, flusher.device).median

    def run_all():
        for call in calls:
            call()

    run_all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run_all()
    return 1e6 * time_call(graph.replay, graph.replay, seconds, flusher.device).median / len(calls)


def compare_with_torch(is_quick=False):
    """Return one row for each workload and peer. A peer that fails has a note and no time.

    `is_quick` only checks the results, on small inputs and without `torch.compile` or graphs.
    """
    device, size = validate_device("cuda"), 256 if is_quick else 8192
    x = create_normal(size, size, device)
    compile_function = None if is_quick else partial(torch.compile, dynamic=False)
    flusher, rows = limits.CacheFlusher(device), []

    def measure(calls):
        calls = calls[0] if is_quick and isinstance(calls, list) else calls
        return measure_microseconds(calls, flusher, 0 if is_quick else 0.1)

    shapes, targets = (
        ([(128, 128)], {1: 3}) if is_quick else (LLAMA_SHAPES, {1: 3, 16: 3, 64: 1.5, 4096: 0.85})
    )
    for workload in itertools.chain(
        list_casts(x, compile_function),
        list_sweeps(x, compile_function),
        list_weight_only_gemms(shapes, targets, 1 if is_quick else MAX_COPY_COUNT, device),
        list_integer_gemms(size // 2, device),
        list_quantized_input_gemms(size // 2, compile_function, device),
    ):
        ours = measure(workload.run)
        for peer in workload.peers:
            row = {"work": workload.name, "ours_us": ours, "peer": peer.name, "target": f"{peer.target:g}x"}
            try:
                peer_time = peer.time_fraction * measure(peer.prepare())
            except Exception as error:  # a failing peer must not abort the remaining rows
                rows.append(row | {"verdict": f"peer failed: {error}".splitlines()[0][:80]})
                continue
            verdict = "met" if peer_time / ours >= peer.target else "MISSED"
            rows.append(row | {"peer_us": peer_time, "speedup": peer_time / ours, "verdict": verdict})
    return pd.DataFrame(rows, columns=["work", "ours_us", "peer", "peer_us", "speedup", "target", "verdict"])


if __name__ == "__main__":
    table = compare_with_torch().round(2).astype(str)
    lines = [list(table.columns), ["---"] * table.shape[1], *table.fillna("").to_numpy().tolist()]
    text = "\n".join(
        [
            f"{machine.describe_machine()['GPU']}, torch {torch.__version__}",
            "",
            *(f"| {' | '.join(line)} |" for line in lines),
            "",
        ]
    )
    Path(sys.argv[1] if sys.argv[1:] else "gpu.md").write_text(text)
    print(f"{(table['verdict'] == 'met').sum()} of {len(table)} targets met")
