"""Copy a model, replacing its layers with quantized modules."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from workbench.models.calibration.runner import calibrate_plan
from workbench.models.inference.coverage import (
    attach_coverage,
    build_skipped_layer_warning,
    summarize_skip_reasons,
)
from workbench.models.inference.fused_layers import fuse_decoder_layers
from workbench.models.inference.modules import (
    QuantizedConv1D,
    QuantizedConv2d,
    QuantizedEmbedding,
    QuantizedLayer,
    QuantizedLinear,
    QuantizedWeight,
)
from workbench.models.loading.adapters import get_base_model
from workbench.models.loading.experts import split_experts
from workbench.models.loading.layers import Layer, find_layers, get_own_tensors
from workbench.models.loading.parametrizations import compute_tensor
from workbench.models.loading.pretrained import ModelSource, get_model_name, load_model, pin_source
from workbench.models.plans.arguments import parse_choice, validate_calibration_is_used
from workbench.models.plans.plan import Plan, PlanLike, get_recorded_names, load_if_file, resolve_plan
from workbench.schemes import SchemeLike
from workbench.sources.roles import Role

_HOOK_ATTRIBUTES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)


def quantize_model(
    model: ModelSource,
    plan: PlanLike,
    *,
    method: str | None = None,
    activations: SchemeLike | None = None,
    head: SchemeLike | None = None,
    calibration: Any = None,
    tokenizer: Any = None,
    fuse: bool = True,
    revision: str | None = None,
) -> nn.Module:
    """Return a copy of `model` whose Linear, Conv1D and Conv2d layers run on the quantized kernels.

    `coverage` reports the status of every layer. `model` is not modified.

    Args:
        model: a hub name, a directory or an `nn.Module`.
        plan: a plan from `recommend`, its table or file, a dict of schemes by layer, or one scheme for
            every layer but the output head.
        method: the calibration method, such as "gptq", for layers for which `plan` specifies none.
        activations: the scheme of the layers' inputs, for layers for which `plan` specifies none.
        head: a scheme for the output head. A tied embedding shares the head's quantized weight.
        calibration: text, or batches of inputs, for methods that need them.
        tokenizer: for calibration text, if the model was not loaded from a checkpoint that has one.
        fuse: use fused kernels in Llama-family decoder layers, which speeds up `generate`.
        revision: a hub model's branch, tag or commit. By default the commit that the plan records, if any.

    Raises:
        ValueError: nothing would be quantized, or `plan` does not match the model.
    """
    plan = load_if_file(plan)
    validate_calibration_is_used(calibration, [plan, head], method)
    # Tensors made in inference mode could never take part in a backward pass.
    with torch.inference_mode(False):
        original = split_experts(load_model(pin_source(model, revision, get_recorded_names([plan]))))
        layers = find_layers(original)
        if all(layer.skip_reason for layer in layers):
            raise ValueError(
                f"Nothing in {get_model_name(model)} can be quantized: {summarize_skip_reasons(layers)}."
            )
        resolved_plan = resolve_plan(original, plan, method, activations)
        if head is not None:
            resolved_plan = resolve_plan(
                original, resolved_plan, overrides=dict.fromkeys(_get_head_names(layers), parse_choice(head))
            )
        weights = _build_quantized_weights(original, layers, resolved_plan, calibration, tokenizer)
        if warning := build_skipped_layer_warning(layers):
            warnings.warn(f"{get_model_name(model)}: {warning}", stacklevel=2)
        return replace_layers(original, layers, weights, fuse)


def replace_layers(
    model: nn.Module, layers: list[Layer], weights: Mapping[str, QuantizedWeight], fuse: bool = True
) -> nn.Module:
    """Return a copy of `model` in which each layer named in `weights` is a quantized module."""
    # Through the memo, deepcopy substitutes the replacement for every reference to a layer. The memo also
    # holds non-leaf tensors, such as weight_norm's weight, which deepcopy would reject.
    non_leaf_tensors = (x for module in model.modules() for x in get_own_tensors(module) if not x.is_leaf)
    memo: dict[int, Any] = {id(x): x.detach().clone() for x in non_leaf_tensors}
    replaced_layers = [layer for layer in layers if layer.name in weights]
    for layer in replaced_layers:
        memo[id(layer.module)] = _build_replacement(layer, weights[layer.name], memo)
    result = copy.deepcopy(model, memo)
    for layer in replaced_layers:
        _copy_hooks(layer.module, memo)
    if fuse:
        fuse_decoder_layers(result)
    # A PeftModel's own save_pretrained writes only the adapters, which are dense.
    if hasattr(base_model := get_base_model(result), "save_pretrained"):
        vars(base_model)["save_pretrained"] = _reject_save_pretrained
    attach_coverage(result, layers, weights)
    return result


def _get_head_names(layers: list[Layer]) -> list[str]:
    if head_names := [layer.name for layer in layers if layer.is_head and not layer.skip_reason]:
        return head_names
    raise ValueError(
        "head= was given, but the model has no output head; name the layer in a dict passed as plan."
    )


def _build_quantized_weights(
    model: nn.Module, layers: list[Layer], plan: Plan, calibration: Any, tokenizer: Any
) -> dict[str, QuantizedWeight]:
    """Return the weight of each layer that `plan` quantizes, and of each layer tied to one, by name."""
    choices, layers_by_name = plan.choices, {layer.name: layer for layer in layers}
    quantized_layers = [layer for layer in layers if layer.name in choices and choices[layer.name].scheme]
    if not quantized_layers:
        raise ValueError("The plan leaves every layer dense, so nothing would be quantized.")
    for layer in quantized_layers:
        for tied_name in layer.tied_to:
            _validate_tied_layers(layer, layers_by_name[tied_name], choices)
    calibrated_weights = calibrate_plan(model, plan, calibration, tokenizer)
    weights: dict[str, QuantizedWeight] = {}
    for layer in quantized_layers:
        if layer.name not in weights:
            weight = QuantizedWeight(calibrated_weights[layer.name], choices[layer.name].method, layer.dtype)
            weights |= dict.fromkeys((layer.name, *layer.tied_to), weight.to(layer.weight.device))
    return weights


def _validate_tied_layers(layer: Layer, tied_layer: Layer, choices: Mapping[str, Any]) -> None:
    prefix = f"{layer.name} shares its weight with {tied_layer.name}"
    if tied_layer.role is Role.EMBEDDING:
        is_supported = layer.role is Role.LINEAR and _get_embedding_multiplier(tied_layer.module) is not None
    else:
        is_supported = tied_layer.skip_reason is None and tied_layer.role is layer.role
    if not is_supported:
        raise ValueError(f"{prefix}, which cannot use a quantized weight; leave {layer.name} dense.")
    if choices.get(tied_layer.name, choices[layer.name]) != choices[layer.name]:
        raise ValueError(
            f"{prefix}, so plan must give both the same configuration, "
            f"got {choices[layer.name]} and {choices[tied_layer.name]}."
        )


def _get_embedding_multiplier(embedding: Any) -> float | None:
    """Return the multiplier of the embedding's rows (Gemma, BART), or None if it does anything else."""
    if not isinstance(embedding, nn.Embedding) or embedding.max_norm is not None:
        return None
    if type(embedding).forward is nn.Embedding.forward:
        return 1.0
    is_scaled = type(embedding).__name__.endswith("ScaledWordEmbedding") and hasattr(embedding, "embed_scale")
    return torch.as_tensor(embedding.embed_scale).to(embedding.weight.dtype).item() if is_scaled else None


