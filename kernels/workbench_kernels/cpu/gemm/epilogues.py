"""GEMM epilogues, which convert accumulators to outputs and store them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from workbench_kernels.codecs.integer_epilogue import IntegerEpilogue, IntegerTerms, get_output_type
from workbench_kernels.cpu.dense import DenseArray
from workbench_kernels.cpu.gemm.microkernel import Weights
from workbench_kernels.lanes.argument_structs import Address, Float32, Int32
from workbench_kernels.lanes.control import Variable, if_else, if_then
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import narrow_lanes
from workbench_kernels.lanes.values import F32, I8, I32, WIDTH, Value, constant

# Takes the row index, its accumulators and its epilogue scalar.
RowWriter = Callable[[Value, Value, Pointer], None]


class OutputRange(NamedTuple):
    """Consecutive output columns."""

    first_column: Value
    valid_lanes: Value | None  # None if all lanes are valid
    lane_count: int = WIDTH


@dataclass(frozen=True)
class Epilogue(ABC):
    argument_struct: ClassVar[Any]

    @abstractmethod
    def make_writer(
        self, terms: Any, output: Pointer, weights: Weights, output_range: OutputRange
    ) -> RowWriter:
        """Return a function that writes `output_range` of one row."""


class FloatTerms(NamedTuple):
    scale: Float32
    bias: Address  # one per output column; address 0 for none
    is_bias_narrow: Int32  # the bias has the output's dtype instead of float32


@dataclass(frozen=True)
class FloatOutput(Epilogue):
    """Computes accumulator * scale * row scalar + bias."""

    argument_struct = FloatTerms
    dtype: str

    def make_writer(
        self, terms: Any, output: Pointer, weights: Weights, output_range: OutputRange
    ) -> RowWriter:
        first_column, count, lane_count = output_range
        bias = Variable(constant(0.0, F32, lane_count))
        with if_then(terms.bias.address.not_equals(0)):
            for is_narrow in [False] if self.dtype == "f32" else if_else(terms.is_bias_narrow.not_equals(0)):
                bias_array = DenseArray(terms.bias, self.dtype if is_narrow else "f32", weights.n)
                bias.value = bias_array.load(first_column, count, lane_count)
        result = DenseArray(output, self.dtype, weights.n)

        def write_row(row: Value, accumulator: Value, row_scalar: Pointer) -> None:
            result.store(
                row * weights.n + first_column, accumulator * terms.scale * row_scalar[0] + bias.value, count
            )

        return write_row


@dataclass(frozen=True)
class IntegerOutput(Epilogue):
    """Applies `IntegerEpilogue`."""

    argument_struct = IntegerTerms
    conversion: str
    has_row_terms: bool  # whether per-row arrays may be present

    def make_writer(
        self, terms: Any, output: Pointer, weights: Weights, output_range: OutputRange
    ) -> RowWriter:
        first_column, count, lane_count = output_range

        def load_per_channel(array: Pointer, default: Value) -> Value:
            value = Variable(default.splat(lane_count))
            with if_then(array.address.not_equals(0)):
                value.value = array.view(default.element_type).load_partial(first_column, count, lane_count)
            return value.value

        def load_per_row(array: Pointer, row: Value, default: Value) -> Value:
            value = Variable(default)
            if self.has_row_terms:
                with if_then(array.address.not_equals(0)):
                    value.value = array.view(default.element_type)[row]
            return value.value

        epilogue = IntegerEpilogue(terms, self.conversion, weights.k, load_per_channel, load_per_row)

        def write_row(row: Value, accumulator: Value, row_scalar: Pointer) -> None:
            result = epilogue.compute_output(row, accumulator, row_scalar.view(I32)[0])
            result = narrow_lanes(result, I8) if get_output_type(self.conversion) == I8 else result
            output.view(result.element_type).store_partial(row * weights.n + first_column, result, count)

        return write_row
