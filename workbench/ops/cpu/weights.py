"""The weights of `linear`, prepacked for the CPU."""

from functools import partial
from typing import Any

import torch

from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.bitstream import pack_bits, unpack_rows
from workbench.ops.cpu.decoding import Decoding, choose_decoding
from workbench.ops.cpu.linear_plans import MatmulPlan, WeightLayout, build_plan
from workbench.ops.cpu.panels import pack_panels, pack_qparams
from workbench.ops.matmul.operands import WeightOperand
from workbench.ops.matmul.programs import ProgramCache
from workbench.ops.memory import empty, empty_like
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.tensors import QuantizedTensor
from workbench.ops.validation import is_dense
from workbench.schemes import Scheme, scheme
from workbench.schemes.elements import IntegerFormat
from workbench_kernels.cpu.gemm.microkernel import Weights

_INT8 = scheme("int8")


class CpuWeights(WeightOperand):
    """Panels of codes, their qparams, and a plan for each input shape and dtype."""

    supports_direct_calls = True

    def __init__(
        self,
        arrays: dict[str, torch.Tensor],
        shape: tuple[int, int],
        group_size: int,
        decoding: Decoding,
        tensor_scale: float,
    ) -> None:
        """The keys of `arrays` are the fields of `Weights` that point to them."""
        (n, k), integers = shape, decoding.as_integers
        self._arrays, self._k, self._bias_shape = arrays, k, (n,)
        self.fuses_int8_quantization = integers is not None
        addresses: dict[str, Any] = {name: array.data_ptr() for name, array in arrays.items()}
        weights = Weights(
            **addresses,
            n=n,
            k=k,
            word_count=arrays["panels"].shape[1],
            group_size=group_size,
            group_words=-(-group_size * decoding.container_bits // 32),
            group_count=-(-k // group_size),
            zero=integers.zero_point if integers else 0.0,
            levels=decoding.levels,
        )
        layout = WeightLayout(weights, decoding, KERNEL_DTYPES[arrays["scales"].dtype], tensor_scale)
        self._plans = ProgramCache(partial(build_plan, layout))

    def try_multiply(self, x: Any, bias: Any, quantize_inputs: bool, rotation: int) -> torch.Tensor | None:
        if not (is_kernel_readable(x) and (shape := x.shape) and shape[-1] == self._k and 0 not in shape):
            return None
        if bias is not None and not (
            is_kernel_readable(bias)
            and bias.shape == self._bias_shape
            and bias.dtype in (x.dtype, torch.float32)
        ):
            return None
        inputs = apply_rotation(x, rotation, empty_like(x, torch.float32), saturates=False) if rotation else x
        return self.run(inputs, bias, quantize_inputs, x.dtype)

    def multiply(self, q: QuantizedTensor, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self.run(values, bias, False, values.dtype)

    def multiply_quantized(
        self, q: QuantizedTensor, values: torch.Tensor, bias: torch.Tensor | None, activations: Scheme
    ) -> torch.Tensor | None:
        if self.fuses_int8_quantization and (activations is _INT8 or activations == _INT8):
            return self.run(values, bias, True, values.dtype)
        return None

    def run(
        self, x: torch.Tensor, bias: torch.Tensor | None, quantize_inputs: bool, dtype: torch.dtype
    ) -> torch.Tensor:
        """Multiply into a new tensor of `dtype`. `bias` has that dtype or float32."""
        plan = self._plans.get(x.shape, x.dtype, dtype, quantize_inputs)
        is_small_like_x = not plan.is_large and x.dtype is dtype  # the fastest allocation
        result = x.new_empty(*plan.shape) if is_small_like_x else empty(plan.shape, dtype)
        bias_arguments = (0, False) if bias is None else (bias.data_ptr(), bias.dtype is not torch.float32)
        plan.run(x.data_ptr(), result.data_ptr(), *bias_arguments)
        return result

    def get_gemv_plan(
        self, input_dtype: torch.dtype, result_dtype: torch.dtype, quantize_inputs: bool
    ) -> MatmulPlan:
        return self._plans.get((self._k,), input_dtype, result_dtype, quantize_inputs)


def is_kernel_readable(x: Any) -> bool:
    """Return whether a CPU kernel can read `x` at its address, as contiguous floats."""
    return is_dense(x) and x.dtype in KERNEL_DTYPES and x.is_cpu and x.is_contiguous()


def pack_weights(q: QuantizedTensor, outdated: WeightOperand | None) -> CpuWeights:
    (codes, scales, shifts), decoding = q.get_encoded_arrays(), choose_decoding(q)
    (n, k), (block_height, group_size) = q.blocks.shape, q.blocks.block_shape

    def pack_per_output(qparams: torch.Tensor) -> torch.Tensor:
        if qparams.is_floating_point() and qparams.dtype not in KERNEL_DTYPES:
            qparams = qparams.to(torch.bfloat16)  # represents every e4m3 and e8m0 value
        return pack_qparams(qparams if block_height == 1 else qparams.repeat_interleave(block_height, 0)[:n])

    element, container_bits = q.scheme.element, decoding.container_bits
    sign_bit = (1 << element.bits - 1) * (isinstance(element, IntegerFormat) and element.low < 0)
    xor_mask = sum(sign_bit << shift for shift in range(0, 8, container_bits))
    panels = pack_panels(_widen_codes(codes, q.scheme.bits, container_bits, k, group_size), xor_mask)
    if decoding.decoder == "half":
        pairs = panels.view(torch.int16).view(*panels.shape, 2).mT
        panels = empty(pairs.shape, torch.int16).copy_(pairs)
    arrays = {"panels": panels, "scales": pack_per_output(scales)}
    if shifts is not None:
        arrays["zero_points" if q.codec.rule.shift == "zero_point" else "offsets"] = pack_per_output(shifts)
    return CpuWeights(arrays, (n, k), group_size, decoding, q.tensor_scale)


def multiply_dense(values: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    (n, k), panels = weights.shape, pack_panels(weights.view(torch.uint8))
    scales = torch.ones((len(panels), 1, panels.shape[2]), dtype=torch.float32, device="cpu")
    packed = CpuWeights({"panels": panels, "scales": scales}, (n, k), k, Decoding(32, "float"), 1.0)
    return packed.run(values, bias, False, values.dtype)


def _widen_codes(
    codes: torch.Tensor, bits: int, container_bits: int, k: int, group_size: int
) -> torch.Tensor:
    """Repack rows at `container_bits` per code, padding each group but the last to whole 32-bit words."""
    codes_per_word, n, inner_group_count = 32 // container_bits, len(codes), (k - 1) // group_size
    padded_group_size = group_size + -group_size % codes_per_word if inner_group_count else group_size
    if bits == container_bits and padded_group_size == group_size:
        return codes
    unpacked = unpack_rows(codes, bits, k)
    last_start, padded_last_start = inner_group_count * group_size, inner_group_count * padded_group_size
    length = padded_last_start + k - last_start
    if padded_group_size != group_size or length % codes_per_word or not unpacked.is_contiguous():
        padded = empty((n, length + -length % codes_per_word), torch.uint8).zero_()
        inner_groups = padded[:, :padded_last_start].view(n, inner_group_count, padded_group_size)
        inner_groups[..., :group_size] = unpacked[:, :last_start].view(n, inner_group_count, group_size)
        padded[:, padded_last_start:length] = unpacked[:, last_start:]
        unpacked = padded
    return unpacked if container_bits == 8 else pack_bits(unpacked, container_bits).view(n, -1)
