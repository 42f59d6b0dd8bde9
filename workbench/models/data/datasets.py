"""Build batches from the caller's data: text, a file, token ids, model inputs, or None for sampled text."""

import inspect
import re
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from workbench.models.data.corpora import Corpus, read_data
from workbench.models.data.media_offsets import compute_media_offsets
from workbench.models.data.sampling import sample_tokens
from workbench.models.data.token_batches import (
    collate_tokens,
    has_token_fields,
    infer_attention_mask,
    is_integer_array,
    is_single_sequence,
)
from workbench.models.data.tokenization import (
    DEFAULT_WINDOW,
    build_windows,
    get_max_positions,
    resolve_window,
    tokenize_corpus,
    validate_token_ids,
)
from workbench.models.loading.batches import Batch, convert_to_batch
from workbench.models.loading.reference_model import ReferenceModel
from workbench.schemes.scheme import validate_integer

# For the same number of tokens, many short windows cover more topics and cost less to sample.
SAMPLED_WINDOW = 128
_MIN_SPLIT_TOKENS = 128
_TRUNCATED_DESCRIPTION = re.compile(r"the first (?P<count>[\d,]+) tokens of (?P<name>.+)")


class DataPurpose(NamedTuple):
    """The default token counts, and the minimum length of a given text, for one use of the data."""

    name: str
    sampled_tokens: int
    max_tokens: int
    min_tokens: int
    min_words: int


SCORING = DataPurpose("scoring", 2048, 4096, min_tokens=8, min_words=4)
CAPTURE = DataPurpose("capture", 1024, 1024, min_tokens=2, min_words=2)
CALIBRATION = DataPurpose("calibration", 16384, 16384, min_tokens=32, min_words=4)


def describe_sampled_text(seed: int) -> str:
    return f"sampled from the model, seed {seed}"


def select_text_or_inputs(text: Any, inputs: Any) -> Any:
    if text is not None and inputs is not None:
        raise ValueError("Pass text= or inputs=, not both.")
    return inputs if text is None else text


