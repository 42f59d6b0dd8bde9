"""The CUDA implementation of `Backend`."""

from collections.abc import Callable, Hashable, Sequence
from importlib import metadata
from typing import Any

import torch

from workbench.ops.backend import Backend, Scale
from workbench.ops.blocks import Matrix
from workbench.ops.cuda import affine, casts, conv, errors, integers, microbenchmarks, streams, weights
from workbench.ops.snapshots import get_read_address
from workbench_kernels.cuda import launcher, packing
from workbench_kernels.cuda.compiler import link_ptx


class CudaBackend(Backend):
    is_synchronous = False
    default_dtype = torch.bfloat16

    resolve_device = staticmethod(streams.resolve_device)

    compute_statistics = staticmethod(casts.compute_statistics)
    build_cast_launcher = staticmethod(casts.build_cast_launcher)
    decode = staticmethod(casts.decode)
    compute_code_weights = staticmethod(casts.compute_code_weights)
    apply_hadamard = staticmethod(casts.apply_hadamard)
    quantize_affine = staticmethod(affine.quantize)
    dequantize_affine = staticmethod(affine.dequantize)

    measure_errors = staticmethod(errors.measure_errors)
    compare_tensors = staticmethod(errors.compare_tensors)

    pack_weights = staticmethod(weights.pack_weights)
    multiply_dense = staticmethod(weights.multiply_dense)
    pack_integers = staticmethod(integers.CudaIntegers)
    pack_filters = staticmethod(conv.CudaFilters)
    split_bit_planes = staticmethod(integers.split_bit_planes)
    pack_planes = staticmethod(integers.CudaPlanes)

    measure_seconds = staticmethod(microbenchmarks.measure_seconds)
    stream_memory = staticmethod(microbenchmarks.stream_memory)
    measure_bandwidth = staticmethod(microbenchmarks.measure_bandwidth)
    measure_instruction_rates = staticmethod(microbenchmarks.measure_instruction_rates)
    record_launches = staticmethod(launcher.record_launches)

    @property
    def inference_dtype(self) -> torch.dtype:
        return torch.bfloat16

    def describe_device(self) -> str:
        if not torch.cuda.is_available():
            return "none"
        name = torch.cuda.get_device_name()
        try:
            self.resolve_device(torch.device("cuda"))
        except ValueError as error:
            return f"{name} (not usable. {error})"
        return f"{name} (CUDA {torch.version.cuda}, numba-cuda {metadata.version('numba-cuda')})"

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source)

    def repack_codes(self, codes: torch.Tensor, packed: torch.Tensor, bits: int, packs: bool) -> None:
        stream = streams.get_current_stream(codes)
        packing.repack(stream, codes.data_ptr(), get_read_address(packed), codes.numel(), bits, packs)

    def compute_tensor_scale(
        self, matrix: Matrix, min_amax: float, max_level: float, min_scale: float
    ) -> Scale:
        if not matrix.element_count:
            return super().compute_tensor_scale(matrix, min_amax, max_level, min_scale)
        amax = casts.compute_amax(matrix.values).clamp_min(min_amax)
        # With a Python scalar as the divisor, torch would multiply by its reciprocal.
        return (amax / torch.full_like(amax, max_level)).clamp_min(min_scale)

    def to_kernel_scale(self, scale: torch.Tensor) -> Scale:
        return scale

    def disassemble_kernel(self, launch: Any) -> tuple[Callable[..., Any], Sequence[Hashable], str]:
        kernel, compiled = launch
        return kernel.body, kernel.options, link_ptx(compiled)


BACKEND = CudaBackend()
