"""Inline PTX wrappers, and the NVVM lowering of the portable operations. sm_90 PTX is in hopper.py."""

from collections.abc import Sequence

from llvmlite import ir

from workbench_kernels.lanes.values import (
    BITS,
    F32,
    I16,
    I32,
    I64,
    Dialect,
    ElementType,
    Operand,
    Value,
    broadcast_operands,
    call_function,
    constant,
    get_builder,
    select,
)

WARP_SIZE = 32
# Operand type -> (the K of one instruction, which covers 32 bytes of a row; the accumulator type).
MMA_TYPES = {
    "bf16": (16, "f32"),
    "e4m3": (32, "f32"),
    "s8": (32, "s32"),
    "u8": (32, "s32"),
    "b1": (256, "s32"),
}
_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f"}


class GpuDialect(Dialect):
    def multiply(self, a: Value, b: Value) -> Value:
        """Multiply with explicit rounding. A plain `fmul` may fuse into an FMA and differ from the CPU."""
        return _call_libdevice("fmul_rn" if a.element_type == F32 else "dmul_rn", a, b)

    def select_extremum(self, a: Value, b: Value, larger: bool) -> Value:
        if a.element_type == F32:
            return _call_libdevice("fmaxf" if larger else "fminf", a, b)
        return super().select_extremum(a, b, larger)

    def call_intrinsic(self, name: str, values: list[Value]) -> Value:
        if values[0].is_float:
            return _call_libdevice("fmaf" if name == "fmuladd" else f"{name}f", *values)
        a, b = values
        compare = get_builder().icmp_unsigned if name.startswith("u") else get_builder().icmp_signed
        return select(Value(compare(">" if name.endswith("max") else "<", a.ir, b.ir)), a, b)


def _call_libdevice(name: str, *values: Value) -> Value:
    return Value(call_function(f"__nv_{name}", values[0].element_type, *(value.ir for value in values)))


def emit(
    text: str,
    result_types: Sequence[ElementType],
    operands: Sequence[Value],
    is_pure: bool = False,
    tied: Sequence[Value] = (),
) -> list[Value]:
    """Emit inline PTX. In `text`, $0 is the first result, and the operands follow the results.

    The results' registers start with the `tied` values.
    """
    constraints = [f"={_CONSTRAINTS[element_type]}" for element_type in result_types] + [
        _CONSTRAINTS[operand.element_type] for operand in operands
    ]
    constraints, operands = [*constraints, *map(str, range(len(tied)))], [*operands, *tied]
    return_type = (
        ir.LiteralStructType(result_types)
        if len(result_types) > 1
        else result_types[0]
        if result_types
        else ir.VoidType()
    )
    signature = ir.FunctionType(return_type, [operand.element_type for operand in operands])
    call = get_builder().asm(
        signature, text, ",".join(constraints), [operand.ir for operand in operands], not is_pure
    )
    call.attributes.add("readnone" if is_pure else "convergent")
    if len(result_types) == 1:
        return [Value(call)]
    return [Value(get_builder().extract_value(call, index)) for index in range(len(result_types))]


def format_registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + index}" for index in range(count)) + "}"


def _emit_pure(opcode: str, element_type: ElementType, *operands: Value) -> Value:
    placeholders = ", ".join(f"${index}" for index in range(1 + len(operands)))
    return emit(f"{opcode} {placeholders};", [element_type], operands, is_pure=True)[0]


def constant_int32(number: int) -> Value:
    return constant(number, I32)


# Threads


def get_thread_index() -> Value:
    return Value(call_function("llvm.nvvm.read.ptx.sreg.tid.x", I32))


def get_thread_count() -> Value:
    return Value(call_function("llvm.nvvm.read.ptx.sreg.ntid.x", I32))


def get_block_index() -> Value:
    return Value(call_function("llvm.nvvm.read.ptx.sreg.ctaid.x", I32))


def synchronize_threads() -> None:
    emit("bar.sync 0;", [], [])


