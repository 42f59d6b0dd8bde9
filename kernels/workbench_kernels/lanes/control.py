"""Run-time loops, branches and variables."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.lanes.values import BOOL, Operand, Value, as_value, broadcast_operands, get_builder


class Variable:
    """A mutable value for use across loops and branches. LLVM promotes it to registers."""

    def __init__(self, initial: Operand) -> None:
        initial = as_value(initial)
        self._slot = cgutils.alloca_once(get_builder(), initial.ir.type)
        get_builder().store(initial.ir, self._slot)

    @property
    def value(self) -> Value:
        return Value(get_builder().load(self._slot))

    @value.setter
    def value(self, new_value: Operand) -> None:
        get_builder().store(broadcast_operands(self.value, new_value)[1].ir, self._slot)


def loop(
    start: Operand, stop: Operand, step: Operand = 1, next_index: Callable[[], Value] | None = None
) -> Iterator[Value]:
    """Emit a run-time loop, whose Python `for` body is traced once. `next_index` replaces `step`."""
    builder, index = get_builder(), Variable(start)
    test, body, exit_block = (builder.append_basic_block(name) for name in ("test", "body", "done"))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch((index.value < stop).ir, body, exit_block)
    builder.position_at_end(body)
    yield index.value
    index.value = next_index() if next_index else index.value + step
    builder.branch(test).set_metadata("llvm.loop", _build_loop_metadata(builder.module))
    builder.position_at_end(exit_block)


def _build_loop_metadata(module: Any) -> Any:
    """Return metadata that disables unrolling and auto-vectorization, which only add compile time."""
    hints = [["llvm.loop.unroll.disable"], ["llvm.loop.vectorize.enable", BOOL(0)]]
    nodes = [module.add_metadata(hint) for hint in hints]
    identity = ir.values.MDValue(module, nodes, name=str(len(module.metadata)))
    identity.operands = (identity, *nodes)
    return identity


@contextmanager
def if_then(condition: Value) -> Iterator[None]:
    with get_builder().if_then(condition.ir):
        yield


def if_else(condition: Value) -> Iterator[bool]:
    """Emit a run-time branch. Yields True to trace the then branch, and then False for the else branch."""
    branches: tuple[AbstractContextManager[None], ...]
    with get_builder().if_else(condition.ir) as branches:
        for is_true_branch, branch in zip((True, False), branches, strict=True):
            with branch:
                yield is_true_branch


def select_lazily(condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    """Select on a scalar condition with a branch, so that only the selected side is evaluated."""
    results = [
        ((if_true if is_true_branch else if_false)(), get_builder().block)
        for is_true_branch in if_else(condition)
    ]
    merged = get_builder().phi(results[0][0].ir.type)
    for value, block in results:
        merged.add_incoming(value.ir, block)
    return Value(merged)


def prevent_if_conversion(value: Value) -> Value:
    """Prevent LLVM from converting the branch that computes `value` into a `select`."""
    get_builder().asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
    return value
