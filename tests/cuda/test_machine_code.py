"""The SASS of each kernel and architecture has the intended instructions, no spills and no float64."""

import re
import subprocess
from functools import partial

import pytest
import torch

import workbench as wb
from tests.cuda.simulator.driver import simulate_gpu
from workbench.interop import deepspeed
from workbench_kernels.cuda import compiler, launcher

cuobjdump = pytest.importorskip("cuda.pathfinder").find_nvidia_binary_utility("cuobjdump")
pytestmark = pytest.mark.skipif(not cuobjdump, reason="needs cuobjdump")
WIDE_LOAD, WIDE_STORE, PIPELINE = "LDG.E.128", "STG.E.128", "LDGSTS.E.BYPASS.128 LDSM.16.M88.4"
TMA_PIPELINE = "UTMALDG.3D UTMALDG.5D LDSM.16.M88.4"
BF16X2_ARITHMETIC = "H(FMA|ADD|MUL)2.BF16_V2"  # sm_90 also has HADD2 and HMUL2


def make_ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape or (128, 256), dtype=dtype).cuda()


def run_dequantize(name, dtype):
    wb.quantize(torch.ones(128, 256), name).to("cuda").dequantize(dtype)


def run_linear(name, rows, dtype=torch.bfloat16, activations=None):
    q = wb.quantize(torch.ones(768, 2048), name).to("cuda")
    wb.linear(make_ones(rows, 2048, dtype=dtype), q, activations=activations)


def run_int_matmul(rows, **options):
    wb.int_matmul(make_ones(rows, 2048, dtype=torch.uint8), make_ones(2048, 768, dtype=torch.int8), **options)


def run_bit_matmul():
    wb.bit_matmul(*(wb.bitpack(make_ones(rows, 256, dtype=torch.bool), 1) for rows in (128, 768)))


def run_sweep(name, **options):
    wb.sweep(make_ones(), schemes=[name], progress=False, **options)