def wait_for_threads(barrier_index: Value, thread_count: int) -> None:
    """Synchronize `thread_count` threads, in whole warps, on a named barrier. Index 0 is reserved."""
    emit(f"bar.sync $0, {thread_count};", [], [barrier_index])


def synchronize_warp() -> None:
    emit("bar.warp.sync -1;", [], [])


def get_warp_index() -> Value:
    """Return the warp's index by a shuffle, which tells the assembler that it is uniform in the warp."""
    return emit("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [I32], [get_thread_index() // WARP_SIZE])[0]


def shuffle_xor(value: Value, distance: Operand) -> Value:
    """Return `value` from lane `lane ^ distance`. All lanes of the warp must call this."""
    if value.element_type == I64:
        low, high = (shuffle_xor(half.to(I32), distance) for half in (value, value >> 32))
        return low.to(I64, unsigned=True) | high.to(I64) << 32
    operands = broadcast_operands(value.view(I32), distance)
    return emit("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", [I32], operands)[0].view(value.element_type)


def reduce_warp(operation: str, value: Value) -> Value:
    """Reduce unsigned words across the warp with "add" or "max". Every lane gets the result."""
    return emit(f"redux.sync.{operation}.u32 $0, $1, -1;", [I32], [value])[0]


# Memory. `space` is "global", with 64-bit addresses, or "shared", with 32-bit ones.


def get_shared_base() -> Value:
    """Return the constant address of dynamic shared memory, aligned as TMA's swizzle requires."""
    memory = ir.GlobalVariable(get_builder().module, ir.ArrayType(I32, 0), "shared_memory", addrspace=3)
    memory.linkage, memory.align = "external", 1024
    return Value(memory.ptrtoint(I32))


def load(space: str, address: Value, size: int, is_streamed: bool = False) -> list[Value]:
    """Load 1, 2, 4, 8 or 16 aligned bytes as words.

    It is never `ld.global.nc`: in-place casts write what they read, and a dependent launch overlaps the
    kernel that writes its inputs.
    """
    count = max(1, size // 4)
    opcode = f"ld.{space}{'.L1::no_allocate' * is_streamed}.{_get_access_type(size)}"
    return emit(f"{opcode} {format_registers(0, count)}, [${count}];", [I32] * count, [address])


def store(space: str, address: Value, size: int, words: Sequence[Value]) -> None:
    emit(
        f"st.{space}.{_get_access_type(size)} [$0], {format_registers(1, len(words))};", [], [address, *words]
    )


def _get_access_type(size: int) -> str:
    return f"v{size // 4}.u32" if size > 4 else f"u{8 * size}"


def atomic_max(space: str, address: Value, value: Value) -> None:
    """Store the unsigned maximum of `value` and the item at `address`, atomically."""
    emit(f"red.{space}.max.u{BITS[value.element_type]} [$0], $1;", [], [address, value])


def copy_async(shared: Value, source: Value, is_valid: Value) -> None:
    """Start a 16-byte copy to shared memory, or a zero fill if `is_valid` is false."""
    emit(
        "cp.async.cg.shared.global [$0], [$1], 16, $2;",
        [],
        [shared, source, select(is_valid, constant_int32(16), 0)],
    )


def commit_copy_group() -> None:
    emit("cp.async.commit_group;", [], [])


def wait_for_copies(pending_group_count: int) -> None:
    emit(f"cp.async.wait_group {pending_group_count};", [], [])


# Arithmetic


def hide_from_optimizer(address: Value) -> Value:
    """Return `address` through an opaque move, so that the optimizer cannot see how it was computed."""
    return emit("mov.b64 $0, $1;", [I64], [address])[0]


def multiply_high(a: Value, b: Value) -> Value:
    return _emit_pure("mul.hi.u32", I32, a, b)


def rotate_left(value: Value, bits: Value) -> Value:
    return _emit_pure("shf.l.wrap.b32", I32, value, value, bits)


def shift_right_funnel(low: Value, high: Value, bit_count: int) -> Value:
    """Shift `low` right, filling its top with the low bits of `high`."""
    return _emit_pure("shf.r.wrap.b32", I32, low, high, constant_int32(bit_count))


def mask_and_flip(value: Value, mask: Operand, flipped_bits: Operand) -> Value:
    """Compute `value & mask ^ flipped_bits` in one instruction."""
    return emit(
        "lop3.b32 $0, $1, $2, $3, 0x6a;", [I32], broadcast_operands(value, mask, flipped_bits), is_pure=True
    )[0]


def permute_bytes(a: Value, b: Value, selector: int) -> Value:
    """Select a byte of a (0 to 3) or b (4 to 7) with each hexadecimal digit of `selector`."""
    return _emit_pure("prmt.b32", I32, a.view(I32), b.view(I32), constant_int32(selector))


def truncate_to_bf16x2(first: Value, second: Value) -> Value:
    """Truncate two floats to a pair of bfloat16."""
    return permute_bytes(first, second, 0x7632)


def maximum_or_nan(a: Value, b: Operand) -> Value:
    return _emit_pure("max.NaN.f32", F32, *broadcast_operands(a, b))


def minimum_or_nan(a: Value, b: Operand) -> Value:
    return _emit_pure("min.NaN.f32", F32, *broadcast_operands(a, b))


def fma_bf16x2(a: Value, b: Value, c: Value) -> Value:
    """Compute `a * b + c` on pairs of bfloat16."""
    return _emit_pure("fma.rn.bf16x2", I32, a, b, c)


def to_pair(dtype: str, first: Value, second: Value, saturates: bool) -> Value:
    """Round two floats to nearest-even "bf16" or "f16", with `first` in the low half. NaN propagates."""
    return _emit_pure(f"cvt.rn{'.satfinite' * saturates}.{dtype}x2.f32", I32, second, first)


def from_pair(dtype: str, pair: Value) -> list[Value]:
    if dtype == "bf16":
        return [(pair << 16).view(F32), (pair & -(1 << 16)).view(F32)]
    return [_emit_pure("cvt.f32.f16", F32, half.to(I16)) for half in (pair, pair >> 16)]


def has_fp8(architecture: int) -> bool:
    return architecture >= 89


def to_fp8(name: str, values: Sequence[Value]) -> Value:
    """Round four floats to nearest-even "e4m3" or "e5m2", with saturation."""
    low, high = (_emit_pure(f"cvt.rn.satfinite.{name}x2.f32", I16, values[i + 1], values[i]) for i in (0, 2))
    return emit("mov.b32 $0, {$1, $2};", [I32], [low, high], is_pure=True)[0]


def from_fp8(name: str, codes: Value) -> list[Value]:
    pairs = [_emit_pure(f"cvt.rn.f16x2.{name}x2", I32, half.to(I16)) for half in (codes, codes >> 16)]
    return [value for pair in pairs for value in from_pair("f16", pair)]


# Tensor cores


def load_matrices(address: Value) -> list[Value]:
    """Lanes 8i to 8i + 7 point at the 16-byte rows of matrix i. Lane l gets word l % 4 of row l // 4."""
    return emit(
        f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {format_registers(0, 4)}, [$4];", [I32] * 4, [address]
    )


def issue_mma(
    a_type: str, b_type: str, a: Sequence[Value], b: Sequence[Value], accumulators: Sequence[Value]
) -> list[Value]:
    """Return `accumulators + a @ b.T` for 16 rows of a and 8 of b, each 32 bytes of one of MMA_TYPES.

    With g, t = divmod(lane, 4), a lane holds words t and t + 4 of the rows: a[0] and a[2] of row g, a[1]
    and a[3] of row g + 8, and b of row g. It accumulates (g, 2t), (g, 2t + 1), then the same for g + 8.
    """
    k, accumulator_type = MMA_TYPES[a_type]
    opcode = f"mma.sync.aligned.m16n8k{k}.row.col.{accumulator_type}.{a_type}.{b_type}.{accumulator_type}"
    opcode += ".and.popc" * (a_type == "b1")
    text = f"{opcode} {', '.join(map(format_registers, (0, 4, 8, 10), (4, 4, 2, 4)))};"
    return emit(text, [accumulators[0].element_type] * 4, [*a, *b, *accumulators])
