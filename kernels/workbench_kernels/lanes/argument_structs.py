"""Argument structs: a kernel's run-time arguments, declared once for the host and the kernel.

An argument struct is a dataclass or named tuple with the field types below, packed by position. The host
fills one with numbers and packs it. The kernel reads it back as the same class holding traced values, so its
methods can be kernel code. The class is fixed at compile time, and the field values are not.
"""

import struct
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import F32, I32, I64, Value, constant

Int64 = Annotated[Any, "q"]
Int32 = Annotated[Any, "i"]
Float32 = Annotated[Any, "f"]
Address = Annotated[Any, "Q"]  # read as a pointer to bytes
SmallTable = Annotated[Any, "64s"]  # 16 float32 values inline, read as a pointer to them
LargeTable = Annotated[Any, "1024s"]  # 256 float32 values inline

_ELEMENT_TYPES = {"q": I64, "Q": I64, "i": I32, "f": F32}

StructT = TypeVar("StructT")


@cache
def _get_field_formats(struct_type: Any) -> dict[str, str]:
    hints = get_type_hints(struct_type, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if get_origin(hint) is Annotated}


def _build_layout(struct_type: type) -> struct.Struct:
    untyped: Any = struct_type
    return struct.Struct("=" + "".join(_get_field_formats(untyped).values()))


get_layout: Callable[[type], struct.Struct] = cache(_build_layout)


def pack_structs(*structs: Any) -> bytes:
    return b"".join(
        [
            get_layout(type(item)).pack(*(item if isinstance(item, tuple) else vars(item).values()))
            for item in structs
        ]
    )


def as_constants(instance: StructT) -> StructT:
    """Convert the fields of a dataclass struct to compile-time constants."""
    struct_type: Any = type(instance)
    element_types = {
        name: _ELEMENT_TYPES[format_code] for name, format_code in _get_field_formats(struct_type).items()
    }
    return type(instance)(
        **{
            name: constant(getattr(instance, name), element_type)
            for name, element_type in element_types.items()
        }
    )


class ArgumentReader:
    """Reads packed argument structs in order, inside a kernel."""

    def __init__(self, start: Pointer) -> None:
        self._start, self._offset = start, 0

    def read(self, struct_type: type[StructT]) -> StructT:
        untyped: Any = struct_type
        return struct_type(
            **{
                name: self._read_field(format_code)
                for name, format_code in _get_field_formats(untyped).items()
            }
        )

    def get_cursor(self) -> Pointer:
        return self._start + self._offset

    def _read_field(self, format_code: str) -> Value | Pointer:
        field = self.get_cursor()
        self._offset += struct.calcsize(format_code)
        if format_code.endswith("s"):
            return field.view(F32)
        value = field.view(_ELEMENT_TYPES[format_code])[0]
        return Pointer.from_address(value) if format_code == "Q" else value
