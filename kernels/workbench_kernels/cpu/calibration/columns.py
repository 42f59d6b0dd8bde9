"""The weight layout of the calibration kernels: transposed, so a vector is 16 rows of one column."""

from typing import NamedTuple

from workbench_kernels.codecs.codec import Codec, CodecVariant
from workbench_kernels.codecs.rules import BlockStatistics, QParams
from workbench_kernels.cpu.compiler import Task
from workbench_kernels.lanes.argument_structs import Address, Int64
from workbench_kernels.lanes.memory import Pointer
from workbench_kernels.lanes.values import F32, I32, WIDTH, Value, constant, constant_vector


class TransposedWeights(NamedTuple):
    """All arrays are float32, and their last axis has `rows` entries, a multiple of 16."""

    weights: Address  # columns x rows
    scales: Address  # blocks per row x rows
    shifts: Address  # same layout as `scales`; read only if the codec's rule has shifts
    rows: Int64
    columns: Int64
    block_columns: Int64


class Panel:
    """The 16 rows of one work item, with a codec whose rule uses external scales."""

    def __init__(self, task: Task, variant: CodecVariant) -> None:
        self.matrix = task.arguments.read(TransposedWeights)
        self.codec = Codec.read(task.arguments, variant)
        self._first_row: Value = task.work_item * WIDTH

    def get_pointer(self, array: Pointer, index: Value) -> Pointer:
        """Return a pointer to this panel's 16 entries in row `index` of a transposed array."""
        start: Value = index * self.matrix.rows + self._first_row
        return array.view(F32) + start

    def load_weights(self, column: Value) -> Value:
        return self.get_pointer(self.matrix.weights, column).load()

    def load_qparams(self, block: Value) -> QParams:
        scale, shift = (
            self.get_pointer(array, block).load() for array in (self.matrix.scales, self.matrix.shifts)
        )
        statistics = BlockStatistics(scale, scale, scale, shift, constant(1.0, F32))
        return self.codec.rule.compute_qparams(statistics, self.codec.scale_format)

    def round_trip(self, values: Value, qparams: QParams, column: Value) -> Value:
        rows = constant_vector(range(WIDTH), I32) + self._first_row.to(I32)
        positions = rows * self.matrix.columns.to(I32) + column.to(I32)
        return self.codec.round_trip(self.codec.rule.normalize(values, qparams), qparams, positions)
