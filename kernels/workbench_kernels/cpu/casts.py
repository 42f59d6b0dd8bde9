"""Quantization, fake quantization and dequantization.

Codes are a little-endian bit stream in which each row starts on a byte boundary. Scales and any offsets are
row-major in the scale format, one per block. Zero points take one byte per block.
"""

from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant, Grid, dequantize_level
from workbench_kernels.codecs.elements import Element
from workbench_kernels.codecs.kernel_results import Status
from workbench_kernels.codecs.scales import ScaleFormat
from workbench_kernels.codecs.statistics import AMAX
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.dense import (
    ITEM_BYTES,
    MIN_NONTEMPORAL_BYTES,
    DenseArray,
    should_store_nontemporal,
)
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.packing import CodeBuffer
from workbench_kernels.cpu.qparams import SourceTensor, TileQuantizer
from workbench_kernels.cpu.scale_search import search_ranges
from workbench_kernels.cpu.tile_iteration import VALUES_PER_SEGMENT, Segment, iterate_segments
from workbench_kernels.cpu.tiling import Tile, TilingPlan
from workbench_kernels.lanes.argument_structs import Address, Float32, Int64, get_layout
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import narrow_lanes
from workbench_kernels.lanes.values import (
    BITS,
    F32,
    I8,
    I16,
    I32,
    I64,
    WIDTH,
    Value,
    constant,
    reduce_lanes,
    select,
)


class QuantizedArrays(NamedTuple):
    """A quantized tensor's arrays. `quantize` skips an array whose address is 0."""

    codes: Address
    scales: Address = 0
    shifts: Address = 0
    tensor_scale: Float32 = 1.0


class _Output(NamedTuple):
    values: Address
    nontemporal: Int64


_SOURCE_LAYOUT = get_layout(SourceTensor)
_ARRAYS_LAYOUT = get_layout(QuantizedArrays)
_OUTPUT_LAYOUT = get_layout(_Output)


def quantize(
    codec: Codec, plan: TilingPlan, source: SourceTensor, dtype: str, arrays: QuantizedArrays
) -> int:
    """Quantize `source` into `arrays`, and return `Status` flags."""
    kernel = get_kernel_address(_quantize, codec.variant, dtype, source.candidate_count > 0)
    return _launch_kernel(
        kernel, plan, _SOURCE_LAYOUT.pack(*source) + codec.packed + _ARRAYS_LAYOUT.pack(*arrays)
    )


def fake_quantize(codec: Codec, plan: TilingPlan, source: SourceTensor, dtype: str, output: int) -> int:
    """Fake-quantize into `output`, which has `dtype` and may alias the source. Return `Status` flags."""
    kernel = get_kernel_address(_fake_quantize, codec.variant, dtype, source.candidate_count > 0)
    is_out_of_place = output != source.values
    return _launch_kernel(
        kernel,
        plan,
        _SOURCE_LAYOUT.pack(*source) + codec.packed + _pack_output(plan, output, dtype, is_out_of_place),
    )


def dequantize(codec: Codec, plan: TilingPlan, arrays: QuantizedArrays, dtype: str, output: int) -> int:
    """Dequantize `arrays` into `output`, and return `Status` flags."""
    variant = codec.variant
    kernel = get_kernel_address(
        _dequantize, variant.element, variant.rule.shift, variant.has_wide_codes, dtype
    )
    return _launch_kernel(
        kernel, plan, _ARRAYS_LAYOUT.pack(*arrays) + _pack_output(plan, output, dtype, True) + codec.packed
    )


def _pack_output(plan: TilingPlan, address: int, dtype: str, allow_nontemporal: bool) -> bytes:
    rows, columns = plan.tiling[:2]
    byte_count = rows * columns * ITEM_BYTES[dtype]
    return _OUTPUT_LAYOUT.pack(
        address,
        allow_nontemporal and should_store_nontemporal(address, byte_count, columns if rows > 1 else 0),
    )


