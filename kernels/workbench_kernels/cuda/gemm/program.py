"""A launchable GEMM: a microkernel, an epilogue and a schedule."""

from workbench_kernels.cuda.compiler import Kernel, get_cache_key
from workbench_kernels.cuda.gemm.gemv import gemv
from workbench_kernels.cuda.gemm.interfaces import Epilogue, Microkernel, Operands
from workbench_kernels.cuda.gemm.multistage import multistage_gemm
from workbench_kernels.cuda.gemm.schedules import Schedule
from workbench_kernels.cuda.gemm.warp_specialized import describe_tensor_maps, warp_specialized_gemm
from workbench_kernels.cuda.hopper import WARPGROUP
from workbench_kernels.cuda.launcher import CudaStream, DeviceProperties, encode_tensor_map, launch
from workbench_kernels.lanes.argument_structs import get_layout


class GemmProgram:
    def __init__(
        self,
        microkernel: Microkernel,
        epilogue: Epilogue,
        operands: Operands,
        gpu: DeviceProperties,
        plane_counts: tuple[int, int],
        schedule: Schedule,
    ) -> None:
        """Select the mainloop. `operands.inputs` and `operands.result` are replaced in each `run`.

        `plane_counts` are the terms or bit planes of the inputs and of the weights.
        """
        tiles_down = -(-operands.m // schedule.tile_rows)
        tiles_across = -(-operands.n // schedule.tile_outputs)
        thread_block_count = (
            min(tiles_down * tiles_across, gpu.sm_count) if schedule.wgmma else tiles_down * tiles_across
        )
        self._operands = operands._replace(
            tiles_down=tiles_down, tiles_across=tiles_across, thread_block_count=thread_block_count
        )
        options, self._tensor_maps = (microkernel, epilogue, schedule), None
        if schedule.wgmma:
            self._kernel = Kernel(warp_specialized_gemm, options, (schedule.threads + WARPGROUP, 1), True)
            self._tensor_maps = describe_tensor_maps(operands, microkernel.traits, schedule, plane_counts)
        elif schedule.gemv:
            is_ragged = operands.input_bytes < operands.chunk_count * microkernel.traits.row_bytes
            self._kernel = Kernel(gemv, (*options, is_ragged), (schedule.threads, 1), True)
        else:
            self._kernel = Kernel(multistage_gemm, options, (schedule.threads, 1), True)

    def get_cache_key(self, hardware: str) -> str:
        return get_cache_key(self._kernel, hardware)

    def run(self, stream: CudaStream, inputs: int, result: int, packed_structs: bytes) -> None:
        """Launch the GEMM. `packed_structs` holds the microkernel's arguments, then the epilogue's."""
        operands = self._operands
        arguments = (
            get_layout(Operands).pack(inputs, operands.weights, result, *operands[3:]) + packed_structs
        )
        if self._tensor_maps:
            input_map = encode_tensor_map(stream.device, inputs, self._tensor_maps[0])
            arguments = (
                input_map
                + encode_tensor_map(stream.device, operands.weights, self._tensor_maps[1])
                + arguments
            )
        launch(stream, self._kernel, operands.thread_block_count, self._kernel.launch_bounds[0], arguments)
