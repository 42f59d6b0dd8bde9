"""The disk cache of compiled kernels."""

import shutil
from pathlib import Path

import pytest

import workbench as wb
import workbench_kernels
from tests.helpers import random_normal, run_python, start_python, wait_for_output
from workbench_kernels.cpu.compiler import specialize_kernel

# Prints a kernel's result, and whether the kernel came from the cache.
PROGRAM = """
    import numpy as np
    from workbench_kernels.cpu import compiler, tensor_statistics

    kernel = compiler.specialize_kernel(tensor_statistics._compute_statistics, "f32", True)
    x, totals = np.float32([-3, 1]), np.zeros(4)
    arguments = np.array([x.ctypes.data, len(x), totals.ctypes.data])
    kernel.ctypes(arguments.ctypes.data, 0, 0, 0)
    print(totals[2], "cached" if kernel.cache_hits else "compiled")
"""


def run_kernel(cache_directory, **environment):
    return run_python(PROGRAM, WORKBENCH_CACHE_DIR=cache_directory, **environment)


def test_cache_recompiles_after_callee_edit(tmp_path):
    package = shutil.copytree(Path(workbench_kernels.__file__).parent, tmp_path / "workbench_kernels")
    assert [run_kernel(tmp_path / "cache", PYTHONPATH=tmp_path) for _ in range(2)] == [
        "4.0 compiled",
        "4.0 cached",
    ]
    with (package / "lanes" / "values.py").open("a") as callee:
        callee.write("\nValue.__abs__ = lambda self: self\n")
    assert run_kernel(tmp_path / "cache", PYTHONPATH=tmp_path) == "-2.0 compiled"


def test_cache_replaces_corrupt_entry(tmp_path):
    run_kernel(tmp_path)
    (path,) = tmp_path.rglob("*.nbc")
    original = path.read_bytes()
    code_offset = original.index(b"ELF" if b"ELF" in original else b"__text") + 200
    for corrupted in (
        original[: len(original) // 2],
        original[:code_offset] + bytes(64) + original[code_offset + 64 :],
    ):
        path.write_bytes(corrupted)
        assert run_kernel(tmp_path) == "4.0 compiled"
    path.parent.chmod(0o555)  # reading must not require write permission
    assert run_kernel(tmp_path) == "4.0 cached"


def test_cache_allows_concurrent_writers(tmp_path):
    processes = [start_python(PROGRAM, WORKBENCH_CACHE_DIR=tmp_path) for _ in range(3)]
    assert [wait_for_output(process).split()[0] for process in processes] == ["4.0"] * 3
    assert run_kernel(tmp_path).split()[0] == "4.0"


def test_kernel_compiles_when_cache_directory_is_unusable(tmp_path):
    (tmp_path / "file").touch()
    assert run_kernel(tmp_path / "file" / "cache") == "4.0 compiled"


@pytest.mark.parametrize(
    ("first", "others"),
    [
        ("int4-g32", ["int3-g32", "int7-g100-f16", "int8-row-e8m0", "int2-16x16"]),
        ("e4m3-g32", ["e2m1-g7", "e5m2-bias9", "e3m3-32x32", "mxfp6"]),
        ("codebook[-1,0,1]", ["codebook[-2,-1,1,3,4]-g16"]),
    ],
)
def test_runtime_scheme_options_do_not_recompile(first, others):
    def count_compiled_kernels(name):
        x = random_normal(40, 300)
        wb.quantize(x, name).dequantize()
        wb.fake_quantize(x, name)
        wb.sweep(x, schemes=[name], progress=False)
        return specialize_kernel.cache_info().misses

    expected = count_compiled_kernels(first)
    assert [count_compiled_kernels(name) for name in others] == [expected] * len(others)
