"""Estimate the KL that quantizing each layer alone would cause, from one forward and one backward pass.

For a small error d in a layer's output, KL is the mean of (g . d)^2 / 2, where g is the gradient at that
output of a random direction in the logits whose covariance is the Fisher information.

Errors in different rows of a weight are independent, so each row's term is squared separately, which removes
most of the variance. All tokens of a window see the same weight error, so their terms are summed first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch

from workbench.methods.layer import CalibratedWeight
from workbench.methods.layer_config import LayerConfig
from workbench.methods.scaling import expand_to_columns
from workbench.models.calibration.observers import register_hooks
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import Layer
from workbench.models.loading.reference_model import ModelOutput, ReferenceModel
from workbench.models.plans.plan import ResultKey
from workbench.ops.memory import empty
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.quantize import fake_quantize
from workbench.progress import create_progress_bar
from workbench.sources.roles import Role

_MIN_DIRECTION_COUNT = 256  # a batch with fewer outputs, as of images, gets several backward passes
_MAX_BACKWARD_PASSES = 4
_MAX_GROUP_COUNT = 16
_MAX_GRADIENT_ELEMENTS = 1 << 24

CandidateGetter = Callable[[Layer], Iterable[tuple[LayerConfig, CalibratedWeight]]]


class LayerEstimates(NamedTuple):
    """Estimates by layer name and config. A layer that does not affect the output has no `kl` entry."""

    kl: dict[ResultKey, float]
    # Sums of squares of the layer's output error and of its output; empty without `with_outputs`.
    noise: dict[ResultKey, float]
    signal: dict[str, float]


def estimate_layer_kl(
    reference_model: ReferenceModel,
    batch: Batch,
    layers: list[Layer],
    get_candidates: CandidateGetter,
    with_outputs: bool,
    progress: bool,
) -> LayerEstimates:
    """Estimate the KL of each candidate of each layer and, with `with_outputs`, its output error."""
    sums = LayerEstimates(defaultdict(float), defaultdict(float), defaultdict(float))
    generator, normalizer = np.random.default_rng(0), 0.0
    with create_progress_bar("Probing layers", len(batch), progress) as bar:
        for microbatch in batch.iter_microbatches():
            probe = _GradientProbe(microbatch, get_candidates, sums)
            with torch.enable_grad(), register_hooks(layers, probe.attach, after=True):
                output = reference_model.compute_output(microbatch)
            if not output.values.requires_grad:
                raise ValueError(
                    f"No gradient flows from the output of {reference_model.name} to its layers."
                )
            valid_mask = microbatch.get_output_mask(output.values.shape[:2])
            position_count = int(valid_mask.sum())
            probe.pass_count = min(
                _MAX_BACKWARD_PASSES,
                -(-_MIN_DIRECTION_COUNT * len(microbatch) // (position_count * len(batch))),
            )
            for pass_index in range(probe.pass_count):
                probe.measures_outputs = with_outputs and pass_index == 0
                direction = _sample_direction(output, valid_mask, generator)
                torch.autograd.grad(
                    output.values, probe.root, direction, retain_graph=pass_index + 1 < probe.pass_count
                )
            normalizer += (
                position_count
                if output.are_logits
                else float(output.values.detach()[valid_mask].square().sum())
            )
            del output, direction
            bar.update(len(microbatch))
    return sums._replace(kl={key: total / (2 * normalizer) for key, total in sums.kl.items()})


def _sample_direction(
    output: ModelOutput, valid_mask: torch.Tensor, generator: np.random.Generator
) -> torch.Tensor:
    """Sample an output gradient whose covariance is the Fisher information, or the identity for features."""
    values = output.values.detach()
    direction = empty(values.shape, torch.float32)
    for sample, logits in zip(direction, values, strict=True):
        bits = np.unpackbits(
            np.frombuffer(generator.bytes(-(-sample.numel() // 8)), np.uint8), count=sample.numel()
        )
        sample.copy_(torch.from_numpy(bits).view(sample.shape)).mul_(2).sub_(1)
        if output.are_logits:  # the covariance becomes diag(p) - p p^T
            sqrt_probabilities = logits.log_softmax(-1).mul_(0.5).exp_()
            sample.mul_(sqrt_probabilities).addcmul_(
                sqrt_probabilities.square_(), sample.sum(-1, keepdim=True), value=-1
            )
    if not valid_mask.all():
        direction[~valid_mask] = 0
    return direction


class _GradientProbe:
    """Saves each layer's input in the forward pass, and combines it with the output gradient in backward."""

    def __init__(self, microbatch: Batch, get_candidates: CandidateGetter, sums: LayerEstimates) -> None:
        self._microbatch, self._get_candidates = microbatch, get_candidates
        self._kl, self._noise, self._signal = sums
        self.root = torch.zeros((), dtype=torch.float32, requires_grad=True)
        self.pass_count, self.measures_outputs = 1, False

    def attach(self, layer: Layer, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            saved_input = x.clone()
        y = y + self.root
        y.register_hook(lambda gradient: self._accumulate_errors(layer, saved_input, gradient))  # type: ignore[no-untyped-call]
        return y

    def _accumulate_errors(self, layer: Layer, x: torch.Tensor, gradient: torch.Tensor) -> None:
        if layer.role is Role.CONVOLUTION:
            gradient = gradient.movedim(-3, -1)
        rows, gradient, weight = layer.unfold_input(x), gradient.reshape(-1, layer.shape[0]), layer.weight
        if not len(rows):
            return
        group_count = next(
            n for n in range(min(len(self._microbatch), _MAX_GROUP_COUNT), 0, -1) if len(rows) % n == 0
        )
        candidates = list(self._get_candidates(layer))
        totals = torch.zeros(len(candidates), dtype=torch.float64)
        errors = empty((len(candidates), *layer.shape), torch.float32).transpose(
            0, 1
        )  # out x candidates x in
        for index, (_, result) in enumerate(candidates):
            torch.sub(result.dequantize(), weight, out=errors[:, index])
        groups_per_chunk = max(1, _MAX_GRADIENT_ELEMENTS // layer.element_count)
        parts = (
            torch.split(torch.unflatten(matrix, 0, (group_count, -1)), groups_per_chunk)
            for matrix in (gradient, rows)
        )
        for gradients, inputs in zip(*parts, strict=True):
            weight_gradients = torch.bmm(gradients.mT, inputs).permute(1, 2, 0)  # out x in x groups
            totals += torch.bmm(errors, weight_gradients).double().square().sum((0, 2))
        valid_rows = (
            layer.unfold_input(self._microbatch.remove_padding(x))
            if layer.role is not Role.CONVOLUTION
            else rows
        )
        if self.measures_outputs:
            self._signal[layer.name] += float((valid_rows @ weight.T).double().square().sum())
        for index, (config, result) in enumerate(candidates):
            key = layer.name, config
            if result.activations:
                totals[index] += (
                    (compute_input_error(rows, result) * (gradient @ weight)).sum(1).double().square().sum()
                )
            self._kl[key] += float(totals[index]) / self.pass_count
            if self.measures_outputs:
                noise = valid_rows @ errors[:, index].T
                if result.activations:
                    noise += compute_input_error(valid_rows, result) @ (weight + errors[:, index]).T
                self._noise[key] += float(noise.double().square().sum())


def compute_input_error(rows: torch.Tensor, result: CalibratedWeight) -> torch.Tensor:
    """Return the activation quantization error of `rows`, with any rotation and input scales inverted."""
    assert result.activations is not None
    scales = 1 if result.input_scales is None else expand_to_columns(result.input_scales, rows.shape[1])
    transformed, rotation_size = (rows * scales).contiguous(), result.weight.scheme.rotate
    transformed = apply_rotation(transformed, rotation_size, transformed) if rotation_size else transformed
    error: torch.Tensor = fake_quantize(transformed, result.activations).sub_(transformed)
    return (apply_rotation(error, rotation_size, error) if rotation_size else error) / scales
