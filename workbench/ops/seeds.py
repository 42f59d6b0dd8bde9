"""Seeds for stochastic rounding, drawn from torch's default CPU generator."""

import torch

from workbench.ops.devices import can_read_values
from workbench.schemes import Scheme, SchemeLike, scheme


def _draw_seed_tensor() -> torch.Tensor:
    return torch.randint(2**32, (), device="cpu")


def draw_seed(values: object = None) -> int:
    """Draw a seed. `values` is the tensor to be rounded, if known; it is used to detect graph capture."""
    if isinstance(values, torch.Tensor) and not can_read_values(values):
        raise ValueError(
            "Stochastic rounding without seed= draws a seed on the host, and a CUDA graph would repeat "
            "that seed on every replay: call it outside the graph, or pass seed=."
        )
    return int(_draw_seed_tensor())


def pin_seed(name: SchemeLike, seed: int | torch.Tensor | None = None) -> Scheme:
    """Return the scheme with `seed`, or with a newly drawn seed, if it would draw one on each call."""
    parsed = scheme(name)
    if not parsed.draws_seed:
        return parsed
    return scheme(parsed, seed=draw_seed() if seed is None else int(seed))


def trace_seed(description: str | None) -> torch.Tensor | None:
    """Return an operator's seed argument, given the text of its scheme and options.

    A compiler merges or recomputes calls with equal arguments, so the draw must be a node of the graph.
    """
    if description is None or not torch.compiler.is_compiling():
        return None
    text = description.lower()
    return _draw_seed_tensor() if "stochastic" in text and "seed" not in text else None
