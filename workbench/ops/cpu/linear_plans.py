"""Selection of the microkernel and the schedule for one `linear` call on the CPU."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from workbench.exceptions import NonFiniteError
from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.cpu.decoding import Decoding
from workbench.ops.cpu.problems import CpuProblem
from workbench.ops.matmul.programs import ScheduleSelector
from workbench.ops.memory import LARGE_BYTES
from workbench_kernels.cpu.gemm import int8_limb_gemv, macrokernel
from workbench_kernels.cpu.gemm.blocking import Schedule
from workbench_kernels.cpu.gemm.epilogues import FloatOutput, FloatTerms
from workbench_kernels.cpu.gemm.floats import Bfloat16LookupMicrokernel, Bfloat16Microkernel, FloatMicrokernel
from workbench_kernels.cpu.gemm.integers import QuantizingMicrokernel, get_pair_run_words
from workbench_kernels.cpu.gemm.microkernel import Inputs, MicrokernelCosts, Weights
from workbench_kernels.lanes.argument_structs import get_layout
from workbench_kernels.lanes.dot_products import has_bf16_dot

_MAX_FLOAT_SPAN = 512  # values per partial float32 sum, which keeps it as accurate as a blocked BLAS
_MIN_M_FOR_ROUNDED_LEVELS = 9  # with fewer rows, levels that bfloat16 cannot represent stay exact
_TERMS_LAYOUT = get_layout(FloatTerms)

_ScaledProgram = tuple[macrokernel.Program, float]  # with the factor that its epilogue must apply


class WeightLayout(NamedTuple):
    """The addresses, sizes and encoding of prepacked weights."""

    weights: Weights
    decoding: Decoding
    scale_dtype: str
    tensor_scale: float


class MatmulPlan(NamedTuple):
    """A matmul for inputs of one shape and dtype. It is valid while its `CpuWeights` is alive."""

    program: macrokernel.Program
    scale: float
    shape: tuple[int, ...]  # of the result
    is_large: bool  # whether the result should come from the memory pool
    get_float_plan: Callable[[], "MatmulPlan"]  # the fallback for a row that int8 limbs cannot represent

    def run(self, x: int, result: int, bias: int, is_bias_narrow: bool) -> None:
        """Run on addresses. A narrow bias has the result's dtype, and any other is float32."""
        status = self.program.run(x, result, _TERMS_LAYOUT.pack(self.scale, bias, is_bias_narrow))
        if status == int8_limb_gemv.FALLBACK_REQUIRED:
            self.get_float_plan().run(x, result, bias, is_bias_narrow)
        elif status:
            raise NonFiniteError("x holds a NaN or an infinity, so it cannot be quantized.")


def build_plan(
    layout: WeightLayout,
    selector: ScheduleSelector,
    input_shape: tuple[int, ...],
    input_dtype: torch.dtype,
    result_dtype: torch.dtype,
    quantize_inputs: bool,
) -> MatmulPlan:
    """Build the integer program if one applies, and otherwise the floating-point one."""
    m, n = math.prod(input_shape[:-1]), layout.weights.n
    builder = _ProgramBuilder(layout, m, input_dtype, result_dtype, quantize_inputs)
    schedule = selector(builder.describe_problem())
    result_shape, is_large = (*input_shape[:-1], n), m * n * result_dtype.itemsize >= LARGE_BYTES

    @cache
    def get_float_plan() -> MatmulPlan:
        return MatmulPlan(*builder.build_float_program(schedule), result_shape, is_large, get_float_plan)

    if integer_program := builder.build_integer_program(schedule):
        return MatmulPlan(*integer_program, result_shape, is_large, get_float_plan)
    return get_float_plan()


