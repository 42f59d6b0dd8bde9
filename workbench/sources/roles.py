"""Infer the role of each tensor of a model from its name and shape."""

import re
from collections.abc import Iterator, Mapping
from enum import StrEnum

from workbench.sources.tensors import TensorEntry


class Role(StrEnum):
    """The function of a tensor in its model. The value is the reason that `left_out` reports."""

    LINEAR = "linear weight"
    TRANSPOSED_LINEAR = "linear weight stored in x out"
    CONVOLUTION = "convolution weight"
    TRANSPOSED_CONVOLUTION = "transposed convolution"
    EMBEDDING = "embedding"
    HEAD = "output head"
    NORM = "norm"
    BIAS = "bias"
    MASK = "attention mask"
    FACTOR = "factor of a parametrized weight"
    TRAINING_STATE = "saved beside the model"
    OTHER = "not a weight matrix"


_STANDARD_PARAMETER = re.compile(
    r"\.(weight|bias|gamma|beta|running_mean|running_var|num_batches_tracked)$"
    r"|(^|\.)((weight|bias)_[ih]h_l\d+(_reverse)?|in_proj_(weight|bias))$"
)
_MASK = re.compile(r"(attn|attention)\.(masked_)?bias$|[._]mask$")
_FACTOR = re.compile(r"\.weight_[guv]$|parametrizations\.")
_NORM = re.compile(r"norm|^(ln|bn)(_|\d|$)")
_EMBEDDING = re.compile(
    r"embed|(^|_)(embd?|token|tokens)$|^(token_types|wte|wpe|shared|relative_attention_bias)$"
)
_PROJECTION = re.compile(r"proj|mapping|linear|dense")
_HEAD = re.compile(
    r"(^|\.)(lm_head|embed_out)\.|^(cls|classifier|classification_head|score|qa_outputs|vocab_projector)\."
    r"|^(head|head\.fc|fc|output|proj_out|output_projection)\.weight$"
)
_EXPERTS = re.compile(r"expert|moe|_exps\.|\.attn_[kv]_b\.")  # the last two are GGUF's stacks
_WRAPPER = re.compile(r"^((module|_orig_mod)\.)+")  # added by DataParallel and torch.compile
_GPT2_LAYER = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")
_GPT2_EXPANSION_FACTORS = {"c_attn": 3, "c_fc": 4}


def looks_like_model(entries: Mapping[str, TensorEntry]) -> bool:
    """Return whether the names are those of a model's parameters, rather than user-defined."""
    standard_entries = [entry for name, entry in entries.items() if _STANDARD_PARAMETER.search(name)]
    return 3 * len(standard_entries) > 2 * len(entries) and any(
        len(entry.shape) > 1 for entry in standard_entries
    )


def is_module_state_dict(value: object) -> bool:
    """Return whether `value` came from `nn.Module.state_dict`. The attribute survives torch.save."""
    return isinstance(value, Mapping) and hasattr(value, "_metadata")


def looks_like_state_dict(entries: Mapping[str, TensorEntry]) -> bool:
    """Apply `looks_like_model`, but exclude dicts of out x in weights and of activations by weight name."""
    has_vector = any(
        len(entry.shape) == 1 for name, entry in entries.items() if _STANDARD_PARAMETER.search(name)
    )
    has_matrix = any(len(entry.shape) > 1 for entry in entries.values())
    if has_vector and has_matrix and all("." in name for name in entries):  # other names may be unusual
        return True
    if not looks_like_model(entries):
        return False
    if not {Role.BIAS, Role.NORM, Role.EMBEDDING}.isdisjoint(infer_roles(entries).values()):
        return True
    expansion_layers = [name for name in entries if name.endswith(("c_attn.weight", "c_fc.weight"))]
    return bool(expansion_layers) and all(
        len(entries[name].shape) == 2 and _is_stored_transposed(name, entries) for name in expansion_layers
    )


