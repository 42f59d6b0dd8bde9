"""Selection of the decoder that the CPU's microkernels use for each element format."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops.tensors import QuantizedTensor
from workbench.schemes.elements import FloatFormat, IntegerFormat
from workbench_kernels.codecs.elements import Element
from workbench_kernels.cpu.gemm.integers import get_pair_run_words, select_dot_method
from workbench_kernels.lanes import target
from workbench_kernels.lanes.argument_structs import pack_structs
from workbench_kernels.lanes.dot_products import is_byte_dot_signed
from workbench_kernels.lanes.lookup_tables import build_nibble_table, has_byte_lookup

_FLOAT16_MAX, _INT16_MAX = 65504, 32767


class IntegerDecoding(NamedTuple):
    """The weights as integers, for integer dot products: level = (integer - zero_point) * step."""

    method: str
    zero_point: float
    max_magnitude: int  # of an integer
    table: bytes = b""  # from code to integer; empty if they are equal
    step: float = 1.0


class Decoding(NamedTuple):
    container_bits: int  # per code in the panels
    decoder: str | type[Element]
    arguments: bytes = b""
    levels: bytes = b""
    as_integers: IntegerDecoding | None = None
    output_scale: float = 1.0  # multiplies the decoder's result
    pair_table: bytes = b""  # for `Bfloat16LookupMicrokernel`, if that can decode the codes


def choose_decoding(q: QuantizedTensor) -> Decoding:
    element = q.scheme.element
    if isinstance(element, IntegerFormat):
        container_bits = next(size for size in (2, 4, 8) if element.bits <= size)
        zero_point = (1 << element.bits - 1) * (element.low < 0)
        integers = IntegerDecoding(select_dot_method(container_bits), zero_point, (1 << element.bits) - 1)
        if container_bits == 8:
            return Decoding(container_bits, "integer", as_integers=integers)
        has_zero_points = q.codec.rule.shift == "zero_point"
        levels = np.r_[:16, -16:0] if has_zero_points else np.arange(1 << container_bits) - zero_point
        return Decoding(container_bits, "integer", as_integers=integers, pair_table=_build_pair_table(levels))
    if element.bits > 4:
        if (
            isinstance(element, FloatFormat)
            and element.exponent_bits <= 5
            and target.has_float16_conversion()
        ):
            output_scale = 2.0 ** (15 - element.bias)
            if element.levels()[-1] <= _FLOAT16_MAX * output_scale:
                return Decoding(8, "half", pack_structs(q.codec.element), output_scale=output_scale)
        return Decoding(8, type(q.codec.element), pack_structs(q.codec.element))
    table = np.zeros(16, np.float32)
    if isinstance(element, FloatFormat):
        magnitudes, sign_bit = element.magnitudes(), 1 << element.bits - 1
        table[: len(magnitudes)], table[sign_bit : sign_bit + len(magnitudes)] = magnitudes, -magnitudes
    else:
        table[: len(q.levels())] = q.levels()
    decoder = "table" if (table.view(np.uint32) & 0xFFFF).any() else "bf16_table"
    nibble_table = build_nibble_table(table.tobytes())
    return Decoding(
        4, decoder, b"", nibble_table, _convert_table_to_integers(table), pair_table=_build_pair_table(table)
    )


def _build_pair_table(levels: NDArray[Any]) -> bytes:
    return torch.tensor(np.resize(levels, 32), device="cpu").bfloat16().view(torch.int16).numpy().tobytes()


def _convert_table_to_integers(table: NDArray[np.float32]) -> IntegerDecoding | None:
    if not has_byte_lookup():
        return None
    method, magnitude_limit = select_dot_method(4), 128 if is_byte_dot_signed() else 256
    for step in 2.0 ** -np.arange(8):  # levels such as e2m1's are small multiples of a power of two
        multiples = table / step
        if (multiples == np.rint(multiples)).all() and 0 < (
            max_integer := int(np.ptp(multiples))
        ) < magnitude_limit:
            if method != "pairs" or get_pair_run_words(4, max_integer):
                integers = (multiples - multiples.min()).astype(np.uint8)
                return IntegerDecoding(
                    method, -float(multiples.min()), max_integer, integers.tobytes(), float(step)
                )
            break
    if target.has_avx512() or not table.any():
        return None  # with AVX-512, the floating-point table lookup is as fast
    # Sixteen bits put each level within 2^-16 of the largest, far below the error of int8 inputs.
    amax = float(np.abs(table).max())
    power_of_two_step = 2.0 ** np.ceil(np.log2(amax / _INT16_MAX))
    step = power_of_two_step if (table % power_of_two_step == 0).all() else amax / _INT16_MAX
    integers = np.rint(table / step).astype(np.int32) << 16
    return IntegerDecoding("halves", 0.0, _INT16_MAX, build_nibble_table(integers.tobytes()), float(step))
