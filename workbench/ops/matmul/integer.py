"""Exact 8-bit matrix multiplication."""

import numbers
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from workbench.exceptions import SumOverflowError
from workbench.ops.arrays import Array, as_tensor, as_torch_dtype, convert_result, is_numpy
from workbench.ops.backend import get_backend
from workbench.ops.devices import can_read_values, check_same_device
from workbench.ops.matmul.operands import PackedEpilogue
from workbench.ops.memory import empty
from workbench.ops.validation import exclude_from_compile
from workbench_kernels.codecs.integer_epilogue import IntegerTerms
from workbench_kernels.lanes.argument_structs import get_layout

EpilogueTerm: TypeAlias = int | float | Array  # a scalar, one value per column (N,), or one per row (M, 1)

INT32_MAX = 2**31 - 1
_BYTE_RANGES = {torch.uint8: (0, 255), torch.int8: (-128, 127)}
_TERMS_LAYOUT = get_layout(IntegerTerms)


@dataclass(frozen=True)
class Wrap:
    """Keep the low eight bits of each sum, as an 8-bit accumulator would. `dtype` defaults to a's."""

    dtype: Any = None


@dataclass(frozen=True)
class FloorDivide:
    """Compute floor(sum / divisor), clipped to `dtype` or wrapped into it. `dtype` defaults to a's."""

    divisor: int
    dtype: Any = None
    clip: bool = True


@dataclass(frozen=True)
class Requantize:
    """Compute ONNX's clamp(round(float32(sum) * multiplier) + zero_point), with ties to even."""

    multiplier: EpilogueTerm
    zero_point: int = 0
    dtype: Any = torch.uint8


@dataclass(frozen=True)
class ScaleToFloat:
    """Compute float32(sum) * multiplier."""

    multiplier: EpilogueTerm


Epilogue: TypeAlias = Wrap | FloorDivide | Requantize | ScaleToFloat


class PackedMatrix:
    """The right operand of `int_matmul`, from `prepack`. It is a copy, so the original may change."""

    def __init__(self, b: Array) -> None:
        matrix = _validate_byte_matrix(b, "b")
        self.shape: tuple[int, int] = matrix.shape[0], matrix.shape[1]
        self.dtype, self.device = matrix.dtype, matrix.device
        self.operand = get_backend(matrix).pack_integers(matrix)
        self.cached_epilogue: tuple[object, PackedEpilogue] | None = None

    def __repr__(self) -> str:
        return f"PackedMatrix({self.shape[0]} x {self.shape[1]}, {self.dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the unpacked matrix, because the operand's programs contain addresses."""
        return PackedMatrix, (self.operand.unpack(),)


@exclude_from_compile
def prepack(b: Array) -> PackedMatrix:
    """Pack a (K, N) uint8 or int8 matrix once, for many calls of `int_matmul`."""
    return b if isinstance(b, PackedMatrix) else PackedMatrix(b)


@exclude_from_compile
def int_matmul(
    a: Array,
    b: Array | PackedMatrix,
    *,
    a_zero_point: EpilogueTerm = 0,
    b_zero_point: EpilogueTerm = 0,
    bias: EpilogueTerm = 0,
    epilogue: Epilogue | None = None,
) -> Any:
    """Compute (a - a_zero_point) @ (b - b_zero_point) + bias exactly, as int32 or through an epilogue.

    `a` is (M, K) and `b` is (K, N), each uint8 or int8. `a_zero_point` may have shape (M, 1),
    `b_zero_point` (N,), and `bias` and multipliers either. A K for which some inputs would overflow
    int32 raises `SumOverflowError`, unless the epilogue is `Wrap`.
    """
    inputs, packed = _validate_byte_matrix(a, "a"), b if isinstance(b, PackedMatrix) else PackedMatrix(b)
    (m, k), n = inputs.shape, packed.shape[1]
    if k != packed.shape[0]:
        raise ValueError(f"Cannot multiply a of shape {(m, k)} by b of shape {packed.shape}.")
    if inputs.device != packed.device:
        check_same_device(a=inputs, b=torch.empty(0, device=packed.device))
    if not k:  # one column of zeros gives the same sums, and the epilogue still runs
        zeros, weights = inputs.new_zeros(m, 1), inputs.new_zeros(1, n, dtype=packed.dtype)
        return convert_result(int_matmul(zeros, weights, bias=bias, epilogue=epilogue), is_numpy(a))
    if epilogue is None and type(a_zero_point) is type(b_zero_point) is type(bias) is int:
        key = inputs.dtype, a_zero_point, b_zero_point, bias
        cached = packed.cached_epilogue  # validating the terms again would cost as much as a small matmul
        if cached is None or cached[0] != key:
            cached = packed.cached_epilogue = key, _pack_epilogue(packed, m, *key, None)
        packed_epilogue = cached[1]
    else:
        packed_epilogue = _pack_epilogue(packed, m, inputs.dtype, a_zero_point, b_zero_point, bias, epilogue)
    result = empty((m, n), packed_epilogue.dtype, inputs)
    if m and n:
        packed.operand.multiply(inputs, result, packed_epilogue)
    return result if inputs is a else convert_result(result, is_numpy(a))


