"""Scalars and vectors whose operators emit LLVM instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

WIDTH = 16  # lanes per vector on every CPU: one AVX-512 register, two AVX2 or four NEON registers

ElementType: TypeAlias = Any  # the LLVM type of one lane
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
BITS = {BOOL: 1, I8: 8, I16: 16, I32: 32, I64: 64, F16: 16, F32: 32, F64: 64}


class Dialect:
    """The operations that LLVM's CPU targets and NVVM emit differently. This class is the CPU version."""

    def multiply(self, a: Value, b: Value) -> Value:
        return Value(get_builder().fmul(a.ir, b.ir))

    def select_extremum(self, a: Value, b: Value, larger: bool) -> Value:
        return select(a > b if larger else a < b, a, b)

    def call_intrinsic(self, name: str, values: list[Value]) -> Value:
        first = values[0]
        return Value(
            call_function(
                f"llvm.{name}.{get_type_suffix(first)}", first.ir.type, *(value.ir for value in values)
            )
        )


_emitter: ContextVar[tuple[Any, Dialect]] = ContextVar("emitter")


def get_builder() -> Any:
    return _emitter.get()[0]


def _get_dialect() -> Dialect:
    return _emitter.get()[1]


@contextmanager
def use_builder(ir_builder: Any, dialect: Dialect | None = None) -> Iterator[None]:
    token = _emitter.set((ir_builder, dialect or Dialect()))
    try:
        yield
    finally:
        _emitter.reset(token)


def get_llvm_type(element_type: ElementType, lane_count: int) -> Any:
    return element_type if lane_count == 1 else ir.VectorType(element_type, lane_count)


def get_type_suffix(value: Value) -> str:
    """Return the type suffix of an overloaded LLVM intrinsic, such as "v16f32"."""
    return (
        f"v{value.lane_count}" * (value.lane_count > 1) + "if"[value.is_float] + str(BITS[value.element_type])
    )


def _make_operator(
    integer_opcode: str, float_opcode: str = "", swap: bool = False
) -> Callable[[Value, Operand], Value]:
    def emit_instruction(self: Value, other: Operand) -> Value:
        a, b = broadcast_operands(other, self) if swap else broadcast_operands(self, other)
        return Value(getattr(get_builder(), float_opcode if a.is_float else integer_opcode)(a.ir, b.ir))

    return emit_instruction


def _make_comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def emit_instruction(self: Value, other: Operand) -> Value:
        a, b = broadcast_operands(self, other)
        compare = get_builder().fcmp_ordered if a.is_float else get_builder().icmp_signed
        return Value(compare(symbol, a.ir, b.ir))

    return emit_instruction


