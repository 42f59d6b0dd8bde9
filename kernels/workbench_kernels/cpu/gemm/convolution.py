"""8-bit convolution by im2col, in tiles of pixels x output channels.

Each tile gathers its pixels' patches into scratch and runs the GEMM macrokernel on them. Channels-first
images become the panels, with the filters as rows; channels-last images become the rows, with the filters as
panels. The output has the input's layout in both cases. The images must already be padded.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from workbench_kernels.codecs.integer_epilogue import IntegerTerms
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.gemm import macrokernel
from workbench_kernels.cpu.gemm.epilogues import IntegerOutput, OutputRange, RowWriter
from workbench_kernels.cpu.gemm.microkernel import Microkernel, Weights
from workbench_kernels.cpu.gemm.panels import interleave_rows
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes import dot_products
from workbench_kernels.lanes.argument_structs import (
    Address,
    ArgumentReader,
    Int32,
    Int64,
    StructT,
    pack_structs,
)
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import CACHE_LINE_BYTES, Pointer, allocate_stack_array
from workbench_kernels.lanes.values import (
    I8,
    I32,
    I64,
    WIDTH,
    Value,
    ceil_divide,
    concatenate,
    constant,
    mask_first_lanes,
    minimum,
    select,
)

_CHANNEL_TERMS = ("input_zeros", "row_biases", "row_multipliers"), ("weight_zeros", "biases", "multipliers")
_UNROLLED_TAP_COUNTS = 9, 25
# Space for the macrokernel's last argument structs, whose fields each tile overrides.
_PLACEHOLDER_STRUCTS = bytes(256)


class Geometry(NamedTuple):
    """The shape of a convolution. Strides and offsets count bytes of the input."""

    image_count: Int64
    image_stride: Int64
    group_count: Int64
    group_stride: Int64
    channels_per_group: Int64  # output channels
    pixels_per_image: Int64  # output pixels
    output_width: Int64
    row_stride: Int64
    column_stride: Int64
    offsets: Address  # int64: the start of each run of a patch, in order, zero-padded to a multiple of 4
    run_count: Int64
    run_bytes: Int64  # a run is a contiguous part of a patch
    tile_pixels: Int64
    tile_channels: Int64
    in_place: Int64  # whether channels-last pixels serve as patches without a copy
    xor_mask: Int32  # converts an input byte to unsigned


class CallArguments(NamedTuple):
    images: Address
    filters: Address
    result: Address
    input_zero: Int32  # the zero point, as an unsigned code


class Program(NamedTuple):
    """A convolution of one shape, ready to launch."""

    kernel: int
    geometry: bytes
    gemm_arguments: bytes
    tile_count: int
    scratch_bytes: int
    max_threads: int

    def run(self, call: CallArguments, terms: IntegerTerms) -> None:
        arguments = self.geometry + pack_structs(call, terms) + self.gemm_arguments
        jobs = pack_job(self.kernel, self.tile_count, arguments)
        launch_jobs(jobs, self.tile_count, self.scratch_bytes, max_threads=self.max_threads)


def build_program(
    geometry: Geometry, channels_last: bool, gemm: macrokernel.Program, max_threads: int
) -> Program:
    """Build a convolution around `gemm`, which must compute one full tile as a single work item."""
    body = _convolve_channels_last if channels_last else _convolve_channels_first
    words = -(-geometry.run_count * geometry.run_bytes // 4)
    gemm_offset = CACHE_LINE_BYTES * (1 + -(-geometry.tile_pixels // WIDTH) * (words + 1))
    arguments = gemm.job_prefix[len(pack_job(0, 0, b"")) :] + _PLACEHOLDER_STRUCTS
    return Program(
        get_kernel_address(body, *gemm.body_options),
        pack_structs(geometry),
        arguments,
        _count_tiles(geometry),
        gemm_offset + gemm.scratch_bytes,
        max_threads,
    )


def build_depthwise_program(geometry: Geometry, epilogue: IntegerOutput, max_threads: int) -> Program:
    """Build a depthwise convolution for channels-last images, with `geometry` as one group.

    The filters are int32 [tap][channel], with each weight minus its zero point in the low 16 bits. The
    epilogue terms must contain no zero points.
    """
    unrolled_taps = geometry.run_count if geometry.run_count in _UNROLLED_TAP_COUNTS else 0
    kernel = get_kernel_address(_convolve_depthwise, epilogue, bool(geometry.xor_mask), unrolled_taps)
    return Program(
        kernel,
        pack_structs(geometry),
        b"",
        _count_tiles(geometry),
        CACHE_LINE_BYTES + 8 * geometry.tile_pixels,
        max_threads,
    )


def _count_tiles(geometry: Geometry) -> int:
    pixel_tile_count = -(-geometry.pixels_per_image // geometry.tile_pixels)
    channel_tile_count = -(-geometry.channels_per_group // geometry.tile_channels)
    return int(geometry.group_count * channel_tile_count * geometry.image_count * pixel_tile_count)


class _OverridingReader(ArgumentReader):
    """Reads the macrokernel's arguments, and overrides every field whose name is in `fields`."""

    def __init__(self, start: Pointer, fields: dict[str, Any]) -> None:
        super().__init__(start)
        self._fields = fields

    def read(self, struct_type: type[StructT]) -> StructT:
        original: Any = super().read(struct_type)
        overridden: StructT = original._replace(
            **{k: v for k, v in self._fields.items() if k in original._fields}
        )
        return overridden


