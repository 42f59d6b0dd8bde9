"""Typed pointers, without bounds checks."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.lanes import target
from workbench_kernels.lanes.control import if_else, loop
from workbench_kernels.lanes.values import (
    BITS,
    I8,
    I32,
    I64,
    WIDTH,
    ElementType,
    Operand,
    Value,
    as_value,
    call_function,
    constant,
    get_builder,
    get_llvm_type,
    get_type_suffix,
    mask_first_lanes,
)

CACHE_LINE_BYTES = 64


class Pointer:
    """A pointer to elements of one type. Offsets count elements."""

    def __init__(self, address: ir.Value, element_type: ElementType = I8) -> None:
        self.ir = get_builder().bitcast(address, element_type.as_pointer())
        self.element_type = element_type
        self.item_bytes = BITS[element_type] // 8

    @staticmethod
    def from_address(address: Value, element_type: ElementType = I8) -> Pointer:
        return Pointer(get_builder().inttoptr(address.ir, element_type.as_pointer()), element_type)

    @property
    def address(self) -> Value:
        return Value(get_builder().ptrtoint(self.ir, I64))

    def view(self, element_type: ElementType) -> Pointer:
        return Pointer(self.ir, element_type)

    def __add__(self, offset: Operand) -> Pointer:
        return Pointer(get_builder().gep(self.ir, [as_value(offset).to(I64).ir]), self.element_type)

    def __getitem__(self, offset: Operand) -> Value:
        return self.load(offset, 1)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.store(offset, value if isinstance(value, Value) else constant(value, self.element_type))

    def load(self, offset: Operand = 0, lane_count: int = WIDTH) -> Value:
        pointer = get_builder().bitcast(
            (self + offset).ir, get_llvm_type(self.element_type, lane_count).as_pointer()
        )
        return Value(get_builder().load(pointer, align=1))

    def store(self, offset: Operand, value: Value) -> None:
        get_builder().store(
            value.ir, get_builder().bitcast((self + offset).ir, value.ir.type.as_pointer()), align=1
        )

    def store_nontemporal(self, offset: Operand, value: Value) -> None:
        """Store without caching, which avoids reading the cache line first. The address must be aligned."""
        pointer = get_builder().bitcast((self + offset).ir, value.ir.type.as_pointer())
        store = get_builder().store(value.ir, pointer, align=value.lane_count * BITS[value.element_type] // 8)
        store.set_metadata("nontemporal", get_builder().module.add_metadata([I32(1)]))

    def load_invariant(self, lane_count: int) -> Value:
        """Load memory that the kernel never writes, which lets LLVM hoist the load out of any loop."""
        loaded = self.load(0, lane_count)
        loaded.ir.set_metadata("invariant.load", get_builder().module.add_metadata([]))
        return loaded

    def prefetch(self, offset: Operand = 0, level: int = 1) -> None:
        """Prefetch a cache line into cache `level`. Any address is safe."""
        call_function(
            "llvm.prefetch.p0", ir.VoidType(), (self + offset).view(I8).ir, I32(0), I32(4 - level), I32(1)
        )

    def copy_from(self, source: Pointer, count: Operand) -> None:
        cgutils.raw_memcpy(get_builder(), self.ir, source.ir, as_value(count).ir, self.item_bytes)

    def copy_nontemporal(self, source: Pointer, count: Value, nontemporal: Value) -> None:
        """Copy `count` bytes, with non-temporal stores if requested and the target is full cache lines."""
        for is_nontemporal in if_else(nontemporal & ((self.address | count) % CACHE_LINE_BYTES).equals(0)):
            if not is_nontemporal:
                self.copy_from(source, count)
                continue
            for offset in loop(0, count, CACHE_LINE_BYTES):
                self.store_nontemporal(offset, source.load(offset, CACHE_LINE_BYTES))

    def clear(self, count: Operand) -> None:
        cgutils.memset(get_builder(), self.ir, (as_value(count) * self.item_bytes).ir, 0)

    def load_partial(self, offset: Operand, count: Value | None, lane_count: int = WIDTH) -> Value:
        """Load the first `count` lanes, or all if it is None. The remaining lanes are zero."""
        if count is None:
            return self.load(offset, lane_count)
        if target.has_avx512() or (target.has_features("avx2") and self.item_bytes >= 4):
            zeros = constant(0, self.element_type, lane_count)
            return Value(self._access_masked("load", offset, count, zeros))
        buffer = allocate_stack_array(self.element_type, lane_count)
        buffer.store(0, constant(0, self.element_type, lane_count))
        buffer.copy_from(self + offset, count)
        return buffer.load(0, lane_count)

    def store_partial(self, offset: Operand, value: Value, count: Value | None) -> None:
        """Store the first `count` lanes, or all if it is None."""
        if count is None:
            self.store(offset, value)
            return
        if target.has_avx512():  # on AMD CPUs, AVX2's masked store is slower than a copy
            self._access_masked("store", offset, count, value)
            return
        buffer = allocate_stack_array(self.element_type, value.lane_count)
        buffer.store(0, value)
        (self + offset).copy_from(buffer, count)

    def _access_masked(self, operation: str, offset: Operand, count: Value, value: Value) -> Any:
        """Emit a masked load or store. Masked lanes are not accessed, so they may lie outside the array."""
        mask = mask_first_lanes(count, value.lane_count).ir
        name = f"llvm.masked.{operation}.{get_type_suffix(value)}.p0"
        address = (self + offset).view(I8).ir
        if operation == "load":
            return call_function(name, value.ir.type, address, I32(1), mask, value.ir)
        return call_function(name, ir.VoidType(), value.ir, address, I32(1), mask)


def allocate_stack_array(element_type: ElementType, count: int) -> Pointer:
    """Allocate an uninitialized, cache-line aligned array on the stack."""
    with get_builder().goto_entry_block():
        slot = get_builder().alloca(ir.ArrayType(element_type, count))
    slot.align = CACHE_LINE_BYTES
    return Pointer(slot, element_type)
