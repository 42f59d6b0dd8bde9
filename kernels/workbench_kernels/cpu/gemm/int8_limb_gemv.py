"""GEMV of float inputs and codes of up to 4 bits on integer instructions, with near-float32 accuracy.

Converting each code to float takes longer than loading it, so the inputs are converted instead. Each run of
inputs becomes 23-bit integers with a shared power-of-two step, and each integer is split into three int8
limbs, whose products with the codes are summed exactly. If that loses too much precision, as with a large
outlier or a NaN, the kernel returns FALLBACK_REQUIRED.
"""

import operator
from dataclasses import dataclass
from typing import NamedTuple

from workbench_kernels.codecs.statistics import AMAX
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.gemm.blocking import Schedule
from workbench_kernels.cpu.gemm.epilogues import FloatOutput, OutputRange
from workbench_kernels.cpu.gemm.integers import QuantizingMicrokernel
from workbench_kernels.cpu.gemm.macrokernel import CallArguments, Program, assemble_program
from workbench_kernels.cpu.gemm.microkernel import Inputs, Operands, Weights
from workbench_kernels.lanes import dot_products, target
from workbench_kernels.lanes.argument_structs import Int64, pack_structs
from workbench_kernels.lanes.control import Variable, if_else, if_then, loop
from workbench_kernels.lanes.memory import CACHE_LINE_BYTES, Pointer
from workbench_kernels.lanes.values import (
    F32,
    I8,
    I32,
    I64,
    WIDTH,
    Value,
    call_intrinsic,
    ceil_divide,
    clamp,
    constant,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    select,
)

FALLBACK_REQUIRED = 1 << 20  # a status flag
_LIMB_COUNT, _MAGNITUDE_BITS = 3, 22
_MAX_MAGNITUDE = (1 << _MAGNITUDE_BITS) - 1
# Limits the sum of a run's codes, so that their products with the integer inputs fit int32.
_MAX_CODE_SUM = 1 << 31 - _MAGNITUDE_BITS
# The mean conversion error must be at most 2^-18 of the magnitudes in the top 1/8 of the nonzero inputs.
_MAX_RELATIVE_ERROR, _QUANTILE_DIVISOR = 2.0**-18, 8
_PREFETCH_WORDS = 64

# Offsets in a converted run, in 32-bit units. The limbs come first, least significant first.
_STEP_OFFSET, _SUM_OFFSET, _GROUP_OFFSET, _RUN_UNITS = 24, 25, 26, 32
_READY = 1


class _Partition(NamedTuple):
    panels_per_work_item: Int64


@dataclass(frozen=True)
class _Run:
    """Consecutive inputs within one group that share a power-of-two step."""

    microkernel: QuantizingMicrokernel
    element_count: int

    @property
    def word_count(self) -> int:
        return self.element_count // self.microkernel.codes_per_word


