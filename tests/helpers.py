"""Inputs and assertions that the tests of schemes, kernels and sweeps share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

import workbench as wb
from tests import reference
from workbench.schemes import PRESETS

FLOAT_FORMATS = [f"e{e}m{bits - 1 - e}" for bits in range(3, 9) for e in range(1, bits)]
INTEGER_FORMATS = [f"int{bits}{suffix}" for bits in range(2, 9) for suffix in ("", "-asym")]
# One scheme for each scale rule and each scale storage format.
REPRESENTATIVE_SCHEMES = [
    *("int4-g32", "int3-g24-asym", "int8-tensor", "int5-4x16-f32", "e4m3-g16-e8m0", "e2m1-g32-f16"),
    *("codebook[-1,-0.25,0,0.5,1]-g32", "lloyd3-g32", "int4-g32-search", "int4-g32-had16"),
    *("int4-g32-stochastic-seed0", "nvfp4-1level", "nf4-2level", "deepspeed_int4-asym", *PRESETS),
]


def random_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def as_float32(values):
    return values.detach().float().numpy() if torch.is_tensor(values) else np.asarray(values, np.float32)


def assert_same_bits(actual, expected, label=""):
    """Assert bitwise equality as float32, which distinguishes -0 from 0."""
    actual, expected = as_float32(actual), as_float32(expected)
    assert actual.shape == expected.shape, label
    mismatches = np.flatnonzero(actual.view(np.uint32) != expected.view(np.uint32))
    assert not mismatches.size, (
        f"{label}: {mismatches.size} elements differ; at index {mismatches[0]}, "
        f"expected {expected.flat[mismatches[0]]}, got {actual.flat[mismatches[0]]}"
    )


def assert_matches_reference(x, name, **options):
    """Compare codes, scales, zero points and values with the reference, for quantize and fake_quantize."""
    scheme = wb.scheme(name, **options)
    q, expected = wb.quantize(x, scheme), reference.quantize(as_float32(x), scheme)
    label = f"{scheme} on {tuple(x.shape)}"
    assert_same_bits(q.parts["scales"], expected.scales, f"scales of {label}")
    assert np.array_equal(q.parts["codes"], reference.pack_codes(expected.codes, scheme.bits)), (
        f"codes of {label}"
    )
    if not scheme.symmetric:
        packed = reference.pack_codes(expected.zero_points.reshape(1, -1), scheme.bits)[0]
        assert np.array_equal(q.parts["zero_points"], packed), f"zero points of {label}"
    assert_same_bits(q.dequantize(), expected.values, f"values of {label}")
    narrowed = (
        torch.from_numpy(expected.values).to(x.dtype)
        if torch.is_tensor(x)
        else expected.values.astype(x.dtype)
    )
    assert_same_bits(q.dequantize(x.dtype), narrowed, f"narrowed values of {label}")
    assert_same_bits(wb.fake_quantize(x, scheme), narrowed, f"fake quantization of {label}")


def start_python(program, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(program)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=Path(__file__).parents[1],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def wait_for_output(process):
    try:
        output, stderr = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, stderr
    return output.strip()


def run_python(program, **environment):
    return wait_for_output(start_python(program, **environment))


def generate_corruptions(content, masks=(1,), step=1):
    """Yield copies of `content` in which one byte, at every `step`th offset, is XORed with one of `masks`."""
    for offset in range(0, len(content), step):
        for mask in masks:
            yield content[:offset] + bytes([content[offset] ^ mask]) + content[offset + 1 :]