# Name -> (a call, the instructions that must each occur in at least one of its kernels).
CALLS = {
    "int4": (lambda: wb.quantize(make_ones(), "int4-g128-asym"), f"{WIDE_LOAD} SHFL.BFLY"),
    "e4m3": (lambda: wb.quantize(make_ones(dtype=torch.float32), "e4m3-g128"), WIDE_LOAD),
    "nvfp4": (lambda: wb.quantize(make_ones(), "nvfp4"), f"{WIDE_LOAD} RED"),
    "columns": (lambda: wb.quantize(make_ones(), "e4m3-128x1"), f"{WIDE_LOAD} ATOMS.MAX"),
    "ragged": (lambda: wb.quantize(make_ones(9, 203), "int3-g20-stochastic"), "LDG.E.U16"),
    "search": (lambda: wb.quantize(make_ones(), "iq4_nl"), "SHFL.BFLY LDS"),
    "fake": (lambda: wb.fake_quantize(make_ones(), "nf4-had32"), f"{WIDE_LOAD} {WIDE_STORE}"),
    "affine": (lambda: wb.quantize_per_tensor(make_ones(), 0.1, 3), f"{WIDE_LOAD} STG.E.64"),
    "int4 dequantize": (partial(run_dequantize, "int4-g128", torch.bfloat16), f"{WIDE_STORE} F2FP"),
    "e4m3 dequantize": (partial(run_dequantize, "e4m3-g128", torch.float32), f"LDG.E.64 {WIDE_STORE}"),
    "sweep": (partial(run_sweep, "int4-g32"), f"{WIDE_LOAD} REDUX SHFL.BFLY"),
    "full sweep": (partial(run_sweep, "e2m1-g32-had32", metrics="all"), f"{WIDE_LOAD} REDUX"),
    "int8 GEMM": (partial(run_int_matmul, 256), f"{PIPELINE} IMMA.16832.S8.U8 {WIDE_STORE}"),
    "int8 GEMV": (partial(run_int_matmul, 1, epilogue=wb.FloorDivide(3)), f"{WIDE_LOAD} IMMA.16832.S8.U8"),
    "bits": (run_bit_matmul, f"{PIPELINE} BMMA.168256.AND.POPC"),
    "int4 x 16": (
        partial(run_linear, "int4-g128", 16),
        f"{WIDE_LOAD} HMMA.16816.F32.BF16 {BF16X2_ARITHMETIC}",
    ),
    "int4 x 128": (partial(run_linear, "int4-g32-asym", 128), f"{PIPELINE} HMMA.16816.F32.BF16"),
    "nf4 x 128": (partial(run_linear, "nf4", 128), "HMMA.16816.F32.BF16"),
    "int8 x 1": (partial(run_linear, "int8", 1, torch.float16), "HMMA.16816.F32.BF16"),
    "fp4 x 8": (partial(run_linear, "nvfp4", 8), f"HMMA.16816.F32.BF16 {BF16X2_ARITHMETIC}"),
    "nf4 x 1": (partial(run_linear, "nf4", 1, torch.float32), "HMMA.16816.F32.BF16"),
    "W4A8": (partial(run_linear, "int4-g128", 256, activations="int8"), f"{PIPELINE} IMMA.16832.S8.S8"),
    "fp8": (partial(run_linear, "e4m3-128x128", 256, activations="e4m3-g128"), PIPELINE),
}
# Overrides for sm_90.
HOPPER_INSTRUCTIONS = {
    "e4m3": "F2FP.SATFINITE.E4M3",
    "e4m3 dequantize": "F2FP.F16.E4M3.UNPACK_B",
    "int8 GEMM": f"{TMA_PIPELINE} IGMMA.64x256x32.S8.U8 {WIDE_STORE}",
    "bits": f"{TMA_PIPELINE} BGMMA",
    "int4 x 16": f"{WIDE_LOAD} HMMA.16816.F32.BF16 ACQBULK UBLKPF",
    "int4 x 128": f"{TMA_PIPELINE} HGMMA.64x64x16.F32.BF16",
    "nf4 x 128": f"{TMA_PIPELINE} HGMMA",
    "W4A8": f"{TMA_PIPELINE} IGMMA",
    "fp8": f"{TMA_PIPELINE} QGMMA",
}
FLOAT64 = re.compile(r"\b(?:DADD|DMUL|DFMA|\w+\.F64\S*)")


def disassemble_kernels(call, architecture, directory, runs_kernels=False):
    """Return the resource usage and SASS of each kernel that `call` launches."""
    with simulate_gpu(architecture) as gpu, launcher.record_launches() as launched:
        gpu.runs_kernels = runs_kernels
        call()
    listings = []
    for _, program in dict.fromkeys(launched):
        (directory / "kernel.cubin").write_bytes(compiler.link_cubin(program))
        listings.append(
            subprocess.check_output([cuobjdump, "-res-usage", "-sass", directory / "kernel.cubin"], text=True)
        )
    return listings


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", CALLS)
def test_sass_has_expected_instructions_and_no_spills(name, architecture, tmp_path):
    call, expected = CALLS[name]
    # The sweep selects its kernel from the tensor statistics, so its kernels must execute.
    listings = disassemble_kernels(call, architecture, tmp_path, runs_kernels=name == "sweep")
    for listing in listings:
        assert f"code for sm_{'90a' if architecture == 90 else 80}" in listing
        assert "STACK:0 " in listing
        assert not re.search(r"\b(LDL|STL)\b", listing)
        assert not FLOAT64.findall(listing)
        # The assembler waits after every wgmma if it cannot keep them in flight.
        assert 2 * listing.count("WARPGROUP.DEPBAR") <= listing.count("GMMA.")
    for instruction in (HOPPER_INSTRUCTIONS.get(name, expected) if architecture == 90 else expected).split():
        assert any(re.search(f" {instruction}", listing) for listing in listings), instruction


def test_deepspeed_kernel_computes_scales_in_float64(tmp_path):
    """This is the only float64 kernel, and so the positive control of the FLOAT64 pattern."""
    (listing,) = disassemble_kernels(
        lambda: deepspeed.ds_quantize_fp32(make_ones(dtype=torch.float32), 128, 8), 90, tmp_path
    )
    assert FLOAT64.search(listing)
