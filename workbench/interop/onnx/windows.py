"""The sliding windows of Conv and the pooling operators."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.interop.onnx.graphs import Tensor


class SlidingWindow:
    """An operator's window attributes, resolved for one input size. `pads` lists starts, then ends."""

    def __init__(self, attributes: dict[str, Any], size: Sequence[int], kernel: Sequence[int]) -> None:
        rank, mode = len(kernel), attributes.get("auto_pad", "NOTSET")
        self.kernel = kernel
        self.strides = attributes.get("strides", [1] * rank)
        self.dilations = attributes.get("dilations", [1] * rank)
        self.pads: list[int] = attributes.get("pads", [0] * 2 * rank)
        strides, sizes = np.array(self.strides), np.array(size)
        dilated_kernel = (np.array(kernel) - 1) * self.dilations + 1
        if mode.startswith("SAME"):
            total_padding = np.maximum(0, (sizes - 1) // strides * strides + dilated_kernel - sizes)
            start_padding = (total_padding + (mode == "SAME_LOWER")) // 2
            self.pads = [*start_padding.tolist(), *(total_padding - start_padding).tolist()]
        start_padding, end_padding = np.reshape(self.pads, (2, rank))
        max_offsets = sizes + start_padding + end_padding - dilated_kernel
        step_counts = max_offsets // strides
        if attributes.get("ceil_mode"):  # the last window may exceed the input, if it starts inside it
            step_counts = np.minimum(-(-max_offsets // strides), (sizes + start_padding - 1) // strides)
        self._step_counts, self._overhang = step_counts, np.maximum(0, step_counts * strides - max_offsets)

    def reduce(self, x: Tensor, function: Callable[..., Tensor], padding: Any, overhang: Any) -> Tensor:
        """Reduce each window with the ufunc `function`, one axis at a time.

        `padding` is the fill value of `pads`, and `overhang` that of the extra elements of `ceil_mode`.
        """
        rank, leading_pads = len(self.kernel), [(0, 0), (0, 0)]
        if any(self.pads):
            x = np.pad(
                x,
                [*leading_pads, *zip(self.pads[:rank], self.pads[rank:], strict=True)],
                constant_values=padding,
            )
        if self._overhang.any():
            x = np.pad(
                x, [*leading_pads, *zip(itertools.repeat(0), self._overhang)], constant_values=overhang
            )
        for axis, (stride, dilation) in enumerate(zip(self.strides, self.dilations, strict=True)):
            length, leading_slices = self._step_counts[axis] * stride + 1, [slice(None)] * (2 + axis)
            taps = [
                x[*leading_slices, tap * dilation : tap * dilation + length : stride]
                for tap in range(self.kernel[axis])
            ]
            x = taps[0].copy()
            for tap in taps[1:]:
                function(x, tap, out=x)
        return x
