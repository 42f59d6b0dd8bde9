"""Disassembly of the kernels that a call runs."""

from collections.abc import Callable

from workbench.ops.runtime import disassemble_kernels


class AssemblyListing(str):
    """A string whose repr is unquoted, so that a notebook displays it line by line."""

    def __repr__(self) -> str:
        return str(self)


def assembly(call: Callable[[], object]) -> AssemblyListing:
    """Run `call`, and return the assembly (on a GPU, the PTX) of each kernel that it ran, in order."""
    if not callable(call):
        raise TypeError(f"call must be callable, like `lambda: wb.linear(x, q)`, got {type(call).__name__}.")
    if not (listings := disassemble_kernels(call)):
        raise ValueError("call ran none of the workbench's kernels.")
    return AssemblyListing("\n\n".join(listings))
