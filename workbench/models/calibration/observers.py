"""Observe each layer's inputs during one forward pass, without retaining them."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from workbench.methods.moments import SHRINKAGE, InputMoments
from workbench.models.loading.adapters import get_wrapped_layer
from workbench.models.loading.batches import Batch
from workbench.models.loading.layers import Layer, prefix_errors_with_layer
from workbench.models.loading.reference_model import ReferenceModel
from workbench.sources.roles import Role

MomentsCallback = Callable[[Layer, InputMoments], None]

_MAX_PATCH_ELEMENTS = 1 << 23


class _StopForward(Exception):
    """Ends a forward pass once no observed layer remains."""


@contextlib.contextmanager
def register_hooks(layers: Iterable[Layer], hook: Callable[..., Any], after: bool = False) -> Iterator[None]:
    """Call `hook(layer, x)` before each layer runs or, with `after`, `hook(layer, x, y)` after it."""

    def call_hook(layer: Layer, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *output: Any) -> Any:
        return hook(layer, (*args, *kwargs.values())[0], *output)

    with contextlib.ExitStack() as handles:
        for layer in layers:
            register = layer.module.register_forward_hook if after else layer.module.register_forward_pre_hook
            handles.enter_context(register(partial(call_hook, layer), with_kwargs=True))
        yield


def observe_inputs(
    reference_model: ReferenceModel,
    batch: Batch,
    layers: list[Layer],
    callback: Callable[[Layer, torch.Tensor, bool], None],
) -> None:
    """Run `batch` through the model, and call `callback(layer, x, is_last)` on every call of `layers`.

    `is_last` marks a layer's final call. It stays False if the number of calls cannot be predicted.
    """
    expected_calls, actual_calls = Counter[str](), Counter[str]()
    single_sample_calls = _count_calls(reference_model, batch[:1], layers)
    # The call counts depend on the batch size if the model loops over its samples or routes them.
    if single_sample_calls == _count_calls(reference_model, batch[:2], layers):
        expected_calls = single_sample_calls
    is_predictable = len(expected_calls) == len(layers)

    def on_input(layer: Layer, x: torch.Tensor) -> None:
        actual_calls[layer.name] += 1
        callback(layer, x, actual_calls[layer.name] == expected_calls[layer.name])
        if is_predictable and actual_calls.total() == expected_calls.total():
            raise _StopForward

    _run_with_hook(reference_model, batch, layers, on_input)


def _count_calls(reference_model: ReferenceModel, batch: Batch, layers: list[Layer]) -> Counter[str]:
    calls: Counter[str] = Counter()
    _run_with_hook(reference_model, batch, layers, lambda layer, _: calls.update([layer.name]))
    return calls


def _run_with_hook(
    reference_model: ReferenceModel, batch: Batch, layers: list[Layer], hook: Callable[..., None]
) -> None:
    """Run a forward pass. A language model stops before its head, whose logits would take gigabytes."""

    def stop_forward(*_: Any) -> None:
        raise _StopForward

    head = (
        get_wrapped_layer(reference_model.model.get_output_embeddings())
        if reference_model.is_language_model
        else None
    )
    heads = [layer for layer in reference_model.layers.values() if layer.module is head]
    with register_hooks(layers, hook), register_hooks(heads, stop_forward), contextlib.suppress(_StopForward):
        reference_model.run_forward(batch)


def iter_input_rows(layer: Layer, x: torch.Tensor, batch: Batch) -> Iterator[torch.Tensor]:
    """Yield the rows that the weight multiplies, without padding. A convolution's are yielded in chunks."""
    if layer.role is Role.CONVOLUTION and x.ndim == 4:
        elements_per_image = layer.shape[1] * x.shape[2] * x.shape[3]
        return map(layer.unfold_input, torch.split(x, max(1, _MAX_PATCH_ELEMENTS // elements_per_image)))
    return iter([layer.unfold_input(batch.remove_padding(x))])


def collect_moments(
    reference_model: ReferenceModel,
    batch: Batch,
    layers: list[Layer],
    with_hessian: bool,
    on_complete: MomentsCallback,
) -> None:
    """Call `on_complete` once per layer, directly after its last input, so that few moments exist at a time.

    A layer that the batch never reaches gets empty moments.
    """
    pending_moments: dict[str, InputMoments] = {}
    unfinished_names = {layer.name for layer in layers}
    last_input: list[Any] = [None, None, None]  # q, k and v read one tensor, and share its moments

    def accumulate_input(layer: Layer, x: torch.Tensor, is_last: bool) -> None:
        if layer.name not in unfinished_names:
            raise ValueError(f"{layer.name} runs more often on the whole batch than on a part of it.")
        key = get_canonical_layer_name(layer)
        is_shareable = (
            is_last
            and key not in pending_moments
            and not layer.tied_to
            and layer.role is not Role.CONVOLUTION
        )
        if is_shareable and last_input[0] is x and last_input[1] == x._version:
            pending_moments[key] = last_input[2]
        else:
            last_input[:] = None, None, None
            moments = pending_moments[key] = pending_moments.get(key) or _create_empty_moments(
                layer, with_hessian
            )
            with prefix_errors_with_layer(layer.name):
                for rows in iter_input_rows(layer, x, batch):
                    moments.add(rows)
            if is_shareable:
                last_input[:] = x, x._version, moments
        if is_last:
            finish_layer(layer)

    def finish_layer(layer: Layer) -> None:
        unfinished_names.remove(layer.name)
        if unfinished_names.isdisjoint(layer.tied_to):
            moments = pending_moments.pop(get_canonical_layer_name(layer), None) or _create_empty_moments(
                layer, with_hessian
            )
            for tied_layer in layers:
                if tied_layer is layer or tied_layer.name in layer.tied_to:
                    on_complete(tied_layer, moments)

    observe_inputs(reference_model, batch, layers, accumulate_input)
    for layer in layers:
        if layer.name in unfinished_names:
            finish_layer(layer)


def _create_empty_moments(layer: Layer, with_hessian: bool) -> InputMoments:
    """Create the accumulator. Convolutions get no shrinkage: adjacent pixels correlate in every image."""
    return InputMoments(layer.shape[1], with_hessian, 0 if layer.role is Role.CONVOLUTION else SHRINKAGE)


def get_canonical_layer_name(layer: Layer) -> str:
    """Return the same name for all layers that share a weight."""
    return min((layer.name, *layer.tied_to))
