"""Measure the peak memory and time of a sweep over a synthetic sharded checkpoint, and of its cached rerun.

Run as `python -m tests.benchmarks.large_checkpoint [GB]` on Linux. It needs that much free disk, 8 GB by
default, and deletes its files afterwards.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The linear weights of one decoder layer of Llama 3 8B.
DECODER_LAYER_SHAPES = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (4096, 4096)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (1024, 4096)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (14336, 4096)),
    "mlp.down_proj": (4096, 14336),
}
DECODER_LAYER_BYTES = sum(2 * rows * columns for rows, columns in DECODER_LAYER_SHAPES.values())
LAYERS_PER_SHARD = 5  # over 2 GB, so that keeping one shard in memory would miss the target
GRID = "--formats int fp nf4 --bits 4 8 --groups 32 128"
TARGET_GB = 2


def write_checkpoint(directory, layer_count):
    import torch
    from safetensors.torch import save_file

    # Each tensor starts at its own offset in the noise, since the store deduplicates equal contents.
    noise = (0.02 * torch.randn(1 << 26, generator=torch.Generator().manual_seed(0))).bfloat16()
    weight_map = {}
    for first in range(0, layer_count, LAYERS_PER_SHARD):
        file, shard = f"model-{first}.safetensors", {}
        for layer_index in range(first, min(layer_count, first + LAYERS_PER_SHARD)):
            for projection, (rows, columns) in DECODER_LAYER_SHAPES.items():
                name = f"model.layers.{layer_index}.{projection}.weight"
                shard[name] = noise[len(weight_map) :][: rows * columns].view(rows, columns).clone()
                weight_map[name] = file
        save_file(shard, directory / file)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def measure_sweep(label, directory):
    """Run the command in a subprocess, whose resident memory includes the file pages that it maps."""
    program = "import sys; from workbench.cli import main; sys.exit(main())"
    options = [
        *GRID.split(),
        "--no-benchmark",
        "--store",
        directory / "store",
        "--out",
        directory / "report.html",
    ]
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-c", program, "sweep", directory, *options], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"The sweep failed with wait status {status}.")
    peak_gb = usage.ru_maxrss * 1024 / 1e9
    seconds = f"{time.perf_counter() - start:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of processor)"
    print(f"{label}: {seconds}, peak {peak_gb:.2f} GB, target under {TARGET_GB} GB", flush=True)
    return peak_gb < TARGET_GB


if __name__ == "__main__":
    from concurrent.futures import ProcessPoolExecutor

    decoder_layer_count = -int(-float(sys.argv[1] if sys.argv[1:] else 8) * 1e9 // DECODER_LAYER_BYTES)
    total_gb = decoder_layer_count * DECODER_LAYER_BYTES / 1e9
    tensor_count = decoder_layer_count * len(DECODER_LAYER_SHAPES)
    with tempfile.TemporaryDirectory() as name:
        with ProcessPoolExecutor(1) as writer:  # a child inherits its parent's peak, so this one stays small
            writer.submit(write_checkpoint, Path(name), decoder_layer_count).result()
        print(f"{total_gb:.1f} GB in {tensor_count} tensors; {GRID}", flush=True)
        targets_met = [measure_sweep(label, Path(name)) for label in ("first sweep", "again, from the store")]
    sys.exit(not all(targets_met))
