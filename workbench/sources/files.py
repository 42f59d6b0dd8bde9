"""The registry of file readers, by suffix."""

from collections.abc import Callable
from pathlib import Path

from workbench.sources.csv_file import read_csv
from workbench.sources.gguf_file import read_gguf
from workbench.sources.numpy_file import read_npy, read_npz
from workbench.sources.onnx_file import read_onnx
from workbench.sources.safetensors_file import read_safetensors
from workbench.sources.stored import Contents, check_file_has_data
from workbench.sources.torch_file import read_torch

# To support another format, add its suffix and reader here.
READERS: dict[str, Callable[[Path], Contents]] = {
    ".safetensors": read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".bin", ".ckpt"), read_torch),
    ".npy": read_npy,
    ".npz": read_npz,
    ".gguf": read_gguf,
    ".onnx": read_onnx,
    **dict.fromkeys((".csv", ".tsv"), read_csv),
}


def read_file(path: Path) -> Contents:
    reader = READERS.get(path.suffix.lower())
    if reader is None:
        raise ValueError(
            f"{path} is not a supported type of file ({', '.join(READERS)}); "
            "read it yourself and pass the tensors as a dict."
        )
    check_file_has_data(path)
    return reader(path)
