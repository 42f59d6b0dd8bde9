"""Out-of-bounds checks: every array is adjacent to a guard page, so an overrun causes a page fault."""

import ctypes
import math
import mmap
import sys
from importlib import import_module

import numpy as np
import torch

import workbench as wb
from tests.helpers import REPRESENTATIVE_SCHEMES, random_normal, run_python
from workbench.interop import gguf
from workbench.ops import memory
from workbench_kernels.cpu import decoder_ops
from workbench_kernels.cpu.attention import AttentionArguments, compute_attention

SCHEME_NAMES = ["int3", "e5m6", *REPRESENTATIVE_SCHEMES]


def allocate_guarded(size, at_end):
    data_bytes = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, data_bytes + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + data_bytes):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (data_bytes - size) * at_end
    return pages[start : start + size]


class GuardedAllocator:
    """Replaces the allocator of the operations and methods for the rest of the process."""

    def __init__(self):
        self.generator, self.at_end, self._unguarded = np.random.default_rng(0), True, memory.empty
        wb.sweep(random_normal(4), schemes=["int4"], progress=False)  # imports every module that allocates
        for name, module in list(sys.modules.items()):
            if name.startswith("workbench.") and vars(module).get("empty") is self._unguarded:
                module.empty = self.empty

    def empty(self, shape, dtype, like=None):
        if not (size := math.prod(shape) * dtype.itemsize):
            return self._unguarded(shape, dtype)
        return torch.from_numpy(allocate_guarded(size, self.at_end)).view(dtype).view(shape)

    def make_normal(self, *shape, dtype=torch.float32):
        return self.empty(shape, dtype).copy_(torch.from_numpy(random_normal(*shape)))

    def draw_sizes(self, *max_log2_sizes):
        """Draw log-uniform sizes for a new case, and choose which end of its arrays touches a guard page."""
        self.at_end = self.generator.random() < 0.75
        return [int(2 ** self.generator.uniform(0, max_log2)) for max_log2 in max_log2_sizes]


def check_cast(allocator, case):
    generator = allocator.generator
    rows, columns = allocator.draw_sizes(*generator.permutation([5, 14.5]))
    block = [int(generator.choice(sides)) for sides in ([1, 1, 1, 3, 32, -1], [1, 7, 16, 32, 100, -1])]
    scheme = wb.scheme(SCHEME_NAMES[case % len(SCHEME_NAMES)], block=block)
    dtype = torch.bfloat16 if scheme.format == "int3" else torch.float32
    x = (
        allocator.make_normal(rows, columns, dtype=dtype)
        if case % 5
        else allocator.make_normal(columns, rows, dtype=dtype).T
    )
    options = {"importance": allocator.make_normal(columns).abs_()} if scheme.search and case % 2 else {}
    dequantized = wb.quantize(x, scheme, **options).dequantize(dtype)
    assert torch.equal(wb.fake_quantize(x, scheme, **options), dequantized), (scheme, x.shape)
    if dtype is torch.float32:
        wb.sweep(x, schemes=[scheme], metrics="all", progress=False, **options)


def check_ggml_conversion(allocator, case):
    name, (rows, blocks) = list(gguf.BLOCK_TYPES)[case % len(gguf.BLOCK_TYPES)], allocator.draw_sizes(6, 5)
    q = wb.quantize(allocator.make_normal(rows, blocks * gguf.BLOCK_TYPES[name].values), name)
    assert torch.equal(gguf.from_bytes(gguf.to_bytes(q), name).dequantize(), q.dequantize())


def check_calibration(allocator, case):
    (rows, columns), method = allocator.draw_sizes(6, 7), ("gptq", "hqq")[case % 2]
    result = wb.calibrate_weight(
        allocator.make_normal(rows, columns), "int4-g24-asym", method, allocator.make_normal(9, columns)
    )
    assert result.dequantize().isfinite().all()


def check_decoder_ops(allocator, case):
    heads, half, tokens = allocator.draw_sizes(3, 6, 7)
    x, y, weight = (
        allocator.make_normal(heads, 2 * half),
        allocator.make_normal(heads, 2 * half),
        allocator.make_normal(2 * half),
    )
    decoder_ops.apply_rms_norm("f32", x.data_ptr(), y.data_ptr(), weight.data_ptr(), heads, 2 * half, 1e-5)
    decoder_ops.apply_rotary_embedding(
        "f32", y.data_ptr(), weight.data_ptr(), weight.data_ptr(), heads, 2 * half
    )
    decoder_ops.apply_swiglu("f32", y.data_ptr(), x.data_ptr(), y.numel())
    query, keys, output = (allocator.make_normal(count, 16) for count in (heads, tokens, heads))
    arrays = query, keys, keys, allocator.empty((tokens,), torch.bool).fill_(True), output
    compute_attention(
        AttentionArguments(*(array.data_ptr() for array in arrays), tokens, heads, 1.0), "f32", heads, 16
    )
    torch.testing.assert_close(output, (query @ keys.T).softmax(1) @ keys)


def run_checks(checks):
    import_module("workbench.methods.layer")
    allocator = GuardedAllocator()
    for check, case_count in checks.items():
        for case in range(case_count):
            check(allocator, case)
    return sum(checks.values())


def test_kernels_stay_in_bounds_on_random_shapes():
    program = """
        from tests.kernels.test_bounds import *

        checks = {check_cast: 700, check_ggml_conversion: 70, check_calibration: 40, check_decoder_ops: 40}
        print(run_checks(checks))
    """
    assert run_python(program) == "850"
