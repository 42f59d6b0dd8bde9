"""The right operands of `int_matmul` and `bit_matmul`, prepacked for the tensor cores."""

from functools import partial

import torch

from workbench.ops.cuda.launches import GemmLauncher
from workbench.ops.cuda.problems import CudaProblem
from workbench.ops.cuda.streams import finish_prepacking, get_current_stream
from workbench.ops.devices import can_read_values, get_address
from workbench.ops.matmul.operands import IntegerOperand, PackedEpilogue, PlaneOperand
from workbench.ops.matmul.programs import ProgramCache, ScheduleSelector
from workbench_kernels.cuda import bitplanes
from workbench_kernels.cuda.gemm.epilogues import InputSums, IntegerOutputEpilogue
from workbench_kernels.cuda.gemm.integers import (
    INTEGER_TRAITS,
    STEPS,
    BitMicrokernel,
    IntegerMicrokernel,
    Planes,
)
from workbench_kernels.cuda.gemm.interfaces import Operands
from workbench_kernels.cuda.gemm.program import GemmProgram
from workbench_kernels.cuda.gemm.schedules import PANEL
from workbench_kernels.cuda.launcher import get_device_properties
from workbench_kernels.lanes.argument_structs import pack_structs

_PTX_TYPES = {torch.int8: "s8", torch.uint8: "u8"}
# From [plane][panel][g][output][chunk][step][half][t] to the order in the kernels' gemm/interfaces.py.
_FRAGMENT_PERMUTATION = 0, 1, 4, 5, 6, 3, 2, 7


