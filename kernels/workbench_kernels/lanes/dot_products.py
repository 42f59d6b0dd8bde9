"""Multiply-accumulate operations on packed 32-bit lanes. The integer ones have portable fallbacks."""

from workbench_kernels.lanes import target
from workbench_kernels.lanes.primitives import add_in_place, call_target_intrinsic, map_registers
from workbench_kernels.lanes.values import BITS, F32, I8, I16, I32, ElementType, Value, constant, shuffle

_PMADDWD = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}
_PMADDUBSW = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw"}


def has_byte_dot() -> bool:
    return _has_vnni() or is_byte_dot_signed()


def _has_vnni() -> bool:
    return target.has_features("avx512vnni") if target.has_avx512() else target.has_features("avxvnni")


def is_byte_dot_signed() -> bool:
    """Return whether the byte dot product takes two signed operands, as Arm's sdot does."""
    return target.has_features("neon", "dotprod")


def has_bf16_dot() -> bool:
    return target.has_avx512() and target.has_features("avx512bf16")


def _extract_field(words: Value, index: int, bits: int, signed: bool) -> Value:
    lane_bits = 16 if words.element_type == I16 else 32
    shifted = words << lane_bits - bits * (index + 1)
    return shifted >> lane_bits - bits if signed else shifted.unsigned_shift(lane_bits - bits)


def _add_products(accumulator: Value, a: Value, b: Value, count: int, bits: int, a_signed: bool) -> Value:
    for index in range(count):
        accumulator = accumulator + _extract_field(a, index, bits, a_signed) * _extract_field(
            b, index, bits, True
        )
    return accumulator


def dot_four_bytes(accumulator: Value, codes: Value, signed: Value) -> Value:
    """Add each lane's four byte products to its int32. `codes` are unsigned unless `is_byte_dot_signed`."""
    if is_byte_dot_signed():
        return map_registers(
            lambda sums, a, b: call_target_intrinsic(
                "neon.sdot.v4i32.v16i8", I32, sums, a.view(I8), b.view(I8)
            ),
            accumulator,
            codes,
            signed,
        )
    if not has_byte_dot():
        return _add_products(accumulator, codes, signed, 4, 8, a_signed=False)
    name = f"avx512.vpdpbusd.{32 * target.get_register_lane_count()}"
    return map_registers(lambda *parts: call_target_intrinsic(name, I32, *parts), accumulator, codes, signed)


def _add_widened_pairs(
    accumulator: Value, a: Value, b: Value, element_type: ElementType, wide_type: ElementType
) -> Value:
    """Accumulate on NEON with widening multiplies of signed `element_type` lanes and pairwise adds."""

    def accumulate_register(sums: Value, a: Value, b: Value) -> Value:
        products = a.view(element_type).to(wide_type) * b.view(element_type).to(wide_type)
        name = f"neon.addp.v{products.lane_count // 2}i{BITS[wide_type]}"
        return (
            sums.view(wide_type)
            + call_target_intrinsic(name, wide_type, *products.split(products.lane_count // 2))
        ).view(I32)

    return map_registers(accumulate_register, accumulator, a, b)


def dot_two_int16(accumulator: Value, a: Value, b: Value) -> Value:
    """Add the two s16 x s16 products of each lane to its int32."""
    if target.has_features("neon"):
        return _add_widened_pairs(accumulator, a, b, I16, I32)
    if not target.is_x86():
        return _add_products(accumulator, a, b, 2, 16, a_signed=True)
    return _accumulate_intrinsic(_PMADDWD, I32, I16, accumulator, a, b)


def dot_byte_pairs(accumulator: Value | None, unsigned: Value, signed: Value) -> Value:
    """Add two byte products to each 16-bit half of a lane. Sums must not overflow; codes must be < 128."""
    if target.get_register_lane_count() not in _PMADDUBSW:
        accumulator = constant(0, I32, unsigned.lane_count) if accumulator is None else accumulator
        if target.has_features("neon"):
            return _add_widened_pairs(accumulator, unsigned, signed, I8, I16)
        return _add_products(accumulator.view(I16), unsigned.view(I16), signed.view(I16), 2, 8, False).view(
            I32
        )
    if accumulator is None:
        name = _PMADDUBSW[target.get_register_lane_count()]
        return map_registers(
            lambda a, b: call_target_intrinsic(name, I16, a.view(I8), b.view(I8)).view(I32), unsigned, signed
        )
    return _accumulate_intrinsic(_PMADDUBSW, I16, I8, accumulator, unsigned, signed)


def _accumulate_intrinsic(
    names: dict[int, str],
    result_type: ElementType,
    operand_type: ElementType,
    accumulator: Value,
    a: Value,
    b: Value,
) -> Value:
    def accumulate_register(accumulator: Value, a: Value, b: Value) -> Value:
        return add_in_place(
            accumulator,
            call_target_intrinsic(
                names[accumulator.lane_count], result_type, a.view(operand_type), b.view(operand_type)
            ),
        )

    return map_registers(accumulate_register, accumulator, a, b)


def dot_two_bf16(accumulator: Value, a: Value, b: Value) -> Value:
    """Add the two bfloat16 products of each lane to its float32. Requires `has_bf16_dot`."""
    return call_target_intrinsic("avx512bf16.dpbf16ps.512", F32, accumulator, a, b)


def pack_bf16_pairs(low: Value, high: Value) -> Value:
    """Round `low` and `high` to bfloat16, into the two halves of each lane. Requires `has_bf16_dot`."""
    halves = call_target_intrinsic("avx512bf16.cvtne2ps2bf16.512", I16, high, low)
    return shuffle(halves, halves, [i // 2 + i % 2 * low.lane_count for i in range(halves.lane_count)]).view(
        I32
    )


def sum_int16_pairs(words: Value, factor: int = 1) -> Value:
    """Return the sum of each lane's two signed 16-bit halves, times a 16-bit `factor`."""
    if not target.is_x86():
        return (
            _extract_field(words, 0, 16, signed=True) + _extract_field(words, 1, 16, signed=True)
        ) * factor
    name = _PMADDWD[target.get_register_lane_count()]
    return map_registers(
        lambda part: call_target_intrinsic(
            name, I32, part.view(I16), constant(factor, I16, 2 * part.lane_count)
        ),
        words,
    )


def sum_bytes(words: Value) -> Value:
    """Return the sum of each lane's four unsigned bytes."""
    if target.has_features("neon"):

        def sum_register_bytes(part: Value) -> Value:
            halves = call_target_intrinsic("neon.uaddlp.v8i16.v16i8", I16, part.view(I8))
            return call_target_intrinsic("neon.uaddlp.v4i32.v8i16", I32, halves)

        return map_registers(sum_register_bytes, words)
    return sum_int16_pairs((words & 0x00FF00FF) + words.view(I16).unsigned_shift(8).view(I32))
