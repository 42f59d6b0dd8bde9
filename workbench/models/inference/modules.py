"""Quantized replacements for linear, convolution and embedding modules."""

import re
from collections.abc import Callable
from operator import itemgetter
from typing import Any, ClassVar, Self

import torch
from torch import nn
from torch.compiler import is_compiling

from workbench.methods.layer import CalibratedWeight
from workbench.methods.scaling import expand_to_columns
from workbench.models.inference.dense_view import READ_ONLY_MESSAGE, DenseView
from workbench.models.loading.layers import extract_patches
from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.backend import DEVICE_TYPES, get_backend
from workbench.ops.matmul.linear import bind_linear, prepacked_weights
from workbench.ops.rows import row_qparams
from workbench.ops.snapshots import Snapshot, move_to_torch_storage
from workbench.ops.tensors import QuantizedTensor
from workbench.ops.torch_ops import call_linear_operator, from_operator_arguments, to_operator_arguments
from workbench.ops.validation import is_traced, is_transformed, validate_finite_parts
from workbench.sources.roles import Role

_MAX_PATCH_ELEMENTS = 1 << 22  # the approximate im2col size of one chunk of images
_SCHEME_KEY_PREFIX = "scheme_"


class QuantizedWeight(nn.Module):
    """A quantized (out_features, in_features) matrix, with its input scales and activation scheme.

    Tied layers share one instance. Its buffers are the parts of the quantized tensor. `Module.to` moves them
    between devices but never changes their dtype, which would round the scales.
    """

    input_scales: torch.Tensor | None
    dense_prototype: torch.Tensor  # empty, with the dtype and device of the dense weight
    # A snapshot of the parts, and the matmul bound to them.
    _bound_matmul: tuple[Snapshot, Callable[[Any, Any], Any]] | None = None

    def __init__(self, calibrated: CalibratedWeight, method: str, dtype: torch.dtype) -> None:
        super().__init__()
        parts, self.scheme_name, self.shape = to_operator_arguments(calibrated.weight)
        self.method = method
        self.activations = None if calibrated.activations is None else str(calibrated.activations)
        self._part_names = [name.replace(".", "_") for name in sorted(calibrated.weight.parts)]
        self._get_parts = itemgetter(*self._part_names)
        for name, part in zip(self._part_names, parts, strict=True):
            # torch cannot unpickle 8-bit floats. Cloned, so that a write affects no plan or other model.
            self.register_buffer(name, (part.view(torch.uint8) if part.itemsize == 1 else part).clone())
        input_scales = calibrated.input_scales
        self.register_buffer("input_scales", None if input_scales is None else input_scales.clone())
        self.register_buffer("dense_prototype", parts[0].new_empty(0, dtype=dtype), persistent=False)
        self._scheme_key = _build_scheme_key(self.scheme_name, self.activations, input_scales is not None)
        self.register_buffer(self._scheme_key, parts[0].new_empty(0))

    @property
    def operator_arguments(self) -> tuple[list[torch.Tensor], str, tuple[int, ...]]:
        """The parts, scheme name and shape, as the custom torch operators take them."""
        buffers: Any = self._buffers
        return [buffers[name] for name in self._part_names], self.scheme_name, self.shape

    @property
    def tensor(self) -> QuantizedTensor:
        return from_operator_arguments(*self.operator_arguments)

    @property
    def _has_deferred_validation(self) -> bool:
        """Whether the parts are on an asynchronous device, where a failed cast only leaves a NaN scale."""
        return not get_backend(self.dense_prototype).is_synchronous

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> Any:
        """Apply the input scales to `x`, then call `multiply_rows`."""
        # Module.__getattr__ would add 10% to a small layer's latency.
        scales = self._buffers["input_scales"]
        if scales is None:
            return self.multiply_rows(x, bias)
        return self.multiply_rows(x * scales, bias).to(x.dtype)

    def multiply_rows(self, rows: torch.Tensor, bias: torch.Tensor | None) -> Any:
        if is_compiling():
            return call_linear_operator(rows, bias, self.activations, *self.operator_arguments)
        bound, buffers = self._bound_matmul, self._buffers
        if bound is None or not bound[0].matches(self._get_parts(buffers)):
            if is_transformed():  # the buffers may be fake, or wrapped
                return call_linear_operator(rows, bias, self.activations, *self.operator_arguments)
            bound = self._bound_matmul = None  # releases its aliases of the parts
            matmul = bind_linear(self.tensor, self.activations)
            bound = self._bound_matmul = Snapshot(self.operator_arguments[0]), matmul
        return bound[1](rows, bias)

    def dequantize(self, rows: torch.Tensor | None = None) -> torch.Tensor:
        """Return the float32 matrix with the input scales folded in, or only its `rows` (indices)."""
        operators = torch.ops.workbench
        values = (
            operators.dequantize(*self.operator_arguments)
            if rows is None
            else operators.rows(rows, *self.operator_arguments)
        )
        if self.input_scales is not None:
            values = values * expand_to_columns(self.input_scales, self.shape[1])
        dense: torch.Tensor = values
        return dense

    def validate_finite(self, layer_name: str) -> None:
        validate_finite_parts({**self.tensor.parts, "input_scales": self.input_scales}, layer_name)

    def extra_repr(self) -> str:
        suffix = f", activations={self.activations}" if self.activations else ""
        return f"{self.scheme_name}, method={self.method}{suffix}"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bound_matmul"}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._bound_matmul = None
        if self._has_deferred_validation and fn(self.dense_prototype).is_cpu:
            self.validate_finite(f"a {self.scheme_name} layer")
        for name, buffer in self._buffers.items():
            if buffer is not None:
                converted = fn(buffer)
                is_dtype_allowed = name == "dense_prototype" or converted.dtype is buffer.dtype
                self._buffers[name] = converted if is_dtype_allowed else buffer.to(converted.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._has_deferred_validation:
            self.validate_finite(prefix[:-1])
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["scheme"] = self.scheme_name

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *args: Any) -> None:
        *_, errors = args
        if mismatch := self._find_mismatch(state, prefix, metadata):
            errors.append(f"{prefix[:-1]} {mismatch}.")
            return
        # A state dict of version 0.2.0 has no scheme key.
        complete_state = {**state, prefix + self._scheme_key: self._buffers[self._scheme_key]}
        super()._load_from_state_dict(complete_state, prefix, metadata, *args)
        if metadata.get("assign_to_params_buffers"):
            for name, part in zip(self._part_names, self.operator_arguments[0], strict=True):
                is_usable = part.is_contiguous() and move_to_torch_storage(part)
                self._buffers[name] = part if is_usable else part.clone(memory_format=torch.contiguous_format)
        for cache in (prepacked_weights, row_qparams):  # now, since replaying a CUDA graph runs no Python
            cache.refresh(self.tensor)

    def _find_mismatch(self, state: Any, prefix: str, metadata: Any) -> str | None:
        saved_name = metadata.get("scheme", self.scheme_name)
        if _remove_seed(saved_name) != _remove_seed(self.scheme_name):
            return f"was saved as {saved_name}, but the module's scheme is {self.scheme_name}"
        saved = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for key in saved:
            if key.startswith(_SCHEME_KEY_PREFIX) and key != self._scheme_key:
                return f"was saved with {key}, but the module has {self._scheme_key}"
        for name, part in zip(self._part_names, self.operator_arguments[0], strict=True):
            if (dtype := getattr(saved.get(name), "dtype", part.dtype)) != part.dtype:
                return f"was saved with {name} of {dtype}, but {self.scheme_name} stores {part.dtype}"
        return None


