"""Quantize, fake-quantize and dequantize kernels. The array layouts are those of cpu/casts.py."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant, Grid, dequantize_level
from workbench_kernels.codecs.elements import Element, Minifloat
from workbench_kernels.codecs.scales import ScaleFormat
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.compiler import Kernel, KernelContext
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.launcher import CudaStream, launch
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.cuda.packing import CodeStream, Packing, mask_invalid_codes
from workbench_kernels.cuda.tile_quantizer import CastInput, QParamTables, TileQuantizer
from workbench_kernels.cuda.tiling import BlockGrid, LaunchPlan, Layout, Tile, TileBlocks, TileGrid
from workbench_kernels.lanes.argument_structs import Address, Float32, pack_structs
from workbench_kernels.lanes.control import Variable, if_then
from workbench_kernels.lanes.values import BITS, I8, I16, I32, Value, select

_FP8_NAMES: dict[Element, str] = {
    Minifloat.from_format(4, 3, 7, 448.0): "e4m3",
    Minifloat.from_format(5, 2, 15, 57344.0): "e5m2",
}


class QuantizedBuffers(NamedTuple):
    """The addresses of a quantized tensor's arrays. Quantization skips an array whose address is 0."""

    codes: Address
    scales: Address = 0
    shifts: Address = 0
    tensor_scale: Float32 = 1.0
    stored_tensor_scale: Address = 0  # overrides `tensor_scale`
    error_flag: Address = 0  # a word that quantizing sets if the input is not finite


class _DenseBuffers(NamedTuple):
    source: Address
    target: Address


class _CodeFormat(NamedTuple):
    """The compile-time parameters of packing and unpacking."""

    packing: Packing
    fp8_name: str | None  # the PTX type, if the element has a hardware conversion
    has_invalid_codes: bool


def _get_code_format(codec: Codec) -> _CodeFormat:
    grid = codec.grid
    packing = Packing(grid.bits, bool(grid.high_nibble_first))
    return _CodeFormat(packing, _FP8_NAMES.get(codec.element), grid.largest_code < grid.magnitude_mask)


def quantize(
    stream: CudaStream,
    codec: Codec,
    plan: LaunchPlan,
    source: CastInput,
    dtype: str,
    buffers: QuantizedBuffers,
) -> None:
    kernel = Kernel(
        _quantize,
        (plan.layout, dtype, codec.variant, _get_code_format(codec)),
        plan.layout.get_launch_bounds(dtype),
    )
    arguments = (
        pack_structs(_DenseBuffers(source.values, 0), buffers)
        + plan.packed
        + pack_structs(source)
        + codec.packed
    )
    launch(stream, kernel, plan.tile_count, plan.thread_count, arguments)


def fake_quantize(
    stream: CudaStream, codec: Codec, plan: LaunchPlan, source: CastInput, dtype: str, output: int
) -> None:
    """Launch a quantize-dequantize round trip. `output` has the source's dtype and may alias it."""
    arguments = (
        pack_structs(_DenseBuffers(source.values, output)) + plan.packed + pack_structs(source) + codec.packed
    )
    launch(
        stream,
        Kernel(_fake_quantize, (plan.layout, dtype, codec.variant)),
        plan.tile_count,
        plan.thread_count,
        arguments,
    )


def dequantize(
    stream: CudaStream, codec: Codec, plan: LaunchPlan, buffers: QuantizedBuffers, dtype: str, output: int
) -> None:
    """Launch dequantization. A non-finite code or scale yields NaN."""
    variant = codec.variant
    kernel = Kernel(
        _dequantize,
        (plan.layout, dtype, variant.element, variant.rule.shift, _get_code_format(codec)),
        plan.layout.get_launch_bounds(dtype),
    )
    arguments = (
        pack_structs(_DenseBuffers(0, output), buffers)
        + plan.packed
        + pack_structs(codec.grid, codec.scale_format, codec.element)
    )
    launch(stream, kernel, plan.tile_count, plan.thread_count, arguments)


