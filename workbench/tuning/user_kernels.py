"""The registry of users' kernels, which `tune` verifies and times with its own candidates."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from workbench.tuning.workloads import check_operation

Kernel = TypeVar("Kernel", bound=Callable[..., object])


class UserKernel(NamedTuple):
    operation: str
    run: Callable[..., object]
    prepare: Callable[[Any], Any] | None


_registered_kernels: dict[str, UserKernel] = {}


def register_kernel(
    operation: str, *, name: str | None = None, prepare: Callable[[Any], Any] | None = None
) -> Callable[[Kernel], Kernel]:
    """Return a decorator that registers `kernel(x, weights, out)`. docs/tuning.md specifies the arrays.

    `prepare` runs once, untimed, and converts the weights to the array or tuple of arrays that the kernel
    takes instead. Registering a name again replaces its kernel.
    """
    check_operation(operation)

    def register(kernel: Kernel) -> Kernel:
        _registered_kernels[name or kernel.__name__] = UserKernel(operation, kernel, prepare)
        return kernel

    return register


def unregister_kernel(name: str) -> None:
    if _registered_kernels.pop(name, None) is None:
        raise ValueError(
            f"name must be one of the registered kernels {sorted(_registered_kernels)}, got {name!r}."
        )


def get_registered_kernels(operation: str) -> dict[str, UserKernel]:
    return {name: kernel for name, kernel in _registered_kernels.items() if kernel.operation == operation}
