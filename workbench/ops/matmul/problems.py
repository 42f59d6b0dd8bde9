"""The description of a matmul from which its schedule is selected, and the validation of schedules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from workbench_kernels.cpu.gemm.blocking import Schedule as CpuSchedule
from workbench_kernels.cuda.gemm.schedules import Schedule as CudaSchedule

SCHEDULE_TYPES = (CpuSchedule, CudaSchedule)
ScheduleT = TypeVar("ScheduleT", CpuSchedule, CudaSchedule)
AnySchedule = CpuSchedule | CudaSchedule

_MAX_EXACT_M = 8  # up to here the register tile has m rows, so each m is its own shape class
_MAX_SETTINGS = {"tile_rows": 32, "tile_panels": 8, "unroll": 16}  # these multiply the code size
_DEFAULT_MAX_SETTING = 1 << 40


@dataclass(frozen=True)
class MatmulProblem(ABC, Generic[ScheduleT]):
    """A matmul of one size on one device. Each backend has a subclass."""

    schedule_type: ClassVar[Any]
    omissible_settings: ClassVar[Mapping[str, Any]] = {}
    operation: str  # names the microkernel, such as "int_matmul" or "linear 4-bit integer x int8"
    m: int
    n: int
    k: int

    @property
    @abstractmethod
    def hardware_key(self) -> str:
        """The device's identity in the tuning log."""

    @abstractmethod
    def get_default_schedule(self) -> ScheduleT: ...

    @abstractmethod
    def adapt_schedule(self, schedule: ScheduleT, tuned_m: int, tuned_n: int) -> ScheduleT:
        """Adapt a schedule that was tuned for another size in the same shape class."""

    @abstractmethod
    def get_search_space(self) -> dict[str, list[Any]]:
        """Return the values that the tuner tries for each setting by default."""

    @abstractmethod
    def is_worth_searching(self, schedule: ScheduleT, default: ScheduleT) -> bool:
        """Return whether a combination from the default search space could be the fastest."""

    def get_unsupported_reason(self, schedule: ScheduleT) -> str | None:
        """Return why the device cannot run a schedule whose settings are each valid, or None if it can."""
        return None

    @property
    def shape_class(self) -> str:
        """M x N x K, each rounded to the nearest power of two."""
        m, n, k = (1 << round(math.log2(size)) for size in (self.m, self.n, self.k))
        return f"{self.m if self.m <= _MAX_EXACT_M else max(m, 2 * _MAX_EXACT_M)}x{n}x{k}"

    def validate_setting(self, name: str, value: Any) -> None:
        if name not in self.schedule_type._fields:
            settings = ", ".join(self.schedule_type._fields)
            raise ValueError(f"A schedule has no {name!r}. Its settings are: {settings}.")
        max_value = _MAX_SETTINGS.get(name, _DEFAULT_MAX_SETTING)
        if self.schedule_type.__annotations__[name] is bool:
            if not isinstance(value, bool):
                raise ValueError(f"{name} must be True or False, got {value!r}.")
        elif type(value) is not int or not 1 <= value <= max_value:
            raise ValueError(f"{name} must be an integer from 1 to {max_value:,}, got {value!r}.")

    def validate_schedule(self, settings: Any) -> ScheduleT:
        """Build a schedule from untrusted settings, which the kernels would use without bounds checks."""
        fields = self.schedule_type._fields
        if isinstance(settings, Mapping):  # logs of 0.2.0 predate the settings that have defaults
            settings = {**self.omissible_settings, **settings}
        if not isinstance(settings, Mapping) or settings.keys() != set(fields):
            raise ValueError(f"A schedule has the settings {', '.join(fields)}, got {settings!r}.")
        for name, value in settings.items():
            self.validate_setting(name, value)
        schedule: ScheduleT = self.schedule_type(**settings)
        return schedule
