"""Write a compressed-tensors checkpoint: a model directory that transformers loads."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from workbench.methods.layer_config import DENSE, LayerConfig
from workbench.models.export.architecture import (
    build_meta_model,
    find_architecture_mismatch,
    get_architecture_class,
)
from workbench.models.export.contents import (
    LayerSpec,
    downcast_losslessly,
    find_quantized_layers,
    get_cpu_quantized_tensor,
    get_dense_state,
    unpack_weight_codes,
)
from workbench.models.export.source_checkpoint import (
    GENERATION_CONFIG,
    TOKENIZER_PATTERNS,
    copy_auxiliary_files,
    fetch_source_directory,
    get_source_dtype,
    get_source_paths,
    list_omitted_files,
    read_mtp_tensors,
)
from workbench.models.inference.modules import QuantizedLayer
from workbench.models.loading.experts import SplitExperts
from workbench.models.loading.fused_projections import group_fused_projections
from workbench.models.loading.pretrained import load_tokenizer
from workbench.ops.bitstream import pack_bits
from workbench.ops.tensors import QuantizedTensor, get_part_layout
from workbench.schemes import Scheme
from workbench.schemes.elements import FloatFormat, IntegerFormat
from workbench.schemes.presets import FULL_AXIS
from workbench.sources.checkpoints import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from workbench.sources.roles import Role
from workbench.storage import FileType, PathLike, check_output_directory, write_directory

_QUANT_METHOD = "compressed-tensors"
_E2M1, _E2M3, _E4M3 = (FloatFormat.standard(*split) for split in ((2, 1), (2, 3), (4, 3)))
_MX_LAYOUTS = {_E2M1: "mxfp4-pack-quantized", _E2M3: "mxfp6-pack-quantized", _E4M3: "mxfp8-quantized"}
_INTEGER_LAYOUT, _FLOAT_LAYOUT, _NVFP4_LAYOUT = "pack-quantized", "float-quantized", "nvfp4-pack-quantized"
_FLOAT_SCALES = ("bf16", "f16", "f32")
_OUTPUT_PATTERNS = (
    CONFIG_NAME,
    GENERATION_CONFIG,
    "model.safetensors*",
    "model-*.safetensors",
    "pytorch_model*",
    *TOKENIZER_PATTERNS,
)
_SUPPORTED_PARTS = {"codes", "scales", "zero_points"}


def explain_unsupported_model(model: nn.Module, layers: Mapping[str, LayerSpec]) -> str | None:
    if mismatch := find_architecture_mismatch(model):
        return mismatch
    if any(isinstance(module, SplitExperts) for module in model.modules()):
        return "transformers reads a mixture of experts only in its family's own layout; use safetensors"
    packed_names = [
        name
        for name, layer in layers.items()
        if not explain_unsupported_layer(layer) and layer.scheme.element != _E4M3
    ]
    if packed_names and not _can_be_loaded(model, packed_names):
        return (
            f"transformers cannot load a {type(model).__name__} with packed weights; "
            "choose e4m3, which is not packed, or use safetensors"
        )
    if any(map(explain_unsupported_layer, layers.values())):
        return None  # export reports each of these layers
    return _find_fused_scheme_conflict(model, layers)


def _list_fused_groups(model: nn.Module) -> list[list[str]]:
    names = (name for name, module in model.named_modules() if isinstance(module, nn.Linear | QuantizedLayer))
    return [group for group in group_fused_projections(names) if len(group) > 1]


def _find_fused_scheme_conflict(model: nn.Module, layers: Mapping[str, LayerSpec]) -> str | None:
    for group in _list_fused_groups(model):
        specs = [layers.get(name) for name in group]
        if len({json.dumps(layer and _build_config_group(layer)) for layer in specs}) > 1:
            configs = [
                LayerConfig(layer.scheme, "rtn", layer.activations) if layer else DENSE for layer in specs
            ]
            return (
                f"vLLM fuses {', '.join(group)}, so they must have one scheme, got "
                f'{"; ".join(map(str, configs))}. Give them one, as recommend(target="{_QUANT_METHOD}") does'
            )
    return None


def _get_quantized_tensors(model: nn.Module) -> dict[str, QuantizedTensor]:
    """Return the weights by layer name, with scales that vLLM leaves unchanged when it fuses projections."""
    layers = find_quantized_layers(model)
    tensors = {name: get_cpu_quantized_tensor(layer) for name, layer in layers.items()}
    for group in _list_fused_groups(model):
        if group[0] not in layers:
            continue
        if len(tensor_scales := {tensors[name].tensor_scale for name in group}) > 1:
            raise ValueError(
                f"{_QUANT_METHOD} cannot hold this model: vLLM fuses {', '.join(group)}, so they must "
                f"have one NVFP4 global scale, got {sorted(tensor_scales)}. Quantize the unrounded weights "
                "again with quantize_model, or use safetensors."
            )
        # For W8A8 with per-tensor scales, vLLM would requantize the weights to the largest scale.
        if (
            tensors[group[0]].scheme.block == (FULL_AXIS, FULL_AXIS)
            and layers[group[0]].quantized_weight.activations
        ):
            tensors |= {name: _repeat_scale_per_row(tensors[name]) for name in group}
    return tensors


def _repeat_scale_per_row(q: QuantizedTensor) -> QuantizedTensor:
    scales = q.parts["scales"].expand(q.shape[0], 1).contiguous()
    return QuantizedTensor(replace(q.scheme, block=(1, FULL_AXIS)), q.shape, {**q.parts, "scales": scales})


def explain_unsupported_layer(layer: LayerSpec) -> str | None:
    scheme, activations, column_count = layer.scheme, layer.activations, layer.shape[1]
    if layer.role is Role.EMBEDDING:
        return "transformers cannot tie packed weights, so a tied head must stay dense"
    if layer.role is not Role.LINEAR:
        module_type = "Conv2d" if layer.role is Role.CONVOLUTION else "Conv1D"
        return f"it quantizes only Linear layers, not {module_type}"
    if reason := layer.unsupported_transform_reason:
        return reason
    layout, strategy = _get_layout_name(scheme), _get_strategy(scheme, layer.shape)
    if layout is None:
        return (
            "it supports integers and e4m3 with float scales, mxfp4, mxfp6, mxfp8 and nvfp4, "
            f"but not {scheme}"
        )
    if strategy is None or (not scheme.symmetric and strategy not in ("group", "channel")):
        return f"it does not support the block shape of {scheme}"
    if strategy not in ("channel", "tensor") and column_count % scheme.group:
        return f"the group size must divide in_features, and {scheme.group} does not divide {column_count}"
    if activations is None:
        return None
    has_absmax_scales = (
        activations.symmetric
        and activations.scale in _FLOAT_SCALES
        and not (activations.rotate or activations.search)
    )
    if not (
        has_absmax_scales
        and activations.element in (IntegerFormat.signed(8), _E4M3)
        and activations.block[0] == 1
    ):
        return f"activations must be int8 or e4m3, per token or per group, not {activations}"
    if column_count % abs(activations.group):
        return f"the activation group size must divide in_features={column_count}, got {activations.group}"
    return None


def write_model(model: Any, output_directory: Path, tokenizer: Any) -> None:
    tensors, names_by_group, layers = (
        _collect_dense_tensors(model),
        defaultdict(list),
        find_quantized_layers(model),
    )
    for name, q in _get_quantized_tensors(model).items():
        spec = LayerSpec.from_module(layers[name])._replace(scheme=q.scheme)
        names_by_group[json.dumps(_build_config_group(spec))].append(name)
        tensors |= {f"{name}.{key}": part for key, part in _build_layer_tensors(q).items()}
    ignored_names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    if source_directory := fetch_source_directory(model):
        mtp_tensors = read_mtp_tensors(model, source_directory)
        tensors |= mtp_tensors
        ignored_names += [key.removesuffix(".weight") for key, x in mtp_tensors.items() if x.ndim == 2]
    elif tokenizer is None and hasattr(model, "checkpoint_directory"):
        raise FileNotFoundError(
            f"The model's checkpoint, {model.checkpoint_directory}, no longer exists, so its tokenizer and "
            "processor configs cannot be exported; restore it, or pass tokenizer=."
        )
    elif tokenizer is None and (omitted_files := list_omitted_files(model)):
        raise FileNotFoundError(
            f"The model was loaded from a file that lacks its checkpoint's {', '.join(omitted_files)}; "
            "export the model that was quantized from that checkpoint, or pass tokenizer=."
        )
    config = _build_config(model, _build_quantization_config(names_by_group, ignored_names))
    sources = get_source_paths(model)
    with write_directory(
        output_directory, _DIRECTORY_TYPE, _OUTPUT_PATTERNS, sources=sources
    ) as temporary_directory:
        if source_directory:
            copy_auxiliary_files(source_directory, temporary_directory, include_tokenizer=tokenizer is None)
        if tokenizer is not None:
            load_tokenizer(model, tokenizer).save_pretrained(temporary_directory)
        config.save_pretrained(temporary_directory)
        if (generation_config := getattr(model, "generation_config", None)) is not None:
            # GenerationConfig.save_pretrained rejects harmless settings, such as an unused temperature.
            generation_config.to_json_file(
                temporary_directory / GENERATION_CONFIG, keys_to_pop=["compile_config"]
            )
        # save_file rejects tensors that share memory.
        copies = {key: tensor.clone() for key, tensor in tensors.items()}
        save_file(copies, temporary_directory / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})


def validate_path(output_directory: Path, sources: Iterable[PathLike]) -> None:
    check_output_directory(output_directory, _DIRECTORY_TYPE, _OUTPUT_PATTERNS, sources=sources)


def _is_own_export(directory: Path) -> bool:
    """Recognize an export by its config keys. The compressed-tensors library's writer adds more."""
    quantization_config = json.loads((directory / CONFIG_NAME).read_bytes())["quantization_config"]
    return set(quantization_config) == set(_build_quantization_config({}, []))


