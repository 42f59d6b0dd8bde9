"""The inner loops of a GEMM: one tile of panels times every packed row of a work item."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from workbench_kernels.cpu.gemm.blocking import Blocking, RegisterTile
from workbench_kernels.cpu.gemm.microkernel import Microkernel, Operands, RowMetadata, Span
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import pin_register
from workbench_kernels.lanes.values import (
    I32,
    WIDTH,
    Value,
    ceil_divide,
    constant,
    minimum,
    multiply_add,
    select,
)

_CHAIN_COUNT = 4
_PREFETCH_WORDS = 48  # the prefetch distance, summed over the panels of a tile


TileAccumulators = dict[tuple[int, int], Variable]  # keyed by (row, panel) of a register tile
Decoder = Callable[[Value], list[list[Value]]]  # step -> operands [panel][index]


@dataclass
class TileLoops:
    microkernel: Microkernel
    tile: RegisterTile
    blocking: Blocking
    operands: Operands
    panels: list[Value]
    accumulators: Pointer  # [row][panel of the strip], starting at this tile's first panel
    stage: Pointer
    get_row_metadata: Callable[[Value], RowMetadata]

    @property
    def _uses_winograd(self) -> bool:
        return self.tile.staged and self.microkernel.uses_winograd

    def _initialize_accumulators(self, first_row: Value) -> None:
        microkernel, group_count = self.microkernel, self.operands.weights.group_count
        accumulators = self._make_accumulators(
            [constant(0, microkernel.accumulator_type, WIDTH)] * self.tile.panels
        )
        row_metadata = [self.get_row_metadata(first_row + row) for row in range(self.tile.rows)]
        if self._uses_winograd:
            for (row, _), accumulator in accumulators.items():
                accumulator.value = -row_metadata[row].winograd_term[0]
        for (row, _), accumulator in accumulators.items():
            if (term := microkernel.compute_row_term(row_metadata[row])) is not None:
                accumulator.value += term
        if microkernel.needs_group_sums:
            for group in loop(0, group_count):
                terms = [
                    microkernel.compute_group_term(self.operands, panel * group_count + group)
                    for panel in self.panels
                ]
                for (row, panel), accumulator in accumulators.items():
                    accumulator.value = multiply_add(
                        terms[panel], row_metadata[row].group_sums[group], accumulator.value
                    )
        for (row, panel), accumulator in accumulators.items():
            self._get_accumulator_pointer(first_row + row, panel).store(0, accumulator.value)

    def accumulate_block(self, packed: Pointer, rows: Value, first_word: Value) -> Iterator[Value]:
        """Accumulate one k block, and yield the first row of each register tile when it is complete.

        `packed` points to that k block of the packed input rows.
        """
        microkernel, tile, pitch = self.microkernel, self.tile, self.blocking.pitch
        stop = minimum(first_word + self.blocking.block_words, self.operands.weights.word_count)
        starts = [constant(0, microkernel.partial_type, WIDTH)] * tile.panels
        if tile.staged and not microkernel.multiplies_words:
            starts = self._stage_block(first_word, stop, starts)
        is_one_span = tile.staged and microkernel.scales_operands
        prefetch_words = ceil_divide(self.blocking.block_words * tile.rows, rows)
        for first_row in loop(0, rows, tile.rows):
            if tile.staged:
                self._prefetch_weights(stop + first_row // tile.rows * prefetch_words, prefetch_words)
            with if_then(first_word.equals(0)):
                self._initialize_accumulators(first_row)
            full_span = Span(first_word, first_word, stop - first_word, constant(0))
            for span in (
                [full_span] if is_one_span else microkernel.iterate_spans(self.operands, first_word, stop)
            ):
                units = (
                    packed
                    + first_row * pitch
                    + (span.first_input_word - first_word) * microkernel.operands_per_word
                )
                qparams = [None] * tile.panels if is_one_span else self._load_group_qparams(span)
                flush = partial(self._flush_partials, first_row, qparams, span)
                if not tile.staged:
                    self._accumulate_span(
                        units, span.word_count, self._make_decoder(span, qparams), starts, flush
                    )
                    continue
                first_unit = (span.first_word - first_word) * microkernel.operands_per_word
                next_rows = packed + (first_row + tile.rows) * pitch + first_unit * tile.rows
                load_operands = partial(self._read_stage, first_unit)
                if microkernel.multiplies_words:
                    load_operands = partial(self._read_words, span.first_word)
                self._accumulate_span(units, span.word_count, load_operands, starts, flush, next_rows)
            yield first_row

    def _get_accumulator_pointer(self, row: Value, panel: int) -> Pointer:
        return self.accumulators + (row * self.tile.strip_panels + panel) * WIDTH

    def _make_accumulators(self, initial_values: list[Value]) -> TileAccumulators:
        rows = range(self.tile.rows)
        return {(row, panel): Variable(start) for row in rows for panel, start in enumerate(initial_values)}

    def _flush_partials(
        self, first_row: Value, qparams: list[Any], span: Span, partial_sums: TileAccumulators
    ) -> None:
        for (row, panel), partial_sum in partial_sums.items():
            accumulator = self._get_accumulator_pointer(first_row + row, panel)
            accumulator.store(
                0, self.microkernel.flush_partial(accumulator.load(), partial_sum.value, qparams[panel], span)
            )

    def _load_group_qparams(self, span: Span) -> list[Any]:
        group_count = self.operands.weights.group_count
        return [
            self.microkernel.load_group_qparams(self.operands, panel * group_count + span.group)
            for panel in self.panels
        ]

    def _get_word_pointer(self, panel: Value, word: Value) -> Pointer:
        weights = self.operands.weights
        start: Pointer = weights.panels.view(I32)
        offset: Value = (panel * weights.word_count + word) * WIDTH
        return start + offset

    def _get_next_tile_offset(self, word: Value) -> Value:
        """Return the word offset to the same panel of the next tile if `word` is past the end, and else 0."""
        words = self.operands.weights.word_count
        return select(word >= words, (self.tile.panels - 1) * words, 0)

    def _prefetch_weights(self, first_word: Value, words: Value) -> None:
        """Prefetch one register tile's share of the next k block, so that staging it does not stall."""
        first_word += self._get_next_tile_offset(first_word)
        for word in loop(first_word, first_word + words):
            for panel in self.panels:
                self._get_word_pointer(panel, word).prefetch(level=2)

    def _make_decoder(self, span: Span, qparams: list[Any]) -> Decoder:
        starts = [self._get_word_pointer(panel, span.first_word) for panel in self.panels]
        distance = _PREFETCH_WORDS // self.tile.panels
        prefetch_offset = distance + self._get_next_tile_offset(span.first_word + distance)

        def decode(word: Value) -> list[list[Value]]:
            for start in starts:
                start.prefetch((word + prefetch_offset) * WIDTH)
            words = [start.load(word * WIDTH) for start in starts]
            return [
                self.microkernel.decode_word(self.operands, *pair)
                for pair in zip(words, qparams, strict=True)
            ]

        return decode

    def _get_stage_pointer(self, unit: Value, panel: int) -> Pointer:
        return self.stage + (unit * self.tile.panels + panel) * WIDTH

    def _stage_block(self, first_word: Value, stop: Value, zeros: list[Value]) -> list[Value]:
        """Decode one k block into the stage, and return each panel's initial partial accumulator."""
        microkernel, winograd_terms = self.microkernel, [Variable(zero) for zero in zeros]
        for span in Microkernel.iterate_spans(microkernel, self.operands, first_word, stop):
            decode = self._make_decoder(span, self._load_group_qparams(span))
            for word in loop(0, span.word_count):
                first_unit = (span.first_word - first_word + word) * microkernel.operands_per_word
                for panel, (operands, term) in enumerate(zip(decode(word), winograd_terms, strict=True)):
                    for part, operand in enumerate(operands):
                        self._get_stage_pointer(first_unit + part, panel).store(0, operand.view(I32))
                    if self._uses_winograd:
                        term.value = microkernel.accumulate_winograd(term.value, operands, [zeros[panel]] * 2)
        return [-term.value for term in winograd_terms] if self._uses_winograd else zeros

    def _read_stage(self, first_unit: Value, step: Value) -> list[list[Value]]:
        parts = range(self._units_per_step)
        unit = first_unit + step * len(parts)
        return [
            [self._get_stage_pointer(unit + part, panel).load() for part in parts]
            for panel in range(self.tile.panels)
        ]

    def _read_words(self, first_word: Value, step: Value) -> list[list[Value]]:
        return [[self._get_word_pointer(panel, first_word).load(step * WIDTH)] for panel in self.panels]

    @property
    def _units_per_step(self) -> int:
        """The units per innermost step: one word's or, if staged, the minimum that can be multiplied."""
        return 1 + self._uses_winograd if self.tile.staged else self.microkernel.operands_per_word

    def _accumulate_span(
        self,
        units: Pointer,
        words: Value,
        load_operands: Decoder,
        starts: list[Value],
        flush: Callable[[TileAccumulators], None],
        next_rows: Pointer | None = None,
    ) -> None:
        """Emit the innermost loop, which multiplies one span of words into the register tile."""
        microkernel, tile, parts = self.microkernel, self.tile, self._units_per_step
        steps_per_word, run_words = microkernel.operands_per_word // parts, microkernel.run_words
        steps, unroll = words * steps_per_word, run_words * steps_per_word if run_words else tile.unroll
        rows = [
            Pointer.from_address(pin_register((units + self.blocking.pitch * r).address), I32)
            for r in range(tile.rows)
        ]
        partial_sums = self._make_accumulators(starts)
        # A single accumulator would serialize the steps on its latency, so it is split into several chains.
        has_one_accumulator = len(partial_sums) == 1 and not (run_words or self._uses_winograd)
        chains = (
            [partial_sums[0, 0], *(Variable(starts[0]) for _ in range(_CHAIN_COUNT - 1))]
            if has_one_accumulator
            else []
        )
        chain_cycle = itertools.cycle(chains)

        def emit_step(step: Value, first_unit: Value, starts_run: bool = False) -> None:
            operands = load_operands(step)
            for unit_indices in [[0, 1]] if self._uses_winograd else [[part] for part in range(parts)]:
                for row, start in enumerate(rows):
                    inputs = [start[first_unit + part].splat() for part in unit_indices]
                    for panel, panel_operands in enumerate(operands):
                        partial_sum = next(chain_cycle) if chains else partial_sums[row, panel]
                        if self._uses_winograd:
                            partial_sum.value = microkernel.accumulate_winograd(
                                partial_sum.value, panel_operands, inputs
                            )
                        elif starts_run and unit_indices == [0]:
                            partial_sum.value = microkernel.start_accumulation(panel_operands[0], inputs[0])
                        else:
                            partial_sum.value = microkernel.accumulate(
                                partial_sum.value, panel_operands[unit_indices[0]], inputs[0]
                            )

        unrolled = steps - steps % unroll
        for step in loop(0, unrolled, unroll):
            # Without pinning, LLVM keeps and increments a separate pointer for each row.
            first_unit = pin_register(step * parts)
            if next_rows:
                for line in range(0, unroll * parts * tile.rows, WIDTH):
                    next_rows.prefetch(step * (parts * tile.rows) + line)
            for offset in range(unroll):
                emit_step(step + offset, first_unit + offset * parts, bool(run_words) and offset == 0)
            if run_words:
                flush(partial_sums)
        with if_then(unrolled < steps) if run_words else nullcontext():
            partial_sums = self._make_accumulators(starts) if run_words else partial_sums
            for step in loop(unrolled, steps) if unroll > 1 else ():
                emit_step(step, step * parts)
            for chain in chains[1:]:
                chains[0].value += chain.value
            flush(partial_sums)
