"""The qparams of a quantized matrix, which stay fixed while a method selects new codes."""

from dataclasses import replace

import torch
from torch.nn import functional

from workbench.ops.arrays import make_contiguous
from workbench.ops.blocks import Cast, Matrix
from workbench.ops.codecs import SCALE_FORMATS, Codec, rules
from workbench.ops.cpu.calibration import WIDTH, TransposedWeights
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import scheme

_EXTERNAL_SCALE_RULES = {
    None: rules.ExternalScale(),
    "offset": rules.ExternalScaleAndOffset(),
    "zero_point": rules.OnnxAffine(),
}


class BlockQParams:
    """One float32 scale and shift per block, independent of how the scheme stores them."""

    def __init__(self, quantized: QuantizedTensor) -> None:
        self._quantized, self.blocks, self.codec = (
            quantized,
            quantized.blocks,
            _use_external_scales(quantized.codec),
        )
        _, scales, shifts = quantized.get_encoded_arrays()
        self.scales = scales.float() * quantized.tensor_scale
        self.shifts = torch.zeros_like(self.scales) if shifts is None else shifts.float()

    def build_kernel_arguments(self, transposed: torch.Tensor) -> TransposedWeights:
        """Describe a `transpose_padded` weight to the kernels. The addresses expire on the next call."""
        (row_count, column_count), (height, width) = self.blocks.shape, self.blocks.block_shape
        self._transposed_qparams = [
            transpose_padded(array if height == 1 else array.repeat_interleave(height, 0)[:row_count])
            for array in (self.scales, self.shifts)
        ]
        scales, shifts = (array.data_ptr() for array in self._transposed_qparams)
        return TransposedWeights(
            transposed.data_ptr(), scales, shifts, transposed.shape[1], column_count, width
        )

    def round_to_storage(self, values: torch.Tensor, are_scales: bool) -> torch.Tensor:
        """Round scales or offsets to storable values. Only `requantize_scales` rounds nested scales."""
        tensor_scale = self._quantized.tensor_scale if are_scales else 1.0
        return self._quantized.format_family.round_qparams(values, tensor_scale)

    def requantize_scales(self, weight: torch.Tensor) -> "BlockQParams":
        """Return the qparams that result from storing the modified `scales` and `shifts`."""
        quantized, qparams = self._quantized, (self.scales, self.shifts)
        cast = Cast(Matrix(weight), self.codec, self.blocks.block_shape, given_qparams=qparams)
        parts = quantized.format_family.pack_qparams(cast, *qparams, quantized.tensor_scale)
        return BlockQParams(replace(quantized, parts={**quantized.parts, **parts}))

    def encode(self, values: torch.Tensor, on_grid: bool = False) -> QuantizedTensor:
        """Encode `values` with these qparams. If they are already `on_grid`, round to nearest."""
        codec = self.codec
        if on_grid:
            nearest_scheme = scheme(self._quantized.scheme, rounding="nearest")
            codec = _use_external_scales(replace(self._quantized, scheme=nearest_scheme).codec)
        # Avoid a division by zero. A block with a zero scale dequantizes identically for any codes.
        qparams = self.scales.masked_fill(self.scales == 0, 1), self.shifts
        codes = Cast(Matrix(values), codec, self.blocks.block_shape, given_qparams=qparams).encode().codes
        return replace(self._quantized, parts={**self._quantized.parts, "codes": codes})


def _use_external_scales(codec: Codec) -> Codec:
    return replace(codec, rule=_EXTERNAL_SCALE_RULES[codec.rule.shift], scale_format=SCALE_FORMATS["f32"])


def transpose_padded(matrix: torch.Tensor) -> torch.Tensor:
    """Pad the row count to a multiple of the SIMD width, and transpose."""
    padding = -len(matrix) % WIDTH
    return make_contiguous((functional.pad(matrix, (0, 0, 0, padding)) if padding else matrix).T)
