"""The state shared by `evaluate`, `sensitivity` and `recommend`: the model, its data, and cached results."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import pandas as pd
import torch
from torch import nn

from workbench.hardware import machine
from workbench.models.calibration.cache import TemporaryFileCache
from workbench.models.calibration.context import CalibrationContext, needs_inputs
from workbench.models.calibration.layer_inputs import ReferenceInputs
from workbench.models.calibration.runner import is_calibrated_on_first_half, load_recorded_batch
from workbench.models.data.datasets import (
    CALIBRATION,
    DataSplits,
    load_batch,
    load_splits,
    select_text_or_inputs,
)
from workbench.models.data.overlap import validate_disjoint
from workbench.models.evaluation.scoring import Scorer
from workbench.models.inference.coverage import summarize_skip_reasons
from workbench.models.inference.module_replacement import quantize_model
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import find_layers
from workbench.models.loading.reference_model import ReferenceModel
from workbench.models.plans.plan import Plan, Provenance, ResultKey, Results, resolve_plan


def load_evaluation_data(
    reference_model: ReferenceModel, text: Any, inputs: Any, calibration: Any, **options: Any
) -> DataSplits:
    """Check that the model has a quantizable layer, then call `load_splits` with `options`."""
    scoring_source = select_text_or_inputs(text, inputs)
    if all(layer.skip_reason for layer in reference_model.layers.values()):
        reasons = summarize_skip_reasons(find_layers(reference_model.original))
        raise ValueError(f"Nothing in {reference_model.name} can be quantized: {reasons}.")
    return load_splits(reference_model, scoring_source, calibration, **options)


def needs_shared_calibration(plan: Plan, splits: DataSplits) -> bool:
    """Return whether `plan` needs `EvaluationContext.calibration_batch`, and not the data that it records."""
    return needs_inputs(plan.choices.values()) and (
        splits.calibration is not None
        or not plan.calibration
        or is_calibrated_on_first_half(plan, splits.scoring)
    )


class EvaluationContext:
    """A context manager that owns the calibration cache, and seeds torch's generator until it exits.

    The constructor fixes which samples are scored. If `needs_calibration` is set and calibration data is
    neither given nor can be sampled, it reserves the first half of `splits.scoring` for calibration.
    """

    def __init__(
        self,
        reference_model: ReferenceModel,
        splits: DataSplits,
        *,
        needs_calibration: bool,
        seed: int,
        progress: bool,
    ) -> None:
        self.reference_model, self.seed, self.progress = reference_model, seed, progress
        self._splits, self._needs_calibration = splits, needs_calibration
        self._reserved_batch: Batch | None = None
        self.scoring_batch = splits.scoring
        # Sampled text would not reach the layers that read images.
        can_sample = reference_model.is_language_model and splits.scoring.is_text
        if needs_calibration and splits.calibration is None and not can_sample:
            self._reserved_batch, self.scoring_batch = splits.scoring.split_in_half()
        self.scorer = Scorer(reference_model, self.scoring_batch)

    def __enter__(self) -> Self:
        self._cache = TemporaryFileCache()
        self._calibration = CalibrationContext(self.reference_model, self._cache, self.progress)
        self._generator_state = torch.get_rng_state()
        self.reset_generator()
        return self

    def __exit__(self, *_: object) -> None:
        torch.set_rng_state(self._generator_state)
        self._cache.close()

    def reset_generator(self) -> None:
        """Seed torch's global generator, from which stochastic activation schemes draw."""
        torch.default_generator.manual_seed(self.seed)

    @cached_property
    def calibration_batch(self) -> Batch:
        """The given, reserved or sampled data. Sampling is slow, so it is deferred to the first access."""
        assert self._needs_calibration
        if self._reserved_batch is not None:
            return self._reserved_batch
        if self._splits.calibration is None:
            return load_batch(self.reference_model, None, CALIBRATION, seed=self.seed, progress=self.progress)
        if not self._splits.is_split:
            validate_disjoint(self.scoring_batch, self._splits.calibration)
        return self._splits.calibration

    def calibrate(self, requests: Iterable[ResultKey]) -> Results:
        """Return the result on `calibration_batch` for each (layer name, config)."""
        inputs = ReferenceInputs(self.reference_model, self.calibration_batch)
        return self._calibration.calibrate(requests, inputs)

    def calibrate_plans(self, plans: Sequence[Plan]) -> list[Plan]:
        """Return copies of `plans` with their results attached, after one pass per calibration batch."""
        batches = [self._select_batch(plan) for plan in plans]
        results = self._calibration.calibrate_plans(list(zip(plans, batches, strict=True)))
        return list(map(self.attach_results, plans, results, batches))

    def attach_results(self, plan: Plan, results: Results, batch: Batch | None) -> Plan:
        table = plan.table.assign(calibration="" if batch is None else batch.description)
        return Plan(table, Provenance(self.reference_model.fingerprint, batch, results))

    def resolve_plan(self, plan: Any) -> Plan:
        return resolve_plan(self.reference_model.original, plan, seed=self.seed)

    def build_model(self, plan: Plan) -> nn.Module | None:
        """Return the result of `quantize_model` in float32, or None if `plan` leaves every layer dense."""
        return quantize_model(self.reference_model.model, plan) if plan.quantized_choices else None

    def attach_metadata(self, table: pd.DataFrame, call: str) -> pd.DataFrame:
        if self.reference_model.revision:
            table["revision"] = table.attrs["revision"] = self.reference_model.revision
        table.attrs.update(source=self.reference_model.name, call=call, machine=machine.describe_machine())
        return table

    def _select_batch(self, plan: Plan) -> Batch | None:
        if not needs_inputs(plan.choices.values()):
            return None
        if needs_shared_calibration(plan, self._splits):
            return self.calibration_batch
        batch = load_recorded_batch(self.reference_model, plan, self.progress)
        validate_disjoint(self.scoring_batch, batch)
        return batch
