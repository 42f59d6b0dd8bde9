"""Reject arguments that would have no effect, since ignoring them would misreport what was measured."""

from collections.abc import Collection, Mapping
from typing import Any

from workbench import schemes
from workbench.methods.layer_config import LayerConfig, parse_layer_config, parse_method
from workbench.schemes import Scheme, SchemeLike


def parse_choice(name: Any, method: str | None = None, activations: SchemeLike | None = None) -> LayerConfig:
    """Call `parse_layer_config`, but reject "dense" with a method or activations, which it would drop."""
    parsed = parse_layer_config(name, method, activations)
    if parsed.scheme is None and isinstance(name, str) and ("+" in name or "," in name):
        raise ValueError(
            f"A dense layer takes no method or activations, got {name!r}. To measure quantized activations "
            'alone, call evaluate(model, "dense", activations=...).'
        )
    return parsed


def validate_defaults_apply(
    choices: Collection[LayerConfig], method: str | None, activations: SchemeLike | None
) -> None:
    """Raise unless `method` and `activations` are each used by at least one of `choices`."""
    reason = "has no effect, because every layer or scheme that it applies to is dense or names its own"
    methods = {"rtn", *(config.method for config in choices)}
    if method is not None and str(parse_method(method)) not in methods:
        raise ValueError(f"The method {method!r} {reason} method.")
    if activations is not None and schemes.scheme(activations) not in {c.activations for c in choices}:
        raise ValueError(f"activations={str(activations)!r} {reason} activations.")


def validate_calibration_is_used(calibration: Any, plans: Collection[Any], method: Any) -> None:
    """Raise if `calibration` is given but no method is named, so that weights are only rounded to nearest."""
    if calibration is not None and method is None and not any(map(_names_method, plans)):
        raise ValueError(
            "calibration= has no effect, because no method is named and the default, 'rtn', uses no data. "
            "Name a method such as 'gptq', or remove calibration=."
        )


def _names_method(plan: Any) -> bool:
    if isinstance(plan, Mapping):
        return any(map(_names_method, plan.values()))
    if isinstance(plan, LayerConfig | Scheme | str | None):
        return parse_layer_config(plan).method != "rtn" or "rtn" in str(plan)
    return not callable(plan)  # a plan or a table has a method column, and a model has none
