"""Search for a plan: calibrate each layer's options, estimate their KL, and allocate the bits."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from workbench.methods.layer import CalibratedWeight
from workbench.methods.layer_config import LayerConfig
from workbench.models.evaluation import fisher
from workbench.models.evaluation.context import EvaluationContext
from workbench.models.evaluation.quality import score_plan
from workbench.models.evaluation.sensitivity import aggregate_layer_table, build_layer_table
from workbench.models.export.contents import LayerSpec
from workbench.models.export.targets import NATIVE, ExportTarget
from workbench.models.loading.fused_projections import group_fused_projections
from workbench.models.loading.layers import Layer, find_layers, select_body_layers
from workbench.models.planning import candidates
from workbench.models.planning.allocation import ParetoFrontier
from workbench.models.plans.plan import Plan, ResultKey
from workbench.models.plans.plan_table import (
    COLUMNS,
    format_choice_cells,
    pin_weight_seed,
    select_counted_layers,
)
from workbench.progress import create_progress_bar
from workbench.schemes import SchemeLike

STANDARD_ERROR_MARGIN = 2  # between the measured KL and `max_kl`, so that the limit holds on other text
_PROBED_TOKENS, _PROBED_SAMPLES = 1536, 32
_MAX_KL_TRIALS = 5
_CONVERGENCE_FRACTION = 0.93  # of `max_kl`; closing the remaining gap would save 0.05 bit


class PlanSearch:
    """One search over a model's layers.

    An item is a layer together with the layers tied to it. A group is the items that must get the same
    option, because the target fuses them. The `find_plan` methods also return the plan's score, if measured.
    """

    def __init__(
        self,
        context: EvaluationContext,
        target: ExportTarget,
        schemes: Sequence[SchemeLike] | None,
        methods: Sequence[str] | None,
        activations: SchemeLike | None,
    ) -> None:
        self._context, layers = context, find_layers(context.reference_model.original)
        self._items = select_counted_layers(layers)
        self._body_names = {layer.name for layer in select_body_layers(layers)}
        self._element_count = sum(layer.element_count for layer in self._items)
        constraints = schemes, methods, activations
        self._options: dict[str, list[LayerConfig]] = {}
        for layer in self._items:
            options = [] if layer.skip_reason else candidates.list_options(layer, target, *constraints)
            self._options[layer.name] = [pin_weight_seed(option, context.seed) for option in options]
        items = {layer.name: layer for layer in self._items}
        groups = group_fused_projections(items) if target.fuses_projections else [[name] for name in items]
        self._groups = [[items[name] for name in group] for group in groups]
        for group in groups:
            common_options = [
                option
                for option in self._options[group[0]]
                if all(option in self._options[name] for name in group[1:])
            ]
            self._options |= dict.fromkeys(group, common_options)
        example_specs = {
            layer.name: LayerSpec.from_choice(layer, option)
            for layer in self._items
            for option in self._options[layer.name]
            if option.scheme
        }
        if not example_specs:
            raise ValueError(_explain_no_option(select_body_layers(layers)[0], target, *constraints))
        if reason := target.explain_unsupported_model(context.reference_model.original, example_specs):
            raise ValueError(f"{target.name} cannot hold {context.reference_model.name}: {reason}.")

    def find_plan_within_bits(self, bits: float) -> tuple[Plan, dict[str, Any] | None]:
        budget, all_options = bits * self._element_count / 8, self._options
        unquantizable = [layer for layer in self._items if not all_options[layer.name]]
        if (min_bytes := self._compute_min_bytes()) > budget:
            count = f"{len(unquantizable)} layer{'s' * (len(unquantizable) > 1)}"
            explanation = (
                f"; {count}, such as {unquantizable[0].name}, must stay dense" if unquantizable else ""
            )
            min_bits = math.ceil(8000 * min_bytes / self._element_count) / 1000
            raise ValueError(
                f"No plan fits in {bits:g} bits per value: the smallest has {min_bits:g}{explanation}."
            )
        remaining_bytes = budget - sum(
            _compute_stored_bytes(layer, LayerConfig(None)) for layer in unquantizable
        )
        remaining_bits = (
            8 * remaining_bytes / (self._element_count - sum(layer.element_count for layer in unquantizable))
        )
        for bits_below in range(1, 16):  # narrow layers spend much of the budget on scales
            self._options = {
                name: candidates.filter_near_budget(options, remaining_bits, bits_below)
                for name, options in all_options.items()
            }
            if self._compute_min_bytes() <= budget:
                break
        frontier = self._build_frontier()
        return self._build_plan(frontier, frontier.find_point_within_size(budget)), None

    def find_plan_within_kl(self, max_kl: float) -> tuple[Plan, dict[str, Any] | None]:
        """Bracket the smallest plan within `max_kl`, rescaling the predicted KL after each measurement."""
        self._options = {
            name: list(dict.fromkeys([*options, LayerConfig(None)]))
            for name, options in self._options.items()
        }
        frontier, best = self._build_frontier(), None
        failed_point, passed_point, ratio, trial_count = -1, len(frontier.sizes), 1.1, 0
        with create_progress_bar("Meeting the KL limit", _MAX_KL_TRIALS, self._context.progress) as bar:
            while failed_point + 1 < passed_point and (best is None or trial_count < _MAX_KL_TRIALS):
                point = min(
                    max(frontier.find_point_within_loss(max_kl / ratio), failed_point + 1), passed_point - 1
                )
                plan, trial_count = self._build_plan(frontier, point), trial_count + 1
                row = score_plan(self._context, "plan", plan, self._context.build_model(plan), lambda _: None)
                kl_bound = row["kl"] + STANDARD_ERROR_MARGIN * (
                    0 if math.isnan(row["kl_se"]) else row["kl_se"]
                )
                bar.update(1)
                if kl_bound <= max_kl:
                    best, passed_point = (plan, row), point
                    if kl_bound >= _CONVERGENCE_FRACTION * max_kl:
                        break
                else:
                    failed_point = point
                if 0 < kl_bound < math.inf and frontier.losses[point]:
                    ratio = kl_bound / frontier.losses[point]
                # Add a growing margin, so that a sequence of near misses terminates.
                ratio *= 1.02 + 0.02 * trial_count**2 * (best is None)
        if best is None or not best[0].quantized_choices:
            raise ValueError(f"No layer can be quantized without exceeding kl={max_kl:g}.")
        return best

    def select_uniform_baselines(self, plan: Plan) -> list[LayerConfig]:
        """Return the largest option that all layers support and that is no larger than `plan`, if any."""
        common_options = set.intersection(*(set(options) for options in self._options.values() if options))
        common_options.discard(LayerConfig(None))
        sizes = {
            option: self._context.resolve_plan(option).nbytes for option in sorted(common_options, key=str)
        }
        within_budget = [option for option, size in sizes.items() if size <= plan.nbytes]
        return [max(within_budget, key=sizes.__getitem__)] if within_budget else []

    def build_sensitivity_table(self, plan: Plan) -> pd.DataFrame:
        """Tabulate the per-layer KL estimates for the options in `plan`."""
        context, configs = self._context, plan.quantized_choices
        layers = [context.reference_model.layers[name] for name in configs]

        def get_candidates(layer: Layer) -> list[tuple[LayerConfig, CalibratedWeight]]:
            return [(configs[layer.name], self._results[layer.name, configs[layer.name]])]

        table = build_layer_table(
            layers, get_candidates, self._estimates, context.calibration_batch.description
        )
        return aggregate_layer_table(table, "layer").drop(columns="output_sqnr_db")

    def _compute_min_bytes(self) -> int:
        return sum(min(sizes) for sizes in self._sum_over_groups(_compute_stored_bytes))

    def _sum_over_groups(self, measure: Callable[[Layer, LayerConfig], Any]) -> list[list[Any]]:
        """Sum `measure` over the items of each group, for each of the group's options."""
        return [
            [sum(measure(item, option) for item in group) for option in self._get_options(group[0])]
            for group in self._groups
        ]

    def _get_options(self, item: Layer) -> list[LayerConfig]:
        return self._options[item.name] or [LayerConfig(None)]

    def _get_tied_names(self, item: Layer) -> list[str]:
        return [item.name, *(name for name in item.tied_to if name in self._body_names)]

    def _build_frontier(self) -> ParetoFrontier:
        context = self._context
        requested = {
            name: [option for option in self._get_options(item) if option.scheme]
            for item in self._items
            for name in self._get_tied_names(item)
        }
        requested = {name: options for name, options in requested.items() if options}
        batch = context.calibration_batch
        self._results = context.calibrate((name, option) for name in requested for option in requested[name])

        def get_candidates(layer: Layer) -> Iterator[tuple[LayerConfig, CalibratedWeight]]:
            return ((option, self._results[layer.name, option]) for option in requested[layer.name])

        is_text = not batch.main_input.is_floating_point()
        sample_count = max(1, _PROBED_TOKENS // batch.main_input[0].numel()) if is_text else _PROBED_SAMPLES
        probe_batch = batch[:sample_count]
        layers = [context.reference_model.layers[name] for name in requested]
        self._estimates = estimates = fisher.estimate_layer_kl(
            context.reference_model, probe_batch, layers, get_candidates, False, context.progress
        )
        losses = _impute_missing_losses(estimates.kl, requested, context.reference_model.layers)
        return ParetoFrontier(
            self._sum_over_groups(_compute_stored_bytes),
            self._sum_over_groups(lambda item, option: self._sum_item_loss(item, option, losses)),
        )

    def _sum_item_loss(self, item: Layer, option: LayerConfig, losses: Mapping[ResultKey, float]) -> float:
        loss = sum(losses.get((name, option), 0.0) for name in self._get_tied_names(item))
        if not math.isfinite(loss):
            raise ValueError(f"The gradients at {item.name} are not finite, so the layers cannot be ranked.")
        return loss

    def _build_plan(self, frontier: ParetoFrontier, point: int) -> Plan:
        configs = {
            name: self._get_options(item)[option_index]
            for group, option_index in zip(self._groups, frontier.get_option_indices(point), strict=True)
            for item in group
            for name in self._get_tied_names(item)
        }
        plan = self._context.resolve_plan(
            pd.DataFrame(
                [(name, *format_choice_cells(config)) for name, config in configs.items()],
                columns=COLUMNS[:4],
            )
        )
        return self._context.attach_results(plan, self._results, self._context.calibration_batch)


def _impute_missing_losses(
    estimated_kl: Mapping[ResultKey, float],
    requested: Mapping[str, list[LayerConfig]],
    layers: Mapping[str, Layer],
) -> dict[ResultKey, float]:
    """Give layers without an estimate the average KL per unit of quantization noise.

    Such a layer's weight may be read directly, or feed another output, as BERT's pooler does.
    """
    noise = {
        (name, option): layers[name].element_count / 4**option.stored_scheme.bits
        for name in requested
        for option in requested[name]
    }
    kl_per_noise = (
        statistics.fmean(loss / noise[key] for key, loss in estimated_kl.items()) if estimated_kl else 1.0
    )
    return {key: estimated_kl.get(key, kl_per_noise * noise_power) for key, noise_power in noise.items()}


def _compute_stored_bytes(layer: Layer, option: LayerConfig) -> int:
    return option.compute_stored_bytes(layer.shape, layer.input_channel_count, 8 * layer.dtype.itemsize)


def _explain_no_option(layer: Layer, target: ExportTarget, *constraints: Any) -> str:
    requested_options = [
        option for option in candidates.list_options(layer, NATIVE, *constraints) if option.scheme
    ]
    if not requested_options:
        return "There is no scheme to choose from: schemes and methods must not be empty."
    reason = target.explain_unsupported_layer(LayerSpec.from_choice(layer, requested_options[0]))
    return (
        f"{target.name} can hold none of the options. For {layer.name} as {requested_options[0]}: {reason}."
    )
