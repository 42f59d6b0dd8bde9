"""Run each library in its own process, and time the libraries in alternating rounds."""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import astuple

from tests.benchmarks import worker

OURS = "ours"
LIBRARIES = (
    OURS,
    "nearest",
    "torch",
    "compiled",
    "torchao",
    "onnxruntime",
    "ggml",
    "bitsandbytes",
    "numkong",
)
ROUND_SECONDS = 0.15
PAUSE_SECONDS = 0.1  # idle thread pools spin for a while, and would slow the next library

# Retain freed memory and use huge pages, so that timings exclude page faults.
_MALLOC_SETTINGS = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}:glibc.malloc.hugetlb=1"

# The other libraries dispatch on CPUID, and have no setting that limits the instruction set.
CAPPED_LIBRARIES = (OURS, "nearest", "torch", "compiled", "torchao")
AVX2_SETTINGS = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c",
    "ATEN_CPU_CAPABILITY": "avx2",
    # The default cache would return graphs compiled for wider vectors, which give wrong results.
    "TORCHINDUCTOR_CACHE_DIR": os.path.abspath("build/inductor-avx2"),
    **dict.fromkeys(("ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS", "FBGEMM_ENABLE_INSTRUCTIONS"), "AVX2"),
}


class Runner:
    def __init__(self, libraries, thread_count, rounds):
        self.libraries, self.rounds = libraries, rounds
        self._processes = {}
        os.environ.update(
            dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"), str(thread_count)),
            OPENBLAS_NUM_THREADS="1",  # NumPy only checks results
            GLIBC_TUNABLES=_MALLOC_SETTINGS,
        )

    def close(self):
        for process in self._processes.values():
            process.shutdown()

    def measure(self, workload):
        """Return a Result per case and library, and the hardware limits measured in the same rounds."""
        results = [result for library in self.libraries for result in self._prepare(library, workload)]
        timed = [result for result in results if result.status in ("right", "wrong")]
        limits = []
        for _ in range(self.rounds):
            for result in timed:
                time.sleep(PAUSE_SECONDS)
                seconds = self._call(result.library, worker.time_round, result.label, ROUND_SECONDS)
                result.rounds.append(seconds / workload.copies)
            timed.reverse()
            time.sleep(PAUSE_SECONDS)
            limits.append(self._call(OURS, worker.measure_limits))
        return results, type(limits[0])(*map(statistics.median, zip(*map(astuple, limits), strict=True)))

    def _prepare(self, library, workload):
        try:
            return self._call(library, worker.prepare_cases, library, workload.name)
        except BrokenProcessPool:
            del self._processes[library]
            return [worker.Result(library, "", "failed", "its process crashed")]

    def _call(self, library, function, *arguments):
        if library not in self._processes:
            self._processes[library] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._processes[library].submit(function, *arguments).result()