def build_program(
    microkernel: QuantizingMicrokernel,
    epilogue: FloatOutput,
    largest_code: int,
    weights: Weights,
    schedule: Schedule,
) -> Program | None:
    """Build the GEMV, or return None if it is no faster than floats or no run size fits the weights."""
    if microkernel.container_bits > 4 or not (target.has_features("avx2") or dot_products.has_byte_dot()):
        return None
    for run in (_Run(microkernel, 32), _Run(microkernel, 16)):
        is_divisible = weights.word_count % run.word_count == 0 and weights.group_words % run.word_count == 0
        if is_divisible and run.element_count * largest_code <= _MAX_CODE_SUM:
            break
    else:
        return None
    work_item_count = -(-weights.n // (WIDTH * schedule.piece_panels))
    run_count = weights.word_count // run.word_count
    scratch_bytes = CACHE_LINE_BYTES + 4 * (run_count * (_RUN_UNITS + run.element_count) + 2 * WIDTH)
    arguments = pack_structs(_Partition(schedule.piece_panels), weights)
    return assemble_program(
        (run_gemv, run, epilogue), arguments, epilogue, work_item_count, scratch_bytes, schedule.threads
    )


def run_gemv(task: Task, run: _Run, epilogue: FloatOutput) -> Value:
    """Compute one work item's panels, and return FALLBACK_REQUIRED if the row cannot be converted."""
    partition, weights = task.arguments.read(_Partition), task.arguments.read(Weights)
    call, terms = task.arguments.read(CallArguments), task.arguments.read(epilogue.argument_struct)
    operands = Operands(Inputs(1, 0, weights.word_count, 0), weights, None, Variable(0))
    # Each thread converts the row in its first work item. The launcher zeroes `state` beforehand.
    state, converted_runs = task.scratch.view(I64), (task.scratch + CACHE_LINE_BYTES).view(I32)
    row_factor = (state + 1).view(F32)
    with if_then(state[0].equals(0)):
        state[0] = select(
            _convert_row(run, operands, call.values, converted_runs, row_factor), _READY, FALLBACK_REQUIRED
        )
    with if_then(state[0].equals(_READY)):
        first = task.work_item * partition.panels_per_work_item
        for panel in loop(
            first, minimum(first + partition.panels_per_work_item, ceil_divide(weights.n, WIDTH))
        ):
            accumulator, first_column = _accumulate_panel(run, operands, panel, converted_runs), panel * WIDTH
            for is_full in if_else(first_column + WIDTH <= weights.n):
                output_range = OutputRange(first_column, None if is_full else weights.n - first_column)
                epilogue.make_writer(terms, call.output, weights, output_range)(
                    constant(0), accumulator, row_factor
                )
    return state[0] & FALLBACK_REQUIRED


def _convert_row(
    run: _Run, operands: Operands, row: Pointer, converted_runs: Pointer, row_factor: Pointer
) -> Value:
    """Write each run's limbs, step, sum and group, and return whether the conversion is accurate enough."""
    weights, microkernel = operands.weights, run.microkernel
    run_count = weights.word_count // run.word_count
    row_buffer = (converted_runs + run_count * _RUN_UNITS).view(F32)
    row_factor[0] = microkernel.stage_row(operands, row, row_buffer)
    errors, group, group_end = Variable(constant(0.0, F32, WIDTH)), Variable(0), Variable(weights.group_words)
    for index in loop(0, run_count):
        converted = converted_runs + index * _RUN_UNITS
        x = row_buffer.load(index * run.element_count, run.element_count)
        exponent = maximum((reduce_lanes(AMAX.term(x), AMAX.combine) >> 23) + 1 - _MAGNITUDE_BITS, 1)
        step, scaled = (exponent << 23).view(F32), x * (254 - exponent << 23).view(F32)
        rounded = call_intrinsic("rint", clamp(scaled, -float(_MAX_MAGNITUDE), float(_MAX_MAGNITUDE)))
        errors.value += reduce_lanes(abs(scaled - rounded), operator.add, WIDTH) * step
        integers = rounded.to(I32)
        limbs = ((integers + 0x8080) ^ 0x8080).view(I8)  # each in [-128, 127], with carries propagated upward
        for limb in range(_LIMB_COUNT):
            converted.store(limb * run.element_count // 4, microkernel.pack_units(limbs[limb::4]))
        is_next = index * run.word_count >= group_end.value
        group.value += select(is_next, 1, 0)
        group_end.value += select(is_next, weights.group_words, 0)
        fields = step.view(I32), reduce_lanes(integers, operator.add), group.value.to(I32)
        converted[_STEP_OFFSET], converted[_SUM_OFFSET], converted[_GROUP_OFFSET] = fields
    return _is_accurate(row_buffer, run_count * run.element_count, reduce_lanes(errors.value, operator.add))


def _is_accurate(inputs: Pointer, length: Value, total_error: Value) -> Value:
    threshold = total_error / length.to(F32) / _MAX_RELATIVE_ERROR
    balance = Variable(constant(0, I32, WIDTH))
    for offset in loop(0, length, WIDTH):
        x = inputs.load(offset)
        balance.value += select(abs(x) > threshold, constant(_QUANTILE_DIVISOR, I32), 0) - minimum(
            AMAX.term(x), 1
        )
    return reduce_lanes(balance.value, operator.add) >= 0


def _accumulate_panel(run: _Run, operands: Operands, panel: Value, converted_runs: Pointer) -> Value:
    weights, microkernel = operands.weights, run.microkernel
    start: Pointer = weights.panels.view(I32) + panel * weights.word_count * WIDTH
    accumulator, first_group = Variable(constant(0.0, F32, WIDTH)), panel * weights.group_count
    for index in loop(0, weights.word_count // run.word_count):
        converted = converted_runs + index * _RUN_UNITS
        sums = _accumulate_run(run, operands, start + index * (run.word_count * WIDTH), converted)
        group, step = first_group + converted[_GROUP_OFFSET].to(I64), converted[_STEP_OFFSET].view(F32)
        centered = sums - microkernel.load_zero_point(operands, group).to(I32) * converted[_SUM_OFFSET]
        accumulator.value = multiply_add(
            centered.to(F32) * step, microkernel.load_scale(operands, group), accumulator.value
        )
        if microkernel.has_offsets:
            accumulator.value = multiply_add(
                converted[_SUM_OFFSET].to(F32) * step,
                microkernel.load_offset(operands, group),
                accumulator.value,
            )
    return accumulator.value


def _accumulate_run(run: _Run, operands: Operands, codes: Pointer, units: Pointer) -> Value:
    """Return each output column's dot product with the run's integers. Intermediate sums may wrap."""
    microkernel, sums = run.microkernel, dict[int, Value]()
    in_pairs, zeros = microkernel.method == "pairs", constant(0, I32, WIDTH)
    for word in range(run.word_count):
        codes.prefetch((word + _PREFETCH_WORDS) * WIDTH, level=2)
        for part, operand in enumerate(microkernel.decode_word(operands, codes.load(word * WIDTH), None)):
            for limb in range(_LIMB_COUNT):
                unit = units[
                    limb * run.element_count // 4 + word * microkernel.operands_per_word + part
                ].splat()
                if in_pairs and limb not in sums:
                    sums[limb] = microkernel.start_accumulation(operand, unit)
                else:
                    sums[limb] = microkernel.accumulate(sums.get(limb, zeros), operand, unit)
    if in_pairs:
        return (
            dot_products.sum_int16_pairs(sums[0])
            + dot_products.sum_int16_pairs(sums[1], 256)
            + (dot_products.sum_int16_pairs(sums[2]) << 16)
        )
    return sums[0] + (sums[1] << 8) + (sums[2] << 16)