class IntegerPanels:
    """Bytes or bit planes in the fragment layout of the tensor cores."""

    def __init__(self, rows: torch.Tensor, k: int, has_bit_planes: bool = False) -> None:
        """`rows` is [output][plane][byte], with any strides."""
        (self._n, plane_count, self._row_bytes), self._k = rows.shape, k
        self._dtype, self._has_bit_planes = rows.dtype, has_bit_planes
        self._aligned_row_bytes = self._row_bytes + -self._row_bytes % 16
        panel_count, chunk_count = -(-self._n // PANEL), -(-self._row_bytes // INTEGER_TRAITS.row_bytes)
        padded = rows.new_zeros((plane_count, panel_count * PANEL, chunk_count * INTEGER_TRAITS.row_bytes))
        padded[:, : self._n, : self._row_bytes] = rows.transpose(0, 1)
        words = (
            padded.view(-1).view(torch.int32).view(plane_count, panel_count, 8, 2, chunk_count, STEPS, 2, 4)
        )
        self._words = words.permute(_FRAGMENT_PERMUTATION).contiguous()
        operands = Operands(
            inputs=0,
            weights=self._words.data_ptr(),
            result=0,
            row_stride=0,
            term_stride=0,
            input_bytes=self._aligned_row_bytes,
            panel_stride=chunk_count * INTEGER_TRAITS.panel_bytes,
            weight_plane_stride=panel_count * chunk_count * INTEGER_TRAITS.panel_bytes,
            m=0,
            n=self._n,
            chunk_count=chunk_count,
        )
        self._launchers = ProgramCache(partial(_build_launcher, operands, plane_count, k, rows.get_device()))

    def unpack(self) -> torch.Tensor:
        """Reconstruct the [output][plane][byte] tensor that was packed."""
        words = self._words.permute([_FRAGMENT_PERMUTATION.index(axis) for axis in range(8)]).contiguous()
        padded = words.view(-1).view(self._dtype).view(len(words), words.shape[1] * PANEL, -1)
        return padded[:, : self._n, : self._row_bytes].transpose(0, 1)

    def multiply(
        self,
        inputs: torch.Tensor,
        result: torch.Tensor,
        terms: bytes,
        conversion: str,
        input_sums: torch.Tensor | None,
        bipolar_count: int = 0,
    ) -> None:
        """Multiply non-empty [row][plane][byte] inputs into `result`. `terms` is a packed `IntegerTerms`."""
        microkernel: IntegerMicrokernel
        row_stride, plane_stride, byte_stride = inputs.stride()
        if (inputs.data_ptr() | row_stride | plane_stride | self._row_bytes) % 16 or byte_stride != 1:
            padded = inputs.new_zeros((*inputs.shape[:2], self._aligned_row_bytes))
            padded[..., : self._row_bytes] = inputs
            inputs, (row_stride, plane_stride, _) = padded, padded.stride()
        arguments = terms + pack_structs(InputSums(self._k, get_address(input_sums)))
        if self._has_bit_planes:
            planes = Planes(inputs.shape[1], len(self._words), bipolar_count)
            microkernel, arguments = BitMicrokernel(), pack_structs(planes) + arguments
        else:
            microkernel = IntegerMicrokernel(_PTX_TYPES[self._dtype], _PTX_TYPES[inputs.dtype])
        launcher = self._launchers.get(microkernel, conversion, *inputs.shape[:2], row_stride, plane_stride)
        launcher.run(inputs, result, arguments)


def _build_launcher(
    operands: Operands,
    weight_plane_count: int,
    k: int,
    device_index: int,
    selector: ScheduleSelector,
    microkernel: IntegerMicrokernel,
    conversion: str,
    m: int,
    input_plane_count: int,
    row_stride: int,
    plane_stride: int,
) -> GemmLauncher:
    operation = "bit_matmul" if isinstance(microkernel, BitMicrokernel) else "int_matmul"
    gpu = get_device_properties(device_index)
    problem = CudaProblem(operation, m, operands.n, k, operands.chunk_count, microkernel.traits, gpu)
    operands = operands._replace(m=m, row_stride=row_stride, term_stride=plane_stride)
    epilogue, plane_counts = IntegerOutputEpilogue(conversion), (input_plane_count, weight_plane_count)
    return GemmLauncher(
        problem, selector, partial(GemmProgram, microkernel, epilogue, operands, gpu, plane_counts)
    )


class CudaIntegers(IntegerOperand):
    """The tensor cores take both signed and unsigned bytes, so neither operand is offset."""

    def __init__(self, matrix: torch.Tensor) -> None:
        self._panels = IntegerPanels(matrix.T[:, None], matrix.shape[0])
        self._column_sums = matrix.sum(0, dtype=torch.int32)  # now, since first use may be in a graph capture

    def get_column_sums(self) -> torch.Tensor:
        return self._column_sums

    def unpack(self) -> torch.Tensor:
        return self._panels.unpack()[:, 0].T

    def multiply(self, inputs: torch.Tensor, result: torch.Tensor, epilogue: PackedEpilogue) -> None:
        input_sums = inputs.sum(1, dtype=torch.int32) if epilogue.has_weight_zero_point else None
        self._panels.multiply(inputs[:, None], result, epilogue.arguments, epilogue.conversion, input_sums)


def split_bit_planes(matrix: torch.Tensor, planes: torch.Tensor, word_bits: int) -> bool:
    row_count, bits, plane_bytes = planes.shape
    codes = planes.new_zeros((row_count, 8 * plane_bytes))
    codes[:, : matrix.shape[1]] = matrix
    bitplanes.split_bit_planes(
        get_current_stream(codes),
        codes.data_ptr(),
        planes.data_ptr(),
        row_count,
        bits,
        plane_bytes,
        word_bits,
    )
    if matrix.dtype is torch.bool or not can_read_values(matrix):
        return True
    minimum, maximum = torch.stack((matrix if matrix.itemsize == 1 else matrix.long()).aminmax()).tolist()
    return bool(minimum >= 0 and maximum < 1 << bits)


class CudaPlanes(PlaneOperand):
    needs_input_sums = True

    def __init__(self, planes: torch.Tensor, column_count: int) -> None:
        self._panels = IntegerPanels(planes, column_count, has_bit_planes=True)
        finish_prepacking(planes)

    def multiply(
        self,
        inputs: torch.Tensor,
        result: torch.Tensor,
        terms: bytes,
        bipolar_count: int,
        input_sums: torch.Tensor | None,
    ) -> None:
        self._panels.multiply(inputs, result, terms, "int32", input_sums, bipolar_count)
