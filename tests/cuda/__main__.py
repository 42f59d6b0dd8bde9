"""Check the kernels on this machine's GPU and time them: `python -m tests.cuda`, from a clone.

It needs torch, numba, numba-cuda, pandas and pytest, and no installation of the project.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
# In the clone, since a bare host lacks platformdirs.
CACHE_DIRECTORY = os.environ.get("WORKBENCH_CACHE_DIR", ROOT / "build" / "kernel_cache")
TOTAL_TIMEOUT_SECONDS, TEST_TIMEOUT_SECONDS = 470, 270
# The CPU test files whose calls are repeated on the GPU.
MIRRORED_FILES = [
    *(
        f"ops/test_{name}.py"
        for name in ("reference", "refinements", "small_floats", "stochastic", "affine", "hard_inputs")
    ),
    *(f"ops/matmul/test_{name}.py" for name in ("linear", "int_matmul", "bit_matmul", "conv")),
    *(f"interop/test_{name}.py" for name in ("tilekernels", "deepspeed", "bitsandbytes", "gguf")),
]


def run_module(arguments, deadline, tuning_log):
    """Run a module and return its outcome. Print its last output line, or all output if it failed."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        ),
        "WORKBENCH_TUNING_LOG": str(tuning_log),
        "WORKBENCH_CACHE_DIR": str(CACHE_DIRECTORY),
        "OMP_NUM_THREADS": "2",
        "NUMBA_NUM_THREADS": "2",
    }
    try:
        process = subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env=environment,
            text=True,
            timeout=deadline - time.monotonic(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    except subprocess.TimeoutExpired:
        print(f"{arguments[-1]}: UNFINISHED. Run again: compiled kernels are cached.", flush=True)
        return "unfinished"
    outcome = {0: "passed", 5: "skipped (missing library)"}.get(process.returncode, "failed")
    print(
        f"{arguments[-1]}: {process.stdout if outcome == 'failed' else process.stdout.splitlines()[-1]}",
        flush=True,
    )
    return outcome


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda", description=__doc__)
    parser.add_argument(
        "--out", type=Path, default="gpu.md", help="the table of timings (default: %(default)s)"
    )
    output_path, start = parser.parse_args().out.resolve(), time.monotonic()
    sys.path.append(str(ROOT / "kernels"))
    from workbench.ops.devices import validate_device

    try:
        validate_device("cuda")
    except ValueError as error:
        sys.exit(f"{error} Without a GPU, `pytest tests/cuda` runs the checks in simulation.")
    pytest_command = ["pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    jobs = [
        [*pytest_command, str(path.relative_to(ROOT))] for path in sorted(ROOT.glob("tests/cuda/test_*.py"))
    ]
    jobs += [[*pytest_command, "-p", "tests.cuda.mirror", f"tests/{name}"] for name in MIRRORED_FILES]
    with tempfile.TemporaryDirectory() as directory:
        tuning_log = Path(directory) / "tuning.jsonl"  # isolates the run from the user's tuning log
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # compilation dominates the time
            outcomes = list(
                pool.map(lambda job: run_module(job, start + TEST_TIMEOUT_SECONDS, tuning_log), jobs)
            )
        outcomes.append(
            run_module(["tests.benchmarks.gpu", str(output_path)], start + TOTAL_TIMEOUT_SECONDS, tuning_log)
        )
    print(output_path.read_text() if outcomes[-1] == "passed" else "")
    print(", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).items()))
    sys.exit("failed" in outcomes or "unfinished" in outcomes)


main()