def _build_replacement(layer: Layer, weight: QuantizedWeight, memo: dict[int, Any]) -> QuantizedLayer:
    original: Any = layer.module
    replacement: QuantizedLayer
    if layer.role is Role.EMBEDDING:
        replacement = QuantizedEmbedding(
            weight, original.padding_idx, _get_embedding_multiplier(original) or 1.0
        )
    elif layer.role is Role.CONVOLUTION:
        replacement = QuantizedConv2d(weight, original, _copy_bias(original, memo))
    else:
        layer_class = QuantizedLinear if layer.role is Role.LINEAR else QuantizedConv1D
        replacement = layer_class(
            weight, tuple(compute_tensor(original, "weight").shape), _copy_bias(original, memo)
        )
    return replacement.train(original.training)


def _copy_bias(module: nn.Module, memo: dict[int, Any]) -> nn.Parameter | None:
    """Copy the bias. A parametrized or pruned bias becomes a parameter with its current value."""
    bias = compute_tensor(module, "bias")
    if bias is None or isinstance(bias, nn.Parameter):
        return copy.deepcopy(bias, memo)
    return nn.Parameter(bias.detach().clone(), requires_grad=False)


def _copy_hooks(original: nn.Module, memo: dict[int, Any]) -> None:
    """Copy the forward hooks to the replacement module, except pruning and weight-norm hooks."""
    for attribute in _HOOK_ATTRIBUTES:
        hooks = getattr(original, attribute).items()
        user_hooks = {
            key: hook for key, hook in hooks if not type(hook).__module__.startswith("torch.nn.utils")
        }
        getattr(memo[id(original)], attribute).update(copy.deepcopy(user_hooks, memo))


def _reject_save_pretrained(*_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        "save_pretrained would write quantized weights that transformers cannot load; "
        'use wb.export(model, directory, format="compressed-tensors"), or another export format.'
    )
