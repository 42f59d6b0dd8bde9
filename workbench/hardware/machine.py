"""The description of this machine, for reports and `workbench doctor`."""

import platform
import sys

import llvmlite
import numba
import numpy as np
import torch

from workbench.ops import runtime
from workbench.ops.backend import load_backend

VERSION = "0.2.0"  # pyproject.toml reads the distribution's version from here


def describe_machine() -> dict[str, str]:
    kernel_threads = f"{runtime.get_thread_count()} for the kernels ({numba.threading_layer()})"
    libraries = (torch, numba, llvmlite, np)
    return {
        "Processor": load_backend("cpu").describe_device(),
        "Instruction set": runtime.describe_instruction_set(),
        "Threads": f"{kernel_threads}, {torch.get_num_threads()} for torch",
        "GPU": load_backend("cuda").describe_device(),
        "System": f"{platform.system()} {platform.machine()}",
        "Workbench": VERSION,
        "Python": sys.version.split()[0],
        **{library.__name__: str(library.__version__) for library in libraries},
    }


def describe_kernel_cache() -> dict[str, str]:
    directory = runtime.get_cache_directory()
    sizes = [path.stat().st_size for path in directory.glob("*") if path.suffix in (".nbc", ".cubin")]
    return {"Kernel cache": str(directory), "Compiled kernels": f"{len(sizes)} ({sum(sizes) / 1e6:.1f} MB)"}
