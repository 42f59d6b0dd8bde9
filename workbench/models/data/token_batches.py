"""Collate any output of a tokenizer or a processor into padded tensors."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from workbench.models.loading.batches import concatenate_batches

# The padding value of each field that has one entry per token. Token ids are padded with the model's own.
_PADDING_VALUES = {
    **dict.fromkeys(("attention_mask", "decoder_attention_mask", "global_attention_mask"), 0),
    **dict.fromkeys(("token_type_ids", "mm_token_type_ids", "position_ids"), 0),
    "labels": -100,
}
_TOKEN_ID_FIELDS = ("input_ids", "decoder_input_ids")
_METADATA_FIELDS = (
    *("offset_mapping", "special_tokens_mask", "length", "assistant_masks"),
    *("overflow_to_sample_mapping", "overflowing_tokens", "num_truncated_tokens"),
)


def has_token_fields(inputs: Any) -> bool:
    """Return whether `inputs` is a tokenizer's output, or a list of them."""
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    return _is_encoding(first) or (isinstance(first, Mapping) and "input_ids" in first)


def is_integer_array(value: Any) -> bool:
    """Return whether `value` is a tensor, an array or a nested list of integers."""
    if isinstance(value, list):
        # A DataLoader yields the positional arguments of one call as a list of batched tensors.
        holds_arguments = any(isinstance(x, list) and x and getattr(x[0], "ndim", 0) > 1 for x in value[:1])
        return not holds_arguments and any(map(is_integer_array, value))
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point()
    return np.asarray(value).dtype.kind in "iu" if isinstance(value, int | np.ndarray | np.generic) else False


def is_single_sequence(inputs: Any) -> bool:
    """Return whether `inputs` is one sequence of token ids with no batch axis."""
    token_ids = _as_fields(inputs)["input_ids"]
    return _is_flat(token_ids)


def count_tokens(item: Any) -> int:
    """Return the number of token ids in one item of a dataset, or 0 for other inputs."""
    if not (has_token_fields(item) or is_integer_array(item)) or isinstance(item, int):
        return 0
    token_ids = _as_fields(item)["input_ids"]
    return sum(chunk.numel() for chunk in _split_rows(token_ids)) if is_integer_array(token_ids) else 0


def collate_tokens(inputs: Any, parameter_names: Collection[str], pad_token_id: int) -> dict[str, Any]:
    """Return keyword arguments for a `forward` with `parameter_names`. Ragged rows are right-padded."""
    items = inputs if isinstance(inputs, list) and has_token_fields(inputs) else [inputs]
    records = [_select_fields(_as_fields(item), parameter_names) for item in items]
    if len(field_sets := {tuple(sorted(record)) for record in records}) > 1:
        # A sample without an image lacks the image's fields, but no sample may lack a per-token field.
        common_fields = set.intersection(*map(set, field_sets))
        if missing := (set().union(*field_sets) - common_fields) & {*_PADDING_VALUES, *_TOKEN_ID_FIELDS}:
            raise ValueError(
                f"Only some of the batches have {min(missing)!r}; all must have the same fields."
            )
    padding_values = _PADDING_VALUES | dict.fromkeys(_TOKEN_ID_FIELDS, pad_token_id)
    fields: dict[str, Any] = {}
    for name in dict.fromkeys(name for record in records for name in record):
        values = [record[name] for record in records if name in record]
        if name in padding_values:
            chunks = [chunk for value in values for chunk in _split_rows(value)]
            fields[name] = _pad_and_concatenate(chunks, padding_values[name])
            mask_name = name.replace("input_ids", "attention_mask")
            if mask_name not in records[0] and len({chunk.shape[1] for chunk in chunks}) > 1:
                fields[mask_name] = _pad_and_concatenate(list(map(torch.ones_like, chunks)), 0)
        else:
            fields[name] = concatenate_batches([_convert_list(value) for value in values])
    if fields["input_ids"].is_floating_point():
        raise ValueError(f"input_ids must be integers, got {fields['input_ids'].dtype}.")
    return fields


def infer_attention_mask(token_ids: torch.Tensor, get_pad_token_id: Callable[[], Any]) -> torch.Tensor | None:
    """Mask the padding of ids that come without a mask, if some row starts or ends with two pad tokens."""
    if token_ids.ndim != 2 or token_ids.shape[1] < 2:
        return None
    for is_right in (True, False):
        edge_first = token_ids.flip(1) if is_right else token_ids
        repeated_ids = edge_first[edge_first[:, 0] == edge_first[:, 1], 0].tolist()
        if repeated_ids and (pad_token_id := get_pad_token_id()) in repeated_ids:
            mask: torch.Tensor = 1 - (edge_first == pad_token_id).cumprod(1)
            return mask.flip(1) if is_right else mask
    return None


def _is_encoding(value: Any) -> bool:
    """Return whether `value` is a `tokenizers.Encoding`."""
    return type(value).__name__ == "Encoding" and hasattr(value, "ids")


def _as_fields(item: Any) -> Mapping[str, Any]:
    if _is_encoding(item):
        return {"input_ids": item.ids, "attention_mask": item.attention_mask, "token_type_ids": item.type_ids}
    return item if isinstance(item, Mapping) else {"input_ids": item}


def _select_fields(fields: Mapping[str, Any], parameter_names: Collection[str]) -> dict[str, Any]:
    """Drop a tokenizer's metadata, and the columns of a dataset that the model does not take."""
    is_sample = _is_flat(fields["input_ids"])

    def is_input(name: str, value: Any) -> bool:
        if name in parameter_names or name in _PADDING_VALUES or name in _TOKEN_ID_FIELDS:
            return value is not None
        return not (is_sample or name in _METADATA_FIELDS or isinstance(value, list))

    return {name: value for name, value in fields.items() if is_input(name, value)}


def _is_flat(value: Any) -> bool:
    if isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and value.dtype != object):
        return value.ndim < 2
    return not isinstance(value, Sequence | np.ndarray) or len(value) == 0 or np.ndim(value[0]) == 0


def _split_rows(value: Any) -> list[torch.Tensor]:
    """Convert a per-token field to rectangular chunks with a batch axis, in order."""
    if isinstance(value, torch.Tensor):
        chunk = value.detach().cpu()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        chunk = torch.tensor(np.ascontiguousarray(value))
    elif _is_flat(value):
        chunk = torch.tensor(np.array(value).tolist())
    else:
        return [chunk for row in value for chunk in _split_rows(row)]
    is_integer = not (chunk.is_floating_point() or chunk.dtype is torch.bool)
    chunk = chunk.long() if is_integer or not chunk.numel() else chunk
    return [chunk if chunk.ndim >= 2 else chunk.reshape(1, chunk.numel())]


def _pad_and_concatenate(chunks: list[torch.Tensor], padding_value: int) -> torch.Tensor:
    length = max(chunk.shape[-1] for chunk in chunks)
    padded = [functional.pad(chunk, (0, length - chunk.shape[-1]), value=padding_value) for chunk in chunks]
    # Multimodal position ids are (axes, samples, tokens).
    return torch.cat(padded, dim=1 if padded[0].ndim == 3 and len(padded) > 1 else 0)


def _convert_list(value: Any) -> Any:
    return torch.as_tensor(np.array(value)) if isinstance(value, list) else value
