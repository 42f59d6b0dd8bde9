"""Other instruction sets. Each runs in a separate process, because numba selects its target once."""

import hashlib
import re

import numpy as np
import pytest

import workbench as wb
from tests.helpers import random_normal, run_python
from tests.kernels import emulation
from tests.ops.matmul.checks import (
    check_ragged_shapes,
    check_single_rows,
    compute_reference_matmul,
    make_random_bytes,
)
from workbench_kernels.cpu import launcher
from workbench_kernels.lanes import target

pytestmark = pytest.mark.skipif(not target.has_features("avx2"), reason="the emulation runs on AVX2")

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"
SCHEMES = ["int3-g24-asym", "nf4", "binary-g20-f32", "e4m3-8x8-stochastic-seed0"]

# Each entry has a target identity, the matmuls with target-specific code paths, and the expected
# instructions.
EMULATED_TARGETS = {
    "AVX-512 with extensions": (
        (X86, "znver4", f"{AVX512},+avx512vnni,+avx512bf16,+avx512vpopcntdq"),
        ("uint8", "xnor", "e2m1 x int8", "int4 x bf16", "nf4 x bf16", "e4m3 x bf16"),
        "zmm vpdpbusd vdpbf16ps vpermps vpopcntd",
    ),
    "AVX-512": ((X86, "skylake-avx512", AVX512), ("int8", "and", "q4_1 x int8"), "zmm vpmaddwd vpmaddubsw"),
    "AVX-VNNI": (
        (X86, "alderlake", f"{AVX2},+avxvnni"),
        ("uint8", "e2m1 x int8"),
        r"\{vex\}\s+vpdpbusd.*ymm",
    ),
    "NEON with dot products": (
        (ARM, "neoverse-n1", "+neon"),
        ("uint8", "xnor", "int8 x int8", "e2m1 x int8", "nf4 x bf16"),
        "sdot tbl cnt uaddlp fmla fcvtl",
    ),
    "NEON": ((ARM, "cortex-a72", "+neon"), ("int8", "q4_1 x int8"), "smull addp"),
}


def compute_fingerprints(schemes=SCHEMES):
    x = random_normal(33, 333)
    digests = []
    for values, name in [*((x, name) for name in schemes), (x.astype(np.float16), "int4-g32")]:
        q = wb.quantize(values, name)
        data = q.parts["codes"].numpy().tobytes() + q.dequantize(values.dtype).tobytes()
        digests.append(hashlib.sha256(data).hexdigest())
    return digests


def check_matmuls(matmul_names):
    for matmul_name in matmul_names:
        for tile in ((3, 2, 2, True), (2, 1, 1, False)):
            check_ragged_shapes(matmul_name, tile, shape_count=6)
    check_single_rows(names=["int4-asym"])
    a, b = make_random_bytes((48, 700), np.int8), make_random_bytes((700, 150), np.int8, 1)
    # Uses the default register tile.
    assert np.array_equal(wb.int_matmul(a, b), compute_reference_matmul(a, b))


@pytest.mark.parametrize(
    ("processor", "features", "name"), [("x86-64", "", "portable"), ("haswell", AVX2, "AVX2")]
)
def test_results_match_on_older_numba_target(processor, features, name):
    """`make test-targets` runs the cast and matmul tests with the same environment variables."""
    schemes = [*SCHEMES, "q4_k", "mxfp4-had32"]
    program = f"""
        from tests.kernels.test_targets import *

        print(target.describe_instruction_set(), *compute_fingerprints({schemes}))
    """
    output = run_python(program, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES=features)
    assert output.split() == [name, *compute_fingerprints(schemes)]


def emulate_then_compile(name):
    identity, matmul_names, instructions = EMULATED_TARGETS[name]
    with emulation.emulate_target(*identity):
        check_matmuls(matmul_names)
        print(*(compute_fingerprints() if "with" in name else ()))
    kernels = [emulation.compile_to_assembly(identity, *item) for item in launcher._kernels.values()]
    if "zmm" in instructions:
        assert sum("zmm" in listing for listing in kernels) / len(kernels) > 0.7
    listings = "\n".join(kernels)
    missing = [item for item in instructions.split() if not re.search(rf"\W{item}", listings)]
    assert not missing, missing


@pytest.mark.parametrize("name", EMULATED_TARGETS)
def test_emulated_target_matches_results_and_uses_native_instructions(name, tmp_path):
    """Every kernel that runs in emulation is also compiled for the real target."""
    program = f"from tests.kernels.test_targets import *; emulate_then_compile({name!r})"
    assert run_python(program, WORKBENCH_CACHE_DIR=tmp_path).split() == (
        compute_fingerprints() if "with" in name else []
    )
