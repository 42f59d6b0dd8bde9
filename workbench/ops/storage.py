"""Saving and loading quantized tensors."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.ops import file_format
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import scheme


def save_quantized(
    tensors: QuantizedTensor | Mapping[str, QuantizedTensor], path: str | os.PathLike[str]
) -> None:
    """Write a quantized tensor, or a dict of them, as safetensors. A failure leaves `path` unchanged."""
    if isinstance(tensors, QuantizedTensor):
        tensors.save(path)
        return
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a QuantizedTensor or a dict of them, got {type(tensors).__name__}.")
    for name, q in tensors.items():
        if not (isinstance(name, str) and isinstance(q, QuantizedTensor)):
            raise TypeError(f"tensors must map str to QuantizedTensor, got {name!r}: {type(q).__name__}.")
    records = [
        file_format.Record(name, str(q.scheme), q.shape, q.parts, q.from_numpy) for name, q in tensors.items()
    ]
    file_format.write_records(records, path)


def load_quantized(path: str | os.PathLike[str]) -> Any:
    """Read what `save_quantized` wrote: a QuantizedTensor, or a dict of them in the saved order."""
    records = file_format.read_records(Path(path).expanduser())
    try:
        tensors = {
            record.name: QuantizedTensor(scheme(record.scheme), record.shape, record.parts, record.from_numpy)
            for record in records
        }
    except (TypeError, ValueError) as error:
        raise file_format.build_corruption_error(Path(path), error) from None
    return tensors.get(None, tensors)
