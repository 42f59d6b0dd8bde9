"""Write a tokenizer as GGUF metadata, which selects one of llama.cpp's tokenizer implementations by name."""

import json
import re
from collections.abc import Iterator
from typing import Any

from workbench.models.loading.pretrained import import_optional

_WORD_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_PUNCTUATION_AND_SPACE_PATTERN = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LETTER_CLASSES = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD_PATTERN = "".join(
    rf"[^\r\n\p{{L}}\p{{N}}]?{_LETTER_CLASSES[0]}{a}{_LETTER_CLASSES[1]}{b}|" for a, b in ("*+", "+*")
)
_GPT2, _DIGITS = "GPT-2's pattern", "each digit"
# Maps a sequence of pre-tokenizer split patterns to llama.cpp's name for it.
_PRE_TOKENIZER_NAMES = {
    (_GPT2,): "gpt-2",
    (_DIGITS, _GPT2): "smollm",
    (_WORD_PATTERN + r"\p{N}{1,3}" + _PUNCTUATION_AND_SPACE_PATTERN,): "llama-bpe",
    (_WORD_PATTERN + r"\p{N}" + _PUNCTUATION_AND_SPACE_PATTERN,): "qwen2",
    (_CASED_WORD_PATTERN + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",): "tekken",
}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_SPECIAL_TOKENS = ("bos", "unk", "pad")
_STOP_TOKEN_KEYS = ("eos", "eot", "eom")
# llama.cpp also stops at these, which it recognizes by their text.
_RECOGNIZED_STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<EOT>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
)


def add_vocabulary(writer: Any, tokenizer: Any, model: Any) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise _build_unsupported_error(f"is a {type(tokenizer).__name__}, which does not describe its steps")
    tokenizer_json = json.loads(backend.to_str())
    if tokenizer_json["model"]["type"] != "BPE":
        raise _build_unsupported_error(f"is {tokenizer_json['model']['type']} and not BPE")
    tokens, token_types = _build_token_table(tokenizer_json, tokenizer, model.config.vocab_size)
    steps = [
        *_flatten_steps(tokenizer_json["normalizer"], "normalizers"),
        *_flatten_steps(tokenizer_json["pre_tokenizer"], "pretokenizers"),
    ]
    if tokenizer_json["model"]["byte_fallback"]:
        _add_sentencepiece(writer, tokens, tokenizer_json["model"]["merges"], steps)
    else:
        _add_byte_level(writer, tokenizer_json["model"], steps)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    for name in _SPECIAL_TOKENS:
        if (token_id := getattr(tokenizer, f"{name}_token_id")) is not None:
            getattr(writer, f"add_{name}_token_id")(token_id)
    ids_with_special, ids_without_special = (
        tokenizer.encode("a", add_special_tokens=special) for special in (True, False)
    )
    writer.add_add_bos_token(ids_with_special[:1] != ids_without_special[:1])
    writer.add_add_eos_token(ids_with_special[-1:] != ids_without_special[-1:])
    if template := tokenizer.chat_template:
        named_templates = isinstance(template, dict) and [
            {"name": name, "template": text} for name, text in template.items()
        ]
        writer.add_chat_template(named_templates or template)


