"""Calibrate one plan, on the caller's data or on the data that the plan records."""

import re
from typing import Any

from torch import nn

from workbench.methods.layer import CalibratedWeight
from workbench.models.calibration.context import CalibrationContext, get_or_compute_result, needs_inputs
from workbench.models.data.datasets import CALIBRATION, describe_sampled_text, load_batch, load_calibration
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import find_layers
from workbench.models.loading.reference_model import ReferenceModel, isolate_grad_mode
from workbench.models.plans.plan import Plan, Results

_SAMPLED_DESCRIPTION = re.compile(describe_sampled_text(0).removesuffix("0") + r"(?P<seed>\d+)")


@isolate_grad_mode
def calibrate_plan(
    model: nn.Module, plan: Plan, calibration: Any = None, tokenizer: Any = None
) -> dict[str, CalibratedWeight]:
    """Return the result for each layer that `plan` quantizes. `model` is not modified.

    A layer's result depends only on the original model and the calibration data, never on other layers'
    schemes. The results of `recommend` therefore stay valid when other rows of its plan are edited.
    """
    configs = plan.quantized_choices
    uses_inputs = needs_inputs(configs.values())
    results: Results = {}
    if plan.provenance is None and not uses_inputs:  # no float32 copy of the model is needed
        layers = {layer.name: layer for layer in find_layers(model)}
    else:
        reference_model = ReferenceModel(model, tokenizer)
        layers, batch = reference_model.layers, None
        if calibration is not None:
            batch = load_calibration(reference_model, calibration, plan.calibration)
            batch = batch.split_in_half()[0] if is_calibrated_on_first_half(plan, batch) else batch
        elif uses_inputs:
            batch = load_recorded_batch(reference_model, plan, progress=True)
        (results,) = CalibrationContext(reference_model, {}, uses_inputs).calibrate_plans([(plan, batch)])
    return {name: get_or_compute_result(results, layers[name], config) for name, config in configs.items()}


def load_recorded_batch(reference_model: ReferenceModel, plan: Plan, progress: bool) -> Batch:
    """Return the batch that `plan` was calibrated on. Sampled text is sampled again for another model."""
    provenance = plan.provenance
    if provenance is not None and provenance.batch is not None:
        is_stale = provenance.batch.is_sampled and provenance.fingerprint != reference_model.fingerprint
        if not is_stale:
            return provenance.batch
    match = _SAMPLED_DESCRIPTION.fullmatch(plan.calibration)
    if plan.calibration and not match:
        raise ValueError(
            f"The plan was calibrated on {plan.calibration}, which its table does not contain; "
            "pass that data as calibration=."
        )
    seed = int(match["seed"]) if match else 0
    return load_batch(reference_model, None, CALIBRATION, seed=seed, progress=progress)


def is_calibrated_on_first_half(plan: Plan, batch: Batch) -> bool:
    """Return whether `recommend` split `batch` in half to calibrate and score `plan`."""
    if len(batch) < 2 or plan.calibration != (first_half := batch.split_in_half()[0]).description:
        return False
    return plan.provenance is None or first_half.equals(plan.provenance.batch)
