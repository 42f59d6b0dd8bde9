"""The projections that vLLM concatenates into one GEMM, which must share a scheme and a tensor scale."""

from collections import defaultdict
from collections.abc import Iterable

# Sibling modules, from the `packed_modules_mapping` and `stacked_params_mapping` of vLLM's models.
_FUSED_NAMES = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_GROUP_INDEX = {name: index for index, names in enumerate(_FUSED_NAMES) for name in names}


def group_fused_projections(layer_names: Iterable[str]) -> list[list[str]]:
    """Partition `layer_names`, in order. A layer that is fused with no other forms a group of one."""
    groups: dict[str | tuple[str, int], list[str]] = defaultdict(list)
    for name in layer_names:
        parent, _, leaf = name.rpartition(".")
        groups[(parent, _GROUP_INDEX[leaf]) if leaf in _GROUP_INDEX else name].append(name)
    return list(groups.values())
