"""The interfaces of prepacked right operands. Each backend implements them in its own memory layout."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch

from workbench.ops.arrays import make_contiguous
from workbench.ops.memory import empty
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import Scheme


class WeightOperand(ABC):
    """The weights of `linear`. Methods receive `q`, because a cached operand must not keep its parts alive.

    `values` is contiguous and non-empty, `bias` is contiguous float32, and results have `values.dtype`.
    """

    supports_direct_calls = False  # whether `try_multiply` can succeed
    fuses_int8_quantization = False  # whether the kernel itself can quantize each input row to int8

    def try_multiply(self, x: Any, bias: Any, quantize_inputs: bool, rotation: int) -> torch.Tensor | None:
        """Rotate and multiply unvalidated arguments, or return None if they need any conversion."""
        return None

    @abstractmethod
    def multiply(self, q: QuantizedTensor, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Multiply floating-point inputs by the weights."""

    @abstractmethod
    def multiply_quantized(
        self, q: QuantizedTensor, values: torch.Tensor, bias: torch.Tensor | None, activations: Scheme
    ) -> torch.Tensor | None:
        """Quantize `values` and multiply with 8-bit instructions, or return None if no kernel can."""


class PackedEpilogue(NamedTuple):
    """The validated zero points, bias and output conversion of an integer matmul."""

    arguments: bytes  # a packed `IntegerTerms`
    conversion: str = "int32"
    dtype: torch.dtype = torch.int32
    has_row_terms: bool = False
    has_weight_zero_point: bool = False
    arrays: tuple[torch.Tensor, ...] = ()  # keeps the addresses in `arguments` valid


class IntegerOperand(ABC):
    """The (k, n) operand of `int_matmul`."""

    weight_offset = 0  # packing adds this to each weight
    uint8_input_offset = 0  # the kernel adds this to each uint8 input

    @abstractmethod
    def get_column_sums(self) -> torch.Tensor:
        """Return the int32 sum of each column's packed codes, modulo 2^32."""

    @abstractmethod
    def unpack(self) -> torch.Tensor:
        """Reconstruct the matrix that was packed."""

    @abstractmethod
    def multiply(self, inputs: torch.Tensor, result: torch.Tensor, epilogue: PackedEpilogue) -> None:
        """Multiply a non-empty (m, k) matrix with any strides into the non-empty `result`."""


class PlaneOperand(ABC):
    """The right operand of `bit_matmul`."""

    needs_input_sums = False  # whether bipolar modes take the inputs' row sums from the caller

    @abstractmethod
    def multiply(
        self,
        inputs: torch.Tensor,
        result: torch.Tensor,
        terms: bytes,
        bipolar_count: int,
        input_sums: torch.Tensor | None,
    ) -> None:
        """Multiply [row][plane][byte] inputs into `result`.

        `terms` is a packed `IntegerTerms`, and `bipolar_count` counts the operands whose bits mean -1 and +1.
        """


class Convolution(NamedTuple):
    """The validated arguments of one `int_conv2d` call. Sizes are (height, width)."""

    channels_last: bool
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[int, ...]  # top, left, bottom, right
    group_count: int
    dilated_kernel_size: tuple[int, ...]
    padded_size: tuple[int, int]
    output_size: tuple[int, int]
    terms: dict[str, Any]  # fields of `IntegerTerms`
    weight_zero_point: Any  # as the caller passed it
    conversion: str
    output_dtype: torch.dtype


class FilterOperand(ABC):
    """The filters of `int_conv2d`."""

    @abstractmethod
    def convolve(self, images: torch.Tensor, call: Convolution) -> torch.Tensor:
        """Convolve images with any strides, and return a contiguous result in their layout."""


def pad_images(
    images: torch.Tensor, channels_last: bool, padding: tuple[int, ...], fill: int
) -> torch.Tensor:
    """Return contiguous images with (top, left, bottom, right) pixels of `fill` around them."""
    if not any(padding):
        return make_contiguous(images)
    (top, left, bottom, right), axis, shape = padding, 1 if channels_last else 2, list(images.shape)
    height, width = shape[axis : axis + 2]
    shape[axis : axis + 2] = top + height + bottom, left + width + right
    padded = empty(shape, images.dtype, images).fill_(fill)
    padded.narrow(axis, top, height).narrow(axis + 1, left, width).copy_(images)
    return padded