@dataclass(frozen=True)
class _StridedOutput(IntegerOutput):
    """Writes a column range of an output whose rows are `stride` elements apart."""

    stride: Value

    def make_writer(
        self, terms: Any, output: Pointer, weights: Weights, output_range: OutputRange
    ) -> RowWriter:
        return super().make_writer(terms, output, weights._replace(n=self.stride), output_range)


class _Tile:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.geometry = geometry = task.arguments.read(Geometry)
        self.call, self.terms = task.arguments.read(CallArguments), task.arguments.read(IntegerTerms)
        pixel_tile_count = ceil_divide(geometry.pixels_per_image, geometry.tile_pixels)
        channel_tile_count = ceil_divide(geometry.channels_per_group, geometry.tile_channels)
        # Tiles with the same index share their filters.
        self.filter_block = task.work_item // (pixel_tile_count * geometry.image_count)
        self.group = self.filter_block // channel_tile_count
        self.image = task.work_item // pixel_tile_count % geometry.image_count
        self.first_pixel = task.work_item % pixel_tile_count * geometry.tile_pixels
        self.first_in_group = self.filter_block % channel_tile_count * geometry.tile_channels
        self.first_channel = self.group * geometry.channels_per_group + self.first_in_group
        self.pixel_count = minimum(geometry.tile_pixels, geometry.pixels_per_image - self.first_pixel)
        self.channel_count = minimum(
            geometry.tile_channels, geometry.channels_per_group - self.first_in_group
        )
        self.k, self.offsets = geometry.run_count * geometry.run_bytes, geometry.offsets.view(I64)
        self.word_count, panels = ceil_divide(self.k, 4), ceil_divide(geometry.tile_pixels, WIDTH)
        self.patches = task.scratch + CACHE_LINE_BYTES
        self.patch_sums = (self.patches + CACHE_LINE_BYTES * panels * self.word_count).view(I32)
        self.gemm_scratch = self.patches + CACHE_LINE_BYTES * panels * (self.word_count + 1)

    def get_patch_offset(self, pixel: Value) -> Value:
        """Return the input offset of the patch of `pixel`, an index within this tile."""
        geometry, offset = self.geometry, self.first_pixel + pixel
        plane = self.image * geometry.image_stride + self.group * geometry.group_stride
        start: Value = (
            plane
            + offset // geometry.output_width * geometry.row_stride
            + offset % geometry.output_width * geometry.column_stride
        )
        return start

    def get_output_pointer(self, epilogue: IntegerOutput, offset: Value) -> Pointer:
        start: Pointer = self.call.result
        return start + offset * (4 if epilogue.conversion in ("int32", "float") else 1)

    def run_gemm(
        self,
        options: tuple[Any, ...],
        offset: Value,
        stride: Value,
        per_channel_terms: tuple[str, ...],
        **fields: Any,
    ) -> None:
        microkernel, epilogue, register_tile = options
        terms = self.terms._asdict()
        for name in per_channel_terms:
            address = terms[name].address
            terms[name] = Pointer.from_address(
                select(address.not_equals(0), address + 4 * self.first_channel, 0)
            )
        arguments = _OverridingReader(
            self.task.arguments.get_cursor(),
            terms | fields | {"output": self.get_output_pointer(epilogue, offset)},
        )
        task = Task(arguments, self.gemm_scratch, constant(0), self.task.chunk)
        macrokernel.run_gemm(
            task,
            microkernel,
            _StridedOutput(epilogue.conversion, epilogue.has_row_terms, stride),
            register_tile,
        )

    def invalidate_packed_rows(self) -> None:
        self.gemm_scratch.view(I64)[0] = 0


