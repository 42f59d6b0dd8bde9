"""The weights of `linear`, prepacked for the tensor cores."""

from functools import partial

import torch

from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.bitstream import unpack_rows
from workbench.ops.cuda.launches import GemmLauncher
from workbench.ops.cuda.prepacking import PanelLayout, plan_layout, write_panels
from workbench.ops.cuda.problems import CudaProblem
from workbench.ops.cuda.streams import finish_prepacking, get_current_stream
from workbench.ops.devices import check_not_capturing, get_address
from workbench.ops.matmul.operands import WeightOperand
from workbench.ops.matmul.programs import ProgramCache, ScheduleSelector
from workbench.ops.quantize import quantize
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import Scheme
from workbench.schemes.elements import FloatFormat, IntegerFormat
from workbench_kernels.codecs.elements import CodeBook, Integer
from workbench_kernels.cuda.gemm.epilogues import FloatEpilogue, FloatEpilogueArguments
from workbench_kernels.cuda.gemm.floats import CHUNK_COLUMNS, Decoding, InputScales, ScaledMicrokernel
from workbench_kernels.cuda.gemm.input_splits import SPLIT_COUNTS, SplitArguments, split_inputs
from workbench_kernels.cuda.gemm.interfaces import Operands
from workbench_kernels.cuda.gemm.program import GemmProgram
from workbench_kernels.cuda.gemm.schedules import MAX_TILE_ROWS
from workbench_kernels.cuda.launcher import get_device_properties
from workbench_kernels.cuda.ptx import has_fp8
from workbench_kernels.lanes.argument_structs import pack_structs

_MAX_INT32_K = (1 << 17) - 1  # this many products of two int8 values cannot overflow an int32 sum


