"""The configuration of one layer: a weight scheme, a calibration method and an activation scheme."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from workbench import schemes
from workbench.methods.base import RoundingMethod
from workbench.methods.registry import ROUNDING_METHODS, SCALING_METHODS
from workbench.ops.tensors import compute_stored_bytes
from workbench.schemes import Scheme, SchemeLike

DENSE = "dense"
HADAMARD_SIZE = 512
INPUT_SCALE_BYTES = 4
# Conventional names for pairs of a weight scheme and an activation scheme.
WEIGHT_ACTIVATION_PRESETS = {
    "w8a16": ("int8", None),
    "w8a8": ("int8", "int8"),
    "w4a16": ("int4-g128", None),
    "w4a8": ("int4-g128", "int8"),
    "w4a4": ("int4-g128", "int4-g128"),
    "fp8": ("e4m3", "e4m3"),
}


class Method(NamedTuple):
    """The steps of a calibration method, in execution order."""

    scaling: str | None = None
    rotates: bool = False
    rounding: str = "rtn"

    def __str__(self) -> str:
        steps = [self.scaling, "hadamard" * self.rotates, self.rounding * (self.rounding != "rtn")]
        return "+".join(filter(None, steps)) or "rtn"

    @property
    def rounding_method(self) -> RoundingMethod:
        return ROUNDING_METHODS[self.rounding]

    @property
    def is_calibrated(self) -> bool:
        """Whether the steps do more than `quantize` does, which includes rotation."""
        return self.scaling is not None or self.rounding != "rtn"

    @property
    def needs_inputs(self) -> bool:
        rounding = self.rounding_method
        return self.scaling is not None or rounding.needs_inputs or rounding.needs_hessian


@cache
def parse_method(name: str) -> Method:
    """Parse step names that are joined by "+" in any order, such as "awq+gptq"."""
    steps = [step.strip().lower() for step in name.split("+")]
    known_steps = (*SCALING_METHODS, "hadamard", *ROUNDING_METHODS)
    if unknown := [step for step in steps if step not in known_steps]:
        raise ValueError(
            f"Unknown method {unknown[0]!r}. Join any of these with '+': {', '.join(known_steps)}."
        )

    def select_step(registry: Collection[str]) -> str | None:
        matches = [step for step in steps if step in registry]
        if len(matches) > 1:
            raise ValueError(f"method must have only one of: {', '.join(registry)}; got {name!r}.")
        return matches[0] if matches else None

    return Method(select_step(SCALING_METHODS), "hadamard" in steps, select_step(ROUNDING_METHODS) or "rtn")


@dataclass(frozen=True)
class LayerConfig:
    """Created by `parse_layer_config`. A scheme of None leaves the layer dense."""

    scheme: Scheme | None
    method: str = "rtn"
    activations: Scheme | None = None

    def __str__(self) -> str:
        suffix = f", {self.activations} activations" if self.activations else ""
        return f"{self.scheme or DENSE}{f' + {self.method}' * (self.method != 'rtn')}{suffix}"

    @property
    def steps(self) -> Method:
        return parse_method(self.method)

    @property
    def scales_inputs(self) -> bool:
        return self.steps.scaling is not None

    @property
    def needs_hessian(self) -> bool:
        """The diagonal of a rotated Hessian depends on the whole original Hessian."""
        rounding = self.steps.rounding_method
        return rounding.needs_hessian or (rounding.needs_inputs and self.stored_scheme.rotate > 0)

    @property
    def stored_scheme(self) -> Scheme:
        """The scheme of the packed weight, including the method's rotation."""
        assert self.scheme is not None
        needs_rotation = self.steps.rotates and not self.scheme.rotate
        return schemes.scheme(self.scheme, rotate=HADAMARD_SIZE) if needs_rotation else self.scheme

    def compute_stored_bytes(self, shape: tuple[int, int], channels: int, dense_bits: int) -> int:
        """Return the size of the weight with its qparams, plus any scales of its input `channels`."""
        if self.scheme is None:
            return math.prod(shape) * dense_bits // 8
        return compute_stored_bytes(self.scheme, shape) + self.scales_inputs * channels * INPUT_SCALE_BYTES


def parse_layer_config(
    scheme: LayerConfig | SchemeLike | None, method: str | None = None, activations: SchemeLike | None = None
) -> LayerConfig:
    """Parse a scheme, "dense" or a printed config, such as "int4-g64 + gptq, int8 activations"."""
    if isinstance(scheme, LayerConfig):
        scheme = str(scheme)
    if isinstance(scheme, str):
        scheme, method, activations = _split_config_string(scheme, method, activations)
    if scheme is None or (isinstance(scheme, str) and scheme.strip().lower() == DENSE):
        return LayerConfig(None)
    if not isinstance(method, str | None):
        raise TypeError(f"method must be a name such as 'gptq' or 'awq+gptq', got {method!r}.")
    activation_scheme = None if activations is None else schemes.scheme(activations)
    return LayerConfig(schemes.scheme(scheme), str(parse_method(method or "rtn")), activation_scheme)


def get_stored_scheme(name: SchemeLike) -> Scheme:
    """Return the packed weight's scheme for a scheme or a name with a method, such as "int4 + gptq"."""
    has_method = isinstance(name, str) and "+" in name
    return parse_layer_config(name).stored_scheme if has_method else schemes.scheme(name)


def _split_config_string(
    text: str, method: str | None, activations: SchemeLike | None
) -> tuple[str, str | None, SchemeLike | None]:
    """Split `text` into scheme, method and activations. Values in `text` override the arguments."""
    if text.endswith(" activations") and ", " in text:
        text, _, activations = text.removesuffix(" activations").rpartition(", ")
    levels_end = text.find("]") + 1  # a code book's levels may contain a plus sign
    name, _, steps = text[levels_end:].partition("+")
    name = text[:levels_end] + name
    name, preset_activations = WEIGHT_ACTIVATION_PRESETS.get(name.strip().lower(), (name, None))
    return name, steps or method, preset_activations or activations