def _convolve_channels_first(task: Task, microkernel: Microkernel, *options: Any) -> None:
    tile = _Tile(task)
    geometry, packed_filter_block = tile.geometry, task.scratch.view(I64)  # zeroed by the launcher
    for first_pixel in loop(0, tile.pixel_count, WIDTH):
        panel = tile.patches.view(I32) + first_pixel * tile.word_count
        _gather_panel(tile, first_pixel, panel)
        with if_then(tile.terms.input_zero.not_equals(0) | tile.terms.input_zeros.address.not_equals(0)):
            tile.patch_sums.store(first_pixel, _sum_panel(tile, panel))
    with if_then(packed_filter_block[0].not_equals(tile.filter_block + 1)):
        packed_filter_block[0] = tile.filter_block + 1
        tile.invalidate_packed_rows()
    tile.run_gemm(
        (microkernel, *options),
        (tile.image * geometry.group_count * geometry.channels_per_group + tile.first_channel)
        * geometry.pixels_per_image
        + tile.first_pixel,
        geometry.pixels_per_image,
        _CHANNEL_TERMS[0],
        values=tile.call.filters + tile.first_channel * tile.k,
        m=tile.channel_count,
        panels=tile.patches,
        n=tile.pixel_count,
        weight_sums=tile.patch_sums.view(I8),
    )


def _gather_panel(tile: _Tile, first_pixel: Value, panel: Pointer) -> None:
    """Gather 16 pixels' patches, one output row at a time. Each row overwrites the lanes after it."""
    geometry, images = tile.geometry, tile.call.images
    stride, xor_mask = geometry.column_stride, geometry.xor_mask.to(I8)
    lane_count, stop = minimum(WIDTH, tile.pixel_count - first_pixel), Variable(0)
    for lane in loop(0, lane_count, next_index=lambda: stop.value):
        stop.value = minimum(
            lane_count,
            lane + geometry.output_width - (tile.first_pixel + first_pixel + lane) % geometry.output_width,
        )
        start = tile.get_patch_offset(first_pixel + lane) - lane * stride
        end = start + tile.offsets[geometry.run_count - 1] + WIDTH * stride
        for is_vectorizable in if_else(
            (stride <= 2) & (start >= 0) & (end <= geometry.image_count * geometry.image_stride)
        ):
            if not is_vectorizable:
                for k in loop(0, geometry.run_count):
                    source, target = images + start + tile.offsets[k], panel.view(I8) + k // 4 * 64 + k % 4
                    for pixel in loop(lane, stop.value):
                        target[4 * pixel] = source[pixel * stride] ^ xor_mask
                continue
            for is_contiguous in if_else(stride.equals(1)):
                spacing = 1 if is_contiguous else 2
                for is_first in if_else(lane.equals(0)):
                    for word in loop(0, tile.word_count):
                        sources = [images + start + tile.offsets[4 * word + k] for k in range(4)]
                        rows = concatenate([source.load(0, spacing * WIDTH)[::spacing] for source in sources])
                        words = (interleave_rows(rows) ^ xor_mask).view(I32)
                        if not is_first:
                            words = select(mask_first_lanes(lane), panel.load(word * WIDTH), words)
                        panel.store(word * WIDTH, words)


def _sum_panel(tile: _Tile, panel: Pointer) -> Value:
    last, padding_bits = tile.word_count - 1, (8 * (4 * tile.word_count - tile.k)).to(I32)
    accumulator = Variable(dot_products.sum_bytes(panel.load(last * WIDTH) << padding_bits))
    for word in loop(0, last):
        accumulator.value += dot_products.sum_bytes(panel.load(word * WIDTH))
    return accumulator.value


