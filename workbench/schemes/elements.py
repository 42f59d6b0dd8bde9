"""Element formats: the values that a code can represent."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

SPECIALS = {
    "none": "every code is a number",
    "nan": "the largest magnitude code is NaN, as in e4m3",
    "ieee": "the top exponent is infinity and NaN, as in e5m2",
}


@dataclass(frozen=True)
class IntegerFormat:
    bits: int
    low: int
    high: int

    @staticmethod
    def signed(bits: int) -> "IntegerFormat":
        return IntegerFormat(bits, -(1 << bits - 1), (1 << bits - 1) - 1)

    @staticmethod
    def unsigned(bits: int) -> "IntegerFormat":
        return IntegerFormat(bits, 0, (1 << bits) - 1)

    def levels(self) -> NDArray[np.float32]:
        return np.arange(self.low, self.high + 1, dtype=np.float32)


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: str = "none"

    @staticmethod
    def standard(exponent_bits: int, mantissa_bits: int) -> "FloatFormat":
        """Return the format with the special codes that its standard reserves, or none without a standard."""
        specials = {(4, 3): "nan", (5, 2): "ieee", (5, 6): "ieee"}.get((exponent_bits, mantissa_bits), "none")
        return FloatFormat(exponent_bits, mantissa_bits, (1 << exponent_bits - 1) - 1, specials)

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    def magnitudes(self) -> NDArray[np.float32]:
        """Return the value of each finite code whose sign bit is clear."""
        reserved_count = {"none": 0, "nan": 1, "ieee": 1 << self.mantissa_bits}[self.specials]
        exponent, mantissa = np.divmod(
            np.arange((1 << self.bits - 1) - reserved_count), 1 << self.mantissa_bits
        )
        significand = (exponent > 0) + mantissa / (1 << self.mantissa_bits)
        values: NDArray[np.float32] = np.ldexp(significand, np.maximum(exponent, 1) - self.bias).astype(
            np.float32
        )
        return values

    def levels(self) -> NDArray[np.float32]:
        magnitudes = self.magnitudes()
        return np.concatenate([-magnitudes[:0:-1], magnitudes])


@dataclass(frozen=True)
class CodeBookFormat:
    values: tuple[float, ...]  # ascending

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()

    def levels(self) -> NDArray[np.float32]:
        return np.array(self.values, np.float32)


@dataclass(frozen=True)
class FittedFormat:
    """A code book that is fitted to each tensor and stored with it."""

    bits: int

    def levels(self) -> NDArray[np.float32]:
        raise ValueError(
            "The levels of a fitted code book depend on the tensor: call quantize(...).levels()."
        )


ElementFormat: TypeAlias = IntegerFormat | FloatFormat | CodeBookFormat | FittedFormat


def describe_element(element: ElementFormat) -> str:
    if isinstance(element, IntegerFormat):
        type_name = "integer"
    elif isinstance(element, FloatFormat):
        type_name = f"float (exponent {element.exponent_bits}, mantissa {element.mantissa_bits})"
    elif isinstance(element, CodeBookFormat):
        type_name = "code book"
    else:
        return f"{element.bits}-bit code book, fitted to each tensor"
    return f"{element.bits}-bit {type_name}, {len(element.levels()):,} levels"
