"""Compare a model's outputs with those of the reference model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from workbench.exceptions import NonFiniteError
from workbench.models.calibration.observers import register_hooks
from workbench.models.loading.batches import Batch
from workbench.models.loading.reference_model import ModelOutput, ReferenceModel
from workbench.sweeps.metrics import compute_sqnr_db

_ELEMENTS_PER_CHUNK = 1 << 19  # so that all passes over a chunk hit the CPU cache
_MAX_CACHED_OUTPUT_ELEMENTS = 1 << 20
_SINGLE_WINDOW_SEGMENT_COUNT = 8
# The columns of the per-position metrics. NLL is the negative log-likelihood of the next token.
_KL, _TOP1_MATCH, _NLL, _REFERENCE_NLL, _NOISE, _SIGNAL = range(6)


class Score(NamedTuple):
    kl: float
    kl_se: float
    perplexity: float
    original_perplexity: float
    top1: float
    output_sqnr_db: float
    tokens: int
    windows: int


class Scorer:
    """Scores any number of models on one batch, one microbatch at a time.

    The reference logits would not fit in memory, so the input of the output head is cached instead.
    """

    def __init__(self, reference_model: ReferenceModel, batch: Batch) -> None:
        self._reference_model, self._microbatches = reference_model, list(batch.iter_microbatches())
        self._reference_getters: dict[int, Callable[[], ModelOutput]] = {}
        self.are_logits = True

    def score(self, model: nn.Module | None, update_progress: Callable[[int], Any] = lambda _: None) -> Score:
        """Score `model` against the reference model. None scores the reference model against itself."""
        samples: list[np.ndarray] = []
        for index, microbatch in enumerate(self._microbatches):
            reference = self._get_reference_output(index)
            actual = reference if model is None else self._reference_model.compute_output(microbatch, model)
            if actual.values.shape != reference.values.shape:
                shapes = [tuple(output.values.shape) for output in (actual, reference)]
                raise ValueError(
                    f"The model's output must have the original's shape {shapes[1]}, got {shapes[0]}."
                )
            self.are_logits = reference.are_logits
            samples += self._compute_sample_metrics(microbatch, reference, actual.values.float())
            update_progress(len(microbatch))
        return _aggregate_metrics([sample for sample in samples if len(sample)], self.are_logits)

    def _get_reference_output(self, index: int) -> ModelOutput:
        if index in self._reference_getters:
            return self._reference_getters[index]()
        reference_model, microbatch = self._reference_model, self._microbatches[index]
        head_calls: list[Any] = []  # (layer, input, output, the output's version counter)
        heads = [
            layer for layer in reference_model.layers.values() if layer.is_head and not layer.skip_reason
        ]
        with register_hooks(
            heads, lambda layer, x, y: head_calls.append((layer, x, y, y._version)), after=True
        ):
            output = reference_model.compute_output(microbatch)
        if output.values.isnan().any(-1)[microbatch.get_output_mask(output.values.shape[:2])].any():
            raise NonFiniteError(
                f"The unquantized {reference_model.name} gives NaN on {microbatch.description}."
            )
        self._reference_getters[index] = lambda: reference_model.compute_output(microbatch)
        if output.values.numel() <= _MAX_CACHED_OUTPUT_ELEMENTS:
            self._reference_getters[index] = lambda: output
        elif (
            head_calls and head_calls[-1][2] is output.values and head_calls[-1][3] == output.values._version
        ):
            head, hidden_states, are_logits = head_calls[-1][0].module, head_calls[-1][1], output.are_logits
            self._reference_getters[index] = lambda: ModelOutput(head(hidden_states), are_logits)
        return output

    def _compute_sample_metrics(
        self, microbatch: Batch, reference: ModelOutput, actual: torch.Tensor
    ) -> list[np.ndarray]:
        """Return one array per sample, with a row of metrics for each valid position."""
        shape = actual.shape[:2]
        mask, labels = microbatch.get_output_mask(shape), torch.full(shape, -1)
        if self._reference_model.is_language_model:
            labels[:, :-1] = microbatch.kwargs["input_ids"][:, 1:].masked_fill(~mask[:, 1:], -1)
        chunk_size = max(1, _ELEMENTS_PER_CHUNK // actual.shape[-1])
        chunks = zip(
            *(torch.split(x.flatten(0, 1), chunk_size) for x in (reference.values, actual, labels)),
            strict=True,
        )
        metrics = torch.cat(
            [_compute_position_metrics(p, q, y, reference.are_logits) for p, q, y in chunks]
        ).view(*shape, -1)
        return [rows[valid_mask].double().numpy() for rows, valid_mask in zip(metrics, mask, strict=True)]


def _compute_position_metrics(
    p: torch.Tensor, q: torch.Tensor, labels: torch.Tensor, are_logits: bool
) -> torch.Tensor:
    """Compare the reference outputs `p` with the outputs `q`, both positions x classes or features."""
    metrics = p.new_full((len(p), 6), math.nan)
    if not are_logits:
        metrics[:, _NOISE], metrics[:, _SIGNAL] = (q - p).square().mean(1), p.square().mean(1)
        return metrics
    # A logit that is minus infinity in both models has zero error.
    logit_errors, log_p, log_q = (q - p).masked_fill_(q == p, 0), p.log_softmax(1), q.log_softmax(1)
    probabilities = log_p.exp()
    # KL is log E[exp(error)] - E[error]. Centering and expm1 keep it precise when it is small.
    centered = logit_errors - (probabilities * logit_errors).sum(1, keepdim=True)
    metrics[:, _KL] = (probabilities * (centered.expm1() - centered)).sum(1).log1p()
    if (is_large := ~(metrics[:, _KL] < 1)).any():
        metrics[is_large, _KL] = (
            (probabilities * (log_p - log_q)).masked_fill_(probabilities == 0, 0)[is_large].sum(1)
        )
    metrics[:, _TOP1_MATCH] = (p.argmax(1) == q.argmax(1)).float()
    for column, log_probabilities in ((_NLL, log_q), (_REFERENCE_NLL, log_p)):
        metrics[:, column] = -log_probabilities.gather(1, labels.clamp(min=0)[:, None])[:, 0].masked_fill(
            labels < 0, math.nan
        )
    metrics[:, _NOISE] = logit_errors.square_().mean(1)
    metrics[:, _SIGNAL] = p.nan_to_num(neginf=0).square_().mean(1)
    return metrics


def _aggregate_metrics(samples: list[np.ndarray], are_logits: bool) -> Score:
    all_positions = np.concatenate(samples)
    means = all_positions.mean(0)
    # Features are modeled as normal variables whose variance is the output's mean square.
    losses = [rows[:, _KL] if are_logits else rows[:, _NOISE] / (2 * means[_SIGNAL]) for rows in samples]
    labeled = all_positions[~np.isnan(all_positions[:, _REFERENCE_NLL])]
    with np.errstate(over="ignore"):
        perplexities = np.exp(labeled.mean(0)) if len(labeled) else np.full(6, np.nan)
    return Score(
        *compute_mean_and_standard_error(losses),
        perplexity=float(perplexities[_NLL]),
        original_perplexity=float(perplexities[_REFERENCE_NLL]),
        top1=float(means[_TOP1_MATCH]),
        output_sqnr_db=float(compute_sqnr_db(means[_SIGNAL], means[_NOISE])),
        tokens=len(all_positions),
        windows=len(samples),
    )


def compute_mean_and_standard_error(windows: list[np.ndarray]) -> tuple[float, float]:
    """Return the mean over positions, and its standard error across windows, since positions correlate."""
    if len(windows) == 1:
        windows = np.array_split(windows[0], min(_SINGLE_WINDOW_SEGMENT_COUNT, len(windows[0])))
    sums, sizes = np.array([[window.sum(), len(window)] for window in windows]).T
    mean, count = sums.sum() / sizes.sum(), len(windows)
    if count < 2:
        return float(mean), math.nan
    return float(mean), math.sqrt(np.square(sums - mean * sizes).sum() * count / (count - 1)) / float(
        sizes.sum()
    )
