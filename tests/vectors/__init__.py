"""Helpers that load the reference vectors and compare with them bitwise."""

from pathlib import Path

import numpy as np
import torch


def load_vectors(name):
    """Load a file's arrays as torch tensors, viewing uint16 as bfloat16."""
    with np.load(Path(__file__).with_name(f"{name}.npz")) as file:
        tensors = {key: torch.from_numpy(file[key]) for key in file}
    return {
        key: tensor.view(torch.bfloat16) if tensor.dtype is torch.uint16 else tensor
        for key, tensor in tensors.items()
    }


def view_as_bits(array):
    tensor = torch.as_tensor(array)
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def assert_same_bytes(actual, expected):
    torch.testing.assert_close(view_as_bits(actual), view_as_bits(expected), rtol=0, atol=0)


def make_gaussian(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
