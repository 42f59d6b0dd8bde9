"""Measure the sweep command's time with a cold and a warm kernel cache, and a sweep's peak memory.

Run as `python -m tests.benchmarks.command`. The memory measurements need Linux.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")


def time_commands(directory):
    command = [Path(sys.executable).with_name("workbench"), "sweep", "--out", directory / "report.html"]
    other_grid = ["--bits", "5", "7", "--groups", "24", "100"]
    for label, options in (("empty cache", []), ("full cache", []), ("new widths and groups", other_grid)):
        before, start = len(list(directory.rglob("*.nbc"))), time.perf_counter()
        environment = os.environ | {"WORKBENCH_CACHE_DIR": str(directory)}
        subprocess.run([*command, *options], env=environment, check=True, capture_output=True)
        seconds, compiled_count = time.perf_counter() - start, len(list(directory.rglob("*.nbc"))) - before
        print(f"workbench sweep, {label}: {seconds:.1f} s, {compiled_count} kernels compiled", flush=True)


def read_status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_memory(model):
    import workbench as wb

    tensors = wb.load(model)
    largest_mib = max(tensor.nbytes for tensor in tensors.values()) / 2**20
    wb.sweep(next(iter(tensors.values()))[:32], progress=False)  # start-up includes loading the kernels
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    before, start = read_status_mib("VmRSS"), time.perf_counter()
    scheme_count = wb.sweep(tensors, progress=False)["scheme"].nunique()
    seconds, extra_mib = time.perf_counter() - start, read_status_mib("VmHWM") - before
    print(
        f"{model}, {scheme_count} schemes: {seconds:.1f} s, {extra_mib:.0f} MiB more; "
        f"largest tensor {largest_mib:.1f} MiB"
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        measure_memory(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as name:
            time_commands(Path(name))
        for model in MODELS:
            subprocess.run([sys.executable, "-m", __spec__.name, model], check=True)
