"""The macrokernel: the loops that every GEMM shares.

A work item is a block of input rows times a range of panels. Its thread packs the rows once. For each tile of
panels and each k block, it optionally stages the decoded weights in the L1 cache, and then multiplies the
rows by them one register tile at a time. The epilogue writes one strip of panels at a time.
"""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.gemm.blocking import (
    PANELS_PER_STRIP,
    Blocking,
    RegisterTile,
    Schedule,
    plan_blocks,
)
from workbench_kernels.cpu.gemm.epilogues import Epilogue, OutputRange
from workbench_kernels.cpu.gemm.microkernel import Inputs, Microkernel, Operands, RowMetadata, Weights
from workbench_kernels.cpu.gemm.register_tiles import TileLoops
from workbench_kernels.cpu.launcher import LaunchPlan, get_kernel_address, pack_job_header
from workbench_kernels.cpu.tile_iteration import iterate_vectors
from workbench_kernels.lanes.argument_structs import Address, get_layout, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    F32,
    I32,
    I64,
    WIDTH,
    Value,
    ceil_divide,
    constant,
    minimum,
    reduce_lanes,
    select,
)


class CallArguments(NamedTuple):
    values: Address
    output: Address


_CALL_LAYOUT = get_layout(CallArguments)


class Program(NamedTuple):
    """A GEMM of one shape, ready to launch."""

    body_options: tuple[Any, ...]
    job_prefix: bytes
    scratch_bytes: int
    launch: LaunchPlan

    def run(self, values: int, output: int, epilogue: bytes) -> int:
        """Launch the GEMM and return its status flags. `epilogue` is a packed argument struct."""
        return self.launch.run(self.job_prefix + _CALL_LAYOUT.pack(values, output) + epilogue)


def assemble_program(
    kernel: tuple[Any, ...],
    arguments: bytes,
    epilogue: Epilogue,
    work_item_count: int,
    scratch_bytes: int,
    max_threads: int,
) -> Program:
    """Build a program from `kernel`, a tuple of a body and its options.

    The body reads `arguments`, then `CallArguments`, then the epilogue's argument struct.
    """
    call_bytes = _CALL_LAYOUT.size + get_layout(epilogue.argument_struct).size
    job_prefix = (
        pack_job_header(get_kernel_address(*kernel), work_item_count, len(arguments) + call_bytes) + arguments
    )
    return Program(
        kernel[1:],
        job_prefix,
        scratch_bytes,
        LaunchPlan(len(job_prefix) + call_bytes, work_item_count, scratch_bytes, max_threads),
    )


def build_program(
    microkernel: Microkernel,
    epilogue: Epilogue,
    inputs: Inputs,
    weights: Weights,
    extra: bytes,
    schedule: Schedule,
) -> Program:
    """Build a GEMM for `schedule`. m, n and the word count must be nonzero."""
    tile = RegisterTile(*schedule[:4])
    blocking, scratch_bytes = plan_blocks(microkernel, inputs, weights, schedule)
    work_item_count = blocking.m_block_count * blocking.n_block_count
    arguments = pack_structs(blocking, inputs, weights) + extra
    kernel = run_gemm, microkernel, epilogue, tile
    return assemble_program(kernel, arguments, epilogue, work_item_count, scratch_bytes, schedule.threads)


def run_gemm(task: Task, microkernel: Microkernel, epilogue: Epilogue, tile: RegisterTile) -> Value:
    """Compute one work item of the GEMM, and return `Status` flags."""
    work_item = _WorkItem(task, microkernel, tile)
    terms, weights = task.arguments.read(epilogue.argument_struct), work_item.operands.weights

    def write_rows(strip: Value, stop: Value, first_row: Value) -> None:
        for output_range in _iterate_output_ranges(strip * WIDTH, minimum(stop * WIDTH, weights.n)):
            write_row = epilogue.make_writer(terms, work_item.call.output, weights, output_range)
            for row in loop(first_row, minimum(first_row + tile.rows, work_item.row_count)):
                accumulator = work_item.accumulators.load(
                    (row * tile.strip_panels - strip) * WIDTH + output_range.first_column,
                    output_range.lane_count,
                )
                write_row(
                    work_item.first_row + row, accumulator, work_item.get_row_metadata(row).epilogue_scalar
                )

    work_item.pack_rows()
    for strip in loop(work_item.first_panel, work_item.panel_stop, tile.strip_panels):
        stop = minimum(strip + tile.strip_panels, work_item.panel_stop)
        for first_panel in loop(strip, stop, tile.panels):
            # A partial last tile repeats the last panel, and the epilogue ignores the duplicates.
            panels = [minimum(first_panel + panel, stop - 1) for panel in range(tile.panels)]
            totals = work_item.accumulators + (first_panel - strip) * WIDTH
            tiles = TileLoops(
                microkernel,
                tile,
                work_item.blocking,
                work_item.operands,
                panels,
                totals,
                work_item.stage,
                work_item.get_row_metadata,
            )
            for first_word in loop(0, weights.word_count, work_item.blocking.block_words):
                is_last = first_word + work_item.blocking.block_words >= weights.word_count
                for first_row in tiles.accumulate_block(
                    work_item.get_packed_block(first_word), work_item.row_count, first_word
                ):
                    # Write while the accumulators are in cache, overlapping the next tile's multiplications.
                    with if_then(is_last & (first_panel + tile.panels >= stop)):
                        write_rows(strip, stop, first_row)
    return work_item.operands.status.value


