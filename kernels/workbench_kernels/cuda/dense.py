"""Load and store float32, bfloat16 and float16 tensors as float32 values."""

from collections.abc import Sequence

from workbench_kernels.codecs.scales import FLOAT32_MAX
from workbench_kernels.cuda import ptx
from workbench_kernels.cuda.memory import DevicePointer
from workbench_kernels.cuda.tiling import RUN_LENGTH, Run
from workbench_kernels.lanes.control import if_then
from workbench_kernels.lanes.values import F32, I16, Value


def saturate(value: Value) -> Value:
    """Clamp to the finite float32 range, which a level times its scale can exceed. NaN propagates."""
    return ptx.minimum_or_nan(ptx.maximum_or_nan(value, -FLOAT32_MAX), FLOAT32_MAX)


class DenseTensor:
    def __init__(self, start: DevicePointer, dtype: str, saturates: bool = True) -> None:
        self._start = start.view(F32 if dtype == "f32" else I16)
        self._dtype = dtype
        self._saturates = saturates

    def __getitem__(self, offset: Value) -> Value:
        raw = self._start[offset]
        return raw if self._dtype == "f32" else ptx.from_pair(self._dtype, raw)[0]

    def __setitem__(self, offset: Value, value: Value) -> None:
        self._start[offset] = self._convert_to_words([value, value])[0]

    def load(self, run: Run) -> list[Value]:
        if run.count is not None:
            return [self[run.offset + offset.to(run.offset.element_type)] for offset in run.offsets]
        words = (self._start + run.offset).read(RUN_LENGTH * self._start.item_bytes)
        if self._dtype == "f32":
            return [word.view(F32) for word in words]
        return [value for word in words for value in ptx.from_pair(self._dtype, word)]

    def store(self, run: Run, values: Sequence[Value]) -> None:
        if run.count is None:
            with if_then(run.is_valid):
                self.store_aligned(run.offset, values)
            return
        for index, value in enumerate(values):
            with if_then(run.contains(index)):
                self[run.offset + index] = value

    def store_aligned(self, offset: Value, values: Sequence[Value]) -> None:
        (self._start + offset).write(self._convert_to_words(values))

    def _convert_to_words(self, values: Sequence[Value]) -> list[Value]:
        if self._dtype == "f32":
            return [saturate(value) if self._saturates else value for value in values]
        pairs = zip(values[::2], values[1::2], strict=True)
        return [ptx.to_pair(self._dtype, *pair, self._saturates) for pair in pairs]
