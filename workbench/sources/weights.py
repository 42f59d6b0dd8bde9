"""Select a model's linear weights and convert their layout to out x in."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod

import torch

from workbench.ops.arrays import Array, as_tensor
from workbench.sources.roles import Role
from workbench.sources.tensors import TensorEntry, Tensors

WEIGHT_ROLES = {Role.LINEAR, Role.TRANSPOSED_LINEAR, Role.CONVOLUTION}


def select_weights(
    name: str,
    entries: Mapping[str, TensorEntry],
    roles: Mapping[str, Role],
    everything: bool,
    left_out: Mapping[str, str] | None = None,
) -> Tensors:
    """Select the weights (or `everything`), and add the other entries to `left_out`."""
    # In a model of one layer, such as a linear probe, the head is the only weight.
    selected_roles = WEIGHT_ROLES if any(roles[key] in WEIGHT_ROLES for key in entries) else {Role.HEAD}
    selected_entries, skip_reasons = {}, dict(left_out or {})
    for key, entry in entries.items():
        role = roles[key]
        if (
            everything or role in selected_roles or not entry.is_float
        ):  # Tensors names the dtype as the reason
            selected_entries[key] = _to_out_by_in(entry, role)
        else:
            skip_reasons[key] = role.value
    return Tensors(name, selected_entries, skip_reasons)


def _to_out_by_in(entry: TensorEntry, role: Role) -> TensorEntry:
    if role is Role.TRANSPOSED_LINEAR:
        return transpose_entry(entry)
    return (
        reshape_entry(entry, (entry.shape[0], prod(entry.shape[1:]))) if role is Role.CONVOLUTION else entry
    )


def transpose_entry(entry: TensorEntry) -> TensorEntry:
    """Swap the last two axes."""
    rank = len(entry.shape)
    return permute_entry(entry, (*range(rank - 2), rank - 1, rank - 2))


def permute_entry(entry: TensorEntry, axes: tuple[int, ...]) -> TensorEntry:
    shape = tuple(entry.shape[axis] for axis in axes)
    return replace(entry, shape=shape, read=partial(_read_permuted, entry.read, axes))


def reshape_entry(entry: TensorEntry, shape: tuple[int, ...]) -> TensorEntry:
    return replace(entry, shape=shape, read=partial(_read_reshaped, entry.read, shape))


def _read_permuted(read: Callable[[], Array], axes: tuple[int, ...]) -> torch.Tensor:
    return _read_dense(read).permute(axes)


def _read_reshaped(read: Callable[[], Array], shape: tuple[int, ...]) -> torch.Tensor:
    return _read_dense(read).reshape(shape)


def _read_dense(read: Callable[[], Array]) -> torch.Tensor:
    """Read a tensor that supports views. One on an unsupported device, such as MPS, stays there."""
    values = read()
    if isinstance(values, torch.Tensor) and not (values.is_cpu or values.is_cuda):
        return values
    return as_tensor(values)
