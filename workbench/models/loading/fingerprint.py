"""A digest of everything that determines a model's output, used as a cache key."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from workbench.jobs.hashing import hash_content

# These record where a model came from or what was called on it, not what it computes.
_IGNORED_NAMES = {"name_or_path", "_name_or_path", "base_model_name_or_path", "dtype", "architectures"}
_IGNORED_NAMES |= {"training", "_is_hf_initialized", "_output_capturing_hooks_installed"}
_MODULE_INTERNALS = vars(nn.Module()).keys()


def compute_fingerprint(model: nn.Module) -> str:
    """Hash the tensors, the config, and each module's class, scalar attributes and hooks.

    `model` is float32, so the result does not depend on the dtype in which it was loaded.
    """
    tensors = {name: x for name, x in model.state_dict().items() if isinstance(x, torch.Tensor)}
    for name, buffer in model.named_buffers():
        # Rounded, because `model.bfloat16()` rounds rotary frequencies that no checkpoint stores.
        tensors.setdefault(name, buffer.bfloat16() if buffer.is_floating_point() else buffer)
    config: Any = getattr(model, "config", None)
    settings = _filter_settings(config.to_dict()) if hasattr(config, "to_dict") else None
    description = json.dumps([settings, *_describe_modules(model)], default=str)
    return hash_content(description, *tensors, *tensors.values())


def _describe_modules(model: nn.Module) -> Iterator[list[Any]]:
    for name, module in model.named_modules():
        attributes = {key: x for key, x in vars(module).items() if key not in _MODULE_INTERNALS}
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        functions = [_get_function_name(function) for function in (module.forward, *hooks)]
        # transformers adds its recorders when hidden states are first requested.
        functions = [function for function in functions if "output_capturing" not in function]
        yield [name, type(module).__qualname__, functions, _filter_settings(attributes)]


def _get_function_name(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def _filter_settings(value: Any) -> Any:
    """Keep numbers, strings and containers of them, in a canonical order. Other objects become None."""
    if isinstance(value, dict):
        entries = ((str(k), _filter_settings(x)) for k, x in value.items() if k not in _IGNORED_NAMES)
        return sorted((entry for entry in entries if entry[1] is not None), key=lambda entry: entry[0])
    if isinstance(value, list | tuple):
        return [_filter_settings(element) for element in value]
    return value if isinstance(value, int | float | str) else None
