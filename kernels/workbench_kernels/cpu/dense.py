"""Loads and stores of float32, bfloat16 and float16 tensors as float32 vectors."""

import math

from workbench_kernels.codecs.scales import SCALE_FORMATS
from workbench_kernels.lanes import target
from workbench_kernels.lanes.argument_structs import as_constants
from workbench_kernels.lanes.control import if_else, prevent_if_conversion, select_lazily
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import (
    F16,
    F32,
    I16,
    I32,
    WIDTH,
    Operand,
    Value,
    clamp,
    mask_first_lanes,
    select,
)

ITEM_BYTES = {"f32": 4, "bf16": 2, "f16": 2}
# A tensor of this size evicts the whole cache, so its output uses non-temporal stores.
MIN_NONTEMPORAL_BYTES = 24 << 20


def should_store_nontemporal(address: int, size_bytes: int, row_values: int) -> bool:
    return size_bytes >= MIN_NONTEMPORAL_BYTES and address % 64 == 0 and row_values % WIDTH == 0


class DenseArray:
    """`element_count` contiguous values of `dtype`."""

    def __init__(
        self, start: Pointer, dtype: str, element_count: Value, nontemporal: Value | None = None
    ) -> None:
        self.start = start.view(F32 if dtype == "f32" else I16)
        self.dtype, self.element_count, self.nontemporal = dtype, element_count, nontemporal

    def load(self, offset: Operand, count: Value | None = None, lane_count: int = WIDTH) -> Value:
        """Load a float32 vector. Lanes from `count` on are zero, and may lie outside the array."""
        value = self._widen(self.load_raw(offset, count, lane_count))
        return value if count is None else select(mask_first_lanes(count), value, 0.0)

    def load_raw(self, offset: Operand, count: Value | None = None, lane_count: int = WIDTH) -> Value:
        """Load a vector without conversion. Lanes from `count` on are undefined."""
        if count is None:
            return self.start.load(offset, lane_count)
        is_in_bounds = self.element_count >= WIDTH + offset
        return select_lazily(
            is_in_bounds, lambda: self.start.load(offset), lambda: self.start.load_partial(offset, count)
        )

    def store(self, offset: Operand, value: Value, count: Value | None = None) -> None:
        if count is not None:
            self.start.store_partial(offset, self._narrow(value), count)
        elif self.nontemporal is None:
            self.start.store(offset, self._narrow(value))
        else:
            narrowed = self._narrow(value)
            for is_nontemporal in if_else(self.nontemporal.not_equals(0)):
                for index, part in enumerate(narrowed.split(WIDTH)):
                    (self.start.store_nontemporal if is_nontemporal else self.start.store)(
                        offset + index * WIDTH, part
                    )

    def saturate(self, value: Value, bound: Value | None = None) -> Value:
        """Clamp to the finite range of `dtype`, which level * scale can exceed.

        `bound` is an upper bound on the magnitudes. It is nearly always in range, and then the clamp is
        skipped.
        """
        max_value = SCALE_FORMATS[self.dtype].max_value
        if bound is None:
            return clamp(value, -max_value, max_value)
        return select_lazily(
            bound <= max_value, lambda: value, lambda: prevent_if_conversion(self.saturate(value))
        )

    def _widen(self, raw: Value) -> Value:
        if self.dtype == "f32":
            return raw
        if self.dtype == "bf16":
            return (raw.to(I32, unsigned=True) << 16).view(F32)
        if target.has_float16_conversion():
            return raw.view(F16).to(F32)
        float16_format = as_constants(SCALE_FORMATS["f16"])
        value = float16_format.decode(raw.to(I32, unsigned=True))
        return select(float16_format.is_in_range(value), value, math.inf)

    def _narrow(self, value: Value) -> Value:
        if self.dtype == "f32":
            return value
        if self.dtype == "bf16":
            return to_bfloat16(value).to(I16)
        if target.has_float16_conversion():
            return value.to(F16).view(I16)
        float16_format = as_constants(SCALE_FORMATS["f16"])
        return float16_format.encode(float16_format.round(value)).to(I16)


def to_bfloat16(value: Value) -> Value:
    """Round to bfloat16, nearest even, and return it in the low 16 bits of each lane."""
    bits = value.view(I32)
    return (bits + 0x7FFF + ((bits >> 16) & 1)).unsigned_shift(16)
