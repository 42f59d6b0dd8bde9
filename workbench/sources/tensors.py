"""The lazy mapping of tensors that every source is converted to."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, Self

import numpy.typing as npt
import torch

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")


class FileChangedError(ValueError):
    """A file was modified after it was opened."""


@dataclass(frozen=True)
class TensorEntry:
    """A tensor's metadata, and the function that reads its data."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], torch.Tensor]  # picklable, so that a worker process can call it
    in_memory: bool = False
    quantized_dtype: str | None = None  # the stored type, if `read` dequantizes

    @classmethod
    def from_tensor(cls, value: torch.Tensor | npt.NDArray[Any]) -> Self:
        """Create an entry whose `read` returns `value` itself."""
        dtype = str(value.dtype).removeprefix("torch.") if torch.is_tensor(value) else value.dtype.name
        return cls(tuple(value.shape), dtype, partial(_return_value, value), in_memory=True)

    @property
    def is_float(self) -> bool:
        """Whether the dtype has at least 16 bits. float8 and narrower are codes that need their scales."""
        return self.dtype in FLOAT_DTYPES


def map_to_canonical_names(
    tensors: Mapping[str, torch.Tensor], get_address: Callable[[torch.Tensor], int] = torch.Tensor.data_ptr
) -> dict[str, str]:
    """Map each name to the first name of the same tensor, which differs only for tied tensors."""
    canonical_names: dict[object, str] = {}
    return {
        name: canonical_names.setdefault(
            (x.device, get_address(x) or name, x.dtype, x.shape, x.stride()), name
        )
        for name, x in tensors.items()
    }


def _return_value(value: Any) -> Any:
    return value


class Tensors(Mapping[str, torch.Tensor]):
    """Named float tensors, each read on access and never cached.

    Attributes:
        name: a short label of the source.
        expression: Python source that opens it again, or "source" for an object in memory.
        revision: the commit hash of a hub model, or None for any other source.
        entries: the metadata and the read function of each tensor.
        shapes: the shape of each tensor as it is returned.
        left_out: the source's other tensors, each with the reason.
        restored: the tensors that are dequantized on access, each with the stored type.
    """

    def __init__(
        self, name: str, entries: Mapping[str, TensorEntry], left_out: Mapping[str, str] | None = None
    ):
        self.name = name
        self.expression = "source"
        self.revision: str | None = None
        self.left_out = dict(left_out or {})
        self.entries = {}
        for key, entry in entries.items():
            if entry.is_float:
                self.entries[key] = entry
            else:
                is_quantized = entry.dtype.startswith("float")
                self.left_out[key] = (
                    f"{'already quantized' if is_quantized else 'not a float'} ({entry.dtype})"
                )
        self.shapes = {key: entry.shape for key, entry in self.entries.items()}
        self.restored = {
            key: entry.quantized_dtype for key, entry in self.entries.items() if entry.quantized_dtype
        }

    def __getitem__(self, key: str) -> torch.Tensor:
        if key in self.left_out:
            raise KeyError(f"{key} was left out of {self.name}: {self.left_out[key]}")
        return self.entries[key].read()

    def __contains__(self, key: object) -> bool:
        return key in self.entries  # Mapping.__contains__ would read the tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        element_count = sum(prod(shape) for shape in self.shapes.values())
        left_out = f"; left out: {self.summarize_left_out()}" if self.left_out else ""
        noun = "tensor" if len(self) == 1 else "tensors"
        restored = (
            f", restored from {', '.join(sorted(set(self.restored.values())))}" if self.restored else ""
        )
        return f"<Tensors {self.name!r}: {len(self):,} {noun}, {element_count:,} values{restored}{left_out}>"

    def summarize_left_out(self) -> str:
        """Count the left-out tensors by reason, as in "24 x bias, 2 x embedding"."""
        counts = Counter(self.left_out.values())
        return ", ".join(f"{count} x {reason}" for reason, count in counts.most_common())
