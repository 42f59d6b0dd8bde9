"""Disassembly of the kernels that a call runs."""

import re

import pytest

import workbench as wb
from tests.helpers import random_normal, run_python


def list_kernel_names(listing):
    return re.findall(r"^# workbench_kernels\.cpu\.([\w.]+)\(", listing, re.MULTILINE)


def test_assembly_lists_matmul_with_cached_program():
    x, q = random_normal(2, 64), wb.quantize(random_normal(20, 64), "int4-g32")
    wb.linear(x, q)
    listing = wb.assembly(lambda: wb.linear(x, q))
    assert list_kernel_names(listing) == ["gemm.macrokernel.run_gemm"]
    assert re.search(r"fmadd|fmla|mulps", listing)
    assert "cfunc" not in listing
    assert repr(listing) == listing


def test_assembly_lists_kernel_loaded_from_disk_cache():
    expected = wb.assembly(lambda: wb.fake_quantize(random_normal(2, 64), "int4-g32"))
    program = """
        import workbench as wb
        from tests.helpers import random_normal
        from workbench_kernels.cpu import compiler

        compiler._CacheFile.save_overload = None  # compiling anything for the call itself would fail
        print(wb.assembly(lambda: wb.fake_quantize(random_normal(2, 64), "int4-g32")))
    """
    assert list_kernel_names(expected) == ["casts._fake_quantize"]
    assert run_python(program).count("\n") == expected.count("\n") > 50


def test_assembly_lists_kernel_run_without_launcher():
    assert list_kernel_names(wb.assembly(lambda: wb.quantize_per_tensor(random_normal(2, 8), 0.1, 3))) == [
        "affine._quantize"
    ]


def test_assembly_rejects_invalid_call():
    with pytest.raises(TypeError, match="lambda"):
        wb.assembly(random_normal(2))
    with pytest.raises(ValueError, match="none of"):
        wb.assembly(lambda: None)
