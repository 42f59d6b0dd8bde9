"""NumPy implementations of the operators that may occur between integer layers.

Each takes its attributes and then its inputs, with None for an absent input.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workbench.interop.onnx.graphs import Tensor
from workbench.interop.onnx.windows import SlidingWindow

Attributes = dict[str, Any]


def _max_pool(attributes: Attributes, x: Tensor) -> Tensor:
    min_value = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    window = SlidingWindow(attributes, x.shape[2:], attributes["kernel_shape"])
    return window.reduce(x, np.maximum, min_value, min_value)


def _average_pool(attributes: Attributes, x: Tensor) -> Tensor:
    window = SlidingWindow(attributes, x.shape[2:], attributes["kernel_shape"])
    ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
    counts = window.reduce(ones, np.add, attributes.get("count_include_pad", 0), 0)
    return window.reduce(x, np.add, 0, 0) / counts


def _reshape(attributes: Attributes, x: Tensor, shape: Tensor) -> Tensor:
    zero_copies_size = not attributes.get("allowzero")
    return x.reshape(
        [x.shape[axis] if zero_copies_size and size == 0 else size for axis, size in enumerate(shape)]
    )


def _flatten(attributes: Attributes, x: Tensor) -> Tensor:
    axis = attributes.get("axis", 1)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _reduce_mean(attributes: Attributes, x: Tensor, axes: Tensor | None = None) -> Any:
    reduced_axes = tuple(attributes.get("axes", ()) if axes is None else axes)
    if not (reduced_axes or attributes.get("noop_with_empty_axes")):
        reduced_axes = tuple(range(x.ndim))
    return x.mean(reduced_axes, x.dtype, keepdims=bool(attributes.get("keepdims", 1)))


def _gemm(attributes: Attributes, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    product = (a.T if attributes.get("transA") else a) @ (b.T if attributes.get("transB") else b)
    return attributes.get("alpha", 1) * product + attributes.get("beta", 1) * (0 if c is None else c)


def _conv(attributes: Attributes, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    window, rank = SlidingWindow(attributes, x.shape[2:], weight.shape[2:]), x.ndim - 2
    padded = np.pad(x, [(0, 0), (0, 0), *zip(window.pads[:rank], window.pads[rank:], strict=True)])
    operands = (None if array is None else torch.tensor(array) for array in (padded, weight, bias))
    convolve = getattr(torch.nn.functional, f"conv{rank}d")
    return convolve(*operands, window.strides, 0, window.dilations, attributes.get("group", 1)).numpy()


# These only move or select values, so they apply to codes as well as floats.
DATA_MOVEMENT_OPERATORS: dict[str, Callable[..., Any]] = {
    "Flatten": _flatten,
    "GlobalMaxPool": lambda _, x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "Identity": lambda _, x: x,
    "MaxPool": _max_pool,
    "Reshape": _reshape,
    "Squeeze": lambda _, x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Transpose": lambda attributes, x: x.transpose(attributes.get("perm")),
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, tuple(axes.flat)),
}
OPERATORS: dict[str, Callable[..., Any]] = DATA_MOVEMENT_OPERATORS | {
    "Add": lambda _, a, b: a + b,
    "AveragePool": _average_pool,
    "Clip": lambda _, x, low=None, high=None: np.clip(x, low, high),
    "Concat": lambda attributes, *parts: np.concatenate(parts, attributes["axis"]),
    "Gather": lambda attributes, x, indices: np.take(x, indices, attributes.get("axis", 0)),
    "GlobalAveragePool": lambda _, x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    "Mul": lambda _, a, b: a * b,
    "ReduceMean": _reduce_mean,
    "Relu": lambda _, x: np.maximum(x, 0),
    "Shape": lambda attributes, x: np.array(
        x.shape[attributes.get("start") : attributes.get("end")], np.int64
    ),
    "Softmax": lambda attributes, x: torch.tensor(x).softmax(attributes.get("axis", -1)).numpy(),
}
FLOAT_LAYERS: dict[str, Callable[..., Any]] = {"Conv": _conv, "Gemm": _gemm, "MatMul": lambda _, a, b: a @ b}
