"""Evaluate weights that a module computes: parametrizations, and torch's weight-norm and pruning hooks."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def compute_tensor(module: nn.Module, name: str) -> Any:
    """Return the tensor `name` as `module`'s forward would use it in evaluation mode, or None.

    `module` is not modified.
    """
    if parametrize.is_parametrized(module, name):
        return trace_parametrizations(module, name)[-1]
    # These hooks refresh the attribute only on a forward call, so it may be stale.
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm) and hook.name == name:
            return hook.compute_weight(module)
        if isinstance(hook, SpectralNorm) and hook.name == name:
            return hook.compute_weight(module, do_power_iteration=False)
        if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
            return hook.apply_mask(module)  # type: ignore[no-untyped-call]
    return getattr(module, name, None)


@torch.no_grad()
def trace_parametrizations(module: Any, name: str) -> list[torch.Tensor]:
    """Return the input of each parametrization of the tensor `name`, in order, followed by the result."""
    chain, inputs = module.parametrizations[name], []
    # Observers and power iterations update their buffers on every call.
    buffers = {key: buffer.clone() for key, buffer in chain.named_buffers()}
    with ExitStack() as cleanup:
        for submodule in chain.modules():
            cleanup.callback(setattr, submodule, "training", submodule.training)
            submodule.training = False
        for parametrization in chain:
            cleanup.enter_context(
                parametrization.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
            )
        result = torch.func.functional_call(chain, buffers, ())
    return [*inputs, result]
