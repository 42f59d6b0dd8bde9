"""numkong's one-bit matmul. It runs on one thread, so large inputs are split by rows over several."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numkong
import numpy as np

from tests.benchmarks.cases import Case, get_thread_count
from tests.benchmarks.workloads import BitMatmul

MIN_ROWS_TO_SPLIT = 256


def build_bit_matmul_cases(workload):
    a = np.packbits(workload.make_input(), axis=1)
    weights = numkong.dots_pack(np.packbits(workload.make_weight(), axis=1), dtype="uint1")
    out = numkong.zeros((workload.m, workload.n), dtype="uint32")

    def check(_):
        return workload.check(np.asarray(out))

    if workload.m < MIN_ROWS_TO_SPLIT:
        yield Case("1 thread", lambda: numkong.dots_packed(a, weights, out=out), check)
        return
    pool = ThreadPoolExecutor(get_thread_count())
    row_ranges = list(
        pairwise(
            workload.m * thread_index // get_thread_count() for thread_index in range(get_thread_count() + 1)
        )
    )

    def multiply(rows):
        numkong.dots_packed(a, weights, out=out, start_row=rows[0], end_row=rows[1])

    yield Case("rows split", lambda: list(pool.map(multiply, row_ranges)), check)


CASES = {BitMatmul: build_bit_matmul_cases}
