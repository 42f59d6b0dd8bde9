"""Families that store one scale per block directly: plain blocks, fitted code books and NVFP4."""

import math
from collections.abc import Mapping

import torch

from workbench.ops.bitstream import pack_bits, unpack_bits
from workbench.ops.blocks import SCALE_DTYPES, BlockLayout, Cast, Encoded, Matrix
from workbench.ops.codecs import get_codec
from workbench.ops.families.base import FormatFamily, PartLayout, Parts, PreparedCast
from workbench.ops.lloyd import fit_code_book

_NVFP4_RANGE = 6 * 448  # the maximum element times the maximum block scale
_MIN_TENSOR_SCALE = 2.0**-120  # prevents overflow in the reciprocal of a block's scale


class BlockScaledFamily(FormatFamily):
    """One scale per block, and a zero point or an offset if the scheme is asymmetric."""

    rounds_elementwise = True

    @property
    def unpacked_scale_dtype(self) -> torch.dtype:
        return SCALE_DTYPES[self.scheme.scale]

    @property
    def _shift_type(self) -> str | None:
        """The additive qparam: "zero_point", "offset" or None."""
        return None if self.scheme.symmetric else get_codec(self.scheme).rule.shift

    def get_part_layout(self, blocks: BlockLayout) -> PartLayout:
        bits = self.scheme.bits
        layout: PartLayout = {
            "codes": (blocks.get_code_shape(bits), torch.uint8),
            "scales": (blocks.counts, self.unpacked_scale_dtype),
        }
        if self._shift_type == "zero_point":
            layout["zero_points"] = (-(-math.prod(blocks.counts) * bits // 8),), torch.uint8
        elif self._shift_type == "offset":
            layout["offsets"] = layout["scales"]
        return layout

    def prepare_cast(
        self, matrix: Matrix, importance: torch.Tensor | None, shared_amax: float
    ) -> PreparedCast:
        return PreparedCast(self._build_cast(matrix, importance, self.implied_tensor_scale), {})

    def pack_parts(self, encoded: Encoded) -> Parts:
        codes, scales, shifts = encoded
        parts = {"codes": codes, "scales": scales}
        if shifts is not None and self._shift_type == "zero_point":
            parts["zero_points"] = pack_bits(shifts, self.scheme.bits)
        elif shifts is not None:
            parts["offsets"] = shifts
        return parts

    def unpack_parts(self, parts: Mapping[str, torch.Tensor], blocks: BlockLayout) -> Encoded:
        if "zero_points" in parts:
            zero_points = unpack_bits(parts["zero_points"], self.scheme.bits, blocks.counts)
            return Encoded(parts["codes"], parts["scales"], zero_points)
        return Encoded(parts["codes"], parts["scales"], parts.get("offsets"))

    def round_qparams(self, values: torch.Tensor, tensor_scale: float) -> torch.Tensor:
        return (values / tensor_scale).to(self.unpacked_scale_dtype).float() * tensor_scale

    def pack_qparams(
        self, cast: Cast, scales: torch.Tensor, shifts: torch.Tensor, tensor_scale: float
    ) -> Parts:
        parts = {"scales": (scales / tensor_scale).to(self.unpacked_scale_dtype)}
        if self._shift_type == "offset":
            parts["offsets"] = shifts.to(self.unpacked_scale_dtype)
        return parts


class FittedCodeBookFamily(BlockScaledFamily):
    """Block scales, with a code book that is fitted to the tensor and stored with it."""

    has_static_levels = False

    def get_part_layout(self, blocks: BlockLayout) -> PartLayout:
        return super().get_part_layout(blocks) | {"levels": ((1 << self.scheme.bits,), torch.float32)}

    def prepare_cast(
        self, matrix: Matrix, importance: torch.Tensor | None, shared_amax: float
    ) -> PreparedCast:
        code_book = fit_code_book(matrix, self.scheme)
        parts = {"levels": torch.from_numpy(code_book.levels()).to(matrix.values.device)}
        return PreparedCast(self._build_cast(matrix, importance, self.implied_tensor_scale, code_book), parts)


class TensorScaledFamily(BlockScaledFamily):
    """NVFP4's two-level scales: one scale per block, times one float32 scale per tensor."""

    has_tensor_scale = True

    def get_part_layout(self, blocks: BlockLayout) -> PartLayout:
        return super().get_part_layout(blocks) | {"tensor_scale": ((), torch.float32)}

    def prepare_cast(
        self, matrix: Matrix, importance: torch.Tensor | None, shared_amax: float
    ) -> PreparedCast:
        scale = matrix.backend.compute_tensor_scale(matrix, shared_amax, _NVFP4_RANGE, _MIN_TENSOR_SCALE)
        parts = {"tensor_scale": torch.as_tensor(scale, dtype=torch.float32, device=matrix.values.device)}
        return PreparedCast(self._build_cast(matrix, importance, scale), parts)
