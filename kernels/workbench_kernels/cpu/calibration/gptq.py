"""GPTQ: quantize one column at a time, and compensate for its error in the remaining columns.

With H = L L^T the Hessian of the inputs and E the weight error, the output error is |E L|^2. Column k of E L
depends only on columns k and above of E. So the columns are processed last to first, each by rounding

    w[k] + sum over j > k of E[j] L[j, k] / L[k, k]

This gives GPTQ's result with one Cholesky factorization; the original needs two and a matrix inverse.
"""

from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.cpu.calibration.columns import Panel, TransposedWeights
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.lanes.argument_structs import Address, pack_structs
from workbench_kernels.lanes.control import Variable, if_then, loop
from workbench_kernels.lanes.values import F32, I64, WIDTH, constant, maximum, multiply_add

_TILE_COLUMNS = 6  # their accumulators occupy 12 of AVX2's 16 registers


class _Arguments(NamedTuple):
    factor: Address  # float32, columns x columns: L^T
    order: Address  # int64: the weight column of each row of `factor`
    dequantized: Address  # same layout as the weights


def solve_gptq(matrix: TransposedWeights, codec: Codec, factor: int, order: int, dequantized: int) -> None:
    """Run GPTQ, and write the dequantized weights to `dequantized`."""
    arguments = pack_structs(matrix) + codec.packed + pack_structs(_Arguments(factor, order, dequantized))
    panel_count = matrix.rows // WIDTH
    launch_jobs(
        pack_job(get_kernel_address(_solve_gptq, codec.variant), panel_count, arguments),
        panel_count,
        4 * WIDTH * matrix.columns,
    )


def _solve_gptq(task: Task, variant: CodecVariant) -> None:
    panel, arguments = Panel(task, variant), task.arguments.read(_Arguments)
    column_count, errors = panel.matrix.columns, task.scratch.view(F32)
    for processed in loop(0, column_count, _TILE_COLUMNS):
        steps = [column_count - processed - (1 + index) for index in range(_TILE_COLUMNS)]
        factor_rows = [arguments.factor.view(F32) + maximum(step, 0) * column_count for step in steps]
        accumulators = [Variable(constant(0.0, F32, WIDTH)) for _ in steps]
        for previous in loop(column_count - processed, column_count):
            error = errors.load(previous * WIDTH)
            for accumulator, factor_row in zip(accumulators, factor_rows, strict=True):
                accumulator.value = multiply_add(error, factor_row[previous], accumulator.value)
        for index, step in enumerate(steps):
            with if_then(step >= 0):
                column = arguments.order.view(I64)[step]
                weights = panel.load_weights(column)
                qparams = panel.load_qparams(column // panel.matrix.block_columns)
                compensated = multiply_add(accumulators[index].value, 1.0 / factor_rows[index][step], weights)
                dequantized = panel.round_trip(compensated, qparams, column)
                panel.get_pointer(arguments.dequantized, column).store(0, dequantized)
                errors.store(step * WIDTH, error := weights - dequantized)
                for accumulator, factor_row in zip(
                    accumulators[index + 1 :], factor_rows[index + 1 :], strict=True
                ):
                    accumulator.value = multiply_add(error, factor_row[step], accumulator.value)
