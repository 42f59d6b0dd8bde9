"""Compare a decoder layer's fused forward with that of the installed transformers release."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from workbench.models.loading.pretrained import import_optional

Forward = Callable[..., Any]

_RANK = 16
_TOLERANCE = 1e-4  # relative to a token's largest output; float32 rounding stays below a tenth of it
_FIRST_POSITION = 100_000  # large, to expose any scaling by position
# Of each prompt token and of the decoded token. The extremes expose a moved epsilon or a clamp.
_TOKEN_MAGNITUDES = (1.0, 1e-3, 1e3, 1.0, 1.0, 1.0)
_PROJECTION_GAINS = {"v_proj": 8.0, "o_proj": 0.25, "gate_proj": 4.0, "up_proj": 4.0, "down_proj": 0.125}


@torch.no_grad()
def matches_original(decoder_layer: nn.Module, original_forward: Forward, fused_forward: Forward) -> bool:
    """Return whether both forwards give equal outputs and cache entries for a prompt and a decoded token.

    They run on a float32 copy of `decoder_layer` with random weights, so that neither 16-bit rounding,
    quantized activations nor a branch with a small output can hide a difference in the arithmetic.
    """
    generator = torch.Generator().manual_seed(0)
    try:
        test_layer = _copy_with_random_weights(decoder_layer, "", generator)
        inputs = _build_inputs(test_layer.self_attn, generator)
        parameter_names = inspect.signature(original_forward).parameters
        cache_name = "cache" if "cache" in parameter_names else "past_key_values"
        expected, actual = (
            _run_prefill_and_decode(forward, test_layer, inputs, cache_name)
            for forward in (original_forward, fused_forward)
        )
        return all(map(_is_close, actual, expected))
    except Exception:  # a release with other attributes, arguments or outputs
        return False


class _LowRankLinear(nn.Module):
    """A random projection that takes almost no memory."""

    def __init__(self, linear: Any, gain: float, generator: torch.Generator) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._down = _draw_normal(generator, self.in_features, _RANK) / self.in_features**0.5
        self._up = _draw_normal(generator, _RANK, self.out_features) * (gain / _RANK**0.5)

    def forward(self, input: torch.Tensor) -> Any:
        return input @ self._down @ self._up


def _copy_with_random_weights(module: nn.Module, name: str, generator: torch.Generator) -> Any:
    if hasattr(module, "in_features"):
        return _LowRankLinear(module, _PROJECTION_GAINS.get(name, 1.5), generator)
    result = object.__new__(type(module))
    vars(result).update({key: copy.copy(x) if isinstance(x, dict) else x for key, x in vars(module).items()})
    result._forward_hooks.clear()  # transformers' output recorders
    for key, parameter in module.named_parameters(recurse=False):
        result._parameters[key] = nn.Parameter(1 + _draw_normal(generator, *parameter.shape) / 4, False)
    for key, child in module.named_children():
        result._modules[key] = _copy_with_random_weights(child, key, generator)
    return result


def _draw_normal(generator: torch.Generator, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _build_inputs(attention: Any, generator: torch.Generator) -> list[tuple[torch.Tensor, dict[str, Any]]]:
    """Build the arguments for a prompt and for the decode step that follows it."""
    length = len(_TOKEN_MAGNITUDES)
    hidden_states = _draw_normal(generator, 1, length, attention.q_proj.in_features)
    hidden_states *= hidden_states.new_tensor(_TOKEN_MAGNITUDES)[:, None]
    angles = 3 * _draw_normal(generator, 1, length, attention.head_dim // 2).repeat(1, 1, 2)
    positions = torch.arange(length, device="cpu")
    mask = positions[:, None] >= positions
    mask[-1, 0] = False
    return [
        (
            hidden_states[:, start:stop].contiguous(),
            {
                "attention_mask": mask[None, None, start:stop, :stop].contiguous(),
                "position_embeddings": (angles[:, start:stop].cos(), angles[:, start:stop].sin()),
                "position_ids": _FIRST_POSITION + positions[None, start:stop],
                "use_cache": True,
            },
        )
        for start, stop in ((0, length - 1), (length - 1, length))
    ]


def _run_prefill_and_decode(
    forward: Forward, decoder_layer: Any, inputs: list[tuple[torch.Tensor, dict[str, Any]]], cache_name: str
) -> list[torch.Tensor]:
    cache = import_optional("transformers").DynamicCache()
    outputs = [forward(decoder_layer, x.clone(), **kwargs, **{cache_name: cache}) for x, kwargs in inputs]
    cache_layer = cache.layers[decoder_layer.self_attn.layer_idx]
    return [*outputs, cache_layer.keys, cache_layer.values]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    bounds = _TOLERANCE * expected.abs().amax(-1, keepdim=True)
    return actual.shape == expected.shape and bool(((actual - expected).abs() <= bounds).all())
