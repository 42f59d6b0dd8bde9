"""Measure how quantization changes a model's outputs."""

import copy
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from workbench.methods.layer_config import DENSE, LayerConfig
from workbench.models.evaluation.call_formatting import format_call
from workbench.models.evaluation.context import (
    EvaluationContext,
    load_evaluation_data,
    needs_shared_calibration,
)
from workbench.models.loading.layers import Layer, extract_patches, find_layers, select_body_layers
from workbench.models.loading.parametrizations import compute_tensor
from workbench.models.loading.pretrained import ModelSource, pin_source
from workbench.models.loading.reference_model import ReferenceModel, copy_as_float32, isolate_grad_mode
from workbench.models.plans.arguments import (
    parse_choice,
    validate_calibration_is_used,
    validate_defaults_apply,
)
from workbench.models.plans.plan import Plan, get_recorded_names, load_if_file, resolve_plan
from workbench.models.plans.plan_table import format_choice_cells, pin_weight_seed
from workbench.ops.quantize import fake_quantize
from workbench.progress import create_progress_bar, keep_partial_table
from workbench.schemes import Scheme, SchemeLike, scheme
from workbench.sources.roles import Role
from workbench.sweeps.grid import to_list

MIXED = "mixed"


@isolate_grad_mode
def evaluate(
    model: ModelSource,
    schemes: Any,
    text: Any = None,
    *,
    inputs: Any = None,
    methods: str | Iterable[str] | None = None,
    activations: SchemeLike | Iterable[SchemeLike | None] | None = None,
    calibration: Any = None,
    tokenizer: Any = None,
    tokens: int | None = None,
    window: int | None = None,
    outputs: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Measure KL from the original, perplexity and top-1 agreement, one row per scheme. See docs/models.md.

    Args:
        model: a hub name, a directory or an `nn.Module`. It is run in float32 and is not changed.
        schemes: one or a list of: a scheme, a name such as "w8a8" or "int4-g64 + gptq", a plan or its
            file, a dict of schemes by layer, or a model that is already quantized.
        text: a string, a file or token ids. By default, text sampled from the model.
        inputs: instead of text, a batch for any module: a tensor, a tuple of arguments or a dict.
        methods, activations: each scheme is tried with each of these, unless it names its own. The default
            method is "rtn". With activations, "dense" quantizes the layers' inputs and not their weights.
        calibration: text or inputs for the methods that need them. By default other text from the model,
            or the first half of `inputs`, which is then not scored.
        tokens: the number of tokens to score; by default up to 4,096, or 2,048 of sampled text.
        window: the sequence length; by default 512, and 128 for sampled text.
        outputs: "logits" or "features", to override the inferred type of the model's output.
        seed: the seed for sampled text, and for stochastic schemes that name no seed.
        revision: a hub model's branch, tag or commit. By default the commit that the plans record, if any.
    """
    requested = [schemes] if isinstance(schemes, Mapping | pd.DataFrame | nn.Module) else to_list(schemes)
    requested = [load_if_file(entry) for entry in requested]
    is_path_or_string = all(isinstance(data, str | os.PathLike) for data in (text, calibration))
    # One text for both is split, so there `calibration` has an effect: it selects the scored part.
    if not (is_path_or_string and os.fspath(text) == os.fspath(calibration)):
        validate_calibration_is_used(calibration, requested, methods)
    rows = _expand_rows(requested, to_list("rtn" if methods is None else methods), to_list(activations))
    reference_model = ReferenceModel(
        pin_source(model, revision, get_recorded_names(requested)), tokenizer, outputs
    )
    options: Any = {"tokens": tokens, "window": window, "seed": seed}
    splits = load_evaluation_data(reference_model, text, inputs, calibration, progress=progress, **options)
    rows = [pin_weight_seed(row, seed) if isinstance(row, LayerConfig) else row for row in rows]
    plans = [
        resolve_plan(reference_model.original, DENSE if _is_activation_only(row) else row, seed=seed)
        for row in rows
        if not isinstance(row, nn.Module)
    ]
    needs_calibration = any(needs_shared_calibration(plan, splits) for plan in plans)
    with EvaluationContext(
        reference_model, splits, needs_calibration=needs_calibration, seed=seed, progress=progress
    ) as context:
        calibrated_plans = iter(context.calibrate_plans(plans))
        entries = [row if isinstance(row, nn.Module) else next(calibrated_plans) for row in rows]
        results: list[dict[str, Any]] = []
        arguments = {"text": text, "inputs": inputs, "calibration": calibration, "outputs": outputs} | options
        axes = {"methods": methods, "activations": activations}
        call = format_call("evaluate", reference_model.source, schemes, **arguments, **axes)

        def build_table() -> pd.DataFrame:
            table = context.attach_metadata(pd.DataFrame(results), call)
            if len(results) < len(rows):
                table.attrs["unfinished_schemes"] = len(rows) - len(results)
            return table

        step_count = len(entries) * len(context.scoring_batch)
        with keep_partial_table(build_table), create_progress_bar("Scoring", step_count, progress) as bar:
            for label, row, entry in zip(_build_labels(rows), rows, entries, strict=True):
                quantized_model = (
                    _copy_to_cpu_float32(entry)
                    if isinstance(entry, nn.Module)
                    else context.build_model(entry)
                )
                overrides = {}
                if _is_activation_only(row):
                    quantized_model = _build_activation_only_model(reference_model, row.activations)
                    overrides["activations"] = str(row.activations)
                results.append(score_plan(context, label, entry, quantized_model, bar.update) | overrides)
                del quantized_model  # free it before the next one is built
        return build_table()


def score_plan(
    context: EvaluationContext,
    label: str,
    plan: Plan | nn.Module,
    quantized_model: nn.Module | None,
    update_progress: Any,
) -> dict[str, Any]:
    """Return one row of `evaluate`'s table. A `quantized_model` of None scores the reference model."""
    context.reset_generator()
    score = context.scorer.score(quantized_model, update_progress)
    configs = plan.quantized_choices if isinstance(plan, Plan) else {}
    cells_by_layer = [format_choice_cells(config) for config in configs.values()]
    method, activations = (_get_common_value([cells[index] for cells in cells_by_layer]) for index in (1, 2))
    return {
        "scheme": label,
        "method": method,
        "activations": activations,
        "bits_per_value": plan.bits_per_value if isinstance(plan, Plan) else math.nan,
        **score._asdict(),
        "outputs": "logits" if context.scorer.are_logits else "features",
        "text": context.scoring_batch.description,
        "calibration": plan.calibration if isinstance(plan, Plan) else "",
    }


def _copy_to_cpu_float32(model: nn.Module) -> nn.Module:
    """Copy and convert with `nn.Module.to`, because transformers' override rejects its quantized models."""
    return nn.Module.to(copy.deepcopy(model), "cpu", torch.float32).eval()


def _get_common_value(cells: list[str]) -> str:
    return MIXED if len(set(cells)) > 1 else next(iter(cells), "")


def _expand_rows(entries: list[Any], methods: list[str], activations: list[SchemeLike | None]) -> list[Any]:
    """Expand each scheme over `methods` and `activations`, and validate the result before a model loads."""
    rows: list[Any] = []
    for entry in entries:
        if isinstance(entry, LayerConfig | Scheme | str):
            configs = dict.fromkeys(
                _parse_row(entry, *axes) for axes in itertools.product(methods, activations)
            )
            rows += [
                config
                for config in configs
                if not any(isinstance(row, LayerConfig) and row == config for row in rows)
            ]
        elif methods != ["rtn"] or activations != [None]:
            raise ValueError("methods= and activations= apply only to schemes, not to a plan or a model.")
        else:
            rows.append(entry)
    if not rows:
        raise ValueError("There is nothing to evaluate: schemes, methods and activations must not be empty.")
    for method, activation_scheme in itertools.product(methods, activations):
        validate_defaults_apply(
            [row for row in rows if isinstance(row, LayerConfig)], method, activation_scheme
        )
    return rows


def _parse_row(name: LayerConfig | SchemeLike, method: str, activations: SchemeLike | None) -> LayerConfig:
    parsed = parse_choice(name, method, activations)
    if parsed.scheme is None and activations is not None:
        return LayerConfig(None, activations=scheme(activations))
    return parsed


def _is_activation_only(row: Any) -> bool:
    return isinstance(row, LayerConfig) and row.scheme is None and row.activations is not None


def _build_activation_only_model(reference_model: ReferenceModel, activations: Scheme) -> nn.Module:
    """Copy the model with dense weights, and quantize the inputs of its body layers."""

    def forward(layer: Layer, x: torch.Tensor) -> torch.Tensor:
        is_convolution = layer.role is Role.CONVOLUTION
        inputs = extract_patches(x, layer.module) if is_convolution else x
        quantized = fake_quantize(inputs.reshape(-1, layer.shape[1]), activations).view(inputs.shape)
        output = functional.linear(quantized, layer.weight, compute_tensor(layer.module, "bias"))
        return output.movedim(-1, -3).contiguous() if is_convolution else output

    model = copy_as_float32(reference_model.model)
    for layer in select_body_layers(find_layers(model)):
        vars(layer.module)["forward"] = partial(forward, layer)
    return model


def _build_labels(rows: list[Any]) -> list[str]:
    """Label a uniform scheme by its name, and number the plans or models if there are several."""
    names = [
        format_choice_cells(row)[0]
        if isinstance(row, LayerConfig)
        else "model"
        if isinstance(row, nn.Module)
        else "plan"
        for row in rows
    ]
    return [
        f"{name} {names[: index + 1].count(name)}"
        if name in ("plan", "model") and names.count(name) > 1
        else name
        for index, name in enumerate(names)
    ]
