"""Packing of codes and qparams into panels. `workbench_kernels.cpu.gemm.panels` describes the layout."""

import torch

from workbench.ops.arrays import make_contiguous
from workbench.ops.memory import empty
from workbench.ops.snapshots import get_read_address
from workbench_kernels.cpu.gemm import panels
from workbench_kernels.lanes.values import WIDTH


def pack_panels(codes: torch.Tensor, xor_mask: int = 0) -> torch.Tensor:
    """Pack [output][byte] codes with any strides into int32 [panel][word][16], applying `xor_mask`."""
    n, row_bytes = codes.shape
    packed = empty((-(-n // WIDTH), -(-row_bytes // 4), WIDTH), torch.int32)
    is_column_major = codes.stride(0) == 1 != codes.stride(1)
    if not is_column_major and codes.stride(1) != 1:
        codes = make_contiguous(codes)
    stride = codes.stride(int(is_column_major))
    source = panels.SourceCodes(get_read_address(codes), stride, n, row_bytes, xor_mask)
    (panels.pack_from_columns if is_column_major else panels.pack_from_rows)(source, packed.data_ptr())
    return packed


def pack_qparams(qparams: torch.Tensor) -> torch.Tensor:
    """Rearrange [output][group] to [panel][group][16]."""
    n, group_count = qparams.shape
    transposed = torch.nn.functional.pad(qparams, (0, 0, 0, -n % WIDTH)).view(-1, WIDTH, group_count).mT
    return empty(transposed.shape, qparams.dtype).copy_(transposed)