_DIRECTORY_TYPE = FileType("an earlier compressed-tensors export", _is_own_export)


def _build_config(model: Any, quantization_config: dict[str, Any]) -> Any:
    config = copy.deepcopy(model.config)
    config.architectures = [get_architecture_class(model).__name__]
    config.quantization_config = quantization_config
    vars(config).pop("transformers_weights", None)  # the name of the source's weights file
    layouts = {group["format"] for group in quantization_config["config_groups"].values()}
    # The library decodes every other layout to bfloat16, regardless of the model's dtype.
    _set_dtype(
        config, get_source_dtype(model) if layouts <= {_INTEGER_LAYOUT, _FLOAT_LAYOUT} else torch.bfloat16
    )
    return config


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            _set_dtype(sub_config, dtype)


def _can_be_loaded(model: Any, packed_names: list[str]) -> bool:
    """Return whether transformers' weight initialization succeeds without these layers' dense weights.

    It runs during loading, and in some models, such as T5, it accesses `weight`.
    """
    meta_model = build_meta_model(model)
    for module in meta_model.modules():
        vars(module).pop("_is_hf_initialized", None)
    for name in packed_names:
        del meta_model.get_submodule(name).weight
    try:
        meta_model.initialize_weights()
    except AttributeError:
        return False
    return True


