"""Per-thread arithmetic instructions, vectorized over all threads."""

import operator

import numpy as np
import torch

F32, F64, U32, U64 = np.float32, np.float64, np.uint32, np.uint64
TYPES = {
    f"{dtype}{bits}": np.dtype(f"{'i' if dtype == 's' else 'u'}{bits // 8}")
    for dtype in "bus"
    for bits in (8, 16, 32, 64)
}
TYPES |= {"pred": np.dtype(bool), "f16": np.dtype(np.float16), "f32": np.dtype(F32), "f64": np.dtype(F64)}
TYPES |= {"bf16x2": TYPES["u32"], "f16x2": TYPES["u32"], "e4m3x2": TYPES["u16"], "e5m2x2": TYPES["u16"]}
_PACKED_DTYPES = {
    "bf16x2": torch.bfloat16,
    "f16x2": torch.float16,
    "e4m3x2": torch.float8_e4m3fn,
    "e5m2x2": torch.float8_e5m2,
}
_NAN = U32(0x7FFFFFFF).view(F32)


def unpack_pair(words, name):
    """Unpack each word's two narrow floats to float32, the low one first."""
    pairs = (
        torch.from_numpy(np.ascontiguousarray(words).view(np.uint8).copy())
        .view(_PACKED_DTYPES[name])
        .float()
        .numpy()
    )
    return pairs[0::2], pairs[1::2]


def _pack_pair(low, high, name, saturates):
    pairs, max_value = torch.from_numpy(np.stack([low, high], 1)), torch.finfo(_PACKED_DTYPES[name]).max
    narrowed = (pairs.clamp(-max_value, max_value) if saturates else pairs).to(_PACKED_DTYPES[name])
    return narrowed.view(torch.uint8).numpy().view(TYPES[name])[:, 0]


def _round_to_odd(value, error):
    """Round to odd, so that a second rounding gives the same result as a single rounding."""
    bits = value.view(f"i{value.itemsize}")
    needs_adjustment = (error != 0) & np.isfinite(error) & (bits & 1 == 0)
    return (
        bits + (needs_adjustment * np.where(np.signbit(error) == np.signbit(value), 1, -1)).astype(bits.dtype)
    ).view(value.dtype)


def _compute_exact_fma(a, b, c):
    product, c = a.astype(F64) * b, c.astype(F64)
    total = product + c
    part = total - product
    return _round_to_odd(total, (product - (total - part)) + (c - part))


def _fma(suffixes, a, b, c):
    if suffixes[-1] == "f64":
        return (a.astype(np.longdouble) * b + c).astype(F64)
    if suffixes[-1] == "f32":
        return _compute_exact_fma(a, b, c).astype(F32)
    wide = [
        _compute_exact_fma(*operands)
        for operands in zip(*(unpack_pair(x, "bf16x2") for x in (a, b, c)), strict=True)
    ]
    return _pack_pair(*(_round_to_odd(x.astype(F32), x - x.astype(F32)) for x in wide), "bf16x2", False)


def _build_extremum(is_maximum):
    def select_extremum(suffixes, a, b):
        if a.dtype.kind != "f":
            return np.maximum(a, b) if is_maximum else np.minimum(a, b)
        is_greater = (a > b) | ((a == b) & np.signbit(b))
        result = np.where(np.isnan(a), b, np.where(np.isnan(b) | (is_greater == is_maximum), a, b))
        return np.where(np.isnan(a) | np.isnan(b), _NAN, result) if "NaN" in suffixes else result

    return select_extremum


def _multiply(suffixes, a, b):
    # The assembler may fuse a `mul.f32` without a rounding mode into an FMA, which is not simulated.
    assert suffixes != ("f32",), "mul.f32 has no rounding mode"
    if a.dtype.kind == "f" or "lo" in suffixes:
        return a * b
    if a.itemsize == 8:
        return ((a.astype(object) * b.astype(object)) >> 64).astype(a.dtype)
    wide = a.astype(f"{a.dtype.kind}{2 * a.itemsize}") * b
    return wide if "wide" in suffixes else (wide >> 8 * a.itemsize).astype(a.dtype)


def _remainder(suffixes, a, b):
    return np.fmod(a, np.where(b == 0, 1, b).astype(b.dtype))


def _divide(suffixes, a, b):
    assert a.dtype.kind != "f" or "rn" in suffixes, f"a float division must round to nearest, got {suffixes}"
    return a / b if a.dtype.kind == "f" else (a - _remainder(suffixes, a, b)) // b


