"""`load`: the conversion of any supported source to `Tensors`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from workbench.sources import hub
from workbench.sources.checkpoints import open_checkpoint
from workbench.sources.in_memory import open_mapping, open_module
from workbench.sources.sample import load_sample_weights
from workbench.sources.tensors import Tensors

Source: TypeAlias = (
    str | os.PathLike[str] | torch.nn.Module | torch.Tensor | npt.NDArray[Any] | Mapping[str, Any] | None
)


def load(source: Source = None, *, everything: bool = False, revision: str | None = None) -> Tensors:
    """Open a source as a lazy mapping from names to float tensors.

    Args:
        source: a hub name, directory, shard index or file (safetensors, torch, NumPy, GGUF, ONNX or CSV);
            a file on the hub, as hf://owner/model/file; an `nn.Module` or its state dict; a tensor, an
            array or a dict of them; or None, for the bundled sample.
        everything: also load a model's embeddings, head, norms and biases. By default a model yields
            its linear weights, as out x in, and `left_out` says why each other tensor is missing.
        revision: the branch, tag or commit hash of a hub model; the same as owner/model@revision.

    Raises:
        FileNotFoundError: the path, a shard, the hub model or its revision does not exist.
        ConnectionError: the hub is unreachable and the model is not cached.
        ValueError: the source is corrupted, unsupported, already quantized or has nothing to sweep.
    """
    if revision is not None:
        source = hub.apply_revision(source, revision)
    if isinstance(source, Tensors):
        return source
    tensors = _open_source(source, everything)
    if not tensors:
        reason = f"left out: {tensors.summarize_left_out()}" if tensors.left_out else "it holds no tensors"
        raise ValueError(
            f"{tensors.name} has nothing to sweep ({reason}); "
            "pass float tensors, or use everything=True for a model without linear weights."
        )
    if source is None:
        tensors.expression = "wb.load()"
    elif isinstance(source, str | os.PathLike):
        location = os.fspath(source)
        location = repr(hub.pin_revision(location, tensors.revision) if tensors.revision else location)
        tensors.expression = f"wb.load({location}, everything=True)" if everything else location
    elif everything:
        tensors.expression = "wb.load(source, everything=True)"
    return tensors


def _open_source(source: Source, everything: bool) -> Tensors:
    if source is None:
        return load_sample_weights()
    if isinstance(source, str | os.PathLike):
        return _open_location(source, everything)
    if isinstance(source, torch.nn.Module):
        return open_module(source, everything)
    if isinstance(source, torch.Tensor | np.ndarray):
        return open_mapping("tensor", {"tensor": source}, everything)
    if isinstance(source, Mapping):
        return open_mapping("tensors", source, everything)
    raise ValueError(
        f"Cannot load a {type(source).__name__}; source must be a hub name, path, nn.Module, tensor, array "
        "or dict."
    )


def _open_location(location: str | os.PathLike[str], everything: bool) -> Tensors:
    if location == "":  # Path would read it as the working directory
        raise ValueError("source must be a hub name or a path, got an empty string.")
    path = Path(location).expanduser()
    if path.exists():
        return open_checkpoint(path, Path(os.path.abspath(path)).name, everything)
    if isinstance(location, str) and (location.startswith(hub.FILE_PREFIX) or hub.is_hub_name(location)):
        path, revision = hub.download_location(location)
        tensors = open_checkpoint(path, location, everything)
        tensors.revision = revision
        return tensors
    raise FileNotFoundError(f"{path} does not exist; check the path, or pass a hub name such as owner/model.")
