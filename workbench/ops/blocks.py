"""Blockwise quantization of one tensor with a codec, for schemes and for library adapters."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.exceptions import NonFiniteError, ScaleOverflowError, ScaleUnderflowWarning
from workbench.ops.arrays import KERNEL_DTYPES, Array, as_floats, get_matrix_shape
from workbench.ops.backend import Scale, get_backend
from workbench.ops.memory import empty
from workbench_kernels.codecs.clipping_candidates import build_clipping_candidates
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.kernel_results import Status, TensorStatistics
from workbench_kernels.codecs.scales import SCALE_FORMATS
from workbench_kernels.cpu.tiling import VALUES_PER_TILE

SCALE_DTYPES = {
    "f32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e8m0": torch.float8_e8m0fnu,
}
_SCALE_NAMES = {scale_format.max_value: name for name, scale_format in SCALE_FORMATS.items()}
_warns_on_underflow = ContextVar("warns_on_underflow", default=True)


class Matrix:
    """A validated, contiguous tensor, viewed as rows along its last axis."""

    def __init__(self, x: Array) -> None:
        self.values = values = as_floats(x)
        self.shape = shape = get_matrix_shape(values.shape)
        self.kernel_dtype = KERNEL_DTYPES[values.dtype]
        self.element_count = shape[0] * shape[1]
        self.backend = get_backend(values)

    @cached_property
    def statistics(self) -> TensorStatistics:
        return self.backend.compute_statistics(self)

    @cached_property
    def extrema(self) -> TensorStatistics:
        """Statistics of which only `low` and `high` are valid, and which can be faster to compute."""
        return self.statistics if "statistics" in vars(self) else self.backend.compute_extrema(self)


class BlockLayout(NamedTuple):
    shape: tuple[int, int]  # of the matrix
    block_shape: tuple[int, int]  # clamped to the matrix
    counts: tuple[int, int]  # of blocks along each axis

    def get_code_shape(self, bits: int) -> tuple[int, int]:
        return self.shape[0], -(-self.shape[1] * bits // 8)


@lru_cache(maxsize=4096)
def get_block_layout(shape: tuple[int, int], block_shape: tuple[int, int]) -> BlockLayout:
    """Divide a matrix into scale blocks. A negative block dimension spans its axis."""
    height, width = (
        max(1, size if requested < 0 else min(requested, size))
        for requested, size in zip(block_shape, shape, strict=True)
    )
    return BlockLayout(shape, (height, width), (-(-shape[0] // height), -(-shape[1] // width)))


class Encoded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    shifts: torch.Tensor | None  # offsets in the scales' dtype, or one-byte zero points


class Cast:
    """The quantization of one matrix with a codec and a block shape."""

    def __init__(
        self,
        matrix: Matrix,
        codec: Codec,
        block_shape: tuple[int, int],
        *,
        tensor_scale: Scale = 1.0,
        given_qparams: Sequence[torch.Tensor] = (),
        search: bool = False,
        importance: torch.Tensor | None = None,
    ) -> None:
        """`given_qparams` are the contiguous float32 scales and shifts of a rule with external scales."""
        self.matrix, self.codec, self.blocks = matrix, codec, get_block_layout(matrix.shape, block_shape)
        self.tensor_scale, self.given_qparams, self.importance = tensor_scale, given_qparams, importance
        self.clipping_candidates = (
            build_clipping_candidates(type(codec.rule), importance is not None) if search else None
        )
        # A single large block would run on one thread, so its range comes from the tensor's statistics.
        # Their mean is summed in float64, so every backend applies this condition to get the same scale.
        self.uses_tensor_statistics = (
            matrix.element_count > VALUES_PER_TILE
            and self.blocks.counts == (1, 1)
            and not (search or given_qparams or codec.rule.statistic == "signed_peak")
        )
        self.launcher = matrix.backend.build_cast_launcher(self)

    def encode(self, with_codes: bool = True) -> Encoded:
        """Quantize into new arrays. Without `with_codes`, compute only the scales and shifts."""
        codec, counts, values = self.codec, self.blocks.counts, self.matrix.values
        scale_dtype = SCALE_DTYPES[_SCALE_NAMES[codec.scale_format.max_value]]
        shift_dtype = scale_dtype if codec.rule.shift == "offset" else torch.uint8
        code_shape = self.blocks.get_code_shape(codec.grid.bits) if with_codes else (0,)
        codes, scales = empty(code_shape, torch.uint8, values), empty(counts, scale_dtype, values)
        shifts = empty(counts, shift_dtype, values) if codec.rule.shift else None
        if self.matrix.element_count:
            check_status(self.launcher.encode(codes if with_codes else None, scales, shifts), codec)
        return Encoded(codes, scales, shifts)

    def fake_quantize(self, in_place: bool = False) -> torch.Tensor:
        """Quantize and dequantize in one pass."""
        values = self.matrix.values
        result = values if in_place else empty(values.shape, values.dtype, values)
        if self.matrix.element_count:
            check_status(self.launcher.fake_quantize(result), self.codec)
        return result

    def compute_code_weights(self) -> NDArray[np.float64]:
        """Sum, for each code of a 12-bit codec, the squared scales of the values that round to it."""
        return self.matrix.backend.compute_code_weights(self)


def decode(
    encoded: Encoded,
    codec: Codec,
    shape: Sequence[int],
    block_shape: tuple[int, int],
    dtype: torch.dtype = torch.float32,
    tensor_scale: Scale = 1.0,
) -> torch.Tensor:
    """Dequantize contiguous arrays, which must have the sizes that `Cast.encode` gives them."""
    result = empty(shape, dtype, encoded.codes)
    blocks = get_block_layout(get_matrix_shape(shape), block_shape)
    if 0 not in blocks.shape and get_backend(result).decode(encoded, codec, blocks, tensor_scale, result):
        raise NonFiniteError("The quantized tensor holds a code or scale that is not a finite number.")
    return result


@contextmanager
def suppress_underflow_warnings() -> Iterator[None]:
    """Suppress `ScaleUnderflowWarning` on this thread only, which a warnings filter cannot do."""
    token = _warns_on_underflow.set(False)
    try:
        yield
    finally:
        _warns_on_underflow.reset(token)


def check_status(status: int, codec: Codec) -> None:
    """Raise or warn for the `Status` flags that a quantizing kernel returned."""
    if not status:
        return
    if status & Status.NON_FINITE:
        raise NonFiniteError("The input holds a NaN, an infinity or a value beyond the range of float32.")
    max_scale = codec.scale_format.max_value
    scale_name = _SCALE_NAMES[max_scale]
    if status & Status.SCALE_OVERFLOW:
        raise ScaleOverflowError(
            f"The input is too large for {scale_name} scales, whose maximum is {max_scale:g}: "
            "use a scheme with wider scales, or scale the tensor down."
        )
    if _warns_on_underflow.get():
        qualifier = "their" if codec.rule.uses_external_scales else scale_name
        message = f"Some blocks are too small for {qualifier} scales and become zeros."
        warnings.warn(message, ScaleUnderflowWarning, stacklevel=4)