def _get_layout_name(scheme: Scheme) -> str | None:
    if scheme.convention == "nvfp4":
        return _NVFP4_LAYOUT if scheme.block == (1, 16) else None
    if scheme.scale == "e8m0":
        is_standard = isinstance(scheme.element, FloatFormat) and scheme.block == (1, 32)
        return _MX_LAYOUTS.get(scheme.element) if is_standard else None  # type: ignore[arg-type]
    if scheme.scale not in _FLOAT_SCALES or get_part_layout(scheme, (1, 1)).keys() - _SUPPORTED_PARTS:
        return None
    if isinstance(scheme.element, IntegerFormat):
        return _INTEGER_LAYOUT
    return _FLOAT_LAYOUT if scheme.element == _E4M3 else None


def _get_strategy(scheme: Scheme, shape: tuple[int, ...]) -> str | None:
    """Return compressed-tensors' name for the scheme's granularity, or None if it has none."""
    if _get_layout_name(scheme) not in (_INTEGER_LAYOUT, _FLOAT_LAYOUT):
        return "tensor_group" if scheme.convention == "nvfp4" else "group"
    is_whole_row = scheme.group == FULL_AXIS or scheme.group > shape[1]
    if scheme.block[0] == 1:
        return "channel" if is_whole_row else "group"
    if scheme.block == (FULL_AXIS, FULL_AXIS):
        return "tensor"
    return None if FULL_AXIS in scheme.block else "block"


