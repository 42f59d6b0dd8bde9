"""Read calibration and evaluation data: strings, files, chat messages, records and datasets."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.models.data.record_files import read_records
from workbench.models.data.records import Document, contains_text, extract_documents, is_message, is_missing
from workbench.models.data.token_batches import count_tokens

_MAX_CHARACTERS_PER_TOKEN = 64  # bounds how much of a long text is read
_MAX_NAME_LENGTH, _MAX_PATH_LENGTH = 100, 400
_PATH = re.compile(
    r"[!-~]*[/\\][!-~]*|((\.{0,2}|~)/\w|[a-z]:\\).*|[\w.-]+/[\w/-]+( [\w/-]+){1,8}"
    r"|.*\.(txt|text|md|rst|raw|[ct]sv|(nd)?jsonl?|parquet|arrow|gz|zst|zip)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Corpus:
    """The leading documents of a source: all strings or all conversations."""

    name: str
    documents: list[Document]


def read_data(source: Any, token_limit: int, min_word_count: int, text_token_limit: int = 0) -> Any:
    """Return a `Corpus` if `source` holds text, and otherwise model inputs, with any iterable read to a list.

    Files and lazy iterables are read only as far as `token_limit` tokens need, or for text as far as
    `text_token_limit` if that is larger. An ASCII string of fewer than `min_word_count` words is rejected.
    """
    character_limit = max(token_limit, text_token_limit) * _MAX_CHARACTERS_PER_TOKEN
    if isinstance(source, io.TextIOBase):  # an open file is read by name, which tells its format
        file_name = str(getattr(source, "name", ""))
        source = file_name if _is_file(file_name) else source.read()
    if isinstance(source, str | os.PathLike):
        _validate_string(source, min_word_count)
        source = [source]
    elif isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    elif hasattr(source, "to_pylist"):  # an Arrow array or table
        source = source.to_pylist()
    elif isinstance(source, np.ndarray) and source.dtype.kind in "OU":
        source = source.tolist()
    elif isinstance(source, Mapping):
        if any(map(_is_dataset, source.values())) and "input_ids" not in source and not contains_text(source):
            raise ValueError(
                f"Expected one split of the dataset, got the splits {list(source)}; "
                f"pass dataset[{next(iter(source))!r}]."
            )
        return _build_corpus("", [source], character_limit) if contains_text(source) else source
    is_iterable = isinstance(source, Iterable | torch.utils.data.Dataset)
    if not is_iterable or isinstance(source, torch.Tensor | np.ndarray | bytes):
        return source
    name, is_sequence = "", isinstance(source, list | tuple)
    items: Iterator[Any] = iter(source)
    if is_sequence and source and all(isinstance(item, str | os.PathLike) for item in source):
        paths = _find_paths(source)
        name = _describe_sources(paths)
        items = chain.from_iterable(
            [item] if path is None else read_records(path, character_limit)
            for item, path in zip(source, paths, strict=True)
        )
        is_sequence = False
    first_item = next((item for item in items if not is_missing(item)), "")
    items = chain([first_item], items)
    if isinstance(first_item, os.PathLike):
        return (
            read_data(list(items), token_limit, min_word_count, text_token_limit)
            if not is_sequence
            else source
        )
    if contains_text(first_item) or (name and not count_tokens(first_item)):
        return _build_corpus(name, items, character_limit)
    if is_sequence:
        return source
    batches = _take_batches(items, token_limit)
    return list(map(_add_batch_axis, batches)) if _is_dataset(source) else batches


def _validate_string(source: str | os.PathLike[str], min_word_count: int) -> None:
    if not isinstance(source, str) or _is_file(source) or _looks_like_path(source):
        return
    if source.isascii() and 0 < len(source.split()) < min_word_count and len(source) <= _MAX_NAME_LENGTH:
        raise ValueError(
            f"{source!r} is not a file, and is too short to be the text itself (under {min_word_count} "
            "words). Datasets are not downloaded by name: pass a file, the text, or a loaded dataset."
        )


def _is_file(source: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.expanduser(source))


def _looks_like_path(text: str) -> bool:
    return len(text) <= _MAX_PATH_LENGTH and bool(_PATH.fullmatch(text.strip()))


def _find_paths(sources: list[Any] | tuple[Any, ...]) -> list[Path | None]:
    """Return the file that each source names, or None for literal text."""
    exists = [_is_file(source) for source in sources]
    is_path = [
        is_file or not isinstance(source, str) or _looks_like_path(source)
        for source, is_file in zip(sources, exists, strict=True)
    ]
    # In a list of prose, an occasional "and/or" or URL is text.
    is_path_list = 2 * sum(is_path) >= len(sources)
    for source, is_file, names_path in zip(sources, exists, is_path, strict=True):
        if names_path and not is_file and (is_path_list or not isinstance(source, str)):
            raise FileNotFoundError(
                f"{source} is not a file. Pass the path of a file, the text itself, or a loaded dataset; "
                "datasets are not downloaded by name."
            )
    return [Path(s).expanduser() if is_file else None for s, is_file in zip(sources, exists, strict=True)]


def _describe_sources(paths: list[Path | None]) -> str:
    if len(paths) > 1:
        return f"{len(paths):,} given texts"
    return "" if paths[0] is None else paths[0].name


def _build_corpus(name: str, items: Iterable[Any], character_limit: int) -> Corpus:
    documents: list[Document] = []
    remaining = character_limit
    for document in chain.from_iterable(map(extract_documents, _group_messages(items))):
        if isinstance(document, str):
            document = document[:remaining]
            size = len(document) if document.strip() else 0
        else:
            size = sum(len(message["content"]) + 1 for message in document)
        if size:
            documents.append(document)
        if (remaining := remaining - size) <= 0:
            break
    if not documents:
        raise ValueError(f"There are no words in {name or 'the given text'}.")
    if len(set(map(type, documents))) > 1:
        raise ValueError(f"{name or 'The data'} mixes plain text with chat messages; pass one of the two.")
    return Corpus(name or f"the given {'text' if isinstance(documents[0], str) else 'messages'}", documents)


def _group_messages(items: Iterable[Any]) -> Iterator[Any]:
    """Collect top-level messages into one conversation."""
    messages = []
    for item in items:
        if is_message(item):
            messages.append(item)
        else:
            yield item
    yield messages


def _take_batches(items: Iterable[Any], token_limit: int) -> list[Any]:
    batches, token_count = [], 0
    for item in items:
        batches.append(item)
        if (token_count := token_count + count_tokens(item)) >= token_limit:
            break
    return batches


def _is_dataset(source: Any) -> bool:
    """Return whether `source` is a `datasets` dataset or column, whose items are single samples."""
    return type(source).__module__.startswith("datasets.")


def _add_batch_axis(sample: Any) -> Any:
    if isinstance(sample, Mapping):
        return sample if "input_ids" in sample else {key: _add_batch_axis(x) for key, x in sample.items()}
    is_numeric = isinstance(sample, list | np.ndarray | torch.Tensor) and not contains_text(sample)
    return torch.as_tensor(sample)[None] if is_numeric else sample
