"""Trials that use a layer's inputs: calibration methods, and the error of the layer's output."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workbench.exceptions import ScaleOverflowError
from workbench.methods.layer import apply_method, flatten_inputs
from workbench.methods.layer_config import LayerConfig
from workbench.methods.moments import InputMoments
from workbench.ops.arrays import Array
from workbench.ops.blocks import Matrix, get_block_layout, suppress_underflow_warnings
from workbench.ops.error_measurement import ERROR_COLUMNS, Status, compare_tensors
from workbench.ops.quantize import fake_quantize
from workbench.schemes import Scheme
from workbench.sweeps.error_sums import ErrorSums, compute_error_sums
from workbench.sweeps.grid import Trial, get_trial_scheme
from workbench.sweeps.metrics import compute_sqnr_db

_EVALUATION_FRACTION = 0.25  # of a layer's inputs, when the rest is used for calibration
_STATUS, _FLUSHED_BLOCKS, _CLIPPED = map(ERROR_COLUMNS.index, ("status", "flushed_blocks", "clipped_values"))


def resolve_layer_inputs(
    inputs: Any, calibration: Any, shapes: Mapping[str, tuple[int, ...]], trials: Sequence[Trial]
) -> dict[str, dict[str, Array]]:
    """Validate the inputs, and return each tensor's rows for evaluation ("scored") and "calibration"."""
    calibrated_trial = next(
        (trial for trial in trials if isinstance(trial, LayerConfig) and trial.steps.needs_inputs), None
    )
    if inputs is None:
        if calibrated_trial or calibration is not None:
            requirer = f"The method {calibrated_trial.method}" if calibrated_trial else "calibration="
            raise ValueError(f"{requirer} needs each layer's inputs: pass inputs=wb.capture(model).")
        return {name: {} for name in shapes}
    inputs_by_name: dict[str, dict[str, Array]] = {}
    for name, shape in shapes.items():
        if (evaluation_rows := _find_input_rows(name, shape, inputs)) is None:
            continue
        inputs_by_name[name] = {"scored": evaluation_rows}
        if calibrated_trial and calibration is None:
            split_index = len(evaluation_rows) - math.ceil(len(evaluation_rows) * _EVALUATION_FRACTION)
            inputs_by_name[name] = {
                "scored": evaluation_rows[split_index:],
                "calibration": evaluation_rows[:split_index],
            }
        elif calibrated_trial:
            calibration_rows = _find_input_rows(name, shape, calibration)
            if calibration_rows is None or calibration_rows.equal(evaluation_rows):
                raise ValueError(f"calibration must have rows for {name!r} that differ from inputs.")
            inputs_by_name[name]["calibration"] = calibration_rows
        if calibrated_trial and not len(inputs_by_name[name]["calibration"]):
            raise ValueError(f"inputs for {name!r} needs at least 2 rows to calibrate and evaluate, got 1.")
    if not inputs_by_name:
        raise ValueError(
            f"inputs has an entry for none of the tensors, which have names like {min(shapes)!r}."
        )
    return inputs_by_name


def _find_input_rows(name: str, shape: tuple[int, ...], inputs: Any) -> torch.Tensor | None:
    if isinstance(inputs, Mapping):
        keys = [name] if name in inputs else [key for key in inputs if _differs_by_prefix(key, name)]
        if len(keys) != 1:
            return None
        inputs = inputs[keys[0]]
    try:
        rows = flatten_inputs(inputs, shape[-1] if shape else 1)
        if not Matrix(rows).extrema.is_finite:
            raise ValueError("The inputs must be finite, got a NaN or an infinity.")
    except ValueError as error:
        raise ValueError(f"For the tensor {name!r}: {error}") from None
    return rows


def _differs_by_prefix(key: str, name: str) -> bool:
    """Return whether two names differ only by a prefix, as checkpoints may omit the base model's name."""
    return (key.endswith(f".{name}") or name.endswith(f".{key}")) and min(key, name, key=len) != "weight"


class LayerEvaluator:
    """Measures trials of one weight on the CPU, and caches the statistics that they share."""

    def __init__(self, matrix: Matrix, inputs: Mapping[str, Array], trials: Sequence[Trial]) -> None:
        self._matrix, self._inputs = Matrix(matrix.values.cpu()), inputs
        self._weight = self._matrix.values.view(matrix.shape).float()
        self._needs_hessian = any(isinstance(trial, LayerConfig) and trial.needs_hessian for trial in trials)

    def measure_trial(self, trial: Trial, detailed: bool) -> tuple[ErrorSums, float]:
        """Return the weight's error sums, and the SQNR of the layer's output."""
        scheme, importance = get_trial_scheme(trial), self._inputs.get("importance")
        sums = np.zeros(len(ERROR_COLUMNS))
        if isinstance(trial, Scheme) or not self._matrix.statistics.is_finite:
            sums = next(compute_error_sums(self._matrix, [scheme], detailed, importance))[0]
            if int(sums[_STATUS]) & (Status.NON_FINITE | Status.SCALE_OVERFLOW):
                return sums, math.nan
        with suppress_underflow_warnings():  # reported in flushed_blocks
            if isinstance(trial, Scheme):
                dequantized = fake_quantize(
                    self._weight, scheme, importance=importance if scheme.search else None
                )
                return sums, self._compute_output_sqnr(dequantized)
            try:
                dequantized = apply_method(
                    self._weight, trial, self._moments if trial.steps.needs_inputs else None
                ).dequantize()
            except ScaleOverflowError:
                sums[_STATUS] = Status.SCALE_OVERFLOW
                return sums, math.nan
        sums = compare_tensors(self._weight, dequantized)
        sums[_CLIPPED] = math.nan  # undefined: a method rounds transformed weights
        sums[_FLUSHED_BLOCKS] = int(
            (_find_nonzero_blocks(self._weight, scheme) & ~_find_nonzero_blocks(dequantized, scheme)).sum()
        )
        return sums, self._compute_output_sqnr(dequantized) if "scored" in self._inputs else math.nan

    @cached_property
    def _moments(self) -> InputMoments:
        column_count = self._matrix.shape[1]
        return InputMoments(column_count, self._needs_hessian).add(
            flatten_inputs(self._inputs["calibration"], column_count)
        )

    @cached_property
    def _evaluation_rows(self) -> torch.Tensor:
        """The evaluation inputs or, if they are tall, their QR factor R, which gives the same norms."""
        rows = flatten_inputs(self._inputs["scored"], self._matrix.shape[1]).float()
        reduced: torch.Tensor = torch.linalg.qr(rows, "r").R if len(rows) > 2 * rows.shape[1] else rows
        return reduced

    @cached_property
    def _output_energy(self) -> np.float64:
        return self._compute_output_energy(self._weight)

    def _compute_output_energy(self, weight: torch.Tensor) -> np.float64:
        return np.float64((self._evaluation_rows @ weight.T).double().square_().sum())

    def _compute_output_sqnr(self, dequantized: torch.Tensor) -> float:
        return float(
            compute_sqnr_db(self._output_energy, self._compute_output_energy(dequantized - self._weight))
        )


def _find_nonzero_blocks(matrix: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """Return a mask of the blocks that have a nonzero element."""
    block_shape = get_block_layout((len(matrix), matrix.shape[1]), scheme.block).block_shape
    return functional.max_pool2d(matrix.abs()[None], block_shape, ceil_mode=True) > 0
