"""Dequantization of selected rows of a quantized matrix, for embedding lookups."""

import torch

from workbench.ops.blocks import Encoded, decode
from workbench.ops.devices import check_not_capturing
from workbench.ops.part_cache import PartCache
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.tensors import QuantizedTensor

QParams = tuple[torch.Tensor, torch.Tensor | None]  # a scale and an optional shift per block


def _unpack_qparams(q: QuantizedTensor, outdated: QParams | None) -> QParams:
    """Unpack the qparams, overwriting `outdated` in place because a CUDA graph may hold its addresses."""
    check_not_capturing(q.parts["codes"])
    _, scales, shifts = q.get_encoded_arrays()
    with torch.inference_mode(False):
        if outdated is None:
            return scales.clone(), None if shifts is None else shifts.clone()
        for target, source in zip(outdated, (scales, shifts), strict=True):
            if target is not None and source is not None:
                target.copy_(source)
    return outdated


# Cached, because unpacking every zero point takes far longer than decoding one token's row.
row_qparams = PartCache(_unpack_qparams)


def dequantize_rows(q: QuantizedTensor, indices: torch.Tensor) -> torch.Tensor:
    """Return `q.dequantize()[indices]` in float32. An out-of-range index raises as in an embedding."""
    q.validate_parts()
    codes, (scales, shifts) = q.parts["codes"], row_qparams.get(q)
    row_indices, (block_height, group_size) = indices.flatten(), q.blocks.block_shape
    block_row_indices = row_indices if block_height == 1 else row_indices // block_height
    selected = Encoded(
        codes.index_select(0, row_indices),
        scales.view(torch.uint8).index_select(0, block_row_indices),
        None if shifts is None else shifts.index_select(0, block_row_indices),
    )
    values = decode(
        selected, q.codec, (*indices.shape, q.shape[1]), (1, group_size), tensor_scale=q.kernel_scale
    )
    return apply_rotation(values, q.scheme.rotate, values) if q.scheme.rotate else values
