"""Load a model and its tokenizer from a hub name, a directory or a module.

Only classes from transformers are built, and only tensors are unpickled, so no code from a checkpoint runs.
"""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

import torch
from torch import nn

from workbench.sources import hub
from workbench.sources.checkpoints import CONFIG_NAME, open_checkpoint, read_validated_config

ModelSource: TypeAlias = str | os.PathLike[str] | nn.Module

_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = [
    *("*tokenizer*.json", "*tokens*.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("*vocab*", "merges.txt", "dict.txt", "*.codes", "*.model", "*.spm", "*.tiktoken", "tekken.json"),
    *("*.tokenizer", "normalizer.json", "word_*.json", "byte_maps.json", "emoji.json"),
]


def load_model(source: ModelSource, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Load a model as `dtype`, in evaluation mode. An `nn.Module` is returned unchanged.

    The model records its `checkpoint_directory`, its `checkpoint_dtype` and, from the hub, its commit hash.

    Raises:
        ImportError: `source` is a name or a directory, and transformers is not installed.
        FileNotFoundError: the directory or hub model does not exist, or lacks a config or weights.
        ValueError: the checkpoint is damaged, incomplete or already quantized, or needs custom code.
    """
    if isinstance(source, nn.Module):
        return source
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"model must be a hub name, a directory or an nn.Module, got {type(source).__name__}."
        )
    name = os.fspath(source)
    import_optional("transformers")
    directory, snapshot = _resolve_checkpoint(source)
    # These two calls raise specific errors for damaged or unsupported files.
    read_validated_config(directory, name, allow_fp8=False)
    entries = open_checkpoint(directory, name, everything=True).entries
    config = _read_config(directory, name)
    largest_entry = max(entries.values(), key=lambda entry: math.prod(entry.shape), default=None)
    checkpoint_dtype = config.dtype if largest_entry is None else getattr(torch, largest_entry.dtype)
    options = {"weights_only": True, "ignore_mismatched_sizes": True, "output_loading_info": True}
    # Tensors created in inference mode cannot take part in a backward pass.
    with disable_transformers_progress_bars(), torch.inference_mode(False):
        model, loading_info = _resolve_model_class(config).from_pretrained(
            directory, config=config, dtype=dtype, **options
        )
        # transformers memory-maps the checkpoint, so a later write to it would change the weights or crash.
        for tensor in (*model.parameters(), *model.buffers()):
            if not tensor.untyped_storage().resizable():
                tensor.data = tensor.data.clone()
    if mismatched := sorted(loading_info["mismatched_keys"]):
        key, actual_shape, expected_shape = mismatched[0]
        raise ValueError(
            f"The {CONFIG_NAME} of {name} does not match its weights: {key} has the shape "
            f"{tuple(actual_shape)}, and not {tuple(expected_shape)}; download or save the model again."
        )
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(
            f"{name} lacks {len(missing)} of the tensors of a {type(model).__name__}, such as {missing[0]}, "
            "which would be randomly initialized; load the model yourself and pass the module."
        )
    model.name_or_path = model.config.name_or_path = name if snapshot is None else snapshot.repository
    model.config._commit_hash = snapshot and snapshot.revision
    model.checkpoint_directory, model.checkpoint_dtype = directory.resolve(), checkpoint_dtype
    loaded: nn.Module = model.eval()
    return loaded


def load_tokenizer(source: ModelSource, override: Any = None) -> Any:
    """Return `override`, loading it if it is a name, or else the tokenizer of the model's checkpoint."""
    if override is not None and not isinstance(override, str | os.PathLike):
        return override
    if override is not None and override != get_model_name(source):
        return load_tokenizer(override)
    if isinstance(source, nn.Module):
        directory = getattr(source, "checkpoint_directory", None)
        name = get_pinned_name(source) or os.fspath(directory or getattr(source, "name_or_path", ""))
    else:
        name = os.fspath(source)
    message = f"{get_model_name(source)} has no tokenizer that transformers can load; pass tokenizer=."
    transformers = import_optional("transformers")
    try:
        directory = Path(name).expanduser()
        if _is_hub_model(name):
            directory = hub.resolve_snapshot(name).download_files(_TOKENIZER_FILES)
        if not (name and directory.is_dir()):
            raise ValueError(message)
        with disable_transformers_progress_bars():
            tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    except ConnectionError:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(message) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # built from the config, with no vocabulary
        raise ValueError(message)
    return tokenizer


def get_revision(model: nn.Module) -> str:
    """Return the commit hash of a model from the hub, or an empty string."""
    return getattr(getattr(model, "config", None), "_commit_hash", None) or ""


def get_pinned_name(model: nn.Module) -> str:
    """Return owner/model@commit for a model from the hub, or an empty string."""
    name, revision = getattr(model, "name_or_path", ""), get_revision(model)
    return hub.pin_revision(name, revision) if revision and _is_hub_model(name) else ""


def pin_source(source: ModelSource, revision: str | None, recorded_names: Iterable[str] = ()) -> ModelSource:
    """Pin a hub name to `revision`, or else to the commit that plans record for that repository."""
    if revision is not None:
        return hub.apply_revision(source, revision)
    matches = {name for name in recorded_names if name.partition("@")[0] == source and _is_hub_model(source)}
    if len(matches) > 1:
        raise ValueError(f"The plans are for different revisions, {sorted(matches)}; pass revision=.")
    return matches.pop() if matches else source


def get_model_name(source: ModelSource) -> str:
    """Return the model's display name for tables and messages."""
    if isinstance(source, nn.Module):
        return getattr(source, "name_or_path", "") or type(source).__name__
    return os.fspath(source)


def import_optional(package: str) -> ModuleType:
    """Import a package of the `models` extra, or raise an ImportError with installation advice."""
    try:
        return import_module(package)
    except ModuleNotFoundError as error:
        raise ImportError(f'{package} is required: in a clone, run pip install ".[models]".') from error


def build_uninitialized_model(config_dict: dict[str, Any]) -> nn.Module:
    """Build the model that a config describes, with allocated but uninitialized weights."""
    transformers = import_optional("transformers")
    if config_dict["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"This release of transformers has no {config_dict['model_type']} models; upgrade it."
        )
    config = _disable_hub_kernels(
        transformers.CONFIG_MAPPING[config_dict["model_type"]].from_dict(config_dict)
    )
    with import_module("transformers.initialization").no_init_weights():
        model = _resolve_model_class(config)._from_config(config)
    model.tie_weights()
    uninitialized: nn.Module = model
    return uninitialized


def _read_config(directory: Path, name: str) -> Any:
    from huggingface_hub.errors import StrictDataclassError

    try:
        config = import_optional("transformers").AutoConfig.from_pretrained(
            directory, trust_remote_code=False
        )
    except StrictDataclassError as error:
        raise ValueError(
            f"The {CONFIG_NAME} of {name} is not valid: {' '.join(str(error).split())}"
        ) from error
    except ValueError as error:
        raise ValueError(
            f"transformers has no model class for {name}, and code from a checkpoint is never run; "
            "build the model yourself and pass the module."
        ) from error
    return _disable_hub_kernels(config)


def _disable_hub_kernels(config: Any) -> Any:
    """Reset the implementations that a config or its sub-configs name.

    They can be kernels on the hub, which transformers would download and run.
    """
    config._attn_implementation = "eager" if config._attn_implementation == "eager" else None
    config._experts_implementation = None
    return config


def _resolve_model_class(config: Any) -> Any:
    """Return the class that the checkpoint was saved from, or else an auto class."""
    transformers = import_optional("transformers")
    for name in config.architectures or ():
        model_class = getattr(transformers, name, None)
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal and not is_masked else transformers.AutoModel


@contextmanager
def disable_transformers_progress_bars() -> Iterator[None]:
    """Hide the progress bars that transformers prints even for small files."""
    logging = import_optional("transformers").utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _is_hub_model(source: object) -> bool:
    return isinstance(source, str) and hub.is_hub_name(source) and not Path(source).exists()


def _resolve_checkpoint(location: str | os.PathLike[str]) -> tuple[Path, hub.Snapshot | None]:
    """Return the checkpoint's directory and, for a hub name, the snapshot that all its files come from."""
    path, snapshot = Path(location).expanduser(), None
    if _is_hub_model(location):
        snapshot = hub.resolve_snapshot(os.fspath(location))
        path = snapshot.download_weights(allow_fp8=False)
        snapshot.download_files([_GENERATION_CONFIG])
    if location == "" or not path.exists():
        raise FileNotFoundError(f"{location!r} does not exist; pass a model's directory or its hub name.")
    if not (path / CONFIG_NAME).is_file():
        raise FileNotFoundError(
            f"{location} is not a directory with a {CONFIG_NAME}, so its architecture is unknown; "
            "pass the model's directory, or build the model yourself and pass the module."
        )
    return path, snapshot
