"""The arguments of one call of a model, with samples along their first axis."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from workbench.jobs.hashing import hash_content
from workbench.ops.arrays import as_tensor

_TOKENS_PER_MICROBATCH = 512  # their logits take 100 MB for every 50,000 words of the vocabulary
_ELEMENTS_PER_MICROBATCH = 1 << 20


@dataclass(frozen=True, eq=False)
class Batch:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    description: str  # the source of the data, as shown in tables
    is_sampled: bool = False
    # For keywords whose first axis is not the batch axis: each sample's first index, then the length.
    offsets: Mapping[str, list[int]] = field(default_factory=dict)

    @property
    def main_input(self) -> torch.Tensor:
        """`input_ids` or else the first tensor. Its length is the number of samples."""
        input_ids = self.kwargs.get("input_ids")
        return next(
            x for x in (input_ids, *self.args, *self.kwargs.values()) if torch.is_tensor(x) and x.ndim
        )

    @property
    def mask(self) -> torch.Tensor | None:
        """The boolean attention mask, which is False at padding."""
        return _as_mask(self.kwargs.get("attention_mask"))

    @property
    def is_text(self) -> bool:
        """Whether the main input is rows of token ids, and there are no images or other float inputs."""
        has_floats = any(x.is_floating_point() and x.ndim > 2 for x in self._get_tensors().values())
        return self.main_input.ndim == 2 and not (
            self.main_input.is_floating_point() or has_floats or self.offsets
        )

    def get_sequences(self) -> list[list[int]]:
        """Return the token ids of each sample, without padding."""
        mask = self.mask
        return [
            (row if mask is None else row[mask[index]]).tolist() for index, row in enumerate(self.main_input)
        ]

    def compute_digest(self) -> str:
        """Hash all tensors, whether they are passed by position or by keyword."""
        return hash_content(*sorted(map(hash_content, self._get_tensors().values())))

    def _get_tensors(self) -> dict[int | str, torch.Tensor]:
        arguments: list[tuple[int | str, Any]] = [*enumerate(self.args), *self.kwargs.items()]
        return {key: x for key, x in arguments if torch.is_tensor(x)}

    def get_output_mask(self, shape: tuple[int, ...]) -> torch.Tensor:
        """Return the valid positions of a samples x positions output. A decoder has a separate mask."""
        has_decoder_inputs = self.kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}
        mask = _as_mask(self.kwargs.get("decoder_attention_mask")) if has_decoder_inputs else self.mask
        return mask if mask is not None and mask.shape == shape else torch.ones(shape, dtype=torch.bool)

    def __len__(self) -> int:
        return len(self.main_input)

    def __getitem__(self, samples: slice) -> "Batch":
        start, stop, _ = samples.indices(len(self))

        def slice_argument(x: Any, name: str = "") -> Any:
            if name in self.offsets:
                return x[self.offsets[name][start] : self.offsets[name][stop]]
            if name == "position_ids" and torch.is_tensor(x) and x.ndim == 3:  # (axes, samples, tokens)
                return x[:, samples]
            return x[samples] if torch.is_tensor(x) and x.shape[:1] == (len(self),) else x

        # A slice without images has no image keywords.
        offsets = {
            name: [offset - bounds[start] for offset in bounds[start : stop + 1]]
            for name, bounds in self.offsets.items()
            if bounds[start] < bounds[stop]
        }
        kwargs = {
            name: slice_argument(x, name)
            for name, x in self.kwargs.items()
            if name in offsets or name not in self.offsets
        }
        return replace(self, args=tuple(map(slice_argument, self.args)), kwargs=kwargs, offsets=offsets)

    def equals(self, other: "Batch | None") -> bool:
        return other is self or (other is not None and self.compute_digest() == other.compute_digest())

    def iter_microbatches(self) -> Iterator["Batch"]:
        """Yield slices that are small enough to keep their outputs or to backpropagate through."""
        capacity = _ELEMENTS_PER_MICROBATCH if self.main_input.is_floating_point() else _TOKENS_PER_MICROBATCH
        sample_count = max(1, capacity // max(1, self.main_input[0].numel()))
        return (self[start : start + sample_count] for start in range(0, len(self), sample_count))

    def remove_padding(self, values: torch.Tensor) -> torch.Tensor:
        """Drop the padded positions, if `values` has one vector per position of the batch."""
        masks = self.mask, _as_mask(self.kwargs.get("decoder_attention_mask"))
        return next((values[m] for m in masks if m is not None and m.shape == values.shape[:-1]), values)

    def split_in_half(self) -> tuple["Batch", "Batch"]:
        if len(self) < 2:
            raise ValueError(
                f"inputs must have at least 2 samples, got {len(self)}, because calibration and scoring "
                "never share a sample. Pass more, or pass others as calibration=."
            )
        parts = {"first": self[: len(self) // 2], "second": self[len(self) // 2 :]}
        first, second = (
            replace(b, description=f"the {n} half of {self.description}") for n, b in parts.items()
        )
        return first, second


def convert_to_batch(inputs: Any) -> Batch:
    """Convert a tensor, a tuple of arguments, a dict of keywords, a list of such batches, or token ids."""
    if isinstance(inputs, list) and inputs:
        if _is_number_list(inputs):
            inputs = torch.tensor(inputs)
        else:  # a DataLoader collates tuples to lists
            inputs = concatenate_batches([tuple(x) if isinstance(x, list) else x for x in inputs])
    args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
    args = tuple(map(_copy_to_cpu, args if isinstance(args, tuple) else (args,)))
    kwargs = {name: _copy_to_cpu(x) for name, x in kwargs.items()}
    arguments = *args, *(x for name, x in kwargs.items() if name != "labels")
    tensors = [x for x in arguments if torch.is_tensor(x) and x.ndim]
    if not tensors:
        raise TypeError(
            "Expected text, a file, or a batch of inputs as a tensor, a tuple of arguments or a dict of "
            f"keywords; got a {type(inputs).__name__} that contains no tensor."
        )
    if not tensors[0].numel():
        raise ValueError(f"The batch of inputs is empty: its shape is {tuple(tensors[0].shape)}.")
    return Batch(args, kwargs, f"{len(tensors[0]):,} given inputs")


def _is_number_list(value: Any) -> bool:
    return all(map(_is_number_list, value)) if isinstance(value, list) else type(value) in (int, float)


def _as_mask(mask: Any) -> torch.Tensor | None:
    return mask.bool() if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


def concatenate_batches(batches: list[Any]) -> Any:
    first = batches[0]
    if isinstance(first, Mapping):
        return {name: concatenate_batches([batch[name] for batch in batches]) for name in first}
    if isinstance(first, tuple):
        return tuple(concatenate_batches(list(parts)) for parts in zip(*batches, strict=True))
    if not isinstance(first, torch.Tensor | np.ndarray) or not first.ndim:
        return first
    if len(shapes := {tuple(batch.shape[1:]) for batch in batches}) > 1:
        raise ValueError(
            f"The batches in a list are concatenated, so their samples must have one shape, got "
            f"{sorted(shapes)}. Pad them, or pass the arguments of one call as a tuple."
        )
    return torch.cat([_copy_to_cpu(batch) for batch in batches])


def _copy_to_cpu(x: Any) -> Any:
    """Copy a tensor, so that the model can overwrite it or save it for a backward pass."""
    x = as_tensor(x) if isinstance(x, np.ndarray) else x
    if not isinstance(x, torch.Tensor):
        return x
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype, copy=True)
