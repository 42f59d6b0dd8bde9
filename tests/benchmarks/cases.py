"""The benchmark case, and the case builders that all libraries share."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    label: str
    run: Callable  # the timed call
    check: Callable  # maps the output of `run` to a CheckResult


def get_thread_count():
    return int(os.environ["OMP_NUM_THREADS"])


def as_array(value):
    """Convert an array or a torch tensor to a NumPy array, widening bfloat16 to float32."""
    if isinstance(value, np.ndarray):
        return value
    if value.is_quantized:
        return value.int_repr().numpy()
    return (value.float() if value.is_floating_point() else value).numpy()


def build_checker(workload, *extra):
    return lambda output: workload.check(as_array(output), *extra)


def build_cast_case(workload, label, x, encode, decode):
    """Time the workload's cast direction. Both directions are checked through the round trip."""
    check = build_checker(workload)
    if workload.is_dequantize:
        return Case(label, partial(decode, encode(x)), check)
    return Case(label, partial(encode, x), lambda codes: check(decode(codes)))


def build_matmul_case(workload, label, multiply, pack, *check_arguments):
    """Time one matmul per copy of the weights. `pack` creates each of the `workload.copies` copies."""
    copies = [pack() for _ in range(workload.copies)]

    def run():
        for weights in copies:
            output = multiply(weights)
        return output

    return Case(label, run, build_checker(workload, *check_arguments))
