"""Check that a model rebuilt from its config has the same modules as the model being exported."""

import copy
from typing import Any

import torch
from torch import nn

from workbench.models.inference.modules import QuantizedLayer
from workbench.models.loading.experts import SplitExperts

_MERGE_ADVICE = "merge any adapter into the weights before quantizing, as with PEFT's merge_and_unload()"


def get_architecture_class(model: nn.Module) -> Any:
    """Return the class that a loader builds: for a user's subclass, its base class in transformers."""
    bases = (base for base in type(model).__mro__ if base.__module__.startswith("transformers.models."))
    return next(bases, type(model))


def build_meta_model(model: Any) -> Any:
    with torch.device("meta"):
        return get_architecture_class(model)(copy.deepcopy(model.config))


def find_architecture_mismatch(model: nn.Module) -> str | None:
    """Describe the first difference from the model that the config specifies, or return None."""
    if not any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
        advice = f"; {_MERGE_ADVICE}" if hasattr(model, "peft_config") else ""
        return f"it supports only models of transformers, got {type(model).__name__}{advice}"
    reference = build_meta_model(model)
    prefix = f"a {type(reference).__name__} that is built from its config"
    if type(model).forward is not type(reference).forward:
        return f"{prefix} would not have the forward() of {type(model).__name__}"
    modules = dict(model.named_modules(remove_duplicate=False))
    reference_modules = dict(reference.named_modules(remove_duplicate=False))
    # Split experts are rebuilt on loading. A module that is None is disabled, as BERT's pooler can be.
    skipped_prefixes = tuple(f"{name}." for name in reference_modules if _is_split_or_disabled(name, modules))
    shapes, reference_shapes = (
        {key: shape for key, shape in _get_shapes(module).items() if not key.startswith(skipped_prefixes)}
        for module in (model, reference)
    )
    if extra_keys := shapes.keys() - reference_shapes.keys():
        return f"{prefix} has no {min(extra_keys)}, so the loader would discard it; {_MERGE_ADVICE}"
    for key, shape in reference_shapes.items():
        if shapes.get(key) != shape:
            return f"{prefix} has {key} of shape {shape}, got {shapes.get(key)}; update the config"
    for name, reference_module in reference_modules.items():
        if name and name in modules and not _is_equivalent(modules[name], reference_module):
            expected_type, actual_type = type(reference_module).__name__, type(modules[name]).__name__
            return f"{prefix} has a {expected_type} as {name}, got a {actual_type}"
    return None


def _is_split_or_disabled(name: str, modules: dict[str, nn.Module]) -> bool:
    parent, _, leaf = name.rpartition(".")
    return isinstance(modules.get(name), SplitExperts) or getattr(modules.get(parent), leaf, False) is None


def _is_equivalent(module: nn.Module, reference_module: nn.Module) -> bool:
    """Compare classes by name, because torch creates a class for each parametrized module."""
    base_names = [base.__name__ for base in type(module).__mro__]
    return isinstance(module, QuantizedLayer | SplitExperts) or type(reference_module).__name__ in base_names


def _get_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the shapes by state dict key, with each quantized layer's weight as if it were dense."""
    shapes = {
        key: tuple(getattr(tensor, "shape", ()))
        for key, tensor in model.state_dict().items()
        if "quantized_weight" not in key.split(".")
    }
    return shapes | {
        f"{name}.weight": tuple(module.weight_shape)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, QuantizedLayer)
    }
