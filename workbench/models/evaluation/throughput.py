"""Measure a language model's prefill and decode throughput."""

import inspect
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from workbench.models.loading.adapters import get_base_model
from workbench.models.loading.pretrained import import_optional
from workbench.models.loading.reference_model import reset_position_offsets

_CACHE_NAMES = ("cache", "cache_params", "past_key_values", "state")


class Throughput(NamedTuple):
    """Tokens per second at batch size 1."""

    decode: float
    prefill: float


@torch.no_grad()
def measure_throughput(
    model: nn.Module,
    prompt_tokens: int = 128,
    new_tokens: int = 24,
    prefill_count: int = 3,
    compiled: bool = False,
) -> Throughput:
    """Measure the median of `prefill_count` prefills, and of the greedy decode steps after the last one.

    `model` is a causal model from transformers. As in `generate`, only the last position gets logits.
    With `compiled`, decoding runs under `torch.compile` with a static cache.
    """
    causal_lm: Any = model
    reset_position_offsets(model)
    max_positions = (
        getattr(causal_lm.config, "max_position_embeddings", None) or prompt_tokens + 2 * new_tokens
    )
    new_tokens = min(new_tokens, max_positions // 2)
    prompt_tokens = min(prompt_tokens, max_positions - new_tokens - 1)
    embedding = causal_lm.get_input_embeddings().weight
    prompt = torch.randint(embedding.shape[0], (1, prompt_tokens), generator=torch.Generator().manual_seed(0))
    token = prompt = prompt.to(embedding.device)
    parameters = inspect.signature(get_base_model(getattr(model, "_orig_mod", model)).forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), None)
    options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def generate_token(forward: Callable[..., Any], tokens: torch.Tensor) -> None:
        nonlocal token
        output = forward(tokens, use_cache=True, **options)
        token = output.logits[:, -1:].argmax(-1)
        token.item()  # synchronizes with the GPU
        if cache_name:
            options[cache_name] = output[cache_name]
        else:
            token = torch.cat([tokens, token], 1)

    def run_prefill() -> None:
        length = prompt_tokens + new_tokens + 1
        if cache_name:
            options[cache_name] = (
                import_optional("transformers").StaticCache(causal_lm.config, length) if compiled else None
            )
        generate_token(model, prompt)

    prefill_seconds = _measure_median_seconds(run_prefill, prefill_count)
    decode_forward = torch.compile(model.forward, fullgraph=True, dynamic=False) if compiled else model
    return Throughput(
        1 / _measure_median_seconds(lambda: generate_token(decode_forward, token), new_tokens),
        prompt_tokens / prefill_seconds,
    )


def _measure_median_seconds(step: Callable[[], None], count: int) -> float:
    step()  # warm-up: packs the weights and loads the kernels
    seconds = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)