def _launch_kernel(kernel: int, plan: TilingPlan, arguments: bytes) -> int:
    return launch_jobs(
        pack_job(kernel, plan.tile_count, plan.packed + arguments), plan.tile_count, plan.scratch_bytes
    )


def _quantize(task: Task, variant: CodecVariant, dtype: str, search: bool) -> Value:
    quantizer = TileQuantizer(task, variant, dtype)
    if search:
        search_ranges(quantizer)
    tile, codec, arrays = quantizer.tile, quantizer.codec, task.arguments.read(QuantizedArrays)
    scales = _BlockArray(tile, arrays.scales, codec.scale_format.size)
    shifts = _build_shift_array(tile, arrays, variant.rule.shift, codec.scale_format)
    for first, qparams in quantizer.iterate_final_qparams():
        scales.store_codes(first, codec.scale_format.encode(qparams.scale))
        if shifts and qparams.shift is not None:
            is_offset = variant.rule.shift == "offset"
            shifts.store_codes(
                first, codec.scale_format.encode(qparams.shift) if is_offset else qparams.shift.to(I32)
            )
    for array in filter(None, (scales, shifts)):
        array.copy_to_array()
    code_buffer = CodeBuffer(codec.grid.bits, codec.grid.high_nibble_first, variant.has_wide_codes)
    nontemporal = tile.tensor_element_count * ITEM_BYTES[dtype] >= MIN_NONTEMPORAL_BYTES
    with if_then(arrays.codes.address.not_equals(0)):
        for segment in iterate_segments(tile):
            for step, scaled, qparams in quantizer.iterate_steps(segment, round_trip=False):
                quantizer.prefetch(step)
                code_buffer.store_codes(
                    step.offset, codec.round_to_grid(scaled, qparams, step.positions).code
                )
            code_buffer.pack(segment.length, _get_codes_pointer(segment, code_buffer, arrays), nontemporal)
    return quantizer.status


def _fake_quantize(task: Task, variant: CodecVariant, dtype: str, search: bool) -> Value:
    quantizer = TileQuantizer(task, variant, dtype)
    if search:
        search_ranges(quantizer)
    output = _read_output(task, dtype, quantizer.tile)
    quantizer.compute_all_qparams()
    output_bound = quantizer.output_bound
    for segment in iterate_segments(quantizer.tile):
        for step, scaled, qparams in quantizer.iterate_steps(segment):
            quantizer.prefetch(step)
            dequantized = quantizer.codec.round_trip(scaled, qparams, step.positions)
            output.store(step.tensor_offset, output.saturate(dequantized, output_bound), step.valid_lanes)
    return quantizer.status


def _dequantize(
    task: Task, element_class: type[Element], shift_kind: str | None, has_wide_codes: bool, dtype: str
) -> Value:
    tile, arrays = Tile(task), task.arguments.read(QuantizedArrays)
    output = _read_output(task, dtype, tile)
    grid, scale_format = task.arguments.read(Grid), task.arguments.read(ScaleFormat)
    element = task.arguments.read(element_class)
    max_stored = Variable(AMAX.get_initial_value())

    def read_table(array: _BlockArray, is_zero_point: bool, factor: Value | float) -> Pointer:
        table = tile.allocate_table()
        array.copy_from_array()
        for first in loop(0, tile.block_count, WIDTH):
            if is_zero_point:
                table.store(first, element.decode(array.load_codes(first)))
            else:
                decoded = scale_format.decode(array.load_codes(first))
                max_stored.value = AMAX.combine(max_stored.value, AMAX.term(decoded))
                table.store(first, decoded * factor)
        return table

    scales = read_table(_BlockArray(tile, arrays.scales, scale_format.size), False, arrays.tensor_scale)
    shift_array = _build_shift_array(tile, arrays, shift_kind, scale_format)
    shifts = read_table(shift_array, shift_kind == "zero_point", 1.0) if shift_array else None
    code_buffer = CodeBuffer(grid.bits, grid.high_nibble_first, has_wide_codes)
    amax = reduce_lanes(max_stored.value, AMAX.combine).view(F32)
    invalid = Variable(~scale_format.is_in_range(amax))
    output_bound = grid.compute_output_bound(amax, arrays.tensor_scale)
    for segment in iterate_segments(tile):
        codes = _get_codes_pointer(segment, code_buffer, arrays)
        code_buffer.unpack(segment.length, codes)
        invalid.value |= code_buffer.has_invalid_code(grid, segment.length)
        for step, level in segment.iterate_steps(
            [scales, shifts],
            lambda step: element.decode(code_buffer.load_codes(step.offset, step.lane_count)),
        ):
            codes.prefetch((step.offset + 2 * VALUES_PER_SEGMENT) * code_buffer.bits >> 3)
            scale, shift = step.qparams
            assert scale is not None
            value = dequantize_level(shift_kind, level, scale, shift)
            output.store(step.tensor_offset, output.saturate(value, output_bound), step.valid_lanes)
    return select(invalid.value, int(Status.NON_FINITE), 0)


