"""Open the files of a checkpoint as one mapping of tensors."""

import re
from pathlib import Path
from typing import Any

from workbench.sources.checkpoint_files import (
    SAFETENSORS_WEIGHTS_NAME,
    CheckpointFiles,
    find_checkpoint_files,
    read_json_object,
)
from workbench.sources.files import read_file
from workbench.sources.quantized_checkpoints import reject_quantized_config, reject_quantized_weights
from workbench.sources.roles import Role, infer_roles, looks_like_model
from workbench.sources.scaled_weights import apply_scales, is_fp8_config
from workbench.sources.stored import Contents
from workbench.sources.tensors import Tensors
from workbench.sources.weights import select_weights

__all__ = ["CONFIG_NAME", "SAFETENSORS_WEIGHTS_NAME", "open_checkpoint", "read_validated_config"]

CONFIG_NAME = "config.json"


def open_checkpoint(path: Path, name: str, everything: bool) -> Tensors:
    """Open a model's linear weights, or every float tensor of a file that is not a model."""
    directory = path if path.is_dir() else path.parent
    # config.json does not describe an unrelated file in the same directory.
    config_applies = path.is_dir() or path.name.startswith(("model", "pytorch_model"))
    has_config = config_applies and (directory / CONFIG_NAME).is_file()
    config = read_validated_config(directory, name) if has_config else {}
    contents = _read_checkpoint_files(find_checkpoint_files(path))
    apply_scales(name, contents, config)
    entries, roles = contents.entries, contents.roles
    reject_quantized_weights(name, entries)

    model_entries = {
        key: entry for key, entry in entries.items() if roles.get(key) is not Role.TRAINING_STATE
    } or entries
    if has_config or contents.is_model or looks_like_model(model_entries):
        return select_weights(name, entries, infer_roles(entries) | roles, everything, contents.left_out)
    selected_entries = entries if everything else model_entries
    return Tensors(
        name,
        selected_entries,
        contents.left_out | {key: roles[key].value for key in entries if key not in selected_entries},
    )


def read_validated_config(directory: Path, name: str, allow_fp8: bool = True) -> dict[str, Any]:
    """Read config.json, and raise ValueError if it declares an unsupported quantization."""
    config = read_json_object(directory / CONFIG_NAME)
    if not (allow_fp8 and is_fp8_config(config.get("quantization_config"))):
        reject_quantized_config(name, config)
    return config


def _read_checkpoint_files(files: CheckpointFiles) -> Contents:
    merged = Contents()
    for path in files.paths:
        contents = read_file(path)
        if duplicate_names := contents.entries.keys() & merged.entries.keys():
            raise ValueError(
                f"{path} and a sibling file both contain {min(duplicate_names)}; pass just one of them."
            )
        merged.entries |= contents.entries
        merged.left_out |= contents.left_out
        merged.roles |= contents.roles
        merged.is_model |= contents.is_model
    if missing_names := files.weight_map.keys() - merged.entries.keys() - merged.left_out.keys():
        key = min(missing_names)
        raise ValueError(
            f"The shard {files.weight_map[key]} lacks {key}, which its index lists; download both again."
        )
    merged.entries = {
        name: merged.entries[name] for name in sorted(merged.entries, key=_build_natural_sort_key)
    }
    return merged


def _build_natural_sort_key(name: str) -> str:
    """Return a key that sorts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