def _pack_epilogue(
    b: PackedMatrix,
    m: int,
    a_dtype: torch.dtype,
    a_zero_point: EpilogueTerm,
    b_zero_point: EpilogueTerm,
    bias: EpilogueTerm,
    epilogue: Epilogue | None,
) -> PackedEpilogue:
    (k, n), operand = b.shape, b.operand
    builder = EpilogueBuilder(m, n, b.device)
    a_bound = builder.add_zero_point("a_zero_point", a_zero_point, a_dtype, "input_zero", "input_zeros", "")
    b_bound = builder.add_zero_point("b_zero_point", b_zero_point, b.dtype, "weight_zero", "", "weight_zeros")
    bias_bound = max(map(abs, builder.add_integers("bias", bias, "constant", "row_biases", "biases")))
    check_accumulator_range(k, a_bound * b_bound, bias_bound, epilogue)
    conversion, dtype = builder.add_conversion(epilogue, a_dtype)
    fields = builder.fields
    fields["input_zero"] = fields.get("input_zero", 0) + operand.uint8_input_offset * (a_dtype is torch.uint8)
    fields["weight_zero"] = fields.get("weight_zero", 0) + operand.weight_offset
    if n and (fields["input_zero"] or "input_zeros" in fields):
        fields["weight_sums"] = operand.get_column_sums().data_ptr()
    has_weight_zero_point = bool(fields["weight_zero"]) or "weight_zeros" in fields
    arguments = _TERMS_LAYOUT.pack(*IntegerTerms(**fields))
    return PackedEpilogue(
        arguments, conversion, dtype, builder.has_row_terms, has_weight_zero_point, builder.arrays
    )


def check_accumulator_range(k: int, max_product: int, max_bias: int, epilogue: Epilogue | None) -> None:
    """Raise if `k` products and the bias could overflow int32, unless the epilogue wraps."""
    if k * max_product + max_bias > INT32_MAX and not isinstance(epilogue, Wrap):
        max_k = max(0, INT32_MAX - max_bias) // max_product
        raise SumOverflowError(
            f"K = {k:,} could overflow int32: these operands are safe up to K = {max_k:,}. "
            "Multiply in parts along K and add them in int64."
        )


def _validate_byte_matrix(x: Array, name: str) -> torch.Tensor:
    matrix = as_tensor(x)
    if matrix.dtype not in _BYTE_RANGES:
        raise TypeError(f"{name} must be uint8 or int8, got {matrix.dtype}.")
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix, got shape {tuple(matrix.shape)}.")
    return matrix