def _read_output(task: Task, dtype: str, tile: Tile) -> DenseArray:
    output = task.arguments.read(_Output)
    return DenseArray(output.values, dtype, tile.tensor_element_count, output.nontemporal)


def _get_codes_pointer(segment: Segment, code_buffer: CodeBuffer, arrays: QuantizedArrays) -> Pointer:
    tile = segment.tile
    row_start = (tile.first_row + segment.row) * code_buffer.get_packed_bytes(tile.tiling.columns)
    codes: Pointer = arrays.codes
    return codes + row_start + code_buffer.get_packed_bytes(tile.first_column + segment.column)


class _BlockArray:
    """A tile's slice of a per-block array with entries of `item_bytes` bytes, buffered in scratch."""

    def __init__(self, tile: Tile, array: Pointer, item_bytes: Value) -> None:
        self._tile, self._array, self._item_bytes = tile, array, item_bytes.to(I64)
        self._buffer = tile.allocate_table().view(I8)
        self._start = array + select(tile.is_per_tensor, 0, tile.first_block * self._item_bytes)
        self._byte_count = select(tile.is_per_tensor, 1, tile.block_count) * self._item_bytes

    def store_codes(self, first: Value, codes: Value) -> None:
        for element_type in (I8, I16, I32):
            with if_then(self._item_bytes.equals(BITS[element_type] // 8)):
                self._buffer.view(element_type).store(first, narrow_lanes(codes, element_type))

    def load_codes(self, first: Value) -> Value:
        codes = Variable(constant(0, I32, WIDTH))
        for element_type in (I8, I16, I32):
            with if_then(self._item_bytes.equals(BITS[element_type] // 8)):
                codes.value = self._buffer.view(element_type).load(first).to(I32, unsigned=True)
        with if_then(self._tile.is_per_tensor):
            codes.value = self._buffer.view(I32)[0] & constant(-1, I32).unsigned_shift(
                32 - 8 * self._item_bytes.to(I32)
            )
        return codes.value

    def copy_to_array(self) -> None:
        is_duplicate = self._tile.is_per_tensor & (self._tile.first_block > 0)
        with if_then(self._array.address.not_equals(0) & ~is_duplicate):
            self._start.copy_from(self._buffer, self._byte_count)

    def copy_from_array(self) -> None:
        self._buffer.copy_from(self._start, self._byte_count)
        self._buffer.store(self._byte_count, constant(0, I32, WIDTH))


def _build_shift_array(
    tile: Tile, arrays: QuantizedArrays, shift_kind: str | None, scale_format: ScaleFormat
) -> _BlockArray | None:
    if shift_kind is None:
        return None
    return _BlockArray(tile, arrays.shifts, scale_format.size if shift_kind == "offset" else constant(1))
