"""The CPU's implementation of `Backend`."""

import platform
import re
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch

from workbench.ops.backend import Backend, Scale
from workbench.ops.cpu import affine, casts, conv, copying, errors, integers, microbenchmarks, weights
from workbench.ops.devices import CPU
from workbench_kernels.cpu import compiler, launcher
from workbench_kernels.lanes import target
from workbench_kernels.lanes.dot_products import has_bf16_dot


class CpuBackend(Backend):
    is_synchronous = True
    supports_prepared_measurements = True
    default_dtype = torch.float32

    copy = staticmethod(copying.copy_tensor)
    repack_codes = staticmethod(copying.repack_codes)

    compute_statistics = staticmethod(casts.compute_statistics)
    compute_extrema = staticmethod(casts.compute_extrema)
    build_cast_launcher = staticmethod(casts.CpuCastLauncher)
    decode = staticmethod(casts.decode)
    compute_code_weights = staticmethod(casts.compute_code_weights)
    apply_hadamard = staticmethod(casts.apply_hadamard)
    quantize_affine = staticmethod(affine.quantize)
    dequantize_affine = staticmethod(affine.dequantize)

    measure_errors = staticmethod(errors.measure_errors)
    prepare_measurement = staticmethod(errors.prepare_measurement)
    compare_tensors = staticmethod(errors.compare_tensors)

    pack_weights = staticmethod(weights.pack_weights)
    multiply_dense = staticmethod(weights.multiply_dense)
    pack_integers = staticmethod(integers.CpuIntegers)
    pack_filters = staticmethod(conv.CpuFilters)
    split_bit_planes = staticmethod(integers.split_bit_planes)
    pack_planes = staticmethod(integers.CpuPlanes)

    measure_seconds = staticmethod(microbenchmarks.measure_seconds)
    stream_memory = staticmethod(microbenchmarks.stream_memory)
    measure_bandwidth = staticmethod(microbenchmarks.measure_bandwidth)
    measure_instruction_rates = staticmethod(microbenchmarks.measure_instruction_rates)
    record_launches = staticmethod(launcher.record_launches)

    @property
    def inference_dtype(self) -> torch.dtype:
        return torch.bfloat16 if has_bf16_dot() else torch.float32

    def resolve_device(self, device: torch.device) -> torch.device:
        return CPU

    def describe_device(self) -> str:
        return f"{_read_model_name()} ({target.get_identity()[1]})"

    def is_capturing(self) -> bool:
        return False

    def unpack_ragged_rows(self, packed: torch.Tensor, bits: int, column_count: int) -> torch.Tensor:
        if column_count <= copying.MAX_SHORT_ROW_LENGTH:
            return copying.unpack_short_rows(packed, bits, column_count)
        return super().unpack_ragged_rows(packed, bits, column_count)

    def to_kernel_scale(self, scale: torch.Tensor) -> Scale:
        return scale.item()

    def disassemble_kernel(self, launch: Any) -> tuple[Callable[..., Any], Sequence[Hashable], str]:
        body, *options = launch
        return body, options, _compile_to_assembly(body, *options)


@cache
def _read_model_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return name or platform.processor() or platform.machine()


@cache
def _compile_to_assembly(body: compiler.KernelBody, *options: Hashable) -> str:
    """Compile a kernel again, because the disk cache stores only machine code."""
    kernel = compiler.specialize_kernel(body, *options)
    text: str = numba.cfunc(kernel._sig)(kernel._pyfunc)._library.get_asm_str()
    # The module's other functions are numba's wrappers.
    match = re.search(rf"^[._L]*{body.__name__}_\w+:.*?^\.?Lfunc_end\d+:", text, re.MULTILINE | re.DOTALL)
    return match[0] if match else text


BACKEND = CpuBackend()