def _build_quantization_args(scheme: Scheme, strategy: str | None, dynamic: bool) -> dict[str, Any]:
    return {
        "num_bits": scheme.bits,
        "type": "int" if isinstance(scheme.element, IntegerFormat) else "float",
        "symmetric": scheme.symmetric,
        "strategy": strategy,
        "group_size": scheme.group if strategy in ("group", "tensor_group") else None,
        "block_structure": scheme.block if strategy == "block" else None,
        "dynamic": dynamic,
        "scale_dtype": {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}.get(scheme.scale),
    }


def _build_config_group(layer: LayerSpec) -> dict[str, Any]:
    activations = layer.activations
    return {
        "format": _get_layout_name(layer.scheme),
        "weights": _build_quantization_args(layer.scheme, _get_strategy(layer.scheme, layer.shape), False),
        "input_activations": activations
        and _build_quantization_args(
            activations, "token" if activations.group == FULL_AXIS else "group", True
        ),
    }


def _build_quantization_config(
    names_by_group: dict[str, list[str]], ignored_names: list[str]
) -> dict[str, Any]:
    groups = [json.loads(group) | {"targets": names} for group, names in names_by_group.items()]
    layouts = {group["format"] for group in groups}
    return {
        "quant_method": _QUANT_METHOD,
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored_names,
    }


def _collect_dense_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Return the dense state, without the tied weights that transformers restores on loading."""
    state = get_dense_state(model)
    tied_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    return {
        key: downcast_losslessly(tensor, model)
        for key, tensor in state.items()
        if state.get(tied_keys.get(key, "")) is not tensor
    }


def _build_layer_tensors(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    layout, codes, scales = _get_layout_name(q.scheme), q.parts["codes"], q.parts["scales"]
    scales = scales.view(torch.uint8) if q.scheme.scale == "e8m0" else scales
    parts = {"weight_scale": scales.flatten() if _get_strategy(q.scheme, q.shape) == "tensor" else scales}
    if q.scheme.element == _E4M3:
        return parts | {"weight": codes.view(torch.float8_e4m3fn)}
    if layout == _NVFP4_LAYOUT:  # the library divides by it
        parts["weight_global_scale"] = torch.tensor([1 / q.tensor_scale], dtype=torch.float32)
    if layout != _INTEGER_LAYOUT:
        return parts | {"weight_packed": codes}
    # The library's codes and zero points are offsets from the lowest level, like our asymmetric codes.
    unsigned_codes = unpack_weight_codes(q) ^ (1 << q.scheme.bits - 1) * q.scheme.symmetric
    if (zero_points := q.get_encoded_arrays().shifts) is not None:
        parts["weight_zero_point"] = _pack_int32_words(zero_points.T, q.scheme.bits).T.contiguous()
    return parts | {
        "weight_packed": _pack_int32_words(unsigned_codes, q.scheme.bits),
        "weight_shape": torch.tensor(q.shape),
    }


def _pack_int32_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack each row into a bit stream, padded to a multiple of 32 bits."""
    row_count, column_count = codes.shape
    padded = nn.functional.pad(codes, (0, -column_count % 32)).contiguous()
    words = pack_bits(padded, bits).view(torch.int32).view(row_count, -1)
    return words[:, : -(-column_count * bits // 32)].contiguous()
