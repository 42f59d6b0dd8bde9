"""Encode a weight that already lies on a scheme's grid, without rounding it again.

Most scale rules are not idempotent: applied to dequantized values, they choose another scale.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch.nn import functional

from workbench import schemes
from workbench.methods.qparams import BlockQParams
from workbench.ops.bitstream import pack_bits
from workbench.ops.families import get_format_family
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.quantize import quantize
from workbench.ops.tensors import QuantizedTensor, get_part_layout
from workbench.schemes import Scheme

_FLOAT32_TOLERANCE = 2.0**-20  # relative to a row's amax; covers a rotation and its inverse
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 4, 16
_CHUNK_ELEMENTS = 1 << 18


def quantize_exactly(
    weight: torch.Tensor, scheme: Scheme, sources: Iterable[torch.Tensor], shared_amax: float
) -> QuantizedTensor | None:
    """Return a tensor of `scheme` that dequantizes to `weight`, or None if none is found.

    Args:
        sources: matrices that `weight` may be the fake quantization of.
        shared_amax: as in `quantize`. It is ignored if only the weight's own tensor scale is exact.
    """
    for source in sources:
        quantized = quantize(source, scheme)
        if _is_reproduced(weight, quantized, _get_storage_dtype(weight)):
            return quantized
    if not _has_simple_scales(scheme, weight) or not _passes_sample_test(weight, scheme):
        return None
    for dtype in dict.fromkeys([torch.float32, _get_storage_dtype(weight)]):
        for amax in dict.fromkeys([shared_amax, 0.0]):
            recovered = _recover_scales(weight, scheme, dtype, amax)
            if recovered is not None and _is_reproduced(weight, recovered, dtype):
                return recovered
    return None


def _has_simple_scales(scheme: Scheme, weight: torch.Tensor) -> bool:
    """Return whether each value is a known level, minus any zero point, times one stored scale."""
    family = get_format_family(scheme)
    if not (family.rounds_elementwise and family.has_static_levels) or family.has_nested_scales:
        return False
    return "offsets" not in get_part_layout(scheme, tuple(weight.shape))


def _passes_sample_test(weight: torch.Tensor, scheme: Scheme) -> bool:
    """Test a cheap necessary condition, which rejects an off-grid weight from a few dozen values."""
    rows = weight[:: -(-len(weight) // _SAMPLE_ROWS)].float()
    values = _rotate(rows, scheme)
    tolerances = _compute_tolerances(values, _get_storage_dtype(rows), scheme)
    width = min(_SAMPLE_COLUMNS, scheme.group) if scheme.group > 0 else _SAMPLE_COLUMNS
    return _fit_blocks(values[:, :width], tolerances[:, :width], scheme, True, lambda x: x) is not None


def _recover_scales(
    weight: torch.Tensor, scheme: Scheme, dtype: torch.dtype, shared_amax: float
) -> QuantizedTensor | None:
    values = _rotate(weight.float(), scheme)
    fitted = quantize(values, schemes.scheme(scheme, rotate=0, rounding="nearest"), shared_amax=shared_amax)
    qparams, block_shape = BlockQParams(fitted), fitted.blocks.block_shape
    allows_negative = bool((qparams.scales < 0).any())
    blocks = _split_blocks(values, block_shape)
    tolerances = _split_blocks(_compute_tolerances(values, dtype, scheme), block_shape)
    chunk_size, results = max(1, _CHUNK_ELEMENTS // blocks.shape[1]), []
    for chunk, chunk_tolerances in zip(
        torch.split(blocks, chunk_size), torch.split(tolerances, chunk_size), strict=True
    ):
        result = _fit_blocks(
            chunk, chunk_tolerances, scheme, allows_negative, lambda x: qparams.round_to_storage(x, True)
        )
        if result is None:
            return None
        results.append(result)
    scales, zero_points = (torch.cat(part).view_as(qparams.scales) for part in zip(*results, strict=True))
    parts = dict(fitted.parts)
    parts["scales"] = (scales / fitted.tensor_scale).to(parts["scales"].dtype)
    if "zero_points" in parts:
        parts["zero_points"] = pack_bits(zero_points.to(torch.uint8), scheme.bits)
    return replace(BlockQParams(replace(fitted, parts=parts)).encode(values), scheme=scheme)


def _fit_blocks(
    blocks: torch.Tensor,
    tolerances: torch.Tensor,
    scheme: Scheme,
    allows_negative: bool,
    round_scales: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the scale and the zero point of each row of `blocks`, or None if some row has no exact fit.

    A block's extent is its scale times some level, so each level gives one candidate scale.
    """
    levels = torch.tensor(scheme.levels())
    if scheme.symmetric:
        extents = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))[:, 0]
    else:
        extents = blocks.amax(1).clamp(min=0) - blocks.amin(1).clamp(max=0)
    divisors = levels[levels != 0]
    divisors = divisors[divisors.abs().argsort(descending=True, stable=True)]
    if scheme.bits > 6:  # the bfloat16 rounding of an extent approaches one step, so try its neighbors too
        divisors = torch.outer(divisors, divisors.new_tensor([1, 1 - 2**-8.5, 1 + 2**-8.5])).flatten()
    scales, zero_points = torch.zeros_like(extents), torch.zeros_like(extents)
    pending = extents.nonzero()[:, 0]
    while len(pending):
        if not len(divisors):
            return None
        candidate_count = max(1, _CHUNK_ELEMENTS // (len(pending) * blocks.shape[1]))
        candidates, divisors = extents[pending] / divisors[:candidate_count, None], divisors[candidate_count:]
        values, margins = blocks[pending], tolerances[pending]
        units = values / round_scales(candidates)[..., None]  # candidates x blocks x elements
        if scheme.symmetric:
            units = levels[torch.bucketize(units, (levels[1:] + levels[:-1]) / 2)]
        else:
            units = units.round()
        # The midpoint of the interval of scales that reproduces every value.
        ratios, radii, is_zero = values / units, margins / units.abs(), units == 0
        lower = (ratios - radii).masked_fill_(is_zero, -torch.inf).amax(-1)
        upper = (ratios + radii).masked_fill_(is_zero, torch.inf).amin(-1)
        candidates = round_scales((lower + upper) / 2)
        is_exact = ((units * candidates[..., None] - values).abs() <= margins).all(-1)
        is_exact &= (candidates > 0) | allows_negative
        is_solved, first_index = is_exact.max(0)
        solution = first_index[is_solved], is_solved.nonzero()[:, 0]
        scales[pending[is_solved]] = candidates[solution]
        zero_points[pending[is_solved]] = -units.amin(-1)[solution].clamp(max=0)
        pending = pending[~is_solved]
    # A block of zeros takes any nonzero scale, and some scale formats have no zero.
    if (levels == 0).any():
        scales = scales.where(extents != 0, round_scales(scales.abs().max().clamp(min=2.0**-14)))
    return scales, zero_points


def _split_blocks(matrix: torch.Tensor, block_shape: tuple[int, int]) -> torch.Tensor:
    """Return one row per scale block. A partial block repeats its last row or column."""
    (row_count, column_count), (height, width) = matrix.shape, block_shape
    padded = functional.pad(matrix[None], (0, -column_count % width, 0, -row_count % height), "replicate")[0]
    return padded.unfold(0, height, height).unfold(1, width, width).reshape(-1, height * width)


def _rotate(values: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    values = values.contiguous()
    return apply_rotation(values, scheme.rotate, torch.empty_like(values), False) if scheme.rotate else values


def _get_storage_dtype(weight: torch.Tensor) -> torch.dtype:
    """Return the narrowest float dtype that represents `weight`, to which it may have been rounded."""
    narrow_dtypes = torch.bfloat16, torch.float16
    return next(
        (dtype for dtype in narrow_dtypes if weight.to(dtype).to(weight.dtype).equal(weight)), torch.float32
    )


def _compute_tolerances(values: torch.Tensor, dtype: torch.dtype, scheme: Scheme) -> torch.Tensor:
    """Return the largest error that float32 arithmetic and one rounding to `dtype` can cause."""
    magnitudes, info = values.abs(), torch.finfo(dtype)
    exponents = magnitudes.clamp(min=info.tiny).frexp().exponent
    spacing = torch.ldexp(torch.full_like(magnitudes, info.eps / 2), exponents)
    # A tensor scale is derived from the rounded amax, which adds a relative error of its own.
    scale_error = magnitudes * (info.eps / 2 * get_format_family(scheme).has_tensor_scale)
    return spacing / 2 + scale_error + _FLOAT32_TOLERANCE * magnitudes.amax(1, keepdim=True)


def _is_reproduced(weight: torch.Tensor, quantized: QuantizedTensor, dtype: torch.dtype) -> bool:
    values = weight.float()
    errors = quantized.dequantize().sub_(values).abs_()
    return bool((errors <= _compute_tolerances(values, dtype, quantized.scheme)).all())
