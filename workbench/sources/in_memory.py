"""Read tensors that are in memory: an `nn.Module`, a state dict, or any other mapping."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from workbench.sources.quantized_checkpoints import build_already_quantized_error, reject_quantized_weights
from workbench.sources.roles import Role, infer_roles, is_head, is_module_state_dict, looks_like_state_dict
from workbench.sources.tensors import TensorEntry, Tensors, map_to_canonical_names
from workbench.sources.weights import select_weights

# Matched by class name, so that transformers' Conv1D is recognized without importing transformers.
_WEIGHT_ROLE_BY_CLASS_NAME = {
    "Linear": Role.LINEAR,
    "Conv1D": Role.TRANSPOSED_LINEAR,
    "_ConvTransposeNd": Role.TRANSPOSED_CONVOLUTION,
    "_ConvNd": Role.CONVOLUTION,
    "Embedding": Role.EMBEDDING,
    "EmbeddingBag": Role.EMBEDDING,
    "LayerNorm": Role.NORM,
    "RMSNorm": Role.NORM,
}


def open_module(model: nn.Module, everything: bool) -> Tensors:
    """Open the module's linear weights under their `state_dict` names, sharing its memory."""
    name = type(model).__name__
    entries, left_out = _open_state_dict(name, model.state_dict())
    return select_weights(name, entries, _infer_module_roles(model, entries), everything, left_out)


def open_mapping(name: str, values: Mapping[str, Any], everything: bool) -> Tensors:
    """Open the linear weights of a state dict, or every float tensor of any other mapping."""
    entries, left_out = _build_entries(name, values)
    if not (is_module_state_dict(values) or looks_like_state_dict(entries)):
        return Tensors(name, entries, left_out)
    entries, left_out = _open_state_dict(name, values)
    roles = infer_roles(entries)
    tied_head_reasons = {
        reason for key, reason in left_out.items() if is_head(key) and key.endswith("weight")
    }
    roles |= {key: Role.EMBEDDING for key in entries if f"tied to {key}" in tied_head_reasons}
    return select_weights(name, entries, roles, everything, left_out)


def _open_state_dict(name: str, state: Mapping[str, Any]) -> tuple[dict[str, TensorEntry], dict[str, str]]:
    """Return an entry for each distinct tensor, and the skip reason of every other key."""
    entries, left_out = _build_entries(name, state)
    tensors = {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}
    for key, value in tensors.items():
        if key.endswith("zero_point") or type(value).__module__.startswith("torchao"):
            raise build_already_quantized_error(name, f"see {key}")
    strided = {key: value for key, value in tensors.items() if value.layout is torch.strided}
    left_out |= {
        key: f"tied to {canonical_name}"
        for key, canonical_name in map_to_canonical_names(strided).items()
        if canonical_name != key
    }
    entries = {key: entry for key, entry in entries.items() if key not in left_out}
    reject_quantized_weights(name, entries)
    return entries, left_out


def _build_entries(name: str, values: Mapping[str, Any]) -> tuple[dict[str, TensorEntry], dict[str, str]]:
    entries, left_out = {}, {}
    for key, value in values.items():
        if str(key) in entries:
            raise ValueError(f"Two keys of {name} have the string form {str(key)!r}; rename one.")
        if isinstance(value, torch.Tensor):
            _validate_tensor(f"{key} of {name}", value)
        if isinstance(value, torch.Tensor | np.ndarray):
            entries[str(key)] = TensorEntry.from_tensor(value)
        else:
            left_out[str(key)] = f"not a tensor ({type(value).__name__})"
    return entries, left_out


def _validate_tensor(description: str, tensor: torch.Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise ValueError(f"{description} holds no data yet; load the weights first, or pass their directory.")
    if tensor.is_nested:
        raise ValueError(f"{description} is a nested tensor; pass a dict of the tensors from its unbind().")


def _infer_module_roles(model: nn.Module, entries: dict[str, TensorEntry]) -> dict[str, Role]:
    roles = infer_roles(entries)
    for path, layer in model.named_modules():
        key = f"{path}.weight".removeprefix(".")
        base_class_roles = (_WEIGHT_ROLE_BY_CLASS_NAME.get(base.__name__) for base in type(layer).__mro__)
        role = next(filter(None, base_class_roles), None)
        if role and key in roles and roles[key] is not Role.HEAD:
            roles[key] = role
    for key, _ in model.named_buffers():
        if roles.get(key) is Role.LINEAR and not key.endswith("weight"):  # a mask or a table of constants
            roles[key] = Role.OTHER
    return roles
