"""Content hashes for cache keys."""

import torch

from workbench.ops.arrays import Array, as_tensor


def hash_content(*parts: Array | str) -> str:
    """Return the 128-bit hexadecimal hash of strings and of arrays (shape, dtype and every byte).

    A result that depends on an earlier result includes that result's key as one of the `parts`.
    """
    # Imported on first use. sha256 would take longer than sweeping a dozen schemes.
    import xxhash

    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, str):
            state.update(repr(part).encode())
        else:
            tensor = part.detach().cpu() if isinstance(part, torch.Tensor) else as_tensor(part)
            state.update(repr((tuple(tensor.shape), tensor.dtype)).encode())
            state.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()
