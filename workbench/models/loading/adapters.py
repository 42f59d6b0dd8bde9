"""Models wrapped by PEFT, whose base layers are quantized and whose adapters stay dense.

PEFT is not imported: its wrappers are recognized by their attributes.
"""

from typing import Any

from torch import nn

_MODEL_PREFIX = "base_model.model."
_LAYER_SUFFIXES = (".base_layer", ".original_module")


def get_base_model(model: nn.Module) -> Any:
    """Return the model inside a `PeftModel`, with its adapters injected, or `model` itself."""
    wrapper: Any = model
    return wrapper.get_base_model() if hasattr(type(model), "get_base_model") else model


def get_wrapped_layer(module: Any) -> Any:
    """Return the layer inside an adapter layer or a `modules_to_save` wrapper, or `module` itself."""
    if type(module).__module__.startswith("peft.") or hasattr(type(module), "adapter_layer_names"):
        for name in ("base_layer", "original_module"):
            if name in module._modules:
                return get_wrapped_layer(module._modules[name])
    return module


def find_adapter_modules(model: nn.Module) -> set[nn.Module]:
    """Return the modules that PEFT added: the wrappers, and their children other than the wrapped layers."""
    adapter_modules: set[nn.Module] = set()
    for module in model.modules():
        if (wrapped := get_wrapped_layer(module)) is not module:
            adapter_modules |= set(module.modules()) - set(wrapped.modules())
    if isinstance(prompt_encoder := model._modules.get("prompt_encoder"), nn.ModuleDict):
        adapter_modules |= set(prompt_encoder.modules())
    return adapter_modules


def find_parameter_targets(model: nn.Module) -> set[nn.Module]:
    """Return the modules in which an adapter with `target_parameters` replaces a parameter on each call."""
    return {get_wrapped_layer(m) for m in model.modules() if type(m).__name__ == "ParamWrapper"}


def strip_wrapper_names(name: str) -> str:
    """Return the name that a layer or a parameter had before PEFT wrapped the model."""
    for suffix in _LAYER_SUFFIXES:
        name = name.replace(suffix, "")
    return name.removeprefix(_MODEL_PREFIX)
