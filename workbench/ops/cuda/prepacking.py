"""Prepacking weights in the layout that `workbench_kernels.cuda.gemm.interfaces` describes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from workbench.ops.bitstream import pack_bits
from workbench_kernels.cuda.gemm.floats import CHUNK_COLUMNS, Decoding, ScaledMicrokernel
from workbench_kernels.cuda.gemm.schedules import PANEL

# A slab's temporaries take up to five bytes per weight, so a large matrix is prepacked in this many slabs.
_SLAB_COUNT, _MIN_SLAB_ELEMENTS = 32, 1 << 18

# From a range of outputs to their codes (a byte or a float32 each), and their scales and any shifts.
SlabReader = Callable[[slice], tuple[torch.Tensor, list[torch.Tensor]]]


class PanelLayout(NamedTuple):
    """How a matrix's columns map to chunks. Each group is padded to whole steps."""

    output_count: int
    depth: int
    group_size: int
    padded_group_size: int
    padded_depth: int
    decoding: Decoding

    @property
    def chunk_count(self) -> int:
        return -(-self.padded_depth // CHUNK_COLUMNS)

    @property
    def shape(self) -> tuple[int, int, int]:
        """[panel][chunk][byte]"""
        panel_bytes = ScaledMicrokernel(self.decoding, 1).traits.panel_bytes
        return -(-self.output_count // PANEL), self.chunk_count, panel_bytes

    @property
    def takes_unpadded_inputs(self) -> bool:
        """Whether input rows can be read in place: whole 16-byte loads, with no padding between groups."""
        is_gapless = self.group_size == self.padded_group_size or self.group_size >= self.depth
        return is_gapless and self.depth % (self.decoding.step_columns // 2) == 0


def plan_layout(shape: tuple[int, int], group_size: int, decoding: Decoding) -> PanelLayout:
    (output_count, depth), step_columns = shape, decoding.step_columns
    full_group_count, last_group_size = divmod(depth - 1, group_size)
    padded_group_size = group_size + -group_size % (step_columns if full_group_count else CHUNK_COLUMNS)
    padded_depth = full_group_count * padded_group_size + (last_group_size // step_columns + 1) * step_columns
    span = math.gcd(padded_group_size // step_columns, decoding.steps)
    return PanelLayout(
        output_count, depth, group_size, padded_group_size, padded_depth, decoding._replace(span=span)
    )


def write_panels(panels: torch.Tensor, layout: PanelLayout, read_slab: SlabReader) -> None:
    """Fill `panels`, which has the layout's shape."""
    decoding, group_count = layout.decoding, -(-layout.depth // layout.group_size)
    width, span_columns = layout.chunk_count * CHUNK_COLUMNS, decoding.span * decoding.step_columns
    span_starts = torch.arange(0, width, span_columns, device=panels.device)
    span_groups = (span_starts // layout.padded_group_size).clamp_max(group_count - 1)
    slab_size = max(-(-len(panels) // _SLAB_COUNT), -(-_MIN_SLAB_ELEMENTS // (PANEL * width)))
    for first_panel in range(0, len(panels), slab_size):
        slab = panels[first_panel : first_panel + slab_size]
        height = len(slab) * PANEL
        codes, qparams = read_slab(
            slice(first_panel * PANEL, min(first_panel * PANEL + height, layout.output_count))
        )
        groups = _resize(codes, height, group_count * layout.group_size).view(-1, layout.group_size)
        codes = _resize(groups, len(groups), layout.padded_group_size).view(height, -1)
        parts = [_interleave_codes(_resize(codes, height, width), decoding)]
        for array in qparams:
            by_span = _resize(array[:, span_groups], height, len(span_groups))
            by_chunk = by_span.view(len(slab), PANEL, layout.chunk_count, -1).permute(0, 2, 3, 1)
            parts.append(by_chunk.contiguous().flatten(2).view(torch.uint8))
        torch.cat(parts, dim=2, out=slab)


def _resize(matrix: torch.Tensor, row_count: int, column_count: int) -> torch.Tensor:
    """Pad with zeros or truncate, to a contiguous matrix."""
    padding = 0, column_count - matrix.shape[1], 0, row_count - len(matrix)
    return (torch.nn.functional.pad(matrix, padding) if any(padding) else matrix).contiguous()


def _interleave_codes(codes: torch.Tensor, decoding: Decoding) -> torch.Tensor:
    """Convert whole panels and chunks to their bytes, [panel][chunk][byte]."""
    panel_count, chunk_count = len(codes) // PANEL, codes.shape[1] // CHUNK_COLUMNS
    register_size = decoding.step_columns // 8
    # Output 2g + h, column (step, half, t, element). Lane 4g + t orders its registers (step, half, h).
    registers = codes.view(panel_count, 8, 2, chunk_count, decoding.steps, 2, 4, register_size)
    registers = registers.permute(0, 3, 1, 6, 4, 5, 2, 7)
    if decoding.container == 32:
        words = registers.contiguous().view(torch.int32)
    else:
        registers_per_word = 32 // register_size // decoding.container
        fields = registers.reshape(-1, registers_per_word, register_size).mT.contiguous()
        words = pack_bits(fields, decoding.container).view(torch.int32)
    return words.view(panel_count, chunk_count, 32, -1).mT.contiguous().flatten(2).view(torch.uint8)
