"""Read the dtype and the auxiliary files of the checkpoint that a model was loaded from."""

import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from workbench.models.loading.pretrained import get_pinned_name
from workbench.sources import hub
from workbench.sources.checkpoints import CONFIG_NAME, open_checkpoint

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_PATTERNS = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "chat_template.jinja", "additional_chat_templates/*"),
)
_TOP_LEVEL_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", "*.spm", "*.tiktoken", "*.codes", "*.py")
_LICENSE_PATTERNS = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
# The numbered subdirectories are sentence-transformers' pooling and projection modules.
_SUBDIRECTORY_PATTERNS = ("additional_chat_templates/*", "[0-9]_*/*", "*_tokenizer/*")
# These describe the source's weights, or the run that trained them.
_EXCLUDED_PATTERNS = (CONFIG_NAME, GENERATION_CONFIG, "*.index.json", "adapter_*", "trainer_state.json", ".*")


def get_source_dtype(model: Any) -> torch.dtype:
    """Return the model's dtype, or its checkpoint's if `load_model` upcast it to float32."""
    dtype: torch.dtype = model.dtype
    return getattr(model, "checkpoint_dtype", dtype) if dtype is torch.float32 else dtype


def get_hub_name(model: Any) -> str:
    """Return the hub name, with the loaded commit if known, or "" for a model that is not from the hub."""
    name: str = model.name_or_path
    is_local = hasattr(model, "checkpoint_directory") or Path(name).exists()
    return get_pinned_name(model) or (name if hub.is_hub_name(name) and not is_local else "")


def get_source_paths(model: Any) -> list[Path]:
    """Return the checkpoint's directory, if it is local and still exists."""
    path = getattr(model, "checkpoint_directory", None) or getattr(model, "name_or_path", None)
    return [Path(path).expanduser()] if path and Path(path).expanduser().is_dir() else []


def fetch_source_directory(model: Any) -> Path | None:
    """Return the directory with the checkpoint's auxiliary files, or None if the model has no checkpoint."""
    if hub_name := get_hub_name(model):
        try:
            snapshot = hub.resolve_snapshot(hub_name)
        except FileNotFoundError:  # name_or_path can be any label
            return None
        snapshot.download_files([*_TOP_LEVEL_PATTERNS, *_LICENSE_PATTERNS])
        return snapshot.download_files(list(_SUBDIRECTORY_PATTERNS))
    return next(iter(get_source_paths(model)), None)


def list_auxiliary_files(source_directory: Path, include_tokenizer: bool = True) -> list[str]:
    excluded_patterns = _EXCLUDED_PATTERNS + (() if include_tokenizer else TOKENIZER_PATTERNS)
    patterns = *_TOP_LEVEL_PATTERNS, *_LICENSE_PATTERNS, *_SUBDIRECTORY_PATTERNS
    paths = {path for pattern in patterns for path in source_directory.glob(pattern) if path.is_file()}
    names = sorted(path.relative_to(source_directory).as_posix() for path in paths)
    return [name for name in names if not any(fnmatchcase(name, excluded) for excluded in excluded_patterns)]


def list_omitted_files(model: Any) -> list[str]:
    """Return a local checkpoint's auxiliary files, which our own file neither contains nor refers to."""
    if get_hub_name(model):
        return []
    names = [name for directory in get_source_paths(model) for name in list_auxiliary_files(directory)]
    return names or getattr(model, "omitted_files", [])


def copy_auxiliary_files(source_directory: Path, output_directory: Path, include_tokenizer: bool) -> None:
    for name in list_auxiliary_files(source_directory, include_tokenizer):
        (output_directory / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source_directory / name, output_directory / name)


def read_mtp_tensors(model: Any, source_directory: Path) -> dict[str, torch.Tensor]:
    """Read the multi-token prediction layers, which transformers skips and vLLM uses as a draft model."""
    if not any("mtp" in pattern for pattern in model._keys_to_ignore_on_load_unexpected or ()):
        return {}
    if not any(source_directory.glob("*.safetensors")):
        return {}
    tensors = open_checkpoint(source_directory, str(source_directory), everything=True)
    return {key: torch.as_tensor(tensors[key]) for key in tensors if "mtp" in key.split(".")}
