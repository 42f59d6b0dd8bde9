"""Detect evaluation data that is also calibration data."""

from collections import Counter

from workbench.models.loading.batches import Batch

_NGRAM_LENGTH = 16  # two unrelated texts do not share this many consecutive tokens


def validate_disjoint(scoring: Batch, calibration: Batch) -> None:
    if not (scoring.is_sampled or calibration.is_sampled) and _has_overlap(scoring, calibration):
        raise ValueError(
            f"Part of what is scored ({scoring.description}) is also calibrated on "
            f"({calibration.description}), which would understate the error. Pass disjoint data, or pass "
            "one text as both text= and calibration= to have it split."
        )


def _has_overlap(scoring: Batch, calibration: Batch) -> bool:
    if not (scoring.is_text and calibration.is_text):
        return not _digest_samples(scoring).isdisjoint(_digest_samples(calibration))
    scored_rows, calibration_rows = (
        set(map(tuple, batch.get_sequences())) for batch in (scoring, calibration)
    )
    if scored_rows & calibration_rows:
        return True
    row_counts, repeated = Counter[int](), set[int]()
    for ngrams in map(_count_ngrams, calibration_rows):
        row_counts.update(ngrams.keys())
        repeated.update(ngram for ngram, count in ngrams.items() if count > 1)
    # A system prompt or a chat template occurs once in each of many rows, and is no evidence of overlap.
    template = {ngram for ngram, count in row_counts.items() if count > 1} - repeated
    scored_ngrams = (_count_ngrams(row).keys() - template for row in scored_rows)
    return any(2 * len(ngrams & row_counts.keys()) > len(ngrams) >= _NGRAM_LENGTH for ngrams in scored_ngrams)


def _digest_samples(batch: Batch) -> set[str]:
    return {batch[index : index + 1].compute_digest() for index in range(len(batch))}


def _count_ngrams(row: tuple[int, ...]) -> Counter[int]:
    return Counter(hash(row[start : start + _NGRAM_LENGTH]) for start in range(len(row) - _NGRAM_LENGTH + 1))
