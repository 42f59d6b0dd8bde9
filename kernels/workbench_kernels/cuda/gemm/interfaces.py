"""The interfaces between mainloops, microkernels (weight decoders) and epilogues.

The weights are the instruction's 16-row operand, so a single input row wastes only 7 of 8 columns and a
panel's codes are decoded by one warp. Row g of the instruction is the panel's output 2g, and row g + 8 its
output 2g + 1. Inputs are row-major.

Weights are prepacked as [panel][chunk][codes, then qparams]. The codes are [word][lane], where the words of a
lane decode to the registers that it passes to the tensor cores, in order. The qparams are [array][output].
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.gemm.schedules import MicrokernelTraits
from workbench_kernels.lanes.argument_structs import Address, ArgumentReader, Int32, Int64
from workbench_kernels.lanes.control import Variable
from workbench_kernels.lanes.values import ElementType, Value, constant

OUTPUTS_PER_THREAD = 4  # in the epilogue

Writer = Callable[[Value, Sequence[Value]], None]  # takes a row's index and its accumulators
OperandTypes = tuple[str, str]  # of the weights and the inputs, from `ptx.MMA_TYPES`


class Operands(NamedTuple):
    inputs: Address  # aligned to 16 bytes, like the strides and `input_bytes`
    weights: Address
    result: Address
    row_stride: Int64
    term_stride: Int64  # from one term or bit plane of the inputs to the next
    input_bytes: Int64  # per row; bytes past the end read as zeros
    panel_stride: Int64
    weight_plane_stride: Int64
    m: Int64
    n: Int64
    chunk_count: Int32
    tiles_down: Int32 = 0
    tiles_across: Int32 = 0
    thread_block_count: Int32 = 0


class Accumulator:
    """A lane's part of one panel's results: four registers for each of its tiles of eight rows."""

    def __init__(self, element_type: ElementType, row_tiles: range) -> None:
        self.row_tiles = row_tiles
        self.registers = [Variable(constant(0, element_type)) for _ in range(4 * len(row_tiles))]

    def get_registers(self, row_tile: int) -> list[Variable]:
        return self.registers[4 * self.row_tiles.index(row_tile) :][:4]


class Chunk(ABC):
    """One warp's operands for one chunk of K."""

    def __init__(self, index: Value, first_row: Value) -> None:
        self.index, self.first_row, self.lane = index, first_row, ptx.get_thread_index() % ptx.WARP_SIZE

    @abstractmethod
    def get_word(self, panel: int, index: int) -> Value:
        """Return one of the lane's words of codes."""

    @abstractmethod
    def get_qparams(self, panel: int, array_index: int) -> list[Value]:
        """Return the words of one qparam array that belong to the lane's two outputs."""

    @abstractmethod
    def multiply(
        self,
        types: OperandTypes,
        weights: Sequence[Value],
        term: int,
        step: int,
        accumulator: Accumulator,
        overwrites: bool = False,
    ) -> None:
        """Start one step's MMA. `overwrites` means that the accumulator is still zero."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the pending MMAs, after which their accumulators can be read."""


class SynchronousChunk(Chunk):
    """A chunk that multiplies with `mma.sync`."""

    @abstractmethod
    def get_inputs(self, term: int, row_tile: int, step: int) -> Sequence[Value]: ...

    def multiply(
        self,
        types: OperandTypes,
        weights: Sequence[Value],
        term: int,
        step: int,
        accumulator: Accumulator,
        overwrites: bool = False,
    ) -> None:
        for row_tile in accumulator.row_tiles:
            registers, inputs = accumulator.get_registers(row_tile), self.get_inputs(term, row_tile, step)
            results = ptx.issue_mma(*types, weights, inputs, [register.value for register in registers])
            for register, result in zip(registers, results, strict=True):
                register.value = result

    def wait(self) -> None:
        pass


@dataclass(frozen=True)
class Microkernel(ABC):
    @property
    @abstractmethod
    def accumulator_type(self) -> ElementType:
        """The element type of the accumulators."""

    @property
    @abstractmethod
    def traits(self) -> MicrokernelTraits: ...

    @abstractmethod
    def read_arguments(self, arguments: ArgumentReader) -> Any:
        """Read the microkernel's argument struct."""

    @abstractmethod
    def multiply(self, microkernel_arguments: Any, chunk: Chunk, accumulators: Sequence[Accumulator]) -> None:
        """Add one chunk's product to the accumulators, of which each panel has one."""

    def iterate_planes(
        self, microkernel_arguments: Any, accumulators: Sequence[Accumulator]
    ) -> Iterator[tuple[Value, Value]]:
        """Yield the input plane and the weight plane of each pass along K."""
        yield ptx.constant_int32(0), ptx.constant_int32(0)


@dataclass(frozen=True)
class Epilogue(ABC):
    @abstractmethod
    def build_writer(self, arguments: ArgumentReader, operands: Operands, outputs: Sequence[Value]) -> Writer:
        """Return a function that writes these consecutive outputs of a row. Some may be past its end."""