class EpilogueBuilder:
    """Validates scalars and arrays, and assigns them to the fields of `IntegerTerms`.

    A term goes to `scalar_field`, `row_field` or `column_field` by its shape, unless that name is empty.
    """

    def __init__(self, m: int, n: int, device: torch.device) -> None:
        self._m, self._n, self._device = m, n, device
        self.fields: dict[str, Any] = {}
        self.has_row_terms = False
        self.arrays: tuple[torch.Tensor, ...] = ()  # keeps the addresses in `fields` valid

    def add_zero_point(
        self,
        name: str,
        value: EpilogueTerm,
        dtype: torch.dtype,
        scalar_field: str,
        row_field: str = "",
        column_field: str = "",
    ) -> int:
        """Add a zero point, and return the maximum magnitude of an operand minus that zero point."""
        minimum, maximum = self.add_integers(name, value, scalar_field, row_field, column_field)
        low, high = _BYTE_RANGES[dtype]
        if minimum < low or maximum > high:
            invalid = minimum if minimum < low else maximum
            raise ValueError(f"{name} must be from {low} to {high} for {dtype}, got {invalid}.")
        return max(high - minimum, maximum - low)

    def add_integers(
        self, name: str, value: EpilogueTerm, scalar_field: str, row_field: str, column_field: str
    ) -> tuple[int, int]:
        """Add an int32 term, and return its minimum and maximum."""
        if isinstance(value, int):
            minimum = maximum = self.fields[scalar_field] = value
        else:
            if isinstance(value, float) or (array := as_tensor(value)).is_floating_point():
                raise TypeError(f"{name} must be integers, got {getattr(value, 'dtype', value)}.")
            is_readable = array.numel() and can_read_values(array)
            minimum, maximum = map(int, array.aminmax()) if is_readable else (0, 0)
            self._add_array(name, array.to(torch.int32), scalar_field, row_field, column_field)
        if max(-minimum, maximum) > INT32_MAX:
            raise SumOverflowError(f"{name} does not fit in int32: it ranges from {minimum} to {maximum}.")
        return minimum, maximum

    def add_conversion(self, epilogue: Epilogue | None, input_dtype: torch.dtype) -> tuple[str, torch.dtype]:
        """Add the epilogue's parameters, and return the kernel's name for it and the output dtype."""
        if epilogue is None:
            return "int32", torch.int32
        if not isinstance(epilogue, Epilogue):
            raise TypeError(
                f"epilogue must be Wrap, FloorDivide, Requantize or ScaleToFloat, got {epilogue!r}."
            )
        if isinstance(epilogue, Requantize | ScaleToFloat):
            self._add_multiplier(epilogue.multiplier)
        if isinstance(epilogue, ScaleToFloat):
            return "float", torch.float32
        dtype = input_dtype if epilogue.dtype is None else as_torch_dtype(epilogue.dtype)
        if dtype not in _BYTE_RANGES:
            raise TypeError(f"An epilogue's dtype must be uint8 or int8, got {dtype}.")
        self.fields["low"], self.fields["high"] = _BYTE_RANGES[dtype]
        if isinstance(epilogue, Requantize):
            self.add_zero_point("zero_point", epilogue.zero_point, dtype, "output_zero")
            return "requantize", dtype
        if isinstance(epilogue, Wrap):
            return "wrap", dtype
        if not (isinstance(epilogue.divisor, numbers.Integral) and 0 < epilogue.divisor <= INT32_MAX):
            raise ValueError(f"divisor must be an integer from 1 to {INT32_MAX}, got {epilogue.divisor!r}.")
        self.fields["divisor"] = epilogue.divisor
        return "floor_clip" if epilogue.clip else "floor_wrap", dtype

    def _add_multiplier(self, value: EpilogueTerm) -> None:
        if isinstance(value, int | float):
            is_finite, self.fields["multiplier"] = abs(value) <= torch.finfo(torch.float32).max, value
        else:
            array = as_tensor(value).to(torch.float32)
            is_finite = not can_read_values(array) or bool(array.isfinite().all())
            self._add_array("multiplier", array, "multiplier", "row_multipliers", "multipliers")
        if not is_finite:
            raise ValueError(f"multiplier must be finite in float32, got {value}.")

    def _add_array(
        self, name: str, array: torch.Tensor, scalar_field: str, row_field: str, column_field: str
    ) -> None:
        if array.numel() == 1 and (can_read_values(array) or not (row_field or column_field)):
            self.fields[scalar_field] = array.item()
            return
        if array.numel() == 1:
            array = array.reshape(()).expand((self._n,) if column_field else (self._m, 1))
        fields_by_shape = {(self._m, 1): row_field, (self._n,): column_field, (1, self._n): column_field}
        if not (field := fields_by_shape.get(tuple(array.shape))):
            allowed = "".join(f" or of shape {shape}" for shape, field in fields_by_shape.items() if field)
            raise ValueError(f"{name} must be one number{allowed}, got shape {tuple(array.shape)}.")
        array = array.to(self._device).contiguous()
        self.arrays += (array,)
        self.fields[field] = array.data_ptr()
        self.has_row_terms |= field == row_field