class Value:
    """A traced scalar or vector. Integers are signed, and floats are rounded after every operator."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        is_vector = isinstance(value.type, ir.VectorType)
        self.element_type: ElementType = value.type.element if is_vector else value.type
        self.lane_count: int = value.type.count if is_vector else 1
        self.is_float = not isinstance(self.element_type, ir.IntType)

    __add__ = __radd__ = _make_operator("add", "fadd")
    __sub__, __rsub__ = _make_operator("sub", "fsub"), _make_operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _make_operator("", "fdiv"), _make_operator("", "fdiv", swap=True)
    # Unsigned, because the operands are sizes and indices.
    __floordiv__, __mod__ = (
        _make_operator("udiv"),
        _make_operator("urem"),
    )
    __and__ = __rand__ = _make_operator("and_")
    __or__ = __ror__ = _make_operator("or_")
    __xor__ = _make_operator("xor")
    __lshift__, __rlshift__ = _make_operator("shl"), _make_operator("shl", swap=True)
    __rshift__, unsigned_shift = _make_operator("ashr"), _make_operator("lshr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    equals, not_equals = _make_comparison("=="), _make_comparison("!=")

    def __mul__(self, other: Operand) -> Value:
        a, b = broadcast_operands(self, other)
        return _get_dialect().multiply(a, b) if a.is_float else Value(get_builder().mul(a.ir, b.ir))

    __rmul__ = __mul__

    def __neg__(self) -> Value:
        return (-0.0 if self.is_float else 0) - self  # NVVM has no fneg

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return call_intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("A traced Value has no truth value at compile time; use `if_then` or `select`.")

    def __getitem__(self, index: int | slice) -> Value:
        if isinstance(index, slice):
            return shuffle(self, self, range(self.lane_count)[index])
        return Value(get_builder().extract_element(self.ir, I32(index)))

    def extract_lane(self, index: Value) -> Value:
        return Value(get_builder().extract_element(self.ir, index.ir))

    def insert_lane(self, index: int, scalar: Value) -> Value:
        return Value(get_builder().insert_element(self.ir, scalar.ir, I32(index)))

    def to(self, element_type: ElementType, unsigned: bool = False) -> Value:
        """Convert each lane to `element_type`. Float to integer conversion truncates."""
        if element_type == self.element_type:
            return self
        widens = BITS[element_type] > BITS[self.element_type]
        if not isinstance(element_type, ir.IntType):
            name = ("fpext" if widens else "fptrunc") if self.is_float else "uitofp" if unsigned else "sitofp"
        elif self.is_float:
            name = "fptosi"
        else:
            name = ("zext" if unsigned else "sext") if widens else "trunc"
        return Value(getattr(get_builder(), name)(self.ir, get_llvm_type(element_type, self.lane_count)))

    def view(self, element_type: ElementType) -> Value:
        """Reinterpret the bits as lanes of `element_type`."""
        lane_count = self.lane_count * BITS[self.element_type] // BITS[element_type]
        return Value(get_builder().bitcast(self.ir, get_llvm_type(element_type, lane_count)))

    def splat(self, lane_count: int = WIDTH) -> Value:
        if self.lane_count == lane_count:
            return self
        undefined = ir.Constant(ir.VectorType(self.element_type, lane_count), ir.Undefined)
        first = Value(get_builder().insert_element(undefined, self.ir, I32(0)))
        return shuffle(first, first, [0] * lane_count)

    def split(self, lane_count: int) -> list[Value]:
        return [self[start : start + lane_count] for start in range(0, self.lane_count, lane_count)]


Operand: TypeAlias = Value | int | float


def constant(number: float, element_type: ElementType = I64, lane_count: int = 1) -> Value:
    return (
        constant_vector([number] * lane_count, element_type)
        if lane_count > 1
        else Value(element_type(number))
    )


def constant_vector(numbers: Iterable[float], element_type: ElementType) -> Value:
    items = [element_type(number) for number in numbers]
    return Value(ir.Constant(ir.VectorType(element_type, len(items)), items))


def as_value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    return constant(operand, F32 if isinstance(operand, float) else I64)


def broadcast_operands(*operands: Operand) -> list[Value]:
    """Convert Python numbers to the element type of the `Value` operands, and splat scalars to vectors."""
    values = [operand for operand in operands if isinstance(operand, Value)] or [as_value(operands[0])]
    element_type, lane_count = values[0].element_type, max(value.lane_count for value in values)
    return [
        operand.splat(lane_count)
        if isinstance(operand, Value)
        else constant(operand, element_type, lane_count)
        for operand in operands
    ]


def call_function(name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return get_builder().call(
        cgutils.get_or_insert_function(get_builder().module, signature, name), arguments
    )


def call_intrinsic(name: str, *operands: Operand) -> Value:
    """Call an LLVM intrinsic that is overloaded for every element type and lane count."""
    return _get_dialect().call_intrinsic(name, broadcast_operands(*operands))


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = broadcast_operands(if_true, if_false)
    lane_count = max(a.lane_count, condition.lane_count)
    return Value(get_builder().select(condition.ir, a.splat(lane_count).ir, b.splat(lane_count).ir))


def maximum(a: Operand, b: Operand) -> Value:
    """Return the lane-wise maximum, or `b` where `a` is NaN, like x86's maxps."""
    a, b = broadcast_operands(a, b)
    return _get_dialect().select_extremum(a, b, larger=True)


def minimum(a: Operand, b: Operand) -> Value:
    a, b = broadcast_operands(a, b)
    return _get_dialect().select_extremum(a, b, larger=False)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """Return a * b + c, fused if that is faster. Use it only where the last bit may vary."""
    return call_intrinsic("fmuladd", a, b, c)


def ceil_divide(a: Value, b: Operand) -> Value:
    return (a + b - 1) // b


def shuffle(a: Value, b: Value, indices: Iterable[int]) -> Value:
    """Select lanes by index from the concatenation of `a` and `b`."""
    return Value(get_builder().shuffle_vector(a.ir, b.ir, constant_vector(indices, I32).ir))


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    first, second = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return shuffle(first, second, range(2 * first.lane_count))


def reduce_lanes(value: Value, combine: Callable[[Value, Value], Value], lane_count: int = 1) -> Value:
    """Combine the vector's halves repeatedly until `lane_count` lanes remain."""
    while value.lane_count > lane_count:
        half = value.lane_count // 2
        value = combine(value[0], value[1]) if half == 1 else combine(value[:half], value[half:])
    return value


def any_lane(mask: Value) -> Value:
    return Value(get_builder().bitcast(mask.ir, ir.IntType(mask.lane_count))).not_equals(0)


def mask_first_lanes(count: Value, lane_count: int = WIDTH) -> Value:
    """Return a mask of the first `count` lanes."""
    return constant_vector(range(lane_count), I32) < count.to(I32)
