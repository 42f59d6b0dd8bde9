"""The right operands of `int_matmul` and `bit_matmul` on the CPU."""

from functools import partial

import torch

from workbench.ops.arrays import make_contiguous
from workbench.ops.cpu.panels import pack_panels
from workbench.ops.cpu.problems import CpuProblem
from workbench.ops.matmul.operands import IntegerOperand, PackedEpilogue, PlaneOperand
from workbench.ops.matmul.programs import ProgramCache, ScheduleSelector
from workbench.ops.memory import empty
from workbench_kernels.codecs.integer_epilogue import IntegerTerms
from workbench_kernels.cpu import bitplanes
from workbench_kernels.cpu.gemm import macrokernel
from workbench_kernels.cpu.gemm.epilogues import IntegerOutput
from workbench_kernels.cpu.gemm.integers import IntegerMicrokernel, select_dot_method
from workbench_kernels.cpu.gemm.microkernel import Inputs, Weights
from workbench_kernels.cpu.gemm.popcount import PlaneArguments, PopcountMicrokernel, needs_nibble_lookup
from workbench_kernels.lanes.argument_structs import pack_structs


class CpuIntegers(IntegerOperand):
    """The microkernel multiplies signed inputs by unsigned weights, so the other types are offset by 128."""

    uint8_input_offset = -128

    def __init__(self, matrix: torch.Tensor) -> None:
        (self._k, self._n), self._dtype = matrix.shape, matrix.dtype
        self.weight_offset = 128 * (matrix.dtype is torch.int8)
        self._panels = pack_panels(matrix.T, self.weight_offset)
        self._column_sums: torch.Tensor | None = None
        word_count = self._panels.shape[1]
        weights = Weights(self._panels.data_ptr(), self._n, self._k, word_count, self._k, word_count)
        self._programs = ProgramCache(partial(_build_integer_program, weights))

    def get_column_sums(self) -> torch.Tensor:
        if self._column_sums is None:
            ones, sums = self._panels.new_ones((1, self._k), dtype=torch.int8), empty((self._n,), torch.int32)
            self.multiply(ones, sums, PackedEpilogue(pack_structs(IntegerTerms())))
            if self._column_sums is None:  # another thread may already use the address of its own result
                self._column_sums = sums
        return self._column_sums

    def unpack(self) -> torch.Tensor:
        rows = self._panels.mT.contiguous().view(torch.uint8).flatten(0, 1)
        return (rows[: self._n, : self._k] ^ self.weight_offset).view(self._dtype).T

    def multiply(self, inputs: torch.Tensor, result: torch.Tensor, epilogue: PackedEpilogue) -> None:
        inputs = inputs if inputs.stride(1) == 1 else make_contiguous(inputs)
        is_unsigned = inputs.dtype is torch.uint8
        program = self._programs.get(
            inputs.shape[0], inputs.stride(0), is_unsigned, epilogue.conversion, epilogue.has_row_terms
        )
        program.run(inputs.data_ptr(), result.data_ptr(), epilogue.arguments)


def _build_integer_program(
    weights: Weights,
    selector: ScheduleSelector,
    m: int,
    row_stride: int,
    is_unsigned: bool,
    conversion: str,
    has_row_terms: bool,
) -> macrokernel.Program:
    microkernel, word_count = IntegerMicrokernel(8, select_dot_method(8), is_unsigned), weights.word_count
    schedule = selector(CpuProblem("int_matmul", m, weights.n, weights.k, word_count, microkernel.costs))
    inputs = Inputs(m, row_stride, word_count, max_span_words=word_count)  # int32 sums may wrap
    epilogue = IntegerOutput(conversion, has_row_terms)
    return macrokernel.build_program(microkernel, epilogue, inputs, weights, b"", schedule)


def split_bit_planes(matrix: torch.Tensor, planes: torch.Tensor, word_bits: int) -> bool:
    array, codes = matrix.numpy(), make_contiguous(matrix.to(torch.uint8))
    row_count, bits, plane_bytes = planes.shape
    # The kernel checks the range of bytes, and wider values must be checked before they are truncated.
    is_in_range = matrix.dtype in (torch.uint8, torch.bool) or 0 <= array.min() <= array.max() < 1 << bits
    return is_in_range and bitplanes.split_bit_planes(
        codes.data_ptr(), planes.data_ptr(), row_count, bits, plane_bytes, matrix.shape[1], word_bits
    )


class CpuPlanes(PlaneOperand):
    """Each plane is one group of the panels."""

    def __init__(self, planes: torch.Tensor, column_count: int) -> None:
        self._panels = pack_panels(planes.flatten(1))
        (n, plane_count, plane_bytes), k = planes.shape, column_count
        plane_words = plane_bytes // 4
        weights = Weights(
            self._panels.data_ptr(), n, k, plane_count * plane_words, k, plane_words, plane_count
        )
        self._programs = ProgramCache(partial(_build_popcount_program, weights))

    def multiply(
        self,
        inputs: torch.Tensor,
        result: torch.Tensor,
        terms: bytes,
        bipolar_count: int,
        input_sums: torch.Tensor | None,
    ) -> None:
        self._programs.get(inputs.shape, bipolar_count).run(inputs.data_ptr(), result.data_ptr(), terms)


def _build_popcount_program(
    weights: Weights, selector: ScheduleSelector, input_shape: tuple[int, int, int], bipolar_count: int
) -> macrokernel.Program:
    m, plane_count, _ = input_shape
    microkernel = PopcountMicrokernel(needs_nibble_lookup(), bipolar_count > 0)
    problem = CpuProblem("bit_matmul", m, weights.n, weights.k, weights.word_count, microkernel.costs)
    row_words = plane_count * weights.group_words
    inputs = Inputs(m, 4 * row_words, row_words, weights.word_count)
    arguments, epilogue = (
        pack_structs(PlaneArguments(plane_count, bipolar_count)),
        IntegerOutput("int32", False),
    )
    return macrokernel.build_program(microkernel, epilogue, inputs, weights, arguments, selector(problem))
