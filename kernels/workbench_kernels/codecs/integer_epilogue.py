"""The epilogue of an integer GEMM: zero-point correction, bias and output conversion."""

from collections.abc import Callable
from typing import NamedTuple

from workbench_kernels.codecs.elements import Integer
from workbench_kernels.codecs.rounding import Rounding
from workbench_kernels.lanes.argument_structs import Address, Float32, Int32
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    F32,
    F64,
    I8,
    I32,
    ElementType,
    Value,
    call_intrinsic,
    clamp,
    constant,
)


class IntegerTerms(NamedTuple):
    """Epilogue arguments. Address 0 marks an absent array. Zero points refer to the packed operands."""

    input_zero: Int32 = 0
    weight_zero: Int32 = 0
    constant: Int32 = 0
    multiplier: Float32 = 1.0
    divisor: Int32 = 1
    output_zero: Float32 = 0.0
    low: Float32 = 0.0
    high: Float32 = 0.0
    weight_sums: Address = 0  # per channel; required with any input zero point
    input_zeros: Address = 0  # per row, added to `input_zero`
    weight_zeros: Address = 0  # per channel, added to `weight_zero`
    row_biases: Address = 0
    biases: Address = 0
    row_multipliers: Address = 0  # this and `multipliers` are multiplied by `multiplier`
    multipliers: Address = 0


def get_output_type(conversion: str) -> ElementType:
    return {"int32": I32, "float": F32}.get(conversion, I8)


class IntegerEpilogue:
    """Applies zero points and bias exactly, in wrapping int32, and then an output `conversion`.

    The conversions are "int32", "wrap" (the low byte), "floor_clip" and "floor_wrap" (after a floor
    division), "requantize" and "float".
    """

    def __init__(
        self,
        terms: IntegerTerms,
        conversion: str,
        k: Value,
        load_per_channel: Callable[[Pointer, Value], Value],
        load_per_row: Callable[[Pointer, Value, Value], Value],
    ) -> None:
        """Precompute the per-channel terms. A loader's last argument is the default for an absent array."""
        self._terms, self._conversion, self._load_per_row = terms, conversion, load_per_row
        zero = constant(0, I32)
        self._weight_zero: Value = load_per_channel(terms.weight_zeros, zero) + terms.weight_zero
        self._centered_sums: Value = load_per_channel(terms.weight_sums, zero) - self._weight_zero * k.to(I32)
        bias = load_per_channel(terms.biases, zero) + terms.constant
        self._bias: Value = bias - self._centered_sums * terms.input_zero
        self._multiplier = load_per_channel(terms.multipliers, constant(1.0, F32)) * terms.multiplier

    def compute_output(self, row: Value, accumulator: Value, input_sum: Value) -> Value:
        """Return the outputs of `row` in 32-bit lanes, even if only the low byte is stored."""
        terms, load_per_row, zero = self._terms, self._load_per_row, constant(0, I32)
        accumulator += self._bias + load_per_row(terms.row_biases, row, zero) - input_sum * self._weight_zero
        accumulator -= load_per_row(terms.input_zeros, row, zero) * self._centered_sums
        if self._conversion in ("int32", "wrap"):
            return accumulator
        if self._conversion.startswith("floor"):
            accumulator = _floor_divide(accumulator, terms.divisor)
            clips = self._conversion == "floor_clip"
            return clamp(accumulator, terms.low.to(I32), terms.high.to(I32)) if clips else accumulator
        multiplier: Value = self._multiplier * load_per_row(terms.row_multipliers, row, constant(1.0, F32))
        scaled = accumulator.to(F32) * multiplier
        if self._conversion == "float":
            return scaled
        output_format = Integer(terms.low, terms.high, 0)
        return output_format.round_with_zero_point(terms.output_zero, scaled, Rounding("nearest")).code


def _floor_divide(accumulator: Value, divisor: Value) -> Value:
    if accumulator.lane_count == 1:
        sign = accumulator >> 31
        return ((accumulator ^ sign) // divisor) ^ sign
    # There is no vector integer division. Adding 0.5 protects exact multiples from the reciprocal's rounding
    # error.
    return call_intrinsic("floor", (accumulator.to(F64) + 0.5) * (1.0 / divisor.to(F64))).to(I32)
