"""Attribute a scheme's KL to individual layers, layer kinds or blocks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from workbench.methods.layer import CalibratedWeight
from workbench.methods.layer_config import LayerConfig
from workbench.models.calibration.context import get_or_compute_result
from workbench.models.evaluation import fisher
from workbench.models.evaluation.call_formatting import format_call
from workbench.models.evaluation.context import (
    EvaluationContext,
    load_evaluation_data,
    needs_shared_calibration,
)
from workbench.models.loading.layers import Layer
from workbench.models.loading.pretrained import ModelSource, pin_source
from workbench.models.loading.reference_model import ReferenceModel, isolate_grad_mode
from workbench.models.plans.arguments import validate_calibration_is_used
from workbench.models.plans.plan import PlanLike, Results, get_recorded_names, load_if_file, resolve_plan
from workbench.models.plans.plan_table import CHOICE_COLUMNS, format_choice_cells
from workbench.schemes import SchemeLike
from workbench.schemes.scheme import validate_choice
from workbench.sweeps.metrics import compute_sqnr_db

GROUPINGS = ("layer", "kind", "block")
_SUMMED_COLUMNS = ["values", "kl", "signal_power", "mse", "output_power", "output_mse"]
_METRIC_COLUMNS = ["values", "values_share", "kl", "kl_share", "sqnr_db", "output_sqnr_db", "damping"]


@isolate_grad_mode
def sensitivity(
    model: ModelSource,
    scheme: PlanLike = "int4-g64-asym",
    text: Any = None,
    *,
    by: str = "layer",
    inputs: Any = None,
    method: str | None = None,
    activations: SchemeLike | None = None,
    calibration: Any = None,
    tokenizer: Any = None,
    tokens: int | None = None,
    window: int | None = None,
    outputs: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Estimate the KL that quantizing each layer alone would cause, from one forward and backward pass.

    `scheme` may be a plan. `by` is "layer", "kind" or "block". The other arguments are those of `evaluate`.
    """
    validate_choice("by", by, GROUPINGS)
    scheme_or_plan = load_if_file(scheme)
    validate_calibration_is_used(calibration, [scheme_or_plan], method)
    reference_model = ReferenceModel(
        pin_source(model, revision, get_recorded_names([scheme_or_plan])), tokenizer, outputs
    )
    options: Any = {"tokens": tokens, "window": window, "seed": seed}
    splits = load_evaluation_data(reference_model, text, inputs, calibration, progress=progress, **options)
    plan = resolve_plan(reference_model.original, scheme_or_plan, method, activations, seed=seed)
    needs_calibration = needs_shared_calibration(plan, splits)
    with EvaluationContext(
        reference_model, splits, needs_calibration=needs_calibration, seed=seed, progress=progress
    ) as context:
        (plan,) = context.calibrate_plans([plan])
        assert plan.provenance is not None
        if not (configs := plan.quantized_choices):
            raise ValueError("The plan leaves every layer dense, so there is nothing to probe.")
        get_candidates = partial(_get_single_candidate, configs, plan.provenance.results)
        layers = [reference_model.layers[name] for name in configs]
        estimates = fisher.estimate_layer_kl(
            reference_model, context.scoring_batch, layers, get_candidates, True, progress
        )
        table = build_layer_table(layers, get_candidates, estimates, context.scoring_batch.description)
    arguments = {"text": text, "inputs": inputs, "method": method, "activations": activations}
    arguments |= {"calibration": calibration, "outputs": outputs, "by": None if by == "layer" else by}
    return context.attach_metadata(
        aggregate_layer_table(table, by),
        format_call("sensitivity", reference_model.source, scheme, **arguments, **options),
    )


def _get_single_candidate(
    choices: Mapping[str, LayerConfig], results: Results, layer: Layer
) -> list[tuple[LayerConfig, CalibratedWeight]]:
    config = choices[layer.name]
    return [(config, get_or_compute_result(results, layer, config))]


def build_layer_table(
    layers: list[Layer], get_candidates: fisher.CandidateGetter, estimates: fisher.LayerEstimates, text: str
) -> pd.DataFrame:
    """Build one row of summable metrics per layer. Each layer must have exactly one candidate."""
    rows = []
    for layer in layers:
        ((config, result),) = get_candidates(layer)
        rows.append(
            {
                "layer": layer.name,
                "kind": layer.kind,
                "block": layer.block,
                **dict(zip(CHOICE_COLUMNS, format_choice_cells(config), strict=True)),
                "values": layer.element_count,
                "kl": estimates.kl.get((layer.name, config), np.nan),
                "signal_power": float(layer.weight.square().sum()),
                "mse": float(result.dequantize().sub_(layer.weight).square_().sum()),
                "output_power": estimates.signal[layer.name],
                "output_mse": estimates.noise[layer.name, config],
                "damping": np.nan if result.damping is None else result.damping,
            }
        )
    return pd.DataFrame(rows).assign(text=text)


def aggregate_layer_table(table: pd.DataFrame, by: str) -> pd.DataFrame:
    """Group the rows of `build_layer_table`, and convert its sums to shares and ratios."""
    if by != "layer":
        groups = table.groupby(by, sort=False)
        table = (
            groups[_SUMMED_COLUMNS]
            .sum(min_count=1)
            .assign(layers=groups.size(), text=groups["text"].first())
            .reset_index()
        )
    metrics = table.assign(
        values_share=table["values"] / table["values"].sum(),
        kl_share=table["kl"] / table["kl"].sum(),
        sqnr_db=compute_sqnr_db(table["signal_power"], table["mse"]),
        output_sqnr_db=compute_sqnr_db(table["output_power"], table["output_mse"]),
    )
    return metrics.filter([*GROUPINGS, "layers", *CHOICE_COLUMNS, *_METRIC_COLUMNS, "text"])