def _build_scheme_key(scheme_name: str, activations: str | None, has_input_scales: bool) -> str:
    """Encode the scheme as a buffer name. Unlike metadata, a key survives `dict(state)` and safetensors."""
    text = _remove_seed(scheme_name) + f"--activations-{activations}" * (activations is not None)
    text = (text + "--input-scales" * has_input_scales).replace("-", "_")
    return _SCHEME_KEY_PREFIX + re.sub(r"\W", lambda match: f"X{ord(match[0]):02X}", text)


def _remove_seed(scheme_name: str) -> str:
    """Remove the rounding seed, which does not affect how codes are dequantized."""
    return re.sub(r"-seed\d+", "", scheme_name)


def _apply_autocast(x: torch.Tensor) -> torch.Tensor:
    """Convert an input as `torch.autocast` does for a dense layer. The output takes the input's dtype."""
    if not (torch._C._is_any_autocast_enabled() and isinstance(x, torch.Tensor) and x.dtype in KERNEL_DTYPES):
        return x
    device_type = x.device.type
    is_enabled = device_type in DEVICE_TYPES and torch.is_autocast_enabled(device_type)
    return x.to(torch.get_autocast_dtype(device_type)) if is_enabled else x


class QuantizedLayer(nn.Module):
    """The base class of the quantized modules."""

    role: ClassVar[Role]
    bias: nn.Parameter | None

    def __init__(self, weight: QuantizedWeight, shape: tuple[int, ...], bias: nn.Parameter | None) -> None:
        """Store the weight and the bias. `shape` is the weight shape of the replaced module."""
        super().__init__()
        self.quantized_weight, self.weight_shape = weight, shape
        self.register_parameter("bias", bias)

    @property
    def weight(self) -> torch.Tensor:
        """A read-only dense weight, which is dequantized only if its values are read."""
        if is_compiling() or is_traced():
            return self._dequantize_weight()
        return DenseView(self.weight_shape, self.quantized_weight.dense_prototype, self._dequantize_weight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # nn.Module registers a Parameter without calling a property's setter
            raise RuntimeError(READ_ONLY_MESSAGE)
        super().__setattr__(name, value)

    def _dequantize_weight(self) -> torch.Tensor:
        weight = self.quantized_weight
        return self._to_module_layout(weight.dequantize()).to(weight.dense_prototype.dtype)

    def _to_module_layout(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.view(self.weight_shape)


class QuantizedLinear(QuantizedLayer):
    """Replaces `nn.Linear`."""

    role = Role.LINEAR

    def __init__(self, weight: QuantizedWeight, shape: tuple[int, ...], bias: nn.Parameter | None) -> None:
        super().__init__(weight, shape, bias)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: torch.Tensor) -> Any:
        weight: Any = self._modules["quantized_weight"]
        return weight.multiply(_apply_autocast(input), self._parameters["bias"])

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        )