def _build_shift(apply):
    """Build a shift instruction that clamps the count to the bit width, as PTX does."""

    def shift(suffixes, a, count):
        max_count = 8 * a.itemsize - 1
        shifted = apply(a, np.minimum(count, max_count).astype(a.dtype))
        return np.where(count > max_count, apply(shifted, a.dtype.type(1)), shifted)

    return shift


def _join_words(low, high):
    return high.astype(U64) << U64(32) | low


def _shift_funnel(suffixes, low, high, count):
    count = (count & 31 if "wrap" in suffixes else np.minimum(count, 32)).astype(U64)
    return (_join_words(low, high) >> (U64(32) - count if "l" in suffixes else count)).astype(U32)


def _permute(suffixes, a, b, selector):
    assert suffixes == ("b32",)
    result = np.zeros_like(a)
    for byte_index in range(4):
        digit = selector >> 4 * byte_index & 15
        byte = (_join_words(a, b) >> (digit & 7).astype(U64) * U64(8)).astype(U32) & 255
        result |= np.where(digit & 8, (byte >> 7) * 255, byte) << 8 * byte_index
    return result


def _look_up_logic(suffixes, a, b, c, table):
    minterms = ((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in range(8))
    return sum(minterm for index, minterm in enumerate(minterms) if table[0] >> index & 1)


def _extract_bit_field(suffixes, a, start, length):
    high_bit_count = (8 * a.itemsize - np.minimum(start + length, 8 * a.itemsize)).astype(a.dtype)
    return a << high_bit_count >> high_bit_count + start.astype(a.dtype)


def _insert_bit_field(suffixes, field, base, start, length):
    one, start = base.dtype.type(1), start.astype(base.dtype)
    mask = (one << length.astype(base.dtype)) - one << start
    return base & ~mask | field << start & mask


def _compare(suffixes, a, b):
    name = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(suffixes[0], suffixes[0])
    unordered = (a != a) | (b != b)
    if name in ("nan", "num"):
        return unordered == (name == "nan")
    return np.where(unordered, name.endswith("u"), getattr(operator, name[:2])(a, b))


def _convert(suffixes, *values):
    *modes, target, source = suffixes
    if target in _PACKED_DTYPES:
        low, high = unpack_pair(values[0], source) if source in _PACKED_DTYPES else values[::-1]
        return _pack_pair(low, high, target, "satfinite" in modes)
    value, dtype = values[0], TYPES[target]
    assert set(modes) <= {"rn", "rni", "rzi", "rmi"}, modes
    value = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor}.get("".join(modes), lambda x: x)(value)
    if value.dtype.kind == "f" and dtype.kind != "f":
        value = np.nan_to_num(value.astype(np.longdouble)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return value.astype(dtype)


def _ignore_suffixes(apply):
    return lambda suffixes, *values: apply(*values)


def _require_rounding_mode(apply):
    def apply_exactly(suffixes, value):
        assert "rn" in suffixes, f"the instruction must round to nearest, got {suffixes}"
        return apply(value)

    return apply_exactly


OPERATIONS = {
    **{name: _ignore_suffixes(getattr(operator, name)) for name in ("add", "sub", "neg", "abs", "xor")},
    "and": _ignore_suffixes(operator.and_),
    "or": _ignore_suffixes(operator.or_),
    "not": _ignore_suffixes(operator.invert),
    "mul": _multiply,
    "div": _divide,
    "rem": _remainder,
    "fma": _fma,
    "min": _build_extremum(False),
    "max": _build_extremum(True),
    "setp": _compare,
    "cvt": _convert,
    "shl": _build_shift(operator.lshift),
    "shr": _build_shift(operator.rshift),
    "shf": _shift_funnel,
    "prmt": _permute,
    "lop3": _look_up_logic,
    "bfe": _extract_bit_field,
    "bfi": _insert_bit_field,
    "rcp": _require_rounding_mode(np.reciprocal),
    "sqrt": _require_rounding_mode(np.sqrt),
    "mad": lambda suffixes, a, b, c: _multiply(suffixes, a, b) + c,
    "selp": _ignore_suffixes(lambda a, b, condition: np.where(condition, a, b)),
    "copysign": _ignore_suffixes(lambda sign, magnitude: np.copysign(magnitude, sign)),
}


def get_source_types(name, suffixes, count):
    types = [suffixes[-1]] * count
    count_operands = {"shl": 1, "shr": 1, "bfe": 2, "bfi": 2}.get(name, 0)
    types[count - count_operands :] = ["u32"] * count_operands
    if name == "selp":
        types[2] = "pred"
    if name == "mad" and "wide" in suffixes:
        types[2] = f"{suffixes[-1][0]}{2 * int(suffixes[-1][1:])}"
    return [TYPES[type_name] for type_name in types]