def _iterate_output_ranges(first_column: Value, column_stop: Value) -> Iterator[OutputRange]:
    strip_width = PANELS_PER_STRIP * WIDTH
    tail_start = column_stop - (column_stop - first_column) % strip_width
    for start in loop(first_column, tail_start, strip_width):
        yield OutputRange(start, None, strip_width)
    for offset, count in iterate_vectors(column_stop - tail_start):
        yield OutputRange(tail_start + offset, count)


class _WorkItem:
    def __init__(self, task: Task, microkernel: Microkernel, tile: RegisterTile) -> None:
        self.microkernel, self.tile, self.scratch = microkernel, tile, task.scratch
        self.uses_winograd = tile.staged and microkernel.uses_winograd
        self.blocking = blocking = task.arguments.read(Blocking)
        inputs, weights = task.arguments.read(Inputs), task.arguments.read(Weights)
        self.operands = Operands(inputs, weights, microkernel.read_arguments(task.arguments), Variable(0))
        self.call = task.arguments.read(CallArguments)
        rows_outer = blocking.rows_outer.not_equals(0)
        inner_count = select(rows_outer, blocking.n_block_count, blocking.m_block_count)
        m_block = select(rows_outer, task.work_item // inner_count, task.work_item % inner_count)
        n_block = select(rows_outer, task.work_item % inner_count, task.work_item // inner_count)
        self.first_row = m_block * blocking.work_item_rows
        self.first_panel = n_block * blocking.work_item_panels
        self.row_count = minimum(blocking.work_item_rows, inputs.m - self.first_row)
        self.padded_row_count = ceil_divide(self.row_count, tile.rows) * tile.rows
        self.panel_stop = minimum(self.first_panel + blocking.work_item_panels, ceil_divide(weights.n, WIDTH))
        self.accumulators: Pointer = (task.scratch + blocking.accumulators_offset).view(
            microkernel.accumulator_type
        )
        self.stage: Pointer = (task.scratch + blocking.stage_offset).view(I32)

    def get_row_metadata(self, row: Value) -> RowMetadata:
        size = 2 + self.operands.weights.group_count * int(self.microkernel.needs_group_sums)
        start = (self.scratch + self.blocking.row_metadata_offset).view(F32) + row * size
        return RowMetadata(start, (start + 1).view(I32), start + 2)

    def get_packed_block(self, first_word: Value) -> Pointer:
        """Return the k block at `first_word`. The layout is in access order: [k block][row][unit]."""
        blocking = self.blocking
        start: Pointer = (self.scratch + blocking.packed_rows_offset).view(I32)
        offset: Value = first_word // blocking.block_words * blocking.work_item_rows * blocking.pitch
        return start + offset

    def pack_rows(self) -> None:
        packed_rows = self.scratch.view(I64)  # zeroed by the launcher
        with if_then(packed_rows[0].not_equals(self.first_row + 1)):
            packed_rows[0] = self.first_row + 1
            for row in loop(0, self.padded_row_count):
                self._pack_row(row)

    def _pack_row(self, row: Value) -> None:
        microkernel, inputs, blocking = self.microkernel, self.operands.inputs, self.blocking
        # A partial last tile repeats the last row.
        source = self.call.values + (self.first_row + minimum(row, self.row_count - 1)) * inputs.stride
        row_buffer = (self.scratch + blocking.row_buffer_offset).view(F32)
        read_units = microkernel.make_row_reader(
            self.operands, source, self.get_row_metadata(row), row_buffer
        )
        start = Variable((self.get_packed_block(constant(0)) + row * blocking.pitch).address)
        zeros = constant(0, I32, WIDTH // 2)
        winograd_term = Variable(zeros)
        for first in loop(0, inputs.word_count, blocking.block_words):
            for word in loop(
                0, minimum(blocking.block_words, inputs.word_count - first), microkernel.words_per_read
            ):
                units = read_units(first + word)
                Pointer.from_address(start.value, I32).store(word * microkernel.operands_per_word, units)
                if self.uses_winograd:
                    winograd_term.value = microkernel.accumulate_winograd(
                        winograd_term.value, [zeros] * 2, [units[::2], units[1::2]]
                    )
            start.value += 4 * blocking.work_item_rows * blocking.pitch
        self.get_row_metadata(row).winograd_term[0] = reduce_lanes(winograd_term.value, operator.add)
