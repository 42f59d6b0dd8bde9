"""Families whose block scales are themselves quantized: Q4_K super-blocks and NF4 double quantization."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from workbench.ops.blocks import BlockLayout, Cast, Encoded, Matrix, decode, get_block_layout
from workbench.ops.codecs import make_codec
from workbench.ops.families.base import FormatFamily, PartLayout, Parts, PreparedCast
from workbench.schemes.elements import CodeBookFormat, IntegerFormat
from workbench_kernels.codecs import rules
from workbench_kernels.codecs.codec import Codec
from workbench_kernels.codecs.scales import SCALE_FORMATS

DOUBLE_QUANTIZATION_BLOCK = (1, 256)  # in block scales
_SUPER_BLOCK = (1, 8)  # in sub-blocks
_SUB_BLOCK_SCALE_CODEC = make_codec(IntegerFormat.unsigned(6), rules.AbsMax(63), SCALE_FORMATS["f16"])


class NestedScaleFamily(FormatFamily):
    """Quantizes in two passes: first the block qparams, then the elements with the dequantized qparams."""

    rounds_elementwise = True
    has_nested_scales = True

    @property
    def unpacked_scale_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def _is_stochastic(self) -> bool:
        return self.scheme.rounding == "stochastic"

    @property
    def _scale_rounding(self) -> str:
        """Stochastic rounding is unbiased only if no element saturates, so its scales are rounded up."""
        return "up" if self._is_stochastic else "nearest"

    @abstractmethod
    def _quantize_qparams(self, first_pass: Cast) -> PreparedCast:
        """Quantize the qparams that `first_pass` computes, and return the cast that applies them."""

    def prepare_cast(
        self, matrix: Matrix, importance: torch.Tensor | None, shared_amax: float
    ) -> PreparedCast:
        return self._quantize_qparams(self._build_cast(matrix, importance, self.implied_tensor_scale))

    def pack_parts(self, encoded: Encoded) -> Parts:
        return {"codes": encoded.codes}

    def round_qparams(self, values: torch.Tensor, tensor_scale: float) -> torch.Tensor:
        return values

    def pack_qparams(
        self, cast: Cast, scales: torch.Tensor, shifts: torch.Tensor, tensor_scale: float
    ) -> Parts:
        return self._quantize_qparams(cast).parts

    def _build_second_pass(
        self, first_pass: Cast, rule: rules.ScaleRule, qparams: tuple[torch.Tensor, torch.Tensor]
    ) -> Cast:
        codec = replace(first_pass.codec, rule=rule)
        return Cast(first_pass.matrix, codec, self.scheme.block, given_qparams=qparams)


class SuperBlockFamily(NestedScaleFamily):
    """GGUF's Q4_K: a 6-bit scale and minimum per sub-block, and a float16 scale of each per super-block."""

    def get_part_layout(self, blocks: BlockLayout) -> PartLayout:
        super_blocks = get_block_layout(blocks.counts, _SUPER_BLOCK)
        layout: PartLayout = {"codes": (blocks.get_code_shape(self.scheme.bits), torch.uint8)}
        for name in ("scales", "minimums"):
            layout[f"{name}.codes"] = super_blocks.get_code_shape(6), torch.uint8
            layout[f"{name}.scales"] = super_blocks.counts, torch.float16
        return layout

    def unpack_parts(self, parts: Mapping[str, torch.Tensor], blocks: BlockLayout) -> Encoded:
        return Encoded(parts["codes"], *_dequantize_sub_block_qparams(parts, blocks.counts))

    def _quantize_qparams(self, first_pass: Cast) -> PreparedCast:
        _, scales, offsets = first_pass.encode(with_codes=False)
        assert offsets is not None
        codec = replace(_SUB_BLOCK_SCALE_CODEC, rounding=self._scale_rounding)
        minimums = Cast(Matrix(offsets.neg_()), codec, _SUPER_BLOCK)
        if self._is_stochastic:  # widen the range by the amount that rounding lowers the offset
            scales += (minimums.fake_quantize() - offsets) / torch.full_like(scales, 2**self.scheme.bits - 1)
        parts = _to_named_parts("scales", Cast(Matrix(scales), codec, _SUPER_BLOCK).encode())
        parts |= _to_named_parts("minimums", minimums.encode())
        qparams = _dequantize_sub_block_qparams(parts, first_pass.blocks.counts)
        cast = self._build_second_pass(first_pass, rules.ExternalScaleAndOffset(), qparams)
        return PreparedCast(cast, parts)


