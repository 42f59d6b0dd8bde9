"""Per-lane lookups in small tables held in registers."""

from collections.abc import Iterable

from workbench_kernels.lanes import target
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.primitives import call_target_intrinsic, interleave, map_registers
from workbench_kernels.lanes.values import (
    F32,
    I8,
    I16,
    I32,
    WIDTH,
    Value,
    concatenate,
    constant,
    constant_vector,
    select,
    shuffle,
)


def look_up(table: Pointer, index: Value, size: int) -> Value:
    """Return table[index % size] per lane. `size` is a power of two; 16 floats must be readable."""
    if size == 1:
        return table[0].splat(index.lane_count)
    if index.lane_count == 1:
        return table[index & (size - 1)]
    if size <= WIDTH and target.has_avx512():
        entries = concatenate([table.load(0, size)] * (16 // size))
        return map_registers(
            lambda part: call_target_intrinsic("avx512.permvar.sf.512", F32, entries, part), index
        )
    if size <= WIDTH and target.get_register_lane_count() == 8:
        return map_registers(lambda part: _look_up_avx2(table, part, size), index)
    if size <= WIDTH and target.has_features("neon"):
        return map_registers(lambda part: _look_up_neon(table, part, size), index)
    result, index = constant(0.0, F32, index.lane_count), index & (size - 1)
    for lane in range(index.lane_count):
        result = result.insert_lane(lane, table[index[lane]])
    return result


def _look_up_avx2(table: Pointer, index: Value, size: int) -> Value:
    if size <= 4:  # a permute within 128-bit halves is faster
        entries = concatenate([table.load(0, size)] * (8 // size))
        return call_target_intrinsic("avx.vpermilvar.ps.256", F32, entries, index)
    candidates = [
        call_target_intrinsic("avx2.permps", F32, table.load(start, 8), index) for start in range(0, size, 8)
    ]
    return candidates[0] if size == 8 else select(index << 28 < 0, candidates[1], candidates[0])


def _look_up_neon(table: Pointer, index: Value, size: int) -> Value:
    """Look up with tbl, which indexes up to four registers by byte, so each index expands to four."""
    registers = table.view(I8).load(0, max(16, 4 * size)).split(16)
    byte_indices = (index & (size - 1)) * 0x04040404 + 0x03020100
    return call_target_intrinsic(
        f"neon.tbl{len(registers)}.v16i8", I8, *registers, byte_indices.view(I8)
    ).view(F32)


def look_up_pairs(table: Pointer, indices: Value) -> Value:
    """Look up each 16-bit half of a lane by its low five bits in a table of 32 halves. Requires AVX-512."""
    entries = table.view(I16).load_invariant(2 * WIDTH)
    return call_target_intrinsic("avx512.permvar.hi.512", I16, entries, indices.view(I16)).view(I32)


def has_byte_lookup() -> bool:
    return target.has_features("avx2") or target.has_features("neon")


def look_up_bytes(table: Pointer, indices: Value) -> Value:
    """Look up each byte of the 32-bit lanes in `table`. Every byte must be below 16."""
    return _shuffle_bytes(table.load_invariant(16), indices)


def count_nibble_bits(nibbles: Value) -> Value:
    return _shuffle_bytes(constant_vector((number.bit_count() for number in range(16)), I8), nibbles)


def _shuffle_bytes(entries: Value, indices: Value) -> Value:
    assert has_byte_lookup()
    name = {16: "avx512.pshuf.b.512", 8: "avx2.pshuf.b", 4: "neon.tbl1.v16i8"}[
        target.get_register_lane_count()
    ]
    table = concatenate([entries] * (target.get_register_lane_count() // 4))
    return map_registers(
        lambda part: call_target_intrinsic(name, I8, table, part.view(I8)).view(I32), indices
    )


def build_nibble_table(entries: bytes) -> bytes:
    """Lay out 16 32-bit entries for `look_up_nibbles` and `look_up_upper_halves`: byte planes on AVX2."""
    return (
        b"".join(entries[plane::4] for plane in range(4))
        if target.get_register_lane_count() == 8
        else entries
    )


def look_up_nibbles(table: Pointer, word: Value, upper_halves: bool) -> list[Value]:
    """Look up a float for each of a lane's eight nibbles. Set `upper_halves` if all entries are bfloat16."""
    if target.get_register_lane_count() != 8:
        return [look_up(table, word.unsigned_shift(shift), 16) for shift in range(0, 32, 4)]
    # AVX2 has no 16-way float permute, so each byte of the floats is looked up in a separate table.
    if upper_halves:
        values = [
            half for pair in look_up_upper_halves(table, word) for half in (pair << 16, pair & -(1 << 16))
        ]
    else:
        values = []
        for planes in _look_up_byte_planes(table, word, range(4), [i % 4 * 4 + i // 4 for i in range(16)]):
            for low, high in zip(
                interleave(planes[0], planes[1]), interleave(planes[2], planes[3]), strict=True
            ):
                values += interleave(low.view(I16), high.view(I16))
    return [values[nibble % 2 * 4 + nibble // 2].view(F32) for nibble in range(8)]


def look_up_upper_halves(table: Pointer, word: Value) -> list[Value]:
    """Look up the entries' upper 16 bits, two per lane: for nibbles 0 and 2, 4 and 6, 1 and 3, 5 and 7."""
    order = [0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15]
    return [
        pair.view(I32)
        for low, high in _look_up_byte_planes(table, word, (2, 3), order)
        for pair in interleave(low, high)
    ]


def _look_up_byte_planes(
    table: Pointer, word: Value, planes: Iterable[int], order: list[int]
) -> list[list[Value]]:
    """Look up the bytes `planes` of the entries, for the even nibbles and for the odd nibbles.

    Interleaving the planes later permutes bytes within each four lanes, and `order` is the inverse
    permutation.
    """
    entries, codes = [(table.view(I8) + 16 * plane).load_invariant(16) for plane in planes], word.view(I8)
    ordered = shuffle(
        codes, codes, [index // 16 * 16 + order[index % 16] for index in range(codes.lane_count)]
    ).view(I32)
    nibbles = [ordered.unsigned_shift(shift) & 0x0F0F0F0F for shift in (0, 4)]
    return [[_shuffle_bytes(plane, indices).view(I8) for plane in entries] for indices in nibbles]
