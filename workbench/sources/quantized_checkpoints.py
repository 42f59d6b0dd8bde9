"""Reject models that are quantized in an unsupported layout: their elements are codes, not weights."""

from collections.abc import Mapping
from typing import Any

from workbench.sources.tensors import TensorEntry

# Where fp8, bitsandbytes, GPTQ, AWQ, compressed-tensors, HQQ, quanto and gpt-oss store their codes.
_CODE_SUFFIXES = (".weight", ".qweight", ".weight_packed", ".W_q", ".weight._data", "_proj_blocks")


def build_already_quantized_error(name: str, evidence: str) -> ValueError:
    return ValueError(
        f"{name} is already quantized ({evidence}); load the model's float32, bfloat16 or float16 original."
    )


def reject_quantized_config(name: str, config: Mapping[str, Any]) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        if config.get(key):
            raise build_already_quantized_error(name, f"its config has a {key}")


def reject_quantized_weights(name: str, entries: Mapping[str, TensorEntry]) -> None:
    for key, entry in entries.items():
        has_codes = key.endswith(_CODE_SUFFIXES) and len(entry.shape) > 1 and not entry.is_float
        if has_codes or entry.dtype.startswith(("qint", "quint")):
            raise build_already_quantized_error(name, f"{key} is {entry.dtype}")