def _quantize(
    context: KernelContext, layout: Layout, dtype: str, variant: CodecVariant, code_format: _CodeFormat
) -> None:
    dense, buffers = context.arguments.read(_DenseBuffers), context.arguments.read(QuantizedBuffers)
    tile = Tile(context.arguments.read(TileGrid), layout)
    values = [DenseTensor(dense.source, dtype).load(run) for run in tile.runs]
    quantizer = TileQuantizer(context.arguments, context.shared, tile, variant)
    codec, scale_bytes = quantizer.codec, quantizer.codec.scale_format.size
    for block, qparams, is_finite, is_storable, _ in quantizer.iterate_qparams(values):
        with if_then(block.starts_in_tile & buffers.scales.is_non_null):
            nan_code = -1  # in every scale format
            _store_scale(
                buffers.scales,
                block.global_index,
                scale_bytes,
                select(is_storable, codec.scale_format.encode(qparams.scale), nan_code),
            )
            if variant.rule.shift == "offset" and qparams.shift is not None:
                _store_scale(
                    buffers.shifts, block.global_index, scale_bytes, codec.scale_format.encode(qparams.shift)
                )
            elif qparams.shift is not None:
                buffers.shifts[block.global_index] = qparams.shift.to(I32)
        with if_then(~is_finite & buffers.error_flag.is_non_null):
            buffers.error_flag.view(I32).atomic_max(0, 1)
    is_native = code_format.fp8_name and ptx.has_fp8(context.architecture) and variant.rounding == "nearest"
    code_stream = CodeStream(buffers.codes, tile, code_format.packing.bits)
    with if_then(buffers.codes.is_non_null):
        for run, run_values in zip(tile.runs, values, strict=True):
            normalized = quantizer.normalize_run(run, run_values)
            if is_native and code_format.fp8_name:
                words = [
                    ptx.to_fp8(code_format.fp8_name, [x for x, _ in normalized[first : first + 4]])
                    for first in (0, 4)
                ]
            else:
                run_codes = [
                    codec.round_to_grid(*normalized_pair, position).code
                    for normalized_pair, position in zip(normalized, run.positions, strict=True)
                ]
                words = code_format.packing.pack(mask_invalid_codes(run, run_codes))
            code_stream.store(run, words)


def _fake_quantize(context: KernelContext, layout: Layout, dtype: str, variant: CodecVariant) -> None:
    dense, tile = context.arguments.read(_DenseBuffers), Tile(context.arguments.read(TileGrid), layout)
    values = [DenseTensor(dense.source, dtype).load(run) for run in tile.runs]
    quantizer = TileQuantizer(context.arguments, context.shared, tile, variant)
    for _ in quantizer.iterate_qparams(values):
        pass
    for run, run_values in zip(tile.runs, values, strict=True):
        normalized = zip(quantizer.normalize_run(run, run_values), run.positions, strict=True)
        DenseTensor(dense.target, dtype).store(
            run,
            [
                quantizer.codec.round_trip(*normalized_pair, position)
                for normalized_pair, position in normalized
            ],
        )


def _dequantize(
    context: KernelContext,
    layout: Layout,
    dtype: str,
    element_type: type[Element],
    shift_kind: str | None,
    code_format: _CodeFormat,
) -> None:
    dense, buffers = context.arguments.read(_DenseBuffers), context.arguments.read(QuantizedBuffers)
    tile = Tile(context.arguments.read(TileGrid), layout)
    words = [CodeStream(buffers.codes, tile, code_format.packing.bits).load(run) for run in tile.runs]
    blocks, qparam_tables = TileBlocks(tile, context.arguments.read(BlockGrid)), QParamTables(context.shared)
    grid, scale_format = context.arguments.read(Grid), context.arguments.read(ScaleFormat)
    element = context.arguments.read(element_type)

    def load_qparam(array: DevicePointer, index: Value) -> Value:
        qparam = scale_format.decode(_load_scale(array, index, scale_format.size))
        return select(scale_format.is_in_range(qparam), qparam, math.nan)

    def decode_levels(words: Sequence[Value]) -> list[Value]:
        run_codes = code_format.packing.unpack(words)
        if code_format.fp8_name and ptx.has_fp8(context.architecture):
            levels = [level for word in words for level in ptx.from_fp8(code_format.fp8_name, word)]
            if code_format.fp8_name == "e4m3":  # e4m3 has no infinity, and its NaN converts to NaN
                return levels
        else:
            levels = [element.decode(code) for code in run_codes]
        if not code_format.has_invalid_codes:
            return levels
        invalid = [(code & grid.magnitude_mask) > grid.largest_code for code in run_codes]
        return [
            select(is_invalid, math.nan, level) for is_invalid, level in zip(invalid, levels, strict=True)
        ]

    for block in blocks.iterate_blocks():
        scale = load_qparam(buffers.scales, block.global_index) * buffers.stored_tensor_scale.get(
            0, buffers.tensor_scale
        )
        shift = load_qparam(buffers.shifts, block.global_index) if shift_kind == "offset" else None
        if shift_kind == "zero_point":
            shift = element.decode(buffers.shifts[block.global_index])
        qparam_tables.store(block.slot, [scale, shift])
    ptx.synchronize_threads()
    for run, run_values in zip(tile.runs, words, strict=True):
        dequantized = []
        for level, (block_scale, shift) in zip(
            decode_levels(run_values), qparam_tables.load(blocks, run), strict=True
        ):
            assert block_scale is not None
            dequantized.append(dequantize_level(shift_kind, level, block_scale, shift))
        DenseTensor(dense.target, dtype).store(run, dequantized)


def _store_scale(array: DevicePointer, index: Value, scale_bytes: Value, code: Value) -> None:
    for scale_type in (I8, I16, I32):
        with if_then(scale_bytes.equals(BITS[scale_type] // 8)):
            array.view(scale_type)[index] = code


def _load_scale(array: DevicePointer, index: Value, scale_bytes: Value) -> Value:
    code = Variable(ptx.constant_int32(0))
    for scale_type in (I8, I16, I32):
        with if_then(scale_bytes.equals(BITS[scale_type] // 8)):
            code.value = array.view(scale_type)[index]
    return code.value
