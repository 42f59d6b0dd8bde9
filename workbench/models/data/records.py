"""Extract the text or the conversation from a dataset's record."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

Conversation: TypeAlias = list[dict[str, Any]]
Document: TypeAlias = str | Conversation

# In order of preference.
_DOCUMENT_FIELDS = ("messages", "conversations", "conversation", "text", "content", "sentence", "document")
_PROMPT_FIELDS = ("prompt", "completion")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def is_message(item: Any) -> bool:
    """Return whether `item` is a message in the format of chat templates or of ShareGPT."""
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def is_missing(item: Any) -> bool:
    return item is None or item is pd.NA or (isinstance(item, float) and math.isnan(item))


def contains_text(item: Any) -> bool:
    """Return whether `item` is a string, a message, or a record or list of those, and not model inputs."""
    if isinstance(item, Mapping):
        if "input_ids" in item:
            return False
        if any(isinstance(item.get(name, 0), str) for name in _DOCUMENT_FIELDS):
            return True
        has_arrays = any(_is_numeric_array(value) for value in item.values())
        has_document_field = not set(item).isdisjoint(_DOCUMENT_FIELDS)
        return not has_arrays and (has_document_field or any(map(contains_text, item.values())))
    if isinstance(item, list | tuple | np.ndarray) and not _is_numeric_array(item):
        return contains_text(next((element for element in item if not is_missing(element)), None))
    return isinstance(item, str)


def extract_documents(item: Any) -> Iterator[Document]:
    """Yield the documents of a string, a conversation, a record, or a list of those. Skip missing values."""
    if isinstance(item, str):
        yield str(item)
    elif is_message(item):
        yield [_convert_message(item)]
    elif isinstance(item, Mapping):
        yield from extract_documents(_select_content(item))
    elif isinstance(item, list | tuple | np.ndarray):
        if len(item) and all(map(is_message, item)):
            yield [_convert_message(message) for message in item]
        else:
            for element in item:
                yield from extract_documents(element)
    elif not is_missing(item):
        raise ValueError(f"Expected text, chat messages or a record of them, got {item!r:.80}.")


def _is_numeric_array(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray) and value.dtype.kind not in "OU"
    return is_numpy or isinstance(value, torch.Tensor)


def _select_content(record: Mapping[Any, Any]) -> Any:
    fields = {str(key).strip().lower(): value for key, value in record.items()}
    if names := [name for name in _DOCUMENT_FIELDS if name in fields]:
        return next((fields[name] for name in names if fields[name] is not None), None)
    if fields.keys() >= set(_PROMPT_FIELDS):
        prompt, completion = (fields[name] for name in _PROMPT_FIELDS)
        if isinstance(prompt, str) and isinstance(completion, str):
            return prompt + completion
        if all(isinstance(part, list) and all(map(is_message, part)) for part in (prompt, completion)):
            return prompt + completion
    if len(fields) == 1 and "id" not in fields:
        return next(iter(fields.values()))
    raise ValueError(
        f"Cannot tell which of the fields {list(record)} holds the text. Name it 'text' or 'messages', "
        "or pass that column as a list."
    )


def _convert_message(message: Mapping[str, Any]) -> dict[str, Any]:
    if "role" not in message:
        message = {"role": _SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message["value"]}
    content = message.get("content")
    if isinstance(content, list | np.ndarray):
        if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
            raise ValueError(
                "A chat message has content other than text; pass the output of the model's processor."
            )
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and message.get("tool_calls") is None:
        raise ValueError(f"A chat message's 'content' must be a string, got {dict(message)!r:.80}.")
    # Arrow fills the fields that a message lacks with None, which templates would treat as present.
    return {key: value for key, value in message.items() if value is not None} | {"content": content or ""}