class DoubleQuantizedFamily(NestedScaleFamily):
    """bitsandbytes' double quantization: the block scales, minus their mean, are quantized to 8 bits."""

    def get_part_layout(self, blocks: BlockLayout) -> PartLayout:
        scale_blocks = get_block_layout((1, blocks.counts[0] * blocks.counts[1]), DOUBLE_QUANTIZATION_BLOCK)
        return {
            "codes": (blocks.get_code_shape(self.scheme.bits), torch.uint8),
            "scales.codes": (scale_blocks.shape, torch.uint8),
            "scales.scales": (scale_blocks.counts, torch.float32),
            "scales.offset": ((), torch.float32),
        }

    def unpack_parts(self, parts: Mapping[str, torch.Tensor], blocks: BlockLayout) -> Encoded:
        return Encoded(parts["codes"], double_dequantize(parts, blocks.counts), None)

    def _quantize_qparams(self, first_pass: Cast) -> PreparedCast:
        scales = first_pass.encode(with_codes=False).scales
        parts = double_quantize(scales, self._scale_rounding)
        stored_scales = double_dequantize(parts, first_pass.blocks.counts)
        encoding_amax = stored_scales if self._is_stochastic else scales  # the divisor that selects the codes
        cast = self._build_second_pass(first_pass, rules.DoubleQuantized(), (stored_scales, encoding_amax))
        return PreparedCast(cast, parts)


def double_quantize(scales: torch.Tensor, rounding: str = "nearest") -> Parts:
    """Quantize float32 block scales as bitsandbytes does."""
    mean = scales.mean(dtype=torch.float64).float().nan_to_num()
    codec = replace(_get_dynamic_codec(), rounding=rounding)
    encoded = Cast(Matrix((scales - mean).view(1, -1)), codec, DOUBLE_QUANTIZATION_BLOCK).encode()
    return _to_named_parts("scales", encoded) | {"scales.offset": mean}


def double_dequantize(parts: Mapping[str, torch.Tensor], block_counts: tuple[int, int]) -> torch.Tensor:
    """Return the float32 block scales that `double_quantize` stored in `parts`."""
    shape = (block_counts[0] * block_counts[1],)
    encoded = _from_named_parts("scales", parts)
    centered = decode(encoded, _get_dynamic_codec(), shape, DOUBLE_QUANTIZATION_BLOCK)
    return centered.add_(parts["scales.offset"]).view(block_counts)


def _dequantize_sub_block_qparams(
    parts: Mapping[str, torch.Tensor], block_counts: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the float32 scale and offset of each sub-block. The stored minimum is the negated offset."""
    arguments = _SUB_BLOCK_SCALE_CODEC, block_counts, _SUPER_BLOCK
    scales = decode(_from_named_parts("scales", parts), *arguments)
    return scales, decode(_from_named_parts("minimums", parts), *arguments, tensor_scale=-1.0)


def _to_named_parts(prefix: str, encoded: Encoded) -> Parts:
    return {f"{prefix}.codes": encoded.codes, f"{prefix}.scales": encoded.scales}


def _from_named_parts(prefix: str, parts: Mapping[str, torch.Tensor]) -> Encoded:
    return Encoded(parts[f"{prefix}.codes"], parts[f"{prefix}.scales"], None)


@cache
def get_dynamic_levels() -> list[float]:
    """Return bitsandbytes' signed 8-bit dynamic map: 2^d equal bins in decade d of the seven below 1."""
    magnitudes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, (1 << decade) + 1, dtype=torch.float32, device="cpu")
        magnitudes += (10.0 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2)).tolist()
    return sorted([0.0, 1.0, *magnitudes, *np.negative(magnitudes).tolist()])


@cache
def _get_dynamic_codec() -> Codec:
    return make_codec(CodeBookFormat(tuple(get_dynamic_levels())), rules.BitsAndBytes())
