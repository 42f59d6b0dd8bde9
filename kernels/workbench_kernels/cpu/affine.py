"""Affine quantization to 8-bit codes, with scales and zero points from the caller.

No range is computed, so this is one pass over a flat tensor, viewed as runs of equal length. `granularity`
says when the qparams change: "never", with each "run", or with each "value" of a run.
"""

from collections.abc import Iterator
from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant, dequantize_level
from workbench_kernels.codecs.kernel_results import Status
from workbench_kernels.codecs.rules import BlockStatistics, QParams
from workbench_kernels.codecs.scales import FLOAT32_MAX
from workbench_kernels.codecs.statistics import AMAX
from workbench_kernels.cpu import reductions
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import ITEM_BYTES, DenseArray, should_store_nontemporal
from workbench_kernels.cpu.launcher import get_kernel_address, run_work_items
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes.argument_structs import Address, Float32, Int64, get_layout
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.primitives import narrow_lanes
from workbench_kernels.lanes.values import F32, I8, I32, WIDTH, Value, any_lane, minimum, select

_VALUES_PER_WORK_ITEM = 1 << 15


class AffineParameters(NamedTuple):
    """The arrays are float32: `channel_count` entries for "run", `run_length` + WIDTH for "value"."""

    scale: Float32
    zero_point: Float32
    run_length: Int64 = _VALUES_PER_WORK_ITEM
    channel_count: Int64 = 1
    scales: Address = 0
    zero_points: Address = 0


class _Arrays(NamedTuple):
    values: Address
    codes: Address
    element_count: Int64
    nontemporal: Int64


_PARAMETERS_LAYOUT, _ARRAYS_LAYOUT = get_layout(AffineParameters), get_layout(_Arrays)


def quantize(
    codec: Codec,
    granularity: str,
    parameters: AffineParameters,
    values: int,
    dtype: str,
    codes: int,
    element_count: int,
) -> int:
    """Quantize `values` into `codes`, and return `Status` flags."""
    kernel = get_kernel_address(_quantize, codec.variant, granularity, dtype)
    return _launch_kernel(
        kernel,
        element_count,
        _ARRAYS_LAYOUT.pack(values, codes, element_count, 0)
        + _PARAMETERS_LAYOUT.pack(*parameters)
        + codec.packed,
    )


def dequantize(
    codec: Codec,
    granularity: str,
    parameters: AffineParameters,
    values: int,
    dtype: str,
    codes: int,
    element_count: int,
) -> None:
    kernel = get_kernel_address(_dequantize, codec.variant, granularity, dtype)
    nontemporal = should_store_nontemporal(values, element_count * ITEM_BYTES[dtype], parameters.run_length)
    _launch_kernel(
        kernel,
        element_count,
        _ARRAYS_LAYOUT.pack(values, codes, element_count, nontemporal)
        + _PARAMETERS_LAYOUT.pack(*parameters)
        + codec.packed,
    )


def _launch_kernel(kernel: int, element_count: int, arguments: bytes) -> int:
    return run_work_items(kernel, -(-element_count // _VALUES_PER_WORK_ITEM), arguments)


class _RunIterator:
    def __init__(self, task: Task, variant: CodecVariant, granularity: str) -> None:
        self.arrays, self._parameters = task.arguments.read(_Arrays), task.arguments.read(AffineParameters)
        self.codec = Codec.read(task.arguments, variant)
        self._first, self._granularity = task.work_item * _VALUES_PER_WORK_ITEM, granularity

    def iterate_vectors(self) -> Iterator[tuple[Value, Value | None, QParams]]:
        """Yield each vector's offset, its valid lane count if it is partial, and its qparams."""
        parameters = self._parameters
        stop = minimum(self._first + _VALUES_PER_WORK_ITEM, self.arrays.element_count)
        arrays = parameters.scales.view(F32), parameters.zero_points.view(F32)
        run = self._first // parameters.run_length
        end, channel = Variable((run + 1) * parameters.run_length), Variable(run % parameters.channel_count)
        for start in loop(self._first, stop, next_index=lambda: end.value - parameters.run_length):
            length, column = minimum(end.value, stop) - start, start - (end.value - parameters.run_length)
            # A full vector is much cheaper than a partial one, and the next run overwrites the extra lanes.
            padded = (length + WIDTH - 1) & -WIDTH
            if self._granularity == "never":
                qparams = self._compute_qparams(parameters.scale, parameters.zero_point)
            elif self._granularity == "run":
                qparams = self._compute_qparams(*(array[channel.value] for array in arrays))
            for offset, count in iterate_vectors(select(start + padded <= stop, padded, length)):
                if self._granularity == "value":
                    qparams = self._compute_qparams(*(array.load(column + offset) for array in arrays))
                yield start + offset, count, qparams
            end.value += parameters.run_length
            channel.value = select((channel.value + 1).equals(parameters.channel_count), 0, channel.value + 1)

    def _compute_qparams(self, scale: Value, zero_point: Value) -> QParams:
        unused = scale  # affine rules read neither the range nor the tensor scale
        block = BlockStatistics(unused, unused, scale.splat(), zero_point.splat(), unused)
        return self.codec.rule.compute_qparams(block, self.codec.scale_format)


def _quantize(task: Task, variant: CodecVariant, granularity: str, dtype: str) -> Value:
    iterator, amax = _RunIterator(task, variant, granularity), Variable(AMAX.get_initial_value())
    values = DenseArray(iterator.arrays.values, dtype, iterator.arrays.element_count)
    codes = iterator.arrays.codes
    for offset, count, qparams in iterator.iterate_vectors():
        x = values.load(offset, count)
        values.start.prefetch(offset + reductions.PREFETCH_VALUES, level=2)
        amax.value = AMAX.combine(amax.value, AMAX.term(x))
        code = narrow_lanes(
            iterator.codec.round_to_grid(iterator.codec.rule.normalize(x, qparams), qparams, offset).code, I8
        )
        codes.store_partial(offset, code, count)
    return select(any_lane(~(amax.value.view(F32) <= FLOAT32_MAX)), int(Status.NON_FINITE), 0)


def _dequantize(task: Task, variant: CodecVariant, granularity: str, dtype: str) -> None:
    iterator = _RunIterator(task, variant, granularity)
    values = DenseArray(
        iterator.arrays.values, dtype, iterator.arrays.element_count, iterator.arrays.nontemporal
    )
    codes = iterator.arrays.codes
    for offset, count, qparams in iterator.iterate_vectors():
        code = codes.load_partial(offset, count).to(I32, unsigned=True)
        value = dequantize_level(
            variant.rule.shift, iterator.codec.element.decode(code), qparams.scale, qparams.shift
        )
        values.store(offset, values.saturate(value), count)
