"""A read-only tensor that has a shape and a dtype, and computes its values only when they are read."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.utils._pytree import tree_any_only, tree_map_only

READ_ONLY_MESSAGE = (
    "The weight of a quantized layer and its views are read-only and cannot be changed. Write to "
    "weight.clone(), or change the original model and quantize it again."
)


class DenseView(torch.Tensor):
    """A lazy weight. Models read `layer.weight.dtype` on every call, which must not dequantize it."""

    _materialize: Callable[[], torch.Tensor]

    def __new__(
        cls,
        shape: tuple[int, ...],
        prototype: torch.Tensor,
        materialize: Callable[[], torch.Tensor],
        strides: tuple[int, ...] | None = None,
    ) -> Self:
        view: Self = cls._make_wrapper_subclass(
            cls, shape, strides, dtype=prototype.dtype, device=prototype.device
        )
        view._materialize = materialize
        return view

    def __init__(self, *_: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Intercept direct memory access.

        Defining this method also disables torch's transformer fast path, which would bypass quantized layers.
        """
        if func in _EXPOSES_MEMORY and isinstance(args[0], cls):
            raise RuntimeError(READ_ONLY_MESSAGE)
        if func in _READS_MEMORY:
            args = tree_map_only(cls, lambda view: view._materialize(), args)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.numpy, torch.Tensor.__array__):
            result.flags.writeable = False
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, parameters, base = kwargs or {}, func._schema.arguments, args[0] if args else None
        if func is torch.ops.aten.detach.default:
            return args[0]._create_view(args[0], args[0]._materialize)
        arguments = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        outputs = [arguments.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        if tree_any_only(cls, lambda _: True, outputs):
            raise RuntimeError(READ_ONLY_MESSAGE)
        args, kwargs = tree_map_only(cls, lambda view: view._materialize(), (args, kwargs))
        result = func(*args, **kwargs)
        if not (func.is_view and isinstance(base, cls)):
            return result

        def protect_view(view: torch.Tensor) -> torch.Tensor:
            is_alias = view.untyped_storage() is args[0].untyped_storage()  # `reshape` and `to` may copy
            return base._create_view(view, lambda: view) if is_alias else view

        return tree_map_only(torch.Tensor, protect_view, result)

    def dequantize(self) -> torch.Tensor:
        return self._materialize()

    def _create_view(self, prototype: torch.Tensor, materialize: Callable[[], torch.Tensor]) -> "DenseView":
        with torch.inference_mode(self.is_inference()):  # as autograd requires of a view
            return DenseView(prototype.shape, prototype, materialize, prototype.stride())


_READS_MEMORY = {
    getattr(torch.Tensor, name)
    for name in ("numpy", "tolist", "__array__", "__repr__", "__reduce_ex__", "__deepcopy__")
}
# These would give write access without an operator call.
_EXPOSES_MEMORY = {
    vars(torch._C.TensorBase)["data"].__set__,
    *(getattr(torch.Tensor, name) for name in ("__dlpack__", "apply_", "map_", "share_memory_")),
}