def _convolve_channels_last(task: Task, microkernel: Microkernel, *options: Any) -> None:
    tile = _Tile(task)
    geometry, images = tile.geometry, tile.call.images
    rows = Variable((images + tile.get_patch_offset(constant(0))).address)
    with if_then(geometry.in_place.equals(0)):
        rows.value = tile.patches.address
        for pixel in loop(0, tile.pixel_count):
            source, target = images + tile.get_patch_offset(pixel), tile.patches + pixel * tile.k
            for run in loop(0, geometry.run_count):
                (target + run * geometry.run_bytes).copy_from(source + tile.offsets[run], geometry.run_bytes)
    tile.invalidate_packed_rows()
    first_output = tile.group * ceil_divide(geometry.channels_per_group, WIDTH) * WIDTH + tile.first_in_group
    all_channels = geometry.group_count * geometry.channels_per_group
    tile.run_gemm(
        (microkernel, *options),
        (tile.image * geometry.pixels_per_image + tile.first_pixel) * all_channels + tile.first_channel,
        all_channels,
        (*_CHANNEL_TERMS[1], "weight_sums"),
        values=Pointer.from_address(rows.value),
        m=tile.pixel_count,
        panels=tile.call.filters + 4 * first_output * tile.word_count,
        n=tile.channel_count,
    )


def _convolve_depthwise(task: Task, epilogue: IntegerOutput, signed: bool, unrolled_taps: int) -> None:
    """Convolve one tile with one channel per lane. No sum crosses channels, so nothing is packed.

    If `unrolled_taps` is nonzero, the filters stay in registers.
    """
    tile = _Tile(task)
    geometry, call, patch_offsets = tile.geometry, tile.call, tile.patches.view(I64)
    stop = Variable(0)
    # One output row per iteration, to avoid a division per pixel.
    for first in loop(0, tile.pixel_count, next_index=lambda: stop.value):
        stop.value = minimum(
            tile.pixel_count,
            first + geometry.output_width - (tile.first_pixel + first) % geometry.output_width,
        )
        start = tile.get_patch_offset(first)
        for pixel in loop(first, stop.value):
            patch_offsets[pixel] = start + (pixel - first) * geometry.column_stride
    result = tile.get_output_pointer(
        epilogue, (tile.image * geometry.pixels_per_image + tile.first_pixel) * geometry.channels_per_group
    )
    sizes = Weights(call.filters, geometry.channels_per_group, *[geometry.run_count] * 4)
    row_scalar = allocate_stack_array(I32, 1)
    row_scalar[0], minus_zero = 0, (128 * signed - call.input_zero).splat()
    for first_channel, count in iterate_vectors(geometry.channels_per_group):
        write = epilogue.make_writer(tile.terms, result, sizes, OutputRange(first_channel, count))
        load_tap = partial(_load_tap, tile, first_channel, count)
        cached_taps, zero_term = list(map(load_tap, range(unrolled_taps))), Variable(constant(0, I32, WIDTH))
        for _, weights in map(load_tap, loop(0, geometry.run_count)):
            zero_term.value = dot_products.dot_two_int16(zero_term.value, minus_zero, weights)
        for pixel in loop(0, tile.pixel_count):
            accumulator, patch = Variable(zero_term.value), call.images + patch_offsets[pixel] + first_channel
            for offset, weights in cached_taps or map(load_tap, loop(0, geometry.run_count)):
                inputs = patch.load_partial(offset, count).to(I32, unsigned=not signed)
                accumulator.value = dot_products.dot_two_int16(accumulator.value, inputs, weights)
            write(pixel, accumulator.value, row_scalar)


def _load_tap(
    tile: _Tile, first_channel: Value, count: Value | None, tap: Value | int
) -> tuple[Value, Value]:
    """Return the tap's offset in a patch, and its weights for one vector of channels."""
    filters = tile.call.filters.view(I32) + tap * tile.geometry.channels_per_group
    return tile.offsets[tap], filters.load_partial(first_channel, count)