def add_stop_tokens(writer: Any, tokenizer: Any, model: Any) -> None:
    """Write the tokenizer's EOS token, and every token at which the model's `generate` stops."""
    configured_ids = model.generation_config.eos_token_id
    if configured_ids is None:
        configured_ids = model.config.eos_token_id
    candidate_ids = [
        getattr(tokenizer, "eos_token_id", None),
        *(configured_ids if isinstance(configured_ids, list | tuple) else [configured_ids]),
    ]
    token_ids = [
        token_id for token_id in dict.fromkeys(candidate_ids) if token_id in range(model.config.vocab_size)
    ]
    vocabulary = {} if tokenizer is None else tokenizer.get_vocab()
    recognized_ids = {vocabulary.get(text) for text in _RECOGNIZED_STOP_TOKENS}
    token_ids[1:] = sorted(token_ids[1:], key=recognized_ids.__contains__)
    if tokenizer is not None and not recognized_ids.issuperset(token_ids[len(_STOP_TOKEN_KEYS) :]):
        raise ValueError(
            f"gguf cannot hold this model: it has keys for {len(_STOP_TOKEN_KEYS)} stop tokens, got "
            f"{token_ids}. Shorten generation_config.eos_token_id."
        )
    for key, token_id in zip(_STOP_TOKEN_KEYS, token_ids, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", token_id)


def _build_unsupported_error(reason: str) -> ValueError:
    return ValueError(
        f"gguf cannot hold this tokenizer: it {reason}, so llama.cpp would tokenize text differently."
    )


def _build_token_table(
    tokenizer_json: dict[str, Any], tokenizer: Any, vocabulary_size: int
) -> tuple[list[str], list[int]]:
    """Return a token and a token type per embedding row. The embedding often has extra padding rows."""
    token_type = import_optional("gguf").TokenType
    tokens_by_id = {token_id: text for text, token_id in tokenizer.get_vocab().items()}
    if max(tokens_by_id) >= vocabulary_size:
        raise ValueError(
            f"tokenizer must have at most vocab_size={vocabulary_size} tokens, got {max(tokens_by_id) + 1}; "
            "pass the model's own tokenizer."
        )
    has_byte_fallback = tokenizer_json["model"]["byte_fallback"]
    token_types = {
        token_id: token_type.BYTE if has_byte_fallback and _BYTE_TOKEN.fullmatch(text) else token_type.NORMAL
        for token_id, text in tokens_by_id.items()
    }
    for added_token in tokenizer_json["added_tokens"]:
        token_types[added_token["id"]] = (
            token_type.CONTROL if added_token["special"] else token_type.USER_DEFINED
        )
    if has_byte_fallback and tokenizer.unk_token_id is not None:
        token_types[tokenizer.unk_token_id] = token_type.UNKNOWN
    tokens = [tokens_by_id.get(token_id, f"[PAD{token_id}]") for token_id in range(vocabulary_size)]
    return tokens, [int(token_types.get(token_id, token_type.UNUSED)) for token_id in range(vocabulary_size)]


def _flatten_steps(step: dict[str, Any] | None, children_key: str) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for child in step[children_key]:
            yield from _flatten_steps(child, children_key)
    elif step:
        yield step


def _add_byte_level(writer: Any, bpe: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    split_patterns = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            split_patterns += [_GPT2] * step["use_regex"]
        elif step["type"] == "Digits" and step["individual_digits"]:
            split_patterns.append(_DIGITS)
        elif step["type"] == "Split":
            split_patterns.append(step["pattern"].get("Regex"))
        elif step["type"] != "NFC":  # NFC leaves nearly all text unchanged
            raise _build_unsupported_error(f"has the unsupported step {step}")
    if tuple(split_patterns) not in _PRE_TOKENIZER_NAMES or not any(
        step["type"] == "ByteLevel" for step in steps
    ):
        raise _build_unsupported_error(f"splits text by {split_patterns}")
    writer.add_tokenizer_model("gpt2")
    name = _PRE_TOKENIZER_NAMES[tuple(split_patterns)]
    # For "llama-bpe", llama.cpp implies ignore_merges: a word in the vocabulary becomes a single token.
    writer.add_tokenizer_pre("smaug-bpe" if name == "llama-bpe" and not bpe["ignore_merges"] else name)
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])


def _add_sentencepiece(
    writer: Any, tokens: list[str], merges: list[list[str]], steps: list[dict[str, Any]]
) -> None:
    """Derive scores from merge ranks, since llama.cpp merges the adjacent pair with the highest score."""
    if unsupported_steps := [
        step for step in steps if step["type"] not in ("Prepend", "Replace", "Metaspace")
    ]:
        raise _build_unsupported_error(f"has the unsupported step {unsupported_steps[0]}")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(
        any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    )
