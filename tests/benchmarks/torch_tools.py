"""Helpers of the torch-based libraries, kept separate so that the others never load torch's thread pool."""

import torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


def make_input_tensor(workload):
    return torch.from_numpy(workload.make_input()).to(DTYPES[workload.dtype])


def compile_static(function):
    """Compile for static shapes. Compilation happens in the output check, before any timing."""
    torch._dynamo.config.recompile_limit = 256  # one process runs every workload
    return torch.compile(function, dynamic=False, fullgraph=True)
