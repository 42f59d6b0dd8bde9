"""The quantized tensor: a scheme, a shape and the stored arrays, called parts."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from workbench.ops import file_format
from workbench.ops.arrays import (
    KERNEL_DTYPES,
    as_dtype,
    convert_result,
    get_matrix_shape,
    validate_result_dtype,
)
from workbench.ops.backend import Scale, get_backend
from workbench.ops.blocks import BlockLayout, Encoded, decode, get_block_layout
from workbench.ops.codecs import get_codec
from workbench.ops.devices import CPU, Device, check_same_device, validate_device
from workbench.ops.families import FormatFamily, PartLayout, get_format_family
from workbench.ops.memory import empty
from workbench.ops.part_cache import PartCache
from workbench.ops.preprocessing import apply_rotation
from workbench.ops.snapshots import hold_storage
from workbench.ops.validation import (
    as_tensor,
    exclude_from_compile,
    is_dense,
    is_transformed,
    prepare_kernel_call,
    validate_finite_parts,
)
from workbench.schemes import Scheme, html_repr
from workbench.schemes.elements import CodeBookFormat
from workbench.schemes.scheme import describe_scheme
from workbench_kernels.codecs.codec import Codec


@lru_cache(maxsize=4096)
def get_part_layout(scheme: Scheme, shape: tuple[int, ...]) -> PartLayout:
    """Return the shape and dtype of each part that `scheme` stores for a tensor of `shape`."""
    return get_format_family(scheme).get_part_layout(get_block_layout(get_matrix_shape(shape), scheme.block))


@lru_cache(maxsize=4096)
def compute_stored_bytes(scheme: Scheme, shape: tuple[int, ...]) -> int:
    return sum(
        math.prod(part_shape) * dtype.itemsize
        for part_shape, dtype in get_part_layout(scheme, shape).values()
    )


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """The result of `quantize`. `parts` are torch tensors in the layout that docs/formats.md specifies."""

    scheme: Scheme
    shape: tuple[int, ...]
    parts: Mapping[str, torch.Tensor]
    from_numpy: bool = False
    sorted_parts: list[torch.Tensor] = field(init=False)  # by name
    cache_entries: dict[PartCache[Any], Any] = field(init=False)  # each cache's last entry for this tensor

    def __post_init__(self) -> None:
        self.validate_parts()
        sorted_parts = [self.parts[name] for name in sorted(self.parts)]
        vars(self).update(
            parts=MappingProxyType(dict(self.parts)), sorted_parts=sorted_parts, cache_entries={}
        )

    @classmethod
    def wrap_unchecked(
        cls, scheme: Scheme, shape: tuple[int, ...], names: list[str], sorted_parts: list[torch.Tensor]
    ) -> Self:
        """Wrap parts without validation, for operators. `get_encoded_arrays` validates before a launch."""
        q, parts = cls.__new__(cls), dict(zip(names, sorted_parts, strict=True))
        vars(q).update(scheme=scheme, shape=shape, parts=parts, sorted_parts=sorted_parts, cache_entries={})
        return q

    def validate_parts(self) -> None:
        """Check each part's layout: kernels do not check bounds, and a part can be resized in place."""
        layout = get_part_layout(self.scheme, self.shape)
        if layout.keys() != self.parts.keys():
            raise ValueError(f"parts of {self.scheme} must be {sorted(layout)}, got {sorted(self.parts)}.")
        for name, part in self.parts.items():
            if (part.shape, part.dtype) != layout[name] or not (is_dense(part) and part.is_contiguous()):
                as_tensor(part)  # raises an error that names the cause, unless it could convert the part
                raise ValueError(
                    f"{self.scheme} of shape {self.shape} needs contiguous {name} of {layout[name]} "
                    f"on the CPU or a GPU, got {tuple(part.shape), part.dtype} on {part.device}."
                )
        check_same_device(**self.parts)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.device != CPU:
            validate_finite_parts(self.parts, repr(self))
        # torch pickles float8 tensors but cannot unpickle them, so they are stored as uint8.
        parts = {
            name: part.view(torch.uint8) if part.itemsize == 1 else part for name, part in self.parts.items()
        }
        return _unpickled, (self.scheme, self.shape, parts, self.from_numpy)

    def __repr__(self) -> str:
        shape_text = " x ".join(map(str, self.shape)) or "scalar"
        size_text = f"{self.bits_per_value:.4g} bits a value, {self.nbytes:,} bytes"
        device_suffix = "" if self.device == CPU else f", on {self.device}"
        return f"QuantizedTensor({self.scheme}, {shape_text}, {size_text}{device_suffix})"

    def _repr_html_(self) -> str:
        part_sizes = ", ".join(f"{name} {part.nbytes:,}" for name, part in self.parts.items())
        bits = self.bits_per_value
        properties = {
            "size": f"{bits:.4g} bits a value, {bits / 32:.1%} of float32",
            "bytes": f"{self.nbytes:,}: {part_sizes}",
        }
        title = f"{' x '.join(map(str, self.shape)) or 'A scalar'} as {self.scheme}"
        return html_repr.render_card(
            title, self.scheme.family, properties | describe_scheme(self.scheme), self.levels()
        )

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    def to(self, device: Device) -> "QuantizedTensor":
        """Return the same codes and scales on `device`. On a GPU, results are always torch tensors."""
        target_device = validate_device(device)
        if target_device == self.device:
            return self
        if target_device == CPU:
            validate_finite_parts(self.parts, repr(self))
        return QuantizedTensor(
            self.scheme, self.shape, {name: part.to(target_device) for name, part in self.parts.items()}
        )

    @property
    def nbytes(self) -> int:
        """The total size of the parts: codes, scales, zero points and any code book."""
        return compute_stored_bytes(self.scheme, self.shape)

    @property
    def bits_per_value(self) -> float:
        element_count = math.prod(self.shape)
        return 8 * self.nbytes / element_count if element_count else float(self.scheme.bits)

    @property
    def blocks(self) -> BlockLayout:
        return get_block_layout(get_matrix_shape(self.shape), self.scheme.block)

    def levels(self) -> NDArray[np.float32]:
        """Return the element format's unscaled values in ascending order."""
        stored = self.parts.get("levels")
        return self.scheme.levels() if stored is None else stored.to("cpu", copy=True).numpy()

    def dequantize(self, dtype: Any = torch.float32) -> Any:
        """Return the dequantized values, as a NumPy array if the input was one and as a tensor otherwise."""
        target_dtype = validate_result_dtype(dtype)
        if (torch.compiler.is_compiling() or is_transformed()) and not self.from_numpy:
            values = torch.ops.workbench.dequantize(self.sorted_parts, str(self.scheme), self.shape)
            limit = torch.finfo(target_dtype).max  # the kernel saturates too
            return (values.clamp(-limit, limit) if target_dtype.itemsize < 4 else values).to(target_dtype)
        return convert_result(self.decode(target_dtype), self.from_numpy)

    @exclude_from_compile
    def decode(self, target_dtype: torch.dtype) -> torch.Tensor:
        """Dequantize with a direct kernel call, bypassing the torch operator."""
        kernel_dtype, rotation_size = (
            target_dtype if target_dtype in KERNEL_DTYPES else torch.float32,
            self.scheme.rotate,
        )
        result = decode(
            self.get_encoded_arrays(),
            self.codec,
            self.shape,
            self.scheme.block,
            torch.float32 if rotation_size else kernel_dtype,
            self.kernel_scale,
        )
        if rotation_size:
            result = apply_rotation(
                result,
                rotation_size,
                result if kernel_dtype is torch.float32 else empty(self.shape, kernel_dtype, result),
            )
        return as_dtype(result, target_dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `load_quantized` reads."""
        self.validate_parts()
        file_format.write_records(
            [file_format.Record(None, str(self.scheme), self.shape, self.parts, self.from_numpy)], path
        )

    @property
    def format_family(self) -> FormatFamily:
        return get_format_family(self.scheme)

    @property
    def codec(self) -> Codec:
        return _fitted_codecs.get(self) if "levels" in self.parts else get_codec(self.scheme)

    @property
    def tensor_scale(self) -> float:
        """The factor that multiplies every block's scale."""
        stored = self.parts.get("tensor_scale")
        return self.format_family.implied_tensor_scale if stored is None else stored.item()

    @property
    def kernel_scale(self) -> Scale:
        """`tensor_scale` as a kernel argument. On a GPU it stays a tensor, which avoids a synchronization."""
        stored = self.parts.get("tensor_scale")
        return self.tensor_scale if stored is None else get_backend(stored).to_kernel_scale(stored)

    def get_encoded_arrays(self) -> Encoded:
        """Return the arrays in the kernels' layout, with one unpacked scale and shift per block."""
        prepare_kernel_call()
        self.validate_parts()
        parts = {name: hold_storage(part) for name, part in self.parts.items()}
        return self.format_family.unpack_parts(parts, self.blocks)


def _build_fitted_codec(q: QuantizedTensor, _outdated: Codec | None) -> Codec:
    q.validate_parts()
    return get_codec(q.scheme, CodeBookFormat(tuple(q.parts["levels"].tolist())))


_fitted_codecs = PartCache(_build_fitted_codec)


def _unpickled(
    scheme: Scheme, shape: tuple[int, ...], parts: Mapping[str, torch.Tensor], from_numpy: bool
) -> QuantizedTensor:
    typed_parts = {
        name: parts[name].view(dtype) for name, (_, dtype) in get_part_layout(scheme, shape).items()
    }
    return QuantizedTensor(scheme, shape, typed_parts, from_numpy)
