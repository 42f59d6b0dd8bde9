"""One iteration of half-quadratic quantization (HQQ): the sums for each block's scale or offset update."""

from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.cpu.calibration.columns import Panel, TransposedWeights
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.cpu.launcher import get_kernel_address, launch_jobs, pack_job
from workbench_kernels.lanes.argument_structs import Address, Float32, pack_structs
from workbench_kernels.lanes.control import Variable, loop
from workbench_kernels.lanes.values import F32, I32, WIDTH, Value, call_intrinsic, constant, minimum

_LP_NORM = 0.7  # p of the error's p-norm, as in HQQ
_LOG_BIAS_BITS = 0x3F7A3BEA  # the bits of 1.0, minus the mean error of reading float bits as a logarithm


class _Arguments(NamedTuple):
    # Three arrays shaped like the scales: sum |error|, and the update's numerator and denominator.
    sums: Address
    penalty: Float32


def compute_update_sums(matrix: TransposedWeights, codec: Codec, sums: int, penalty: float) -> None:
    """Write the update sums. The update is additive for offsets, and otherwise relative to the scale."""
    arguments = pack_structs(matrix) + codec.packed + pack_structs(_Arguments(sums, penalty))
    panel_count = matrix.rows // WIDTH
    launch_jobs(
        pack_job(get_kernel_address(_compute_update_sums, codec.variant), panel_count, arguments), panel_count
    )


def _compute_update_sums(task: Task, variant: CodecVariant) -> None:
    panel, arguments = Panel(task, variant), task.arguments.read(_Arguments)
    columns, width = panel.matrix.columns, panel.matrix.block_columns
    block_count = (columns + width - 1) // width
    for block in loop(0, block_count):
        qparams, sums = panel.load_qparams(block), [Variable(constant(0.0, F32, WIDTH)) for _ in range(3)]
        for column in loop(block * width, minimum((block + 1) * width, columns)):
            weights = panel.load_weights(column)
            dequantized = panel.round_trip(weights, qparams, column)
            error = weights - dequantized
            # Error above the threshold is attributed to an outlier, and excluded from the update.
            threshold = _approximate_power(abs(error), _LP_NORM - 1) * (1.0 / arguments.penalty)
            clipped_error = call_intrinsic("copysign", minimum(abs(error), threshold), error)
            slope = constant(1.0, F32, WIDTH) if variant.rule.shift == "offset" else dequantized
            for total, term in zip(sums, (abs(error), clipped_error * slope, slope * slope), strict=True):
                total.value += term
        for index, total in enumerate(sums):
            panel.get_pointer(arguments.sums, block + index * block_count).store(0, total.value)


def _approximate_power(magnitude: Value, exponent: float) -> Value:
    """Approximate magnitude ** exponent within 5%, enough for a threshold, using float bits as a log."""
    return (((magnitude.view(I32) - _LOG_BIAS_BITS).to(F32) * exponent).to(I32) + _LOG_BIAS_BITS).view(F32)
