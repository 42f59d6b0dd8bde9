"""Epilogues, which convert four adjacent accumulators of a row and store the results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench_kernels.codecs.integer_epilogue import IntegerEpilogue, IntegerTerms, get_output_type
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.dense import DenseTensor
from workbench_kernels.cuda.gemm.interfaces import OUTPUTS_PER_THREAD, Epilogue, Operands, Writer
from workbench_kernels.cuda.packing import Packing
from workbench_kernels.lanes.argument_structs import Address, ArgumentReader, Int64
from workbench_kernels.lanes.control import if_else, if_then
from workbench_kernels.lanes.values import F32, I8, Value, constant, minimum, multiply_add


class FloatEpilogueArguments(NamedTuple):
    """Pointers to float32 arrays. All but `tensor_scale` may be null."""

    tensor_scale: Address
    bias: Address
    output_scales: Address
    row_scales: Address


@dataclass(frozen=True)
class FloatEpilogue(Epilogue):
    dtype: str

    def build_writer(self, arguments: ArgumentReader, operands: Operands, outputs: Sequence[Value]) -> Writer:
        terms = arguments.read(FloatEpilogueArguments)
        result = DenseTensor(operands.result, self.dtype, saturates=False)
        scale = terms.tensor_scale.view(F32)[0]
        clamped, one = [minimum(output, operands.n - 1) for output in outputs], constant(1.0, F32)
        biases = [terms.bias.get(output, constant(0.0, F32)) for output in clamped]
        scales = [terms.output_scales.get(output, one) * scale for output in clamped]

        def write_row(row: Value, accumulators: Sequence[Value]) -> None:
            row_scale = terms.row_scales.get(row, one)
            values = [
                multiply_add(accumulator.to(F32) * row_scale, scale, bias)
                for accumulator, scale, bias in zip(accumulators, scales, biases, strict=True)
            ]
            _store(operands, row, outputs, values, result.store_aligned, result.__setitem__)

        return write_row


class InputSums(NamedTuple):
    """The argument struct that follows `IntegerTerms`."""

    depth: Int64
    by_row: Address  # int32; required if the weights have a zero point


@dataclass(frozen=True)
class IntegerOutputEpilogue(Epilogue):
    """Apply `IntegerEpilogue` to int32 accumulators."""

    finish: str

    def build_writer(self, arguments: ArgumentReader, operands: Operands, outputs: Sequence[Value]) -> Writer:
        terms, input_sums = arguments.read(IntegerTerms), arguments.read(InputSums)
        result = operands.result.view(get_output_type(self.finish))
        row_cache: dict[Any, Value] = {}

        def load_row_term(array: Any, row: Value, default: Value) -> Value:
            """Load a per-row term once for all four outputs."""
            if array not in row_cache:
                row_cache[array] = array.get(row, default)
            return row_cache[array]

        def build_epilogue(output: Value) -> IntegerEpilogue:
            clamped_output = minimum(output, operands.n - 1)

            def load_output_term(array: Any, default: Value) -> Any:
                return array.get(clamped_output, default)

            return IntegerEpilogue(terms, self.finish, input_sums.depth, load_output_term, load_row_term)

        def store_vector(offset: Value, values: Sequence[Value]) -> None:
            (result + offset).write(
                Packing(8).pack([*values, *values])[:1] if result.element_type == I8 else values
            )

        epilogues = [build_epilogue(output) for output in outputs]

        def write_row(row: Value, accumulators: Sequence[Value]) -> None:
            input_sum = input_sums.by_row.get(row, ptx.constant_int32(0))
            values = [
                epilogue.compute_output(row, accumulator, input_sum)
                for epilogue, accumulator in zip(epilogues, accumulators, strict=True)
            ]
            _store(operands, row, outputs, values, store_vector, result.__setitem__)

        return write_row


def _store(
    operands: Operands,
    row: Value,
    outputs: Sequence[Value],
    values: Sequence[Value],
    store_vector: Callable[[Value, Sequence[Value]], None],
    store_scalar: Callable[[Value, Value], None],
) -> None:
    start = row * operands.n
    for is_aligned in if_else((operands.n % OUTPUTS_PER_THREAD).equals(0)):
        if is_aligned:
            store_vector(start + outputs[0], values)
            continue
        for output, value in zip(outputs, values, strict=True):
            with if_then(output < operands.n):
                store_scalar(start + output, value)
