"""The native checkpoint format, for any plan: a file of quantized tensors with the dense state attached.

docs/export.md specifies it. Files of every earlier format version must remain loadable.
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench.methods.layer import CalibratedWeight
from workbench.models.export.architecture import find_architecture_mismatch
from workbench.models.export.contents import (
    downcast_losslessly,
    find_quantized_layers,
    get_cpu_quantized_tensor,
    get_dense_state,
)
from workbench.models.export.source_checkpoint import get_hub_name, get_source_dtype, list_omitted_files
from workbench.models.inference.module_replacement import replace_layers
from workbench.models.inference.modules import QuantizedWeight
from workbench.models.loading.experts import split_experts
from workbench.models.loading.layers import find_layers
from workbench.models.loading.pretrained import build_uninitialized_model, import_optional
from workbench.ops import file_format
from workbench.ops.arrays import as_torch_dtype
from workbench.ops.storage import load_quantized
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import scheme
from workbench.storage import PathLike, check_output_file

FORMAT_VERSION = 1


def write_model(model: nn.Module, path: Path, tokenizer: Any) -> None:
    records, arrays = [], {}
    weight_entries: dict[QuantizedWeight, dict[str, Any]] = {}
    for name, layer in find_quantized_layers(model).items():
        weight = layer.quantized_weight
        if weight not in weight_entries:
            q = get_cpu_quantized_tensor(layer)
            records.append(file_format.Record(name, str(q.scheme), q.shape, q.parts, False))
            weight_entries[weight] = {
                "layers": [],
                "method": weight.method,
                "activations": weight.activations,
            }
            weight_entries[weight]["dtype"] = _get_dtype_name(weight.dense_prototype)
            if weight.input_scales is not None:
                arrays[f"{name}:input_scales"] = weight.input_scales.cpu()
        weight_entries[weight]["layers"].append(name)
    dense_entries: dict[int, dict[str, Any]] = {}
    for key, tensor in _collect_dense_tensors(model).items():
        if id(tensor) not in dense_entries:
            dense_entries[id(tensor)] = {"keys": [], "dtype": _get_dtype_name(tensor)}
            arrays[key] = downcast_losslessly(tensor, model)
        dense_entries[id(tensor)]["keys"].append(key)
    description = {
        "version": FORMAT_VERSION,
        "weights": list(weight_entries.values()),
        "dense": list(dense_entries.values()),
        "transformers": _describe_architecture(model),
    }
    file_format.write_records(records, path, file_format.Attachment(description, arrays))


def validate_path(path: Path, sources: Iterable[PathLike]) -> None:
    file_format.check_shadowing(path)
    check_output_file(path, file_format.MODEL_FILE, sources=sources)


def load_quantized_model(path: str | os.PathLike[str], model: nn.Module | None = None) -> nn.Module:
    """Load a model that `export` wrote as safetensors, in evaluation mode.

    An unmodified transformers model is rebuilt from the file alone. For any other, pass `model`, a dense
    instance of the same architecture; its weights are ignored, and it is not modified.
    """
    file_path = Path(path).expanduser()
    with torch.inference_mode(False):
        attachment = file_format.read_attachment(file_path)
        if attachment is None:
            raise ValueError(f"{file_path} contains tensors, not a model; open it with load_quantized.")
        description, arrays = attachment
        if description["version"] > FORMAT_VERSION:
            raise ValueError(f"{file_path} was exported by a later release; upgrade quant-workbench.")
        if model is None and description["transformers"] is None:
            raise ValueError(
                f"{file_path} is not an unmodified model of transformers; build a dense one and pass model=."
            )
        dense_model = split_experts(_rebuild_model(description) if model is None else model)
        layers = find_layers(dense_model)
        weights = _build_quantized_weights(description["weights"], load_quantized(file_path), arrays)
        shapes = {layer.name: layer.shape for layer in layers}
        for name, weight in weights.items():
            if shapes.get(name) != weight.shape:
                raise ValueError(
                    f"{file_path} has a layer {name} of shape {weight.shape}, "
                    f"but the model has {shapes.get(name)}."
                )
        result = replace_layers(dense_model, layers, weights)
        _restore_dense_tensors(result, description["dense"], arrays, file_path)
    return result.eval()


def _collect_dense_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the dense state and the non-persistent float buffers, which `model.to` may have rounded."""
    buffers = model.named_buffers(remove_duplicate=False)
    float_buffers = {
        key: buffer
        for key, buffer in buffers
        if buffer.is_floating_point() and "quantized_weight" not in key.split(".")
    }
    return float_buffers | get_dense_state(model)