def infer_roles(entries: Mapping[str, TensorEntry]) -> dict[str, Role]:
    roles = {
        name: _refine_by_bias(_infer_role(name, entry.shape), name, entries)
        for name, entry in entries.items()
    }
    gpt2_layers = [name for name in entries if _GPT2_LAYER.search(name) and len(entries[name].shape) == 2]
    # A square weight does not reveal its layout, so it follows the other weights of its ModuleList.
    transposed_layer_lists = {
        _get_layer_list_name(name) for name in gpt2_layers if _is_stored_transposed(name, entries)
    }
    transposed_names = [name for name in gpt2_layers if _get_layer_list_name(name) in transposed_layer_lists]
    return roles | dict.fromkeys(
        [*transposed_names, *_find_transposed_experts(entries)], Role.TRANSPOSED_LINEAR
    )


def is_head(name: str) -> bool:
    return bool(_HEAD.search(_WRAPPER.sub("", name)))


def _find_transposed_experts(entries: Mapping[str, TensorEntry]) -> Iterator[str]:
    """Yield the weights stored as experts x in x out (Llama 4, gpt-oss), by the fused gate-up axis."""
    for name, up_entry in entries.items():
        down_name = name.replace("gate_up_proj", "down_proj")
        if down_name != name and down_name in entries and len(up_entry.shape) == 3:
            expert_count, hidden_size, gate_up_size = up_entry.shape
            if entries[down_name].shape == (expert_count, gate_up_size / 2, hidden_size):
                yield from (name, down_name)


def _infer_role(name: str, shape: tuple[int, ...]) -> Role:
    *parents, leaf = name.lower().split(".")
    layer = parents[-1] if parents else ""
    named_parents = [parent for parent in parents if not parent.isdigit()]  # not the indices of a ModuleList
    label = "".join(named_parents[-1:]) if leaf == "weight" else leaf
    if _MASK.search(name) and len(shape) != 1:
        return Role.MASK
    if "bias" in leaf:
        return Role.BIAS
    if _NORM.search(layer):
        return Role.NORM
    if len(shape) < 2:
        return Role.NORM if leaf in ("weight", "running_mean", "running_var") else Role.OTHER
    if "quantized_weight" in parents:  # the scales of a layer that this package quantized
        return Role.OTHER
    if _FACTOR.search(name):
        return Role.FACTOR
    if is_head(name):
        return Role.HEAD
    if leaf == "weight" and len(shape) > 2:
        return Role.LINEAR if len(shape) == 3 and _EXPERTS.search(name) else Role.CONVOLUTION
    if _EMBEDDING.search(label) and not _PROJECTION.search(label):
        return Role.EMBEDDING
    is_padded_vector = sum(size > 1 for size in shape) < 2
    return Role.OTHER if is_padded_vector and leaf != "weight" else Role.LINEAR


def _refine_by_bias(role: Role, name: str, entries: Mapping[str, TensorEntry]) -> Role:
    """Correct `role` using the layer's bias, whose length identifies the weight's output axis."""
    if role not in (Role.LINEAR, Role.CONVOLUTION, Role.EMBEDDING) or name.rpartition(".")[2] != "weight":
        return role
    shape, bias = entries[name].shape, entries.get(name.removesuffix("weight") + "bias")
    if bias is not None and bias.shape == shape:
        return Role.NORM
    if role is Role.EMBEDDING:
        return Role.LINEAR if bias is not None and bias.shape == shape[:1] else role
    if bias is None or bias.shape != shape[1:2] or shape[0] == shape[1]:
        return role
    if role is Role.CONVOLUTION:
        return Role.TRANSPOSED_CONVOLUTION
    return Role.TRANSPOSED_LINEAR if len(shape) == 2 else role


def _get_layer_list_name(name: str) -> str:
    """Return the name of the enclosing ModuleList: "transformer.h" for "transformer.h.0.mlp.weight"."""
    match = re.match(r"(.*?)\.\d+\.", name)
    return match[1] if match else ""


def _is_stored_transposed(name: str, entries: Mapping[str, TensorEntry]) -> bool:
    """Return whether the shapes prove GPT-2's in x out layout. StarCoder uses the same names for Linear."""
    row_count, column_count = entries[name].shape
    layer = name.removesuffix(".weight")
    if bias := entries.get(f"{layer}.bias"):
        return row_count != column_count and bias.shape == (column_count,)
    return column_count == row_count * _GPT2_EXPANSION_FACTORS.get(layer.rpartition(".")[2], 0)