def load_batch(
    reference_model: ReferenceModel,
    source: Any,
    purpose: DataPurpose,
    *,
    tokens: int | None = None,
    window: int | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Batch:
    """Convert `source` to a batch. If it is None, sample text from the model."""
    _validate_options(tokens, window, seed)
    if isinstance(source, Batch):
        return source
    if source is None:
        if not reference_model.is_language_model:
            parameter_name = "calibration" if purpose is CALIBRATION else "inputs"
            raise ValueError(
                f"{reference_model.name} is not a causal language model, so {purpose.name} text cannot be "
                f"sampled: pass a batch of inputs as {parameter_name}=."
            )
        tokens = tokens or purpose.sampled_tokens
        length = min(resolve_window(reference_model, window, SAMPLED_WINDOW), tokens)
        token_ids = sample_tokens(
            reference_model, purpose.name, (-(-tokens // length), length), seed, progress
        )
        return Batch((), {"input_ids": token_ids}, describe_sampled_text(seed), is_sampled=True)
    token_limit = tokens or purpose.max_tokens
    data = read_data(source, token_limit, purpose.min_words)
    if not isinstance(data, Corpus):
        return _build_input_batch(reference_model, data, tokens, window)
    tokenized = tokenize_corpus(reference_model, data, window)
    if tokenized.token_count < purpose.min_tokens:
        raise ValueError(
            f"{data.name} is too short for {purpose.name}: it has {tokenized.token_count} tokens, and at "
            f"least {purpose.min_tokens} are required. Pass a longer text, a file or a loaded dataset."
        )
    head, tail = tokenized.split(token_limit)
    description = f"the first {head.token_count:,} tokens of {data.name}" if tail.sequences else data.name
    return _prepare_decoder_inputs(reference_model, head.build_batch(reference_model, window, description))


class DataSplits(NamedTuple):
    scoring: Batch
    calibration: Batch | None
    is_split: bool  # both are disjoint parts of one text


def load_splits(
    reference_model: ReferenceModel,
    scoring_source: Any,
    calibration: Any,
    *,
    tokens: int | None,
    window: int | None,
    seed: int,
    progress: bool,
) -> DataSplits:
    """Build the scoring batch, and the calibration batch if one is given. One text for both is split."""
    _validate_options(tokens, window, seed)
    scoring_limit = tokens or SCORING.max_tokens
    if scoring_source is not None and calibration is not None:
        is_same_object, total_limit = scoring_source is calibration, scoring_limit + CALIBRATION.max_tokens
        # Token ids are never split, so they need no more than their own limits.
        calibration = read_data(calibration, CALIBRATION.max_tokens, CALIBRATION.min_words, total_limit)
        if is_same_object:
            scoring_source = calibration
        else:
            scoring_source = read_data(scoring_source, scoring_limit, SCORING.min_words, total_limit)
        are_texts = isinstance(scoring_source, Corpus) and isinstance(calibration, Corpus)
        if are_texts and scoring_source.documents == calibration.documents:
            return _split_corpus(reference_model, calibration, scoring_limit, window)
    # Given data is read first, so that a wrong name fails before any sampling.
    calibration_batch = None if calibration is None else load_batch(reference_model, calibration, CALIBRATION)
    scoring = load_batch(
        reference_model, scoring_source, SCORING, tokens=tokens, window=window, seed=seed, progress=progress
    )
    return DataSplits(scoring, calibration_batch, False)


def load_calibration(reference_model: ReferenceModel, source: Any, recorded_description: str) -> Batch:
    """Load calibration data. If `recorded_description` names a prefix of this text, use the same prefix."""
    data = read_data(source, CALIBRATION.max_tokens, CALIBRATION.min_words)
    match = _TRUNCATED_DESCRIPTION.search(recorded_description)
    is_recorded = match and isinstance(data, Corpus) and match["name"] == data.name
    token_limit = int(match["count"].replace(",", "")) if match and is_recorded else None
    return load_batch(reference_model, data, CALIBRATION, tokens=token_limit)


def _validate_options(tokens: int | None, window: int | None, seed: int) -> None:
    validate_integer("seed", seed, 0, 2**63)
    for name, size in (("tokens", tokens), ("window", window)):
        if size is not None:
            validate_integer(name, size, 2, 2**62)


def _split_corpus(
    reference_model: ReferenceModel, corpus: Corpus, scoring_limit: int, window: int | None
) -> DataSplits:
    """Calibrate on the start and score what follows. Calibration gets at least half of a short text."""
    tokenized = tokenize_corpus(reference_model, corpus, window)
    total = tokenized.token_count
    head, tail = tokenized.split(min(CALIBRATION.max_tokens, total - min(scoring_limit, total // 2)))
    if total < _MIN_SPLIT_TOKENS or not tail.sequences:
        raise ValueError(
            f"{corpus.name} is scored and also calibrated on, and its {total:,} tokens are too few to split "
            f"(minimum: {_MIN_SPLIT_TOKENS} tokens, and two windows for an encoder). Pass a longer text."
        )
    scored_part, _ = tail.split(scoring_limit)
    prefix = f"the first {head.token_count:,}"
    scoring = scored_part.build_batch(
        reference_model, window, f"{scored_part.token_count:,} tokens of {corpus.name} after {prefix}"
    )
    calibration = head.build_batch(reference_model, None, f"{prefix} tokens of {corpus.name}")
    return DataSplits(
        _prepare_decoder_inputs(reference_model, scoring),
        _prepare_decoder_inputs(reference_model, calibration),
        True,
    )


def _build_input_batch(
    reference_model: ReferenceModel, inputs: Any, tokens: int | None, window: int | None
) -> Batch:
    model, is_flat = reference_model.base_model, False
    config = getattr(model, "config", None)
    reads_tokens = getattr(model, "main_input_name", None) == "input_ids"
    if has_token_fields(inputs) or (reads_tokens and is_integer_array(inputs)):
        is_flat = not (isinstance(inputs, list) and has_token_fields(inputs)) and is_single_sequence(inputs)
        parameter_names = inspect.signature(model.forward).parameters
        inputs = collate_tokens(inputs, parameter_names, reference_model.pad_token_id)
        if "attention_mask" in parameter_names and "attention_mask" not in inputs:
            mask = infer_attention_mask(inputs["input_ids"], reference_model.find_pad_token_id)
            inputs |= {} if mask is None else {"attention_mask": mask}
        token_types = inputs.get("token_type_ids")
        # Some tokenizers emit zeros for models without segments. GPT-2 would add token 0's embedding.
        has_segments = "token_type_ids" in parameter_names and (
            not reference_model.is_language_model or "pixel_values" in inputs
        )
        if token_types is not None and not has_segments and not token_types.any():
            del inputs["token_type_ids"]
    batch = _prepare_decoder_inputs(reference_model, convert_to_batch(inputs))
    batch = replace(batch, offsets=compute_media_offsets(batch.kwargs, config))
    if reference_model.is_language_model:
        token_ids = batch.main_input
        if token_ids.is_floating_point() or token_ids.ndim != 2 or len(batch.args) > 1:
            raise ValueError(
                f"{reference_model.name} reads text, or token ids as one tensor of windows x tokens; got "
                f"{token_ids.dtype} of shape {tuple(token_ids.shape)} and {len(batch.args)} positional "
                "arguments."
            )
        batch = replace(batch, args=(), kwargs={**batch.kwargs, "input_ids": token_ids.long()})
        tensor_names = {name for name, x in batch.kwargs.items() if torch.is_tensor(x)}
        if tensor_names <= {"input_ids", *(["attention_mask"] if batch.mask is not None else [])}:
            return _rebuild_windows(reference_model, batch, tokens, window, is_flat)
        validate_token_ids(reference_model, token_ids)
        resolve_window(reference_model, token_ids.shape[1], DEFAULT_WINDOW)
    if tokens or window:
        name, value = ("tokens", tokens) if tokens else ("window", window)
        raise ValueError(
            f"{name}={value} applies to text, and to plain token ids for a causal language model; it would "
            "have no effect on this batch of inputs. Slice the batch instead."
        )
    return batch


def _rebuild_windows(
    reference_model: ReferenceModel, batch: Batch, tokens: int | None, window: int | None, is_flat: bool
) -> Batch:
    """Make each row a window, padded on the right so that its positions start at 0.

    A flat sequence, or a row longer than the model's context, is split. `window` concatenates all rows first.
    """
    sequences = [sequence for sequence in batch.get_sequences() if sequence]
    longest = max(map(len, sequences), default=0)
    if window:
        sequences = [[token for sequence in sequences for token in sequence]]
    keeps_rows = not (is_flat or window) and longest <= (get_max_positions(reference_model) or longest)
    remaining = tokens or sum(map(len, sequences))
    for index, sequence in enumerate(sequences):
        sequences[index] = sequence[:remaining]
        remaining -= len(sequences[index])
    length = max(longest, 2) if keeps_rows else resolve_window(reference_model, window, DEFAULT_WINDOW)
    options = {name: x for name, x in batch.kwargs.items() if not torch.is_tensor(x)}
    return Batch((), options | build_windows(reference_model, sequences, length, []), "the given tokens")


def _prepare_decoder_inputs(reference_model: ReferenceModel, batch: Batch) -> Batch:
    """Remove the labels. For an encoder-decoder, derive the decoder inputs from them or from `input_ids`."""
    kwargs, config = dict(batch.kwargs), getattr(reference_model.model, "config", None)
    labels, batch = kwargs.pop("labels", None), replace(batch, kwargs=kwargs)
    has_decoder = "decoder_input_ids" in inspect.signature(reference_model.base_model.forward).parameters
    if not (has_decoder and getattr(config, "is_encoder_decoder", False)):
        return batch
    if len(batch.args) > 1 or kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
        return batch
    mask: torch.Tensor | None
    if torch.is_tensor(labels) and labels.ndim == 2:
        mask = labels >= 0
    elif batch.main_input.is_floating_point():
        raise ValueError(
            f"{reference_model.name} has a decoder: add labels or decoder_input_ids to its inputs."
        )
    else:
        labels, mask = batch.main_input, batch.mask
    start = getattr(config, "decoder_start_token_id", None) or 0
    kwargs["decoder_input_ids"] = functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=start)
    if mask is not None:
        kwargs.setdefault("decoder_attention_mask", mask.long())
    return batch
