"""The export formats, their validation, and `export`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from workbench.models.export import compressed_tensors, gguf_blocks, gguf_file, native
from workbench.models.export.contents import LayerSpec, find_quantized_layers
from workbench.models.export.source_checkpoint import get_source_paths
from workbench.storage import PathLike


class ExportTarget(NamedTuple):
    """An export format. Each `explain_unsupported_*` function returns a reason, or None if supported."""

    name: str
    suffix: str  # empty for a directory
    write: Callable[[nn.Module, Path, Any], None]
    validate_path: Callable[[Path, Iterable[PathLike]], None]  # takes the output and source paths
    # Takes the model and the specs of its quantized layers.
    explain_unsupported_model: Callable[[nn.Module, Mapping[str, LayerSpec]], str | None]
    explain_unsupported_layer: Callable[[LayerSpec], str | None]
    fuses_projections: bool = False  # so each group of fused projections needs one scheme


NATIVE = ExportTarget(
    "safetensors", ".safetensors", native.write_model, native.validate_path, lambda *_: None, lambda _: None
)
COMPRESSED_TENSORS = ExportTarget(
    "compressed-tensors",
    "",
    compressed_tensors.write_model,
    compressed_tensors.validate_path,
    compressed_tensors.explain_unsupported_model,
    compressed_tensors.explain_unsupported_layer,
    True,
)
GGUF = ExportTarget(
    "gguf",
    ".gguf",
    gguf_file.write_model,
    gguf_file.validate_path,
    gguf_file.explain_unsupported_model,
    gguf_blocks.explain_unsupported_layer,
)
TARGETS = {target.name: target for target in (NATIVE, COMPRESSED_TENSORS, GGUF)}


def export(
    model: nn.Module, path: str | os.PathLike[str], format: str | None = None, *, tokenizer: Any = None
) -> Path:
    """Write a model from `quantize_model`, with its packed weights unchanged, and return the path.

    Args:
        path: a file, or a directory for compressed-tensors. A failed export leaves it unchanged.
        format: "safetensors" (any plan; for `load_quantized_model`), "compressed-tensors" (for
            transformers) or "gguf" (for llama.cpp). By default, inferred from the suffix of `path`.
        tokenizer: for the last two, if the model was not loaded from a checkpoint that has one.

    Raises:
        ValueError: the format cannot hold the model or some layer's scheme. Nothing is written.
        OverwriteError: `path` is the model's checkpoint, or exists and is not an export in this format.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be the result of quantize_model, got {type(model).__name__}.")
    output_path, model = Path(path).expanduser(), getattr(model, "_orig_mod", model)  # from torch.compile
    target = get_target(format) if format else _infer_target_from_suffix(output_path)
    name = target.name
    layers = {key: LayerSpec.from_module(layer) for key, layer in find_quantized_layers(model).items()}
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no quantized layer; call quantize_model first.")
    if reason := target.explain_unsupported_model(model, layers):
        raise ValueError(f"{name} cannot hold this model: {reason}.")
    names_by_reason = defaultdict(list)
    for layer_name, layer in layers.items():
        if reason := target.explain_unsupported_layer(layer):
            names_by_reason[reason].append(layer_name)
    if names_by_reason:
        lines = [
            f"{names[0]}{_format_remaining_count(len(names) - 1)}: {reason}."
            for reason, names in names_by_reason.items()
        ]
        advice = (
            f'Give them other schemes or "dense", as recommend(target="{name}") does, or use safetensors.'
        )
        raise ValueError("\n".join([f"{name} cannot hold this plan.", *lines, advice]))
    validate_export_path(output_path, name, get_source_paths(model))
    for layer_name, quantized_layer in find_quantized_layers(model).items():
        quantized_layer.quantized_weight.validate_finite(layer_name)
    target.write(model, output_path, tokenizer)
    return output_path


def validate_export_path(path: PathLike, format: str | None = None, sources: Iterable[PathLike] = ()) -> None:
    """Raise the error that `export` would raise for `path`, before a long computation."""
    path = Path(path).expanduser()
    target = get_target(format) if format else _infer_target_from_suffix(path)
    if target.suffix and path.is_dir():
        raise ValueError(
            f"path must be a file for {target.name}, such as model{target.suffix}, but {path} is a directory."
        )
    target.validate_path(path, sources)


def get_target(format: str) -> ExportTarget:
    if (name := str(format).lower().replace("_", "-")) not in TARGETS:
        raise ValueError(f"Unknown format {format!r}. The formats are: {', '.join(TARGETS)}.")
    return TARGETS[name]


def _infer_target_from_suffix(path: Path) -> ExportTarget:
    for target in TARGETS.values():
        if target.suffix and target.suffix == path.suffix.lower():
            return target
    raise ValueError(
        f"Cannot infer the format from the suffix of {path.name}; pass format=: {', '.join(TARGETS)}."
    )


def _format_remaining_count(count: int) -> str:
    return f" and {count} more" if count else ""
