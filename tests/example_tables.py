"""Tables for the tests of plots and reports: real sweeps of small tensors, and synthetic timings."""

import numpy as np
import pandas as pd

import workbench as wb

INJECTION_NAMES = ["<script>alert(1)</script>", "$x_1$ and $\\bad{$", "=1+1"]


def make_gaussian_tensors(names):
    generator = np.random.default_rng(0)
    return {name: generator.standard_normal((8, 256), dtype=np.float32) for name in names}


def run_sweep(tensors, **grid):
    return wb.sweep(tensors, progress=False, **grid)


def sweep_edge_case_tensors():
    """Sweep four tensors: a normal one, all zeros, one with NaN, and one that overflows f16 scales."""
    tensors = make_gaussian_tensors(["ordinary", "zeros", "broken", "huge"])
    tensors["zeros"][:] = 0
    tensors["broken"][0, 0] = np.nan
    tensors["huge"] *= 1e12
    return run_sweep(tensors, schemes=["int4-g32", "int8-g32", wb.scheme("int4", group=64, scale="f16")])


def make_speed_table(schemes):
    """Build timings in which the nth scheme takes n ms, dense torch 2 ms, and the hardware limit 0.5 ms."""
    rows = [
        {
            "scheme": scheme,
            "family": "int",
            "bits_per_value": 4.5,
            "operation": operation,
            "batch": batch,
            "rows": 1000,
            "columns": 1000,
            "median_ms": float(ms),
            "spread_ms": 0.1,
            "gb_per_s": 1.0,
            "gop_per_s": np.nan if batch is None else 2 * batch / ms,
            "limit": "memory",
            "limit_ms": 0.5,
            "share_of_limit": 0.5 / ms,
            "dense_ms": 2.0,
            "dense": "bf16",
            "speedup_vs_dense": 2 / ms,
            "status": "ok",
        }
        for ms, scheme in enumerate(schemes, start=1)
        for operation, batch in [("quantize", None), ("linear", 1), ("linear", 32)]
    ]
    return pd.DataFrame(rows).astype({"batch": "Int64"})
