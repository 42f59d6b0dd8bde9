"""The fused forward pass of a Llama-family decoder layer: about a dozen kernel calls per decoded token."""

import ctypes
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.nn import functional

from workbench.models.inference.modules import QuantizedLinear
from workbench.ops.arrays import KERNEL_DTYPES
from workbench.ops.cpu import decoder_ops
from workbench.ops.cpu.decoder_ops import WIDTH, AttentionArguments, CpuWeights, is_kernel_readable
from workbench.ops.matmul.programs import get_schedule_selector
from workbench.ops.snapshots import Snapshot

Projection = Callable[[int, int, int], None]  # takes the source, target and residual (or 0) addresses


class UnsupportedLayerError(RuntimeError):
    """The decoder layer has a shape, dtype or device that the fused kernels do not support."""


class FusedDecodeKernels:
    """Kernel calls bound to the current state of one decoder layer and to one input dtype.

    The kernels take raw addresses and validate no shapes, so this class validates them.
    """

    def __init__(self, decoder_layer: Any, dtype: torch.dtype) -> None:
        attention, mlp = decoder_layer.self_attn, decoder_layer.mlp
        self.dtype, self._dtype_name, self._schedule_selector = (
            dtype,
            KERNEL_DTYPES[dtype],
            get_schedule_selector(),
        )
        self._cpu_weights: list[CpuWeights] = []  # keeps alive the memory that the GEMV plans address
        self._parts: list[torch.Tensor] = []  # the buffers that those weights were prepacked from
        self._guards: list[tuple[dict[str, Any], str, Any, int]] = []
        self.hidden_size, self.head_dim = attention.q_proj.in_features, attention.head_dim
        self._scale = self._add_guard(vars(attention), "scaling")
        query_size, key_size, self._intermediate_size = (
            layer.out_features for layer in (attention.q_proj, attention.k_proj, mlp.up_proj)
        )
        if query_size % key_size or key_size % self.head_dim:
            raise UnsupportedLayerError(
                "q_proj.out_features must be a multiple of k_proj.out_features, and that of head_dim, "
                f"got {query_size}, {key_size} and {self.head_dim}."
            )
        self.head_count, self.kv_head_count = query_size // self.head_dim, key_size // self.head_dim
        hidden_size, intermediate_size = self.hidden_size, self._intermediate_size
        self._query, self._key, self._value, self._output, self._gate, self._up, self._down = (
            self._bind_projection(layer, *shape)
            for layer, shape in (
                (attention.q_proj, (query_size, hidden_size)),
                (attention.k_proj, (key_size, hidden_size)),
                (attention.v_proj, (key_size, hidden_size)),
                (attention.o_proj, (hidden_size, query_size)),
                (mlp.gate_proj, (intermediate_size, hidden_size)),
                (mlp.up_proj, (intermediate_size, hidden_size)),
                (mlp.down_proj, (hidden_size, intermediate_size)),
            )
        )
        self._snapshot = Snapshot(self._parts)
        self._input_norm = self._bind_norm(decoder_layer.input_layernorm, 1, hidden_size)
        self._post_attention_norm = self._bind_norm(decoder_layer.post_attention_layernorm, 1, hidden_size)
        self._head_norms = hasattr(attention, "q_norm") and (
            self._bind_norm(attention.q_norm, self.head_count, self.head_dim),
            self._bind_norm(attention.k_norm, self.kv_head_count, self.head_dim),
        )
        self._head_offsets = query_size * dtype.itemsize, (query_size + key_size) * dtype.itemsize
        *starts, self._workspace_size = accumulate(
            (query_size, hidden_size, hidden_size, intermediate_size, intermediate_size)
        )
        self._workspace_offsets = [start * dtype.itemsize for start in starts]

    def is_current(self, dtype: torch.dtype) -> bool:
        """Return whether every cached attribute, weight and address still matches the decoder layer."""
        for namespace, name, expected, address in self._guards:
            if (address and expected.data_ptr() != address) or namespace.get(name) is not expected:
                return False
        return (
            dtype is self.dtype
            and get_schedule_selector() is self._schedule_selector
            and self._snapshot.matches(self._parts)
        )

    def compute_qkv(self, x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
        """Return one token's queries, keys and values, of shape (1, total head count, 1, head_dim)."""
        normalized = torch.empty_like(x)
        qkv = x.new_empty(1, self.head_count + 2 * self.kv_head_count, 1, self.head_dim)
        normalized_address, query = normalized.data_ptr(), qkv.data_ptr()
        key, value = query + self._head_offsets[0], query + self._head_offsets[1]
        self._input_norm(x.data_ptr(), normalized_address)
        self._query(normalized_address, query, 0)
        self._key(normalized_address, key, 0)
        self._value(normalized_address, value, 0)
        if self._head_norms:
            self._head_norms[0](query, query)
            self._head_norms[1](key, key)
        rotary_addresses = cosines.data_ptr(), sines.data_ptr()
        decoder_ops.apply_rotary_embedding(
            self._dtype_name, query, *rotary_addresses, self.head_count + self.kv_head_count, self.head_dim
        )
        return qkv

    def compute_output(
        self, x: torch.Tensor, qkv: torch.Tensor, keys: Any, values: Any, mask: Any
    ) -> torch.Tensor:
        """Return the layer's output, given `qkv` from `compute_qkv` and the keys and values of all tokens."""
        workspace, result = x.new_empty(self._workspace_size), torch.empty_like(x)
        attention_output = workspace.data_ptr()
        residual, normalized, gate, up = [attention_output + offset for offset in self._workspace_offsets]
        self._attend(qkv, keys, values, mask, attention_output)
        self._output(attention_output, residual, x.data_ptr())
        self._post_attention_norm(residual, normalized)
        self._gate(normalized, gate, 0)
        self._up(normalized, up, 0)
        decoder_ops.apply_swiglu(self._dtype_name, gate, up, self._intermediate_size)
        self._down(gate, result.data_ptr(), residual)
        return result

    def forward_multiple_tokens(
        self,
        decoder_layer: Any,
        x: torch.Tensor,
        position_embeddings: Any,
        attend: Callable[..., torch.Tensor],
    ) -> Any:
        """Run `x` of shape (batch, tokens, hidden_size), fusing only the norms and the rotary embedding."""
        attention, token_count, normalized = (
            decoder_layer.self_attn,
            x.numel() // self.hidden_size,
            torch.empty_like(x),
        )
        self._input_norm(x.data_ptr(), normalized.data_ptr(), token_count)
        qkv = [
            layer(normalized).contiguous().view(*x.shape[:2], -1, self.head_dim)
            for layer in (attention.q_proj, attention.k_proj, attention.v_proj)
        ]
        cosines, sines = [table.data_ptr() for table in position_embeddings]
        position_count = position_embeddings[0].numel() // self.head_dim
        for index, states in enumerate(qkv[:2]):
            address, head_count = states.data_ptr(), states.shape[2]
            if self._head_norms:
                self._head_norms[index](address, address, token_count)
            decoder_ops.apply_rotary_embedding(
                self._dtype_name,
                address,
                cosines,
                sines,
                head_count,
                self.head_dim,
                token_count,
                position_count,
            )
        attention_output = attend(*(states.transpose(1, 2) for states in qkv))
        residual = attention.o_proj(attention_output.flatten(2)).contiguous().add_(x)
        self._post_attention_norm(residual.data_ptr(), normalized.data_ptr(), token_count)
        return decoder_layer.mlp(normalized).add_(residual)

    def _attend(self, qkv: torch.Tensor, keys: Any, values: Any, mask: Any, target: int) -> None:
        """Write the attention output to `target`. Layouts that the kernel cannot read use torch's SDPA."""
        token_count, head_dim = keys.shape[2], self.head_dim
        is_supported = head_dim % WIDTH == 0 and keys.shape == values.shape == (
            1,
            self.kv_head_count,
            token_count,
            head_dim,
        )
        is_supported = (
            is_supported
            and is_kernel_readable(keys)
            and is_kernel_readable(values)
            and keys.dtype is values.dtype is self.dtype
        )
        if is_supported and mask is not None:
            is_supported = (
                mask.dtype is torch.bool
                and mask.shape == (1, 1, 1, token_count)
                and mask.is_contiguous()
                and mask.is_cpu
            )
        if is_supported:
            mask_address = 0 if mask is None else mask.data_ptr()
            addresses = qkv.data_ptr(), keys.data_ptr(), values.data_ptr(), mask_address
            arguments = AttentionArguments(
                *addresses, target, token_count, self.head_count // self.kv_head_count, self._scale
            )
            decoder_ops.compute_attention(arguments, self._dtype_name, self.head_count, head_dim)
        else:
            options = {"attn_mask": mask, "scale": self._scale, "enable_gqa": True}
            attention_output = functional.scaled_dot_product_attention(
                qkv[:, : self.head_count], keys, values, **options
            )
            _view_address(target, self.head_count * head_dim, self.dtype).copy_(attention_output.flatten())

    def _add_guard(self, namespace: dict[str, Any], name: str, address: int = 0) -> Any:
        """Return `namespace[name]`, and register it for `is_current` to check."""
        self._guards.append((namespace, name, value := namespace.get(name), address))
        return value

    def _get_parameter_address(self, layer: Any, name: str, size: int) -> int:
        """Return the address of a layer's 1-D parameter, or 0 for an absent bias."""
        vector = layer._parameters.get(name)
        if vector is None and name == "bias":
            address = 0
        elif is_kernel_readable(vector) and vector.dtype is self.dtype and vector.shape == (size,):
            address = vector.data_ptr()
        else:
            raise UnsupportedLayerError(
                f"{name} must be a contiguous {self.dtype} CPU tensor of shape ({size},)."
            )
        self._add_guard(layer._parameters, name, address)
        return address

    def _bind_norm(self, norm: Any, rows_per_token: int, column_count: int) -> Callable[..., None]:
        """Return a function that applies the RMS norm from a source address to a target address."""
        dtype_name, weight = self._dtype_name, self._get_parameter_address(norm, "weight", column_count)
        epsilon = self._add_guard(vars(norm), "variance_epsilon")

        def normalize(source: int, target: int, token_count: int = 1) -> None:
            decoder_ops.apply_rms_norm(
                dtype_name, source, target, weight, rows_per_token * token_count, column_count, epsilon
            )

        return normalize

    def _bind_projection(self, layer: Any, out_features: int, in_features: int) -> Projection:
        if (layer.out_features, layer.in_features) != (out_features, in_features):
            raise UnsupportedLayerError(
                f"A projection must have shape ({out_features}, {in_features}), "
                f"got ({layer.out_features}, {layer.in_features})."
            )
        dtype, dtype_name = self.dtype, self._dtype_name
        bias = self._get_parameter_address(layer, "bias", out_features)

        def call_module(source: int, target: int, residual: int) -> None:
            result = layer.forward(_view_address(source, in_features, dtype))
            if residual:
                result += _view_address(residual, out_features, dtype)
            _view_address(target, out_features, dtype).copy_(result)

        if not isinstance(layer, QuantizedLinear):
            return call_module
        weight = self._add_guard(layer._modules, "quantized_weight")
        if weight.input_scales is not None:
            return call_module
        if (cpu_weights := decoder_ops.get_cpu_weights(weight.tensor, weight.activations)) is None:
            return call_module
        self._cpu_weights.append(cpu_weights)
        self._parts += [self._add_guard(weight._buffers, name) for name in weight._part_names]
        rotation_size = weight.tensor.scheme.rotate
        plan = cpu_weights.get_gemv_plan(
            torch.float32 if rotation_size else dtype, dtype, weight.activations is not None
        )

        def project(source: int, target: int, residual: int) -> None:
            if bias and residual:
                call_module(source, target, residual)
            elif rotation_size:
                rotated = (ctypes.c_float * in_features)()
                decoder_ops.apply_hadamard(
                    source,
                    dtype_name,
                    ctypes.addressof(rotated),
                    "f32",
                    (1, in_features),
                    rotation_size,
                    False,
                )
                plan.run(ctypes.addressof(rotated), target, bias or residual, True)
            else:
                plan.run(source, target, bias or residual, True)

        return project


def _view_address(address: int, element_count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(
        (ctypes.c_char * (element_count * dtype.itemsize)).from_address(address), dtype=dtype
    )