def _get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _describe_architecture(model: Any) -> dict[str, Any] | None:
    """Return the input of `_rebuild_model`, or None unless `model` is an unmodified transformers model."""
    if getattr(sys.modules.get("transformers"), type(model).__name__, None) is not type(model):
        return None
    if find_architecture_mismatch(model):
        return None
    generation_config = getattr(model, "generation_config", None)
    return {
        "config": json.loads(model.config.to_json_string())
        | {
            "architectures": [type(model).__name__],
            "dtype": str(get_source_dtype(model)).removeprefix("torch."),
        },
        "generation": generation_config and json.loads(generation_config.to_json_string()),
        "name": get_hub_name(model),
        "omitted_files": list_omitted_files(model),
    }


def _rebuild_model(description: dict[str, Any]) -> nn.Module:
    architecture = description["transformers"]
    # The config has the checkpoint's dtype, and the model may have computed in float32.
    model: Any = build_uninitialized_model(
        architecture["config"] | {"dtype": description["weights"][0]["dtype"]}
    )
    model.checkpoint_dtype = as_torch_dtype(architecture["config"]["dtype"])
    model.name_or_path = architecture["name"]
    model.omitted_files = architecture.get("omitted_files", [])  # 0.2.0 did not record them
    if architecture["generation"]:
        model.generation_config = import_optional("transformers").GenerationConfig.from_dict(
            architecture["generation"]
        )
    rebuilt: nn.Module = model
    return rebuilt


def _build_quantized_weights(
    entries: list[dict[str, Any]], tensors: dict[str, QuantizedTensor], arrays: Mapping[str, torch.Tensor]
) -> dict[str, QuantizedWeight]:
    weights: dict[str, QuantizedWeight] = {}
    for entry in entries:
        name, activations = entry["layers"][0], entry["activations"] and scheme(entry["activations"])
        calibrated = CalibratedWeight(tensors[name], arrays.get(f"{name}:input_scales"), activations)
        weight = QuantizedWeight(calibrated, entry["method"], as_torch_dtype(entry["dtype"]))
        weights |= dict.fromkeys(entry["layers"], weight)
    return weights


def _restore_dense_tensors(
    model: nn.Module, entries: list[dict[str, Any]], arrays: Mapping[str, torch.Tensor], path: Path
) -> None:
    """Replace the model's tensors instead of copying into them, which restores the saved dtypes and ties."""
    model_tensors = _collect_dense_tensors(model)
    if unmatched_keys := model_tensors.keys() ^ {key for entry in entries for key in entry["keys"]}:
        raise ValueError(f"{path} does not match the model: only one of them has {min(unmatched_keys)}.")
    for entry in entries:
        tensor = arrays[entry["keys"][0]].to(as_torch_dtype(entry["dtype"]))
        if isinstance(existing := model_tensors[entry["keys"][0]], nn.Parameter):
            if existing.shape != tensor.shape:
                raise ValueError(
                    f"{path} does not match the model: {entry['keys'][0]} must have shape "
                    f"{tuple(existing.shape)}, got {tuple(tensor.shape)}."
                )
            tensor = nn.Parameter(tensor, existing.requires_grad)
        for key in entry["keys"]:
            module_name, _, attribute = key.rpartition(".")
            setattr(model.get_submodule(module_name), attribute, tensor)
    model.cpu()