class QuantizedConv1D(QuantizedLinear):
    """Replaces transformers' `Conv1D`, a linear layer with a weight of shape (in_features, out_features)."""

    role = Role.TRANSPOSED_LINEAR

    def _to_module_layout(self, matrix: torch.Tensor) -> torch.Tensor:
        return matrix.T.contiguous()


class QuantizedConv2d(QuantizedLayer):
    """Replaces `nn.Conv2d` with im2col: each output pixel is one row of a matmul."""

    role = Role.CONVOLUTION
    COPIED_ATTRIBUTES = (
        *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
        *("padding_mode", "_reversed_padding_repeated_twice"),
    )

    def __init__(self, weight: QuantizedWeight, conv: nn.Module, bias: nn.Parameter | None) -> None:
        attributes = {name: getattr(conv, name) for name in self.COPIED_ATTRIBUTES}
        super().__init__(
            weight, (weight.shape[0], attributes["in_channels"], *attributes["kernel_size"]), bias
        )
        vars(self).update(attributes)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.ndim not in (3, 4) or input.shape[-3] != self.weight_shape[1]:
            raise ValueError(
                f"input must have {self.weight_shape[1]} channels and shape "
                f"(batch, channels, height, width), got {tuple(input.shape)}."
            )
        input = _apply_autocast(input)
        weight, images = self.quantized_weight, input if input.ndim == 4 else input[None]
        scaled = images if weight.input_scales is None else images * weight.input_scales[:, None, None]
        # An activation scale that spans rows must be computed over the whole batch.
        is_single_chunk = weight.activations is not None or is_compiling()
        elements_per_image = weight.shape[1] * images.shape[2] * images.shape[3]
        chunks = (
            [scaled]
            if is_single_chunk
            else torch.split(scaled, max(1, _MAX_PATCH_ELEMENTS // elements_per_image))
        )
        outputs = [weight.multiply_rows(extract_patches(chunk, self), self.bias) for chunk in chunks]
        result = (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(input.dtype).movedim(-1, 1)
        if images.is_contiguous() or images.stride(1) != 1:  # channels-last only for a channels-last input
            result = result.contiguous()
        return result if input.ndim == 4 else result[0]

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self.COPIED_ATTRIBUTES[:6])


class QuantizedEmbedding(QuantizedLayer):
    """Replaces `nn.Embedding`, dequantizing rows of the weight of the layer that it is tied to."""

    role = Role.EMBEDDING

    def __init__(self, weight: QuantizedWeight, padding_idx: int | None, multiplier: float) -> None:
        super().__init__(weight, weight.shape, None)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx, self.multiplier = padding_idx, multiplier

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = self.quantized_weight.dequantize(input).to(self.quantized_weight.dense_prototype.dtype)
        return rows if self.multiplier == 1 else rows * self.multiplier

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
