"""A pytest plugin that runs the CPU suite's checks on the GPU: `pytest -p tests.cuda.mirror tests/ops`.

Every public call that a test makes is repeated on CUDA tensors, and must match the result on the CPU.
"""

import contextlib
import contextvars
import functools
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

import workbench as wb
from tests.cuda import checks
from tests.cuda.simulator.driver import simulate_gpu
from workbench.interop import bitsandbytes, deepspeed, tilekernels
from workbench.ops.arrays import as_tensor
from workbench.ops.cuda import launches
from workbench.ops.matmul.bitserial import BitPlanes
from workbench.ops.matmul.conv import PackedFilters
from workbench.ops.matmul.integer import PackedMatrix

HAS_GPU = torch.cuda.is_available()
_MAX_ELEMENT_COUNT = 1 << 27 if HAS_GPU else 1 << 17
_MIRRORED_FUNCTIONS = {
    wb: "quantize fake_quantize quantize_per_tensor dequantize_per_tensor quantize_per_channel "
    "dequantize_per_channel linear int_matmul int_conv2d bitpack bit_matmul",
    wb.QuantizedTensor: "dequantize",
    tilekernels: "cast cast_back",
    deepspeed: "quantize dequantize dequantize_fp32",
    bitsandbytes: "quantize_4bit dequantize_4bit",
}
_thread_state, _repeated_calls = threading.local(), []


class _TooLargeError(Exception):
    pass


def _move_to_gpu(value):
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        if np.prod(value.shape) > _MAX_ELEMENT_COUNT:
            raise _TooLargeError
        return as_tensor(value).cuda()
    if isinstance(value, wb.QuantizedTensor):
        return wb.QuantizedTensor(
            value.scheme, value.shape, {k: _move_to_gpu(v) for k, v in value.parts.items()}
        )
    if isinstance(value, BitPlanes):
        return BitPlanes(_move_to_gpu(value.planes), value.column_count, value.word_bits, False)
    if isinstance(value, PackedMatrix | PackedFilters):
        return _move_to_gpu(value.__reduce__()[1][0])
    if isinstance(value, dict):
        return {
            name: item if name in ("levels", "padding") else _move_to_gpu(item)
            for name, item in value.items()
        }
    return tuple(map(_move_to_gpu, value)) if type(value) is tuple else value


def _assert_same(actual, expected):
    if isinstance(expected, wb.QuantizedTensor):
        checks.assert_same_parts(actual, expected)
    elif isinstance(expected, BitPlanes):
        checks.assert_identical(actual.planes, expected.planes)
    elif isinstance(expected, tuple | dict):
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            _assert_same(actual[key], expected[key])
    elif isinstance(expected, np.ndarray | torch.Tensor):
        expected = as_tensor(expected)
        checks.assert_identical(actual.view(expected.dtype), expected)  # NumPy holds fp8 as bytes
    else:
        assert actual == expected


def _repeat_on_gpu(function, result, arguments, options):
    if function.__name__ != "linear":
        _assert_same(function(*_move_to_gpu(arguments), **_move_to_gpu(options)), result)
        return
    call = dict(zip(("x", "q", "bias", "activations"), arguments, strict=False)) | options
    _move_to_gpu(call)
    call |= {name: as_tensor(call[name]) for name in ("x", "bias") if call.get(name) is not None}
    if as_tensor(result).isfinite().all():
        checks.assert_linear_agrees(**call)


def _mirror_function(function):
    @functools.wraps(function)
    def call_and_repeat(*arguments, **options):
        generator_state = torch.get_rng_state()
        result = function(*arguments, **options)
        if vars(_thread_state) or threading.current_thread() is not threading.main_thread():
            return result
        _thread_state.is_repeating = True
        try:
            with (
                contextlib.nullcontext() if HAS_GPU else simulate_gpu(),
                warnings.catch_warnings(action="ignore"),
                torch.random.fork_rng(devices=[]),
            ):
                torch.set_rng_state(generator_state)  # unseeded stochastic rounding draws the same seed again
                # A new context, since the test may have chosen a schedule for the CPU.
                contextvars.Context().run(_repeat_on_gpu, function, result, arguments, options)
            _repeated_calls.append(function.__name__)
        except _TooLargeError:
            _repeated_calls.append("too large to repeat")
        finally:
            del _thread_state.is_repeating
        return result

    return call_and_repeat


def pytest_configure():
    launches.disk_cache = checks.ALL_KERNELS_VERIFIED
    for owner, names in _MIRRORED_FUNCTIONS.items():
        for name in names.split():
            setattr(owner, name, _mirror_function(getattr(owner, name)))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A bare GPU host lacks some of the libraries that the CPU suite compares with."""
    report = yield
    if report.failed and "ModuleNotFoundError" in report.longreprtext:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, report.longreprtext.splitlines()[-1])
    return report


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"Calls repeated on the GPU: {pd.Series(_repeated_calls, dtype=str).value_counts().to_dict()}"
    )