class Panels:
    """Weights prepacked for one operand type."""

    def __init__(self, layout: PanelLayout, like: torch.Tensor) -> None:
        self.layout, self.buffer = layout, like.new_empty(layout.shape, dtype=torch.uint8)
        self.element = b""  # the decoder's argument struct
        # The epilogue's factors: the tensor's scale, and each output's if the mainloop does not apply it.
        self.tensor_scale = like.new_ones((), dtype=torch.float32)
        scaled_count = layout.output_count * layout.decoding.is_scaled_in_epilogue
        self.output_scales = like.new_empty((scaled_count,), dtype=torch.float32)
        self._launchers = ProgramCache(
            partial(_build_launcher, layout, self.buffer.data_ptr(), like.get_device())
        )

    def multiply(self, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """Multiply by floats. `values` is contiguous and not empty, and `bias` contiguous float32."""
        layout, dtype, inputs = self.layout, KERNEL_DTYPES[values.dtype], values
        row_count, column_count = values.numel() // layout.depth, layout.depth
        if dtype != "bf16" or values.data_ptr() % 16 or not layout.takes_unpadded_inputs:
            column_count = layout.padded_depth
            inputs = values.new_empty((SPLIT_COUNTS[dtype], row_count, column_count), dtype=torch.bfloat16)
            sizes = row_count, layout.depth, layout.group_size, column_count, layout.padded_group_size
            split_inputs(
                get_current_stream(values),
                SplitArguments(values.data_ptr(), inputs.data_ptr(), *sizes),
                dtype,
            )
        launcher = self._launchers.get(dtype, row_count, 2 * column_count, False)
        return self._run(launcher, values, inputs, b"", bias, None)

    def multiply_quantized(
        self, values: torch.Tensor, scheme: Scheme, bias: torch.Tensor | None
    ) -> torch.Tensor:
        """Quantize `values` with a scheme that `_choose_operand_type` accepts, and multiply by the codes."""
        quantized, row_count = quantize(values, scheme), values.numel() // self.layout.depth
        stored_scales = quantized.parts["scales"]
        group_count, padded_row_count = stored_scales.shape[1], row_count + -row_count % MAX_TILE_ROWS
        scales = values.new_empty((group_count, padded_row_count), dtype=torch.float32)
        scales[:, :row_count].copy_(stored_scales.T)
        is_grouped = group_count > 1
        launcher = self._launchers.get(KERNEL_DTYPES[values.dtype], row_count, self.layout.depth, is_grouped)
        input_arguments = (
            pack_structs(InputScales(scales.data_ptr(), padded_row_count, group_count - 1))
            if is_grouped
            else b""
        )
        return self._run(
            launcher, values, quantized.parts["codes"], input_arguments, bias, None if is_grouped else scales
        )

    def _run(
        self,
        launcher: GemmLauncher,
        values: torch.Tensor,
        inputs: torch.Tensor,
        input_arguments: bytes,
        bias: torch.Tensor | None,
        row_scales: torch.Tensor | None,
    ) -> torch.Tensor:
        result = values.new_empty((*values.shape[:-1], self.layout.output_count))
        output_scales = self.output_scales if len(self.output_scales) and not input_arguments else None
        terms = FloatEpilogueArguments(
            *map(get_address, (self.tensor_scale, bias, output_scales, row_scales))
        )
        arguments = self.element + input_arguments + pack_structs(terms)
        launcher.run(inputs, result, arguments)
        return result


class CudaWeights(WeightOperand):
    """A quantized tensor's panels for each operand type that has been used."""

    def __init__(self) -> None:
        self._panels: dict[str, Panels] = {}

    def multiply(self, q: QuantizedTensor, values: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return self._get_panels(q, "bf16").multiply(values, bias)

    def multiply_quantized(
        self, q: QuantizedTensor, values: torch.Tensor, bias: torch.Tensor | None, activations: Scheme
    ) -> torch.Tensor | None:
        operand_type = _choose_operand_type(q, activations, values.dtype)
        if operand_type is None:
            return None
        return self._get_panels(q, operand_type).multiply_quantized(values, activations, bias)

    def _get_panels(self, q: QuantizedTensor, operand_type: str) -> Panels:
        panels = self._panels.get(operand_type)
        if panels is None:
            layout = plan_layout(q.blocks.shape, q.blocks.block_shape[1], _get_decoding(q, operand_type))
            panels = Panels(layout, q.parts["codes"])
            _fill_panels(panels, q)
            self._panels[operand_type] = panels
        return panels

    def refresh(self, q: QuantizedTensor) -> None:
        """Prepack changed values into the same buffers, whose addresses a CUDA graph may have captured."""
        for panels in self._panels.values():
            _fill_panels(panels, q)


def pack_weights(q: QuantizedTensor, outdated: WeightOperand | None) -> CudaWeights:
    weights = outdated if isinstance(outdated, CudaWeights) else CudaWeights()
    weights.refresh(q)
    return weights


def multiply_dense(values: torch.Tensor, weights: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    n, k = weights.shape
    layout = plan_layout((n, k), k, Decoding(None, 32, 3, "f32", None))
    panels, scales = Panels(layout, weights), weights.new_ones((n, 1))
    write_panels(panels.buffer, layout, lambda outputs: (weights[outputs], [scales[outputs]]))
    return panels.multiply(values, bias)


def _choose_operand_type(q: QuantizedTensor, activations: Scheme, input_dtype: torch.dtype) -> str | None:
    """Return the 8-bit tensor core type that can multiply these activations by `q`, or None."""
    k, group_size, codec = q.shape[1], q.blocks.block_shape[1], q.codec
    is_supported = activations.convention in ("plain", "tilekernels") and activations.symmetric
    is_supported &= not activations.rotate and activations.block[0] in (1, -1)
    is_supported &= activations.group in (-1, CHUNK_COLUMNS) or activations.group >= k
    if not is_supported or k % 16 or (group_size < k and group_size % 32):
        return None
    if activations.element == IntegerFormat.signed(8) and isinstance(codec.element, Integer):
        fits_int8 = codec.rule.shift is None or (codec.rule.shift == "zero_point" and q.scheme.bits < 8)
        return "s8" if fits_int8 else None
    # The fp8 tensor cores accumulate with about 14 bits, which is too few for a float32 result.
    gpu = get_device_properties(q.parts["codes"].get_device())
    if input_dtype is torch.float32 or not has_fp8(gpu.architecture):
        return None
    return "e4m3" if activations.element == q.scheme.element == FloatFormat.standard(4, 3) else None


def _get_decoding(q: QuantizedTensor, operand_type: str) -> Decoding:
    bits, element, shift = q.scheme.bits, type(q.codec.element), q.codec.rule.shift
    # bfloat16 represents every e4m3 and e8m0 scale, and nested scales are dequantized to float32.
    scale_dtype = KERNEL_DTYPES.get(q.format_family.unpacked_scale_dtype, "bf16")
    container_bits = next(size for size in (2, 4, 8) if bits <= size and (size > 2 or element is Integer))
    return Decoding(
        element=None if bits == 8 and operand_type != "bf16" else element,
        container=container_bits,
        terms=3 if issubclass(element, CodeBook) else 1,
        scale_dtype=scale_dtype,
        shift=shift,
        operand_type=operand_type,
        is_scaled_in_epilogue=operand_type == "s8" and q.blocks.block_shape[1] == q.shape[1] <= _MAX_INT32_K,
    )


def _fill_panels(panels: Panels, q: QuantizedTensor) -> None:
    check_not_capturing(q.parts["codes"])
    codes, scales, shifts = q.get_encoded_arrays()
    block_height, decoding = q.blocks.block_shape[0], panels.layout.decoding
    dtype = next(dtype for dtype, name in KERNEL_DTYPES.items() if name == decoding.scale_dtype)
    block_row_indices = torch.arange(q.shape[0], device=codes.device) // block_height

    def read_slab(outputs: slice) -> tuple[torch.Tensor, list[torch.Tensor]]:
        first, last = outputs.start // block_height, (outputs.stop - 1) // block_height
        arrays = (array[first : last + 1] for array in (scales, shifts) if array is not None)
        qparams = [array.to(dtype)[block_row_indices[outputs] - first] for array in arrays]
        return unpack_rows(codes[outputs], q.scheme.bits, q.shape[1]), qparams

    write_panels(panels.buffer, panels.layout, read_slab)
    panels.element = pack_structs(q.codec.element) if decoding.element else b""
    panels.tensor_scale.fill_(q.kernel_scale)
    if decoding.is_scaled_in_epilogue:
        panels.output_scales.copy_(scales.float()[block_row_indices, 0])
    finish_prepacking(codes)


def _build_launcher(
    layout: PanelLayout,
    weight_address: int,
    device_index: int,
    selector: ScheduleSelector,
    dtype: str,
    row_count: int,
    row_bytes: int,
    has_input_scales: bool,
) -> GemmLauncher:
    decoding, (_, chunk_count, panel_bytes) = layout.decoding, layout.shape
    is_quantized = decoding.operand_type != "bf16"
    if dtype != "f32":  # two bfloat16 splits of a level exceed the precision of a 16-bit result
        decoding = decoding._replace(terms=min(decoding.terms, 2))
    if has_input_scales:
        decoding = decoding._replace(is_scaled_in_epilogue=False)
    microkernel = ScaledMicrokernel(decoding, 1 if is_quantized else SPLIT_COUNTS[dtype], has_input_scales)
    element_name = decoding.element.__name__ if decoding.element else "float"
    input_name = f"{decoding.operand_type}{'-g128' * has_input_scales}" if is_quantized else dtype
    operation = f"linear {decoding.container}-bit {element_name} x {input_name}"
    sizes = row_count, layout.output_count, layout.depth, chunk_count
    problem = CudaProblem(operation, *sizes, microkernel.traits, get_device_properties(device_index))
    operands = Operands(
        inputs=0,
        weights=weight_address,
        result=0,
        row_stride=row_bytes,
        term_stride=row_count * row_bytes,
        input_bytes=row_bytes,
        panel_stride=chunk_count * panel_bytes,
        weight_plane_stride=0,
        m=row_count,
        n=layout.output_count,
        chunk_count=chunk_count,
    )
    build = partial(
        GemmProgram, microkernel, FloatEpilogue(dtype), operands, problem.gpu, (microkernel.input_terms, 1)
    )
    return GemmLauncher(problem, selector, build)
