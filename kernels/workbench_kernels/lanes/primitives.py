"""Operations that depend on the instruction set. Each has a portable fallback with identical results."""

from collections.abc import Callable

from llvmlite import ir

from workbench_kernels.lanes import target
from workbench_kernels.lanes.values import (
    BITS,
    I8,
    I16,
    I32,
    ElementType,
    Value,
    call_function,
    concatenate,
    get_builder,
    get_llvm_type,
    shuffle,
)


def call_target_intrinsic(name: str, element_type: ElementType, *operands: Value) -> Value:
    """Call a target-specific intrinsic whose result has the bit width of its first operand."""
    lane_count = operands[0].lane_count * BITS[operands[0].element_type] // BITS[element_type]
    family = "x86" if target.is_x86() else "aarch64"
    return Value(
        call_function(
            f"llvm.{family}.{name}",
            get_llvm_type(element_type, lane_count),
            *(operand.ir for operand in operands),
        )
    )


def pin_register(register: Value) -> Value:
    """Return a one-register value unchanged, through an optimization barrier."""
    constraint = "r" if register.lane_count == 1 else "v" if target.is_x86() else "w"
    signature = ir.FunctionType(register.ir.type, [register.ir.type])
    return Value(get_builder().asm(signature, "", f"={constraint},0", [register.ir], side_effect=True))


def add_in_place(accumulator: Value, term: Value) -> Value:
    """Add `term` to a one-register accumulator, in lanes of the term's element type.

    Without inline assembly, LLVM reassociates integer sums, which spills the register tile, or copies each
    accumulator once per iteration.
    """
    if not target.has_features("avx2"):
        return (accumulator.view(term.element_type) + term).view(I32)
    mnemonic = {I8: "vpaddb", I16: "vpaddw", I32: "vpaddd"}[term.element_type]
    vector_type = accumulator.ir.type
    operands = [accumulator.ir, term.view(I32).ir]
    return Value(
        get_builder().asm(
            ir.FunctionType(vector_type, [vector_type] * 2),
            f"{mnemonic} $2, $0, $0",
            "=v,0,v",
            operands,
            True,
        )
    )


def map_registers(operation: Callable[..., Value], *operands: Value) -> Value:
    """Apply `operation` to each native register of vectors with 32-bit lanes."""
    registers = zip(
        *(operand.split(min(operand.lane_count, target.get_register_lane_count())) for operand in operands),
        strict=True,
    )
    return concatenate([operation(*parts) for parts in registers])


def interleave(a: Value, b: Value, unit: int = 1) -> tuple[Value, Value]:
    """Interleave `unit` lanes at a time within 128 bits, like x86's unpack. This is cheap on all targets."""
    size = 128 // BITS[a.element_type]
    low = [
        i // size * size + i % size // (2 * unit) * unit + i % unit + i // unit % 2 * a.lane_count
        for i in range(a.lane_count)
    ]
    return shuffle(a, b, low), shuffle(a, b, [index + size // 2 for index in low])


def narrow_lanes(words: Value, element_type: ElementType) -> Value:
    """Truncate each 32-bit lane to 8 or 16 bits."""
    if target.get_register_lane_count() != 8 or element_type != I8 or words.lane_count % 32:
        return words.to(element_type)
    # Packing within 128-bit halves and then permuting once takes half the instructions of LLVM's truncation.
    ordered = []
    for vector in words.split(32):
        a, b, c, d = (vector & 0xFF).split(8)
        halves = (
            call_target_intrinsic("avx2.packusdw", I16, a, b),
            call_target_intrinsic("avx2.packusdw", I16, c, d),
        )
        packed = call_target_intrinsic("avx2.packuswb", I8, *halves).view(I32)
        ordered.append(shuffle(packed, packed, [0, 4, 1, 5, 2, 6, 3, 7]).view(I8))
    return concatenate(ordered)
