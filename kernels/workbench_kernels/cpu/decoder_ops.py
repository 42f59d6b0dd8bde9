"""RMSNorm, rotary embedding and SwiGLU: the operations between a Llama decoder layer's matmuls."""

import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from workbench_kernels.cpu.compiler import KernelBody, Task
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.launcher import get_kernel_address, run_work_items
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes.argument_structs import Address, Float32, Int64, get_layout
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.values import (
    F32,
    I32,
    WIDTH,
    Value,
    call_intrinsic,
    constant,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
)


class _RmsNormArguments(NamedTuple):
    source: Address
    target: Address
    weight: Address
    rows: Int64
    columns: Int64
    epsilon: Float32


class _RotaryArguments(NamedTuple):
    values: Address
    cosines: Address
    sines: Address
    head_count: Int64  # per token
    head_dim: Int64
    token_count: Int64
    position_count: Int64  # rows of `cosines` and `sines`, which repeat for each sequence


class _SwigluArguments(NamedTuple):
    gates: Address
    values: Address
    element_count: Int64


_RMS_NORM_LAYOUT = get_layout(_RmsNormArguments)
_ROTARY_LAYOUT = get_layout(_RotaryArguments)
_SWIGLU_LAYOUT = get_layout(_SwigluArguments)
_VALUES_PER_WORK_ITEM = 1 << 14
_MAGIC_BIAS = 1.5 * 2**23 + 127  # adding it leaves an integer, plus float32's exponent bias, in the low bits


def apply_rms_norm(
    dtype: str, source: int, target: int, weight: int, rows: int, columns: int, epsilon: float
) -> None:
    """Divide each row by its root mean square and multiply by `weight`. `target` may alias `source`."""
    _launch_over_rows(
        _apply_rms_norm,
        dtype,
        _RMS_NORM_LAYOUT.pack(source, target, weight, rows, columns, epsilon),
        rows,
        columns,
    )


def apply_rotary_embedding(
    dtype: str,
    values: int,
    cosines: int,
    sines: int,
    head_count: int,
    head_dim: int,
    token_count: int = 1,
    position_count: int = 1,
) -> None:
    """Apply the rotary embedding in place, pairing the first half of each head with the second half."""
    arguments = _ROTARY_LAYOUT.pack(values, cosines, sines, head_count, head_dim, token_count, position_count)
    _launch_over_rows(_apply_rotary_embedding, dtype, arguments, token_count, head_count * head_dim)


def apply_swiglu(dtype: str, gates: int, values: int, element_count: int) -> None:
    """Overwrite `gates` with silu(gates) * values."""
    run_work_items(
        get_kernel_address(_apply_swiglu, dtype), 1, _SWIGLU_LAYOUT.pack(gates, values, element_count)
    )


def _launch_over_rows(body: KernelBody, dtype: str, arguments: bytes, rows: int, columns: int) -> None:
    run_work_items(
        get_kernel_address(body, dtype), -(-rows // (1 + _VALUES_PER_WORK_ITEM // columns)), arguments
    )


def _iterate_rows(task: Task, rows: Value, columns: Value) -> Iterator[Value]:
    rows_per_work_item = 1 + constant(_VALUES_PER_WORK_ITEM) // columns
    return loop(task.work_item * rows_per_work_item, minimum((task.work_item + 1) * rows_per_work_item, rows))


def _apply_rms_norm(task: Task, dtype: str) -> None:
    norm = task.arguments.read(_RmsNormArguments)
    source, target = (
        DenseArray(array, dtype, norm.rows * norm.columns) for array in (norm.source, norm.target)
    )
    weight = DenseArray(norm.weight, dtype, norm.columns)
    for row in _iterate_rows(task, norm.rows, norm.columns):
        start, squares = row * norm.columns, Variable(constant(0.0, F32, WIDTH))
        for offset, count in iterate_vectors(norm.columns):
            x = source.load(start + offset, count)
            squares.value = multiply_add(x, x, squares.value)
        factor = 1.0 / call_intrinsic(
            "sqrt", reduce_lanes(squares.value, operator.add) / norm.columns.to(F32) + norm.epsilon
        )
        for offset, count in iterate_vectors(norm.columns):
            target.store(
                start + offset,
                source.load(start + offset, count) * factor * weight.load(offset, count),
                count,
            )


def _apply_rotary_embedding(task: Task, dtype: str) -> None:
    rotary = task.arguments.read(_RotaryArguments)
    width, half = rotary.head_count * rotary.head_dim, rotary.head_dim // 2
    values = DenseArray(rotary.values, dtype, rotary.token_count * width)
    cosines, sines = (
        DenseArray(array, dtype, rotary.position_count * rotary.head_dim)
        for array in (rotary.cosines, rotary.sines)
    )
    for token in _iterate_rows(task, rotary.token_count, width):
        row = token % rotary.position_count * rotary.head_dim
        for start in loop(token * width, (token + 1) * width, rotary.head_dim):
            for offset, count in iterate_vectors(half):
                first, second = (values.load(start + index, count) for index in (offset, offset + half))
                for index, value, paired in ((offset, first, -second), (offset + half, second, first)):
                    rotated = value * cosines.load(row + index, count) + paired * sines.load(
                        row + index, count
                    )
                    values.store(start + index, rotated, count)


def _apply_swiglu(task: Task, dtype: str) -> None:
    arguments = task.arguments.read(_SwigluArguments)
    gates, values = (
        DenseArray(array, dtype, arguments.element_count) for array in (arguments.gates, arguments.values)
    )
    for offset, count in iterate_vectors(arguments.element_count):
        x = gates.load(offset, count)
        exponential = exp2(abs(x) * -math.log2(math.e))
        gates.store(
            offset,
            x * select(x < 0, exponential, 1.0) / (exponential + 1.0) * values.load(offset, count),
            count,
        )


def exp2(exponent: Value) -> Value:
    """Return 2 ** exponent within about 2 ULP, for exponent <= 0. Exponents below -100 give zero."""
    shifted = exponent + _MAGIC_BIAS
    remainder = (exponent - (shifted - _MAGIC_BIAS)) * math.log(2)
    series = constant(1 / math.factorial(6), F32)
    for order in reversed(range(6)):
        series = multiply_add(series, remainder, 1 / math.factorial(order))
    return select(exponent < -100.0, 0.0, series * (shifted.view(I32) << 23).view(F32))
