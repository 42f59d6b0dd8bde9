"""Tokenize a corpus, and arrange token ids in windows."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from workbench.models.data.corpora import Corpus
from workbench.models.data.sampling import get_start_tokens
from workbench.models.loading.batches import Batch
from workbench.models.loading.reference_model import ReferenceModel

DEFAULT_WINDOW = 512


@dataclass(frozen=True)
class TokenizedCorpus:
    """For a causal model, one sequence of all text or one per conversation. For an encoder, its windows."""

    sequences: list[list[int]]
    start_tokens: list[int]  # prepended to each window
    is_causal: bool

    @property
    def token_count(self) -> int:
        return sum(map(len, self.sequences))

    def split(self, token_limit: int) -> tuple["TokenizedCorpus", "TokenizedCorpus"]:
        """Return the first `token_limit` tokens and the remainder. An encoder's windows stay whole."""
        head: list[list[int]] = []
        tail: list[list[int]] = []
        for index, sequence in enumerate(self.sequences):
            if len(sequence) > token_limit:
                size = token_limit if self.is_causal else 0 if head else len(sequence)
                head.append(sequence[:size])
                tail = self.sequences[index + 1 :]
                # The end of a conversation is not used without its start, unless nothing else remains.
                if not (size and tail):
                    tail.insert(0, sequence[size:])
                break
            head.append(sequence)
            token_limit -= len(sequence)
        first, second = (replace(self, sequences=list(filter(None, part))) for part in (head, tail))
        return first, second

    def build_batch(self, reference_model: ReferenceModel, window: int | None, description: str) -> Batch:
        longest = max(map(len, self.sequences))
        window = resolve_window(reference_model, window, DEFAULT_WINDOW) if self.is_causal else longest
        return Batch(
            (), build_windows(reference_model, self.sequences, window, self.start_tokens), description
        )


def tokenize_corpus(reference_model: ReferenceModel, corpus: Corpus, window: int | None) -> TokenizedCorpus:
    if getattr(reference_model.model, "main_input_name", "input_ids") != "input_ids":
        raise ValueError(f"{reference_model.name} does not read text: pass a batch of inputs.")
    tokenizer, window = reference_model.tokenizer, resolve_window(reference_model, window, DEFAULT_WINDOW)
    texts: list[Any] = corpus.documents
    if is_chat := not isinstance(texts[0], str):
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                f"The data ({corpus.name}) is chat messages, but the tokenizer of {reference_model.name} "
                "has no chat_template. Pass plain text, or a tokenizer= that has one."
            )
        texts = [tokenizer.apply_chat_template(conversation, tokenize=False) for conversation in texts]
    if not reference_model.is_language_model:
        encoded = tokenizer(texts, truncation=True, max_length=window, return_overflowing_tokens=True)
        return TokenizedCorpus(encoded["input_ids"], [], is_causal=False)
    # A chat template writes its own special tokens.
    encoded = tokenizer(texts if is_chat else ["\n\n".join(texts)], add_special_tokens=False, verbose=False)
    return TokenizedCorpus(
        encoded["input_ids"], [] if is_chat else get_start_tokens(reference_model), is_causal=True
    )


def get_max_positions(reference_model: ReferenceModel) -> int:
    """Return the model's context length, or 0 if it has no limit."""
    return max(0, getattr(reference_model.text_config, "max_position_embeddings", None) or 0)


def resolve_window(reference_model: ReferenceModel, requested: int | None, default: int) -> int:
    max_positions = get_max_positions(reference_model)
    if requested and requested > max_positions > 0:
        raise ValueError(
            f"window={requested} is longer than the {max_positions} positions of {reference_model.name}."
        )
    return requested or min(default, max_positions or default)


def build_windows(
    reference_model: ReferenceModel, sequences: list[list[int]], window: int, prefix: list[int]
) -> dict[str, torch.Tensor]:
    """Split each sequence into rows of `window` tokens that start with `prefix`, padded on the right."""
    if (longest := max(map(len, sequences), default=0)) < 2:
        raise ValueError(f"A text must have at least two tokens, got {longest}.")
    stride = window - len(prefix)
    rows = [
        torch.tensor(prefix + sequence[start : start + stride])
        for sequence in sequences
        for start in range(0, len(sequence), stride)
    ]
    validate_token_ids(reference_model, torch.cat(rows))
    kwargs = {"input_ids": pad_sequence(rows, batch_first=True, padding_value=reference_model.pad_token_id)}
    if not reference_model.is_language_model or len(set(map(len, rows))) > 1:
        kwargs["attention_mask"] = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    return kwargs


def validate_token_ids(reference_model: ReferenceModel, token_ids: torch.Tensor) -> None:
    vocabulary_size = reference_model.vocabulary_size
    if vocabulary_size and not 0 <= token_ids.min() <= token_ids.max() < vocabulary_size:
        raise ValueError(
            f"{reference_model.name} has {vocabulary_size:,} tokens, and the text has ids from "
            f"{token_ids.min()} to {token_ids.max()}; it must come from the model's own tokenizer."
        )
