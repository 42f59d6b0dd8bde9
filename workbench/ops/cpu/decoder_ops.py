"""The kernels of a fused decoder layer, which only the CPU has. They take addresses and validate nothing."""

from workbench.ops.cpu.weights import CpuWeights, is_kernel_readable
from workbench.ops.matmul.linear import get_direct_weights
from workbench.ops.tensors import QuantizedTensor
from workbench.schemes import SchemeLike
from workbench_kernels.cpu.attention import AttentionArguments, compute_attention
from workbench_kernels.cpu.decoder_ops import apply_rms_norm, apply_rotary_embedding, apply_swiglu
from workbench_kernels.cpu.hadamard import apply_hadamard
from workbench_kernels.lanes.values import WIDTH

__all__ = [
    "WIDTH",
    "AttentionArguments",
    "CpuWeights",
    "apply_hadamard",
    "apply_rms_norm",
    "apply_rotary_embedding",
    "apply_swiglu",
    "compute_attention",
    "get_cpu_weights",
    "is_kernel_readable",
]


def get_cpu_weights(q: QuantizedTensor, activations: SchemeLike | None) -> CpuWeights | None:
    """Return the prepacked weights if they are on the CPU and their kernel supports `activations`."""
    weights = get_direct_weights(q, activations)
    return weights if isinstance(weights, CpuWeights) else None
