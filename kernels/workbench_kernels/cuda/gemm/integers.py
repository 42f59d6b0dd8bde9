"""Exact microkernels for 8-bit integers and for bit planes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.gemm.interfaces import Accumulator, Chunk, Microkernel
from workbench_kernels.cuda.gemm.schedules import PANEL, STEP_BYTES, MicrokernelTraits
from workbench_kernels.lanes.argument_structs import ArgumentReader, Int32
from workbench_kernels.lanes.control import loop
from workbench_kernels.lanes.values import I32, ElementType, Value, maximum, minimum, select

STEPS = 4
INTEGER_TRAITS = MicrokernelTraits(STEPS, span=STEPS, terms=1, code_bytes=STEPS * PANEL * STEP_BYTES)


@dataclass(frozen=True)
class IntegerMicrokernel(Microkernel):
    weight_type: str  # "s8" or "u8"
    input_type: str

    @property
    def accumulator_type(self) -> ElementType:
        return I32

    @property
    def traits(self) -> MicrokernelTraits:
        return INTEGER_TRAITS

    def read_arguments(self, arguments: ArgumentReader) -> Any:
        return None

    def multiply(self, microkernel_arguments: Any, chunk: Chunk, accumulators: Sequence[Accumulator]) -> None:
        for step in range(STEPS):
            for panel, accumulator in enumerate(accumulators):
                weights = [chunk.get_word(panel, 4 * step + index) for index in range(4)]
                chunk.multiply((self.weight_type, self.input_type), weights, 0, step, accumulator)
        chunk.wait()


class Planes(NamedTuple):
    input_planes: Int32
    weight_planes: Int32
    doublings: Int32  # the final left shift: 1 per bipolar operand


@dataclass(frozen=True)
class BitMicrokernel(IntegerMicrokernel):
    """One pass along K per pair of planes, in Horner order, so that accumulators only need doubling."""

    weight_type: str = "b1"
    input_type: str = "b1"

    def read_arguments(self, arguments: ArgumentReader) -> Planes:
        return arguments.read(Planes)

    def iterate_planes(
        self, planes: Planes, accumulators: Sequence[Accumulator]
    ) -> Iterator[tuple[Value, Value]]:
        max_level = planes.input_planes + planes.weight_planes - 2
        for step in loop(ptx.constant_int32(0), max_level + 1):
            level = max_level - step
            for plane in loop(
                maximum(level - planes.weight_planes + 1, 0), minimum(level + 1, planes.input_planes)
            ):
                yield plane, level - plane
            shift = select(level.equals(0), planes.doublings, 1)
            for register in (register for accumulator in accumulators for register in accumulator.registers):
                register.value <<= shift
