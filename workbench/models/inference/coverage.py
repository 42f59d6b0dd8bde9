"""Report which layers of a model were quantized, and why the others stayed dense."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd
from torch import nn

from workbench.methods.layer_config import DENSE
from workbench.models.inference.modules import QuantizedWeight
from workbench.models.loading.layers import Layer
from workbench.sources.roles import Role

_COVERAGE_ATTRIBUTE = "_quantization_coverage"
_MIN_WARNING_FRACTION = 0.01


def coverage(model: nn.Module) -> pd.DataFrame:
    """Return one row per weight matrix of a model from `quantize_model`, with the `reason` if it is dense.

    Tied layers each have a row, and the bytes are counted in the first.
    """
    table: pd.DataFrame | None = getattr(model, _COVERAGE_ATTRIBUTE, None)
    if table is None:
        raise ValueError(f"model must come from quantize_model, got another {type(model).__name__}.")
    return table.copy()


def attach_coverage(model: nn.Module, layers: list[Layer], weights: Mapping[str, QuantizedWeight]) -> None:
    rows, seen_names = [], set[str]()
    for layer in layers:
        rows.append(
            _build_row(
                layer, weights.get(layer.name), is_duplicate=bool(seen_names.intersection(layer.tied_to))
            )
        )
        seen_names.add(layer.name)
    setattr(model, _COVERAGE_ATTRIBUTE, pd.DataFrame(rows))


def summarize_skip_reasons(layers: list[Layer]) -> str:
    reasons = Counter(layer.skip_reason for layer in layers)
    return "; ".join(f"{count} x {reason}" for reason, count in reasons.items()) or "it has no weight matrix"


def build_skipped_layer_warning(layers: list[Layer]) -> str | None:
    """Return a warning if unquantizable layers are a significant fraction of the weights, or else None."""
    weights = [layer for layer in layers if layer.role is not Role.EMBEDDING and not layer.is_adapter]
    skipped = [layer for layer in weights if layer.skip_reason]
    fraction = sum(layer.element_count for layer in skipped) / sum(layer.element_count for layer in weights)
    if fraction < _MIN_WARNING_FRACTION:
        return None
    reasons = summarize_skip_reasons(skipped)
    return f"{fraction:.0%} of the weights stay dense ({reasons}); wb.coverage lists them."


def _build_row(layer: Layer, weight: QuantizedWeight | None, is_duplicate: bool) -> dict[str, Any]:
    if weight is None:
        byte_count = layer.element_count * layer.dtype.itemsize
        reason = layer.skip_reason or (
            "output head; give it a scheme with head=" if layer.is_head else "dense in the plan"
        )
    else:
        byte_count, reason = sum(part.nbytes for part in weight.buffers()), ""
    return {
        "layer": layer.name,
        "type": type(layer.module).__name__,
        "rows": layer.shape[0],
        "columns": layer.shape[1],
        "quantized": weight is not None,
        "scheme": weight.scheme_name if weight else DENSE,
        "method": weight.method if weight else "",
        "activations": (weight.activations or "") if weight and layer.role is not Role.EMBEDDING else "",
        "bits_per_value": 8 * byte_count / layer.element_count if layer.element_count else 0.0,
        "bytes": 0 if is_duplicate else byte_count,
        "tied_to": ", ".join(layer.tied_to),
        "reason": reason,
    }
