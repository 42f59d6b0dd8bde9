"""Capture the inputs of a model's layers, as tensors to sweep."""

from collections import defaultdict
from typing import Any

import torch

from workbench.models.calibration.observers import iter_input_rows, observe_inputs
from workbench.models.data.datasets import CAPTURE, load_batch, select_text_or_inputs
from workbench.models.loading.layers import Layer, select_body_layers
from workbench.models.loading.pretrained import ModelSource, pin_source
from workbench.models.loading.reference_model import ReferenceModel, isolate_grad_mode
from workbench.models.plans.plan import matches_pattern
from workbench.sources.roles import Role
from workbench.sources.tensors import TensorEntry, Tensors

_MAX_PATCH_COUNT = 8192  # per convolution, where every pixel of every image is a row


@isolate_grad_mode
def capture(
    model: ModelSource,
    text: Any = None,
    *,
    inputs: Any = None,
    layers: str = "*",
    tokenizer: Any = None,
    tokens: int | None = None,
    window: int | None = None,
    seed: int = 0,
    revision: str | None = None,
    progress: bool = True,
) -> Tensors:
    """Return each layer's input as rows x in, keyed by its weight's name, for `sweep` or its `inputs`.

    Args:
        layers: a pattern such as "*.down_proj". All rows of all matching layers are kept in memory.
        tokens: by default 1,024. The other arguments are those of `evaluate`.
    """
    source = select_text_or_inputs(text, inputs)
    reference_model = ReferenceModel(pin_source(model, revision), tokenizer)
    quantizable = [layer for layer in reference_model.layers.values() if not layer.skip_reason]
    selected = [layer for layer in select_body_layers(quantizable) if matches_pattern(layer.name, layers)]
    if not (selected := selected or [layer for layer in quantizable if layer.name == layers]):
        raise ValueError(f"{reference_model.name} has no Linear, Conv1D or Conv2d that matches {layers!r}.")
    options: Any = {"tokens": tokens, "window": window, "seed": seed, "progress": progress}
    batch = load_batch(reference_model, source, CAPTURE, **options)
    captured: dict[str, list[torch.Tensor]] = defaultdict(list)
    last_input: list[Any] = [None, None, None]  # q, k and v read one tensor, and share its copy

    def record_input(layer: Layer, x: torch.Tensor, _: bool) -> None:
        if not x.numel():  # an expert that received no token
            return
        if layer.role is Role.CONVOLUTION:
            captured[layer.name].append(_sample_patches(layer, x if x.ndim == 4 else x[None]))
            return
        if not (last_input[0] is x and last_input[1] == x._version):
            last_input[:] = x, x._version, torch.cat(list(iter_input_rows(layer, x, batch)))
        captured[layer.name].append(last_input[2])

    observe_inputs(reference_model, batch, selected, record_input)
    entries = {
        _get_weight_key(name): TensorEntry.from_tensor(rows[0] if len(rows) == 1 else torch.cat(rows))
        for name, rows in captured.items()
    }
    skip_reasons = {
        _get_weight_key(layer.name): "the model never called its layer"
        for layer in selected
        if layer.name not in captured
    }
    return Tensors(f"inputs in {reference_model.name} on {batch.description}", entries, skip_reasons)


def _sample_patches(layer: Layer, images: torch.Tensor) -> torch.Tensor:
    """Sample equally many patches from each image. A fixed stride could alias with the image's content."""
    generator, patches_per_image = torch.Generator().manual_seed(0), max(1, _MAX_PATCH_COUNT // len(images))
    patches = (layer.unfold_input(image) for image in images)
    return torch.cat(
        [
            rows[torch.randperm(len(rows), generator=generator)[:patches_per_image].sort().values]
            for rows in patches
        ]
    )


def _get_weight_key(layer_name: str) -> str:
    return f"{layer_name}.weight".removeprefix(".")