class _ProgramBuilder:
    """The microkernels that can compute one call, and the program of each."""

    def __init__(
        self,
        layout: WeightLayout,
        m: int,
        input_dtype: torch.dtype,
        result_dtype: torch.dtype,
        quantize_inputs: bool,
    ) -> None:
        weights, decoding = layout.weights, layout.decoding
        bits, dtype = decoding.container_bits, KERNEL_DTYPES[input_dtype]
        self._layout, self._m, self._dtype, self._quantize_inputs = layout, m, dtype, quantize_inputs
        self._epilogue = FloatOutput(KERNEL_DTYPES[result_dtype])
        row_bytes = weights.k * input_dtype.itemsize
        self._inputs = Inputs(m, row_bytes, weights.word_count, _MAX_FLOAT_SPAN * bits // 32)
        self._uses_bf16_dot = dtype == "bf16" and has_bf16_dot() and not quantize_inputs and bits <= 8

        options = bits, dtype, layout.scale_dtype, bool(weights.zero_points), bool(weights.offsets)
        self._float_microkernel = FloatMicrokernel(*options, decoding.decoder, False)
        self._integer_microkernel, self._lookup_microkernel = None, None
        if integers := decoding.as_integers:
            pair_words = get_pair_run_words(bits, integers.max_magnitude) * (integers.method == "pairs")
            self._integer_microkernel = QuantizingMicrokernel(
                *options, integers.method, bool(integers.table), pair_words
            )
        needs_exact_levels = decoding.decoder == "table" and m < _MIN_M_FOR_ROUNDED_LEVELS
        if self._uses_bf16_dot and decoding.pair_table and not (weights.offsets or needs_exact_levels):
            self._lookup_microkernel = Bfloat16LookupMicrokernel(*options)

    def describe_problem(self) -> CpuProblem:
        weights, decoding = self._layout.weights, self._layout.decoding
        decoder_name = decoding.decoder if isinstance(decoding.decoder, str) else decoding.decoder.__name__
        input_name = "int8" if self._quantize_inputs else self._dtype
        operation = f"linear {decoding.container_bits}-bit {decoder_name} x {input_name}"  # a tuning-log key
        return CpuProblem(operation, self._m, weights.n, weights.k, weights.word_count, self._get_costs())

    def _get_costs(self) -> MicrokernelCosts:
        if self._quantize_inputs and self._integer_microkernel:
            return self._integer_microkernel.costs
        if self._lookup_microkernel:
            return self._lookup_microkernel.costs
        if self._uses_bf16_dot and self._m >= _MIN_M_FOR_ROUNDED_LEVELS:
            return Bfloat16Microkernel(**vars(self._float_microkernel)).costs
        return self._float_microkernel.costs

    def build_float_program(self, schedule: Schedule) -> _ScaledProgram:
        weights, decoding, _, tensor_scale = self._layout
        if self._lookup_microkernel and not schedule.staged:
            weights = weights._replace(levels=decoding.pair_table)
            program = macrokernel.build_program(
                self._lookup_microkernel, self._epilogue, self._inputs, weights, b"", schedule
            )
            return program, tensor_scale
        microkernel = replace(self._float_microkernel, scales_early=schedule.staged)
        if schedule.staged and self._uses_bf16_dot:
            microkernel = Bfloat16Microkernel(**vars(microkernel))
        program = macrokernel.build_program(
            microkernel, self._epilogue, self._inputs, weights, decoding.arguments, schedule
        )
        return program, tensor_scale * decoding.output_scale

    def build_integer_program(self, schedule: Schedule) -> _ScaledProgram | None:
        """Build the GEMM for int8 inputs, or the GEMV that splits one row of floats into int8 limbs."""
        weights, decoding, _, tensor_scale = self._layout
        microkernel, integers, program = self._integer_microkernel, decoding.as_integers, None
        if not (microkernel and integers):
            return None
        weights = weights._replace(levels=integers.table)
        if self._quantize_inputs:
            max_word_sum = 32 // decoding.container_bits * integers.max_magnitude * 128
            inputs = self._inputs._replace(max_span_words=(1 << 31) // max_word_sum)  # cannot overflow int32
            program = macrokernel.build_program(
                microkernel, self._epilogue, inputs, weights, decoding.arguments, schedule
            )
        elif self._m == schedule.tile_rows == 1 and not schedule.staged:
            program = int8_limb_gemv.build_program(
                microkernel, self._epilogue, integers.max_magnitude, weights, schedule
            )
        return (program, tensor_scale * integers.step) if program else None
