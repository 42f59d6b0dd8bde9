"""Choose a scheme and a method for each layer, within a size budget or a KL limit."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pandas as pd

from workbench.methods.layer_config import DENSE, LayerConfig, parse_layer_config
from workbench.models.evaluation.call_formatting import format_call
from workbench.models.evaluation.context import EvaluationContext, load_evaluation_data
from workbench.models.export.targets import NATIVE, get_target
from workbench.models.loading.pretrained import ModelSource, pin_source
from workbench.models.loading.reference_model import ReferenceModel, isolate_grad_mode
from workbench.models.planning import candidates
from workbench.models.planning.comparison import build_comparison_row
from workbench.models.planning.search import PlanSearch
from workbench.models.plans.arguments import parse_choice, validate_defaults_apply
from workbench.models.plans.plan import Plan
from workbench.models.plans.plan_table import format_choice_cells, pin_weight_seed
from workbench.progress import create_progress_bar
from workbench.schemes import SchemeLike
from workbench.sweeps.grid import to_list

DEFAULT_BITS = 4.5


@isolate_grad_mode
def recommend(
    model: ModelSource,
    bits: float | None = None,
    *,
    kl: float | None = None,
    target: str | None = None,
    text: Any = None,
    inputs: Any = None,
    calibration: Any = None,
    schemes: Iterable[SchemeLike] | None = None,
    methods: str | Iterable[str] | None = None,
    activations: SchemeLike | None = None,
    compare: Iterable[SchemeLike] | None = None,
    tokenizer: Any = None,
    tokens: int | None = None,
    window: int | None = None,
    outputs: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    progress: bool = True,
) -> Plan:
    """Find the plan of minimum KL within `bits` per value (4.5 by default), or the smallest within `kl`.

    `quantize_model(model, plan)` gives the model that was measured. See docs/models.md.

    Args:
        target: an export format, such as "gguf", that must support the plan.
        schemes, methods: the candidates, instead of the defaults.
        activations: a scheme for the input of every quantized layer.
        compare: the uniform schemes to compare the plan with. By default, common schemes of similar size.
        text, inputs: the data that the plan is scored on. The other arguments are those of `evaluate`.
    """
    if bits is not None and kl is not None:
        raise ValueError(f"Pass bits= or kl=, not both; got bits={bits!r} and kl={kl!r}.")
    limit = (
        _validate_positive("kl", kl)
        if kl is not None
        else _validate_positive("bits", DEFAULT_BITS if bits is None else bits)
    )
    schemes, methods, compare = (
        None if argument is None else to_list(argument) for argument in (schemes, methods, compare)
    )
    baselines = (
        None if compare is None else [parse_choice(argument, None, activations) for argument in compare]
    )
    if schemes:
        options = [
            parse_choice(name, method, activations) for name in schemes for method in methods or [None]
        ]
        for method in methods or [None]:
            validate_defaults_apply(options, method, activations)
    export_target = NATIVE if target is None else get_target(target)
    reference_model = ReferenceModel(pin_source(model, revision), tokenizer, outputs)
    if reason := export_target.explain_unsupported_model(
        reference_model.original, {}
    ):  # before any text is sampled
        raise ValueError(f"{target} cannot hold {reference_model.name}: {reason}.")
    data_options: Any = {"tokens": tokens, "window": window, "seed": seed}
    splits = load_evaluation_data(
        reference_model, text, inputs, calibration, progress=progress, **data_options
    )
    with EvaluationContext(
        reference_model, splits, needs_calibration=True, seed=seed, progress=progress
    ) as context:
        search = PlanSearch(context, export_target, schemes, methods, activations)
        plan, row = search.find_plan_within_bits(limit) if kl is None else search.find_plan_within_kl(limit)
        if baselines is None:
            baselines = search.select_uniform_baselines(plan) + candidates.select_baselines(
                plan.bits_per_value, activations
            )
        tables = {
            "comparison": _build_comparison_table(context, plan, row, baselines),
            "sensitivity": search.build_sensitivity_table(plan),
        }
        arguments = {"bits" if kl is None else "kl": limit, "target": target, "text": text, "inputs": inputs}
        arguments |= {"calibration": calibration, "schemes": schemes, "methods": methods}
        arguments |= {"activations": activations, "compare": compare, "outputs": outputs}
        for table in tables.values():
            context.attach_metadata(
                table, format_call("recommend", reference_model.source, **arguments, **data_options)
            )
        tables["comparison"].attrs.update(
            {"budget_bits" if kl is None else "kl_ceiling": limit, "target": target}
        )
        assert plan.provenance is not None
        results = {key: plan.provenance.results[key] for key in plan.quantized_choices.items()}
        return Plan(
            plan.table, replace(plan.provenance, results=results, choices=plan.choices, tables=tables)
        )


def _build_comparison_table(
    context: EvaluationContext, plan: Plan, row: dict[str, Any] | None, baselines: list[LayerConfig]
) -> pd.DataFrame:
    configs = list(
        dict.fromkeys(
            pin_weight_seed(config, context.seed) for config in (*baselines, parse_layer_config(DENSE))
        )
    )
    plans = context.calibrate_plans([context.resolve_plan(config) for config in configs])
    with create_progress_bar("Comparing", len(configs) + 1, context.progress) as bar:
        rows = [build_comparison_row(context, "plan", plan, row)]
        for config, baseline_plan in zip(configs, plans, strict=True):
            bar.update(1)
            rows.append(build_comparison_row(context, format_choice_cells(config)[0], baseline_plan))
    return pd.DataFrame(rows)


def _validate_positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)
