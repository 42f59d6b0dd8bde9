"""Split a mixture of experts into one Linear per matrix, so that experts are quantized like other layers.

transformers stacks a layer's experts into 3-D parameters, which hold nearly all of such a model's weights.
"""

import copy
from typing import Any

import torch
from torch import nn

from workbench.models.loading.layers import get_own_tensors


def split_experts(model: nn.Module) -> nn.Module:
    """Return a copy with split experts that shares `model`'s tensors, or `model` if none are stacked."""
    # PEFT's `target_parameters` wraps a module as its `base_layer`, and needs the stacked parameter.
    modules = ((name, module) for name, module in model.named_modules() if not name.endswith(".base_layer"))
    stacked_modules = {name: module for name, module in modules if name and _can_split(module)}
    if not stacked_modules:
        return model
    memo = {id(x): x for module in model.modules() for x in get_own_tensors(module)}
    result = copy.deepcopy(model, memo)
    for name in stacked_modules:
        result.set_submodule(name, SplitExperts(result.get_submodule(name)))
    return result


class SplitExperts(nn.Module):
    """One child per expert, named by index, and `gating`: transformers' module without its weights."""

    gating: Any

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.num_experts = len(stacked.down_proj)
        self._up_name = "gate_up_proj" if stacked.has_gate else "up_proj"
        names = self._up_name, "down_proj"
        for expert_index in range(self.num_experts):
            self.add_module(
                str(expert_index),
                nn.ModuleDict({name: _build_expert_linear(stacked, name, expert_index) for name in names}),
            )
        for name in names:
            delattr(stacked, name)
            if stacked.has_bias:
                delattr(stacked, f"{name}_bias")
        self.gating = stacked
        self.train(stacked.training)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        activation = self.gating._apply_gate if self.gating.has_gate else self.gating.act_fn
        output = torch.zeros_like(hidden_states)
        # With multiple tokens, call even unrouted experts, so that calibration sees a fixed call sequence.
        expert_indices = set(top_k_index[0].tolist()) if len(hidden_states) == 1 else range(self.num_experts)
        for expert_index in expert_indices:
            expert: Any = self._modules[str(expert_index)]
            token_indices, top_k_positions = torch.where(top_k_index == expert_index)
            expert_output = expert["down_proj"](
                activation(expert[self._up_name](hidden_states[token_indices]))
            )
            output.index_add_(
                0,
                token_indices,
                (expert_output * top_k_weights[token_indices, top_k_positions, None]).to(output.dtype),
            )
        return output


def _can_split(module: Any) -> bool:
    """Check the flags of transformers' `use_experts_implementation`, which imply `SplitExperts.forward`."""
    attributes = vars(module)
    if not (type(module).__module__.startswith("transformers.") and "has_gate" in attributes):
        return False
    is_unsupported = attributes.get("has_post_expert_norm") or attributes.get("_is_expert_parallel")
    is_patched = module._forward_hooks or module._forward_pre_hooks or "forward" in attributes
    down_proj = module._parameters.get("down_proj")
    return not (is_unsupported or is_patched) and type(down_proj) is nn.Parameter and down_proj.itemsize > 1


def _build_expert_linear(stacked: Any, name: str, expert_index: int) -> nn.Linear:
    def slice_parameter(stack: torch.Tensor, transpose: bool = False) -> nn.Parameter:
        expert_slice = stack.detach()[expert_index]
        return nn.Parameter(
            expert_slice.T if transpose else expert_slice,
            stack.requires_grad and not expert_slice.is_inference(),
        )

    weight = slice_parameter(getattr(stacked, name), stacked.is_transposed)
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = weight
    if stacked.has_bias:
        linear.bias = slice_parameter(getattr(stacked, f"{name}_bias"))
    return linear
