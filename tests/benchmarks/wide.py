"""Time each function on untuned inputs: `python -m tests.benchmarks.wide [FAMILY ...]`.

Each case's time per unit of work is compared with its family's baseline, the case labelled "usual", which the
comparison with other libraries covers.
"""

import io
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import torch

import workbench as wb
from workbench.hardware.clock import time_call
from workbench.interop import gguf

BASELINE_SHAPE = 4096, 4096
MANY_SCHEMES = [f"int{bits}-g{16 * group}" for bits in range(2, 9) for group in range(1, 73)]
SHAPES = {
    "odd shape": (4099, 4093),
    "narrow, 9 columns": (1_864_135, 9),
    "narrow, 40 columns": (419_430, 40),
    "3 long rows": (3, 5_592_405),
    "ten times larger": (12_288, 13_653),
    "small, 64 x 192": (64, 192),
}


def make_floats(*shape, dtype=torch.float32):
    rows = torch.randn(1 << 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    count = int(np.prod(shape))
    return rows.repeat(-(-count // len(rows)))[:count].view(shape)


def make_codes(*shape, dtype=torch.uint8):
    return (make_floats(*shape) * 40).to(torch.int8).view(dtype)


@contextmanager
def use_threads(count):
    previous_count = numba.get_num_threads()
    numba.set_num_threads(count)
    yield
    numba.set_num_threads(previous_count)


def iterate_cast_inputs():
    """Yield (label, tensor, scheme name)."""
    x = make_floats(*BASELINE_SHAPE)
    yield "usual", x, "int4-g128"
    for label, shape in SHAPES.items():
        yield label, make_floats(*shape), "int4-g128"
    yield "transposed view", x.T, "int4-g128"
    yield "every second row", make_floats(8192, 4096)[::2], "int4-g128"
    yield "NumPy", x.numpy(), "int4-g128"
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        yield str(dtype).removeprefix("torch."), x.to(dtype), "int4-g128"
    for name in ("g4", "g8", "g24", "g100", "tensor", "128x1", "3x5", "g128-had64"):
        yield name, x, f"int4-{name}"
    for name in ("int3-g128-asym", "int6-g128", "e3m2-g128", "nf4-2level", "ternary", "lloyd4-g128"):
        yield name, x, name


def make_cast_family(call):
    def iterate_cases():
        for label, x, name in iterate_cast_inputs():
            yield label, call(x, wb.scheme(name)), int(np.prod(x.shape))

    return iterate_cases


def iterate_sweep_cases():
    schemes = [f"int{bits}-g{group}" for bits in (3, 4, 6, 8) for group in (32, 64, 128)]
    sources = {
        "usual": ({"x": make_floats(*BASELINE_SHAPE)}, schemes),
        "odd shape": ({"x": make_floats(*SHAPES["odd shape"])}, schemes),
        "groups of 24 and 100": (
            {"x": make_floats(*BASELINE_SHAPE)},
            [f"int{b}-g{g}" for b in range(3, 9) for g in (24, 100)],
        ),
        "2,000 tensors of 64 x 128": ({str(i): make_floats(64, 128) for i in range(2000)}, schemes),
        "504 schemes": ({"x": make_floats(1024, 4096)}, MANY_SCHEMES),
    }
    for label, (tensors, case_schemes) in sources.items():
        work_units = sum(x.numel() for x in tensors.values()) * len(case_schemes)
        yield label, partial(wb.sweep, tensors, schemes=case_schemes, progress=False), work_units


def iterate_affine_cases():
    x = make_floats(*BASELINE_SHAPE)
    yield "usual", partial(wb.quantize_per_tensor, x, 0.1, 3), x.numel()
    for label, shape, axis in [
        ("rows", BASELINE_SHAPE, 0),
        ("columns", BASELINE_SHAPE, 1),
        ("7 x 7 images", (668, 512, 7, 7), 1),
    ]:
        x, count = make_floats(*shape), shape[axis]
        yield (
            label,
            partial(wb.quantize_per_channel, x, torch.full((count,), 0.1), torch.ones(count), axis),
            x.numel(),
        )


def iterate_gguf_cases():
    x = make_floats(*BASELINE_SHAPE)
    yield "usual", partial(wb.quantize, x, "q8_0"), x.numel()
    for name in ("q8_0", "q4_0", "q5_1", "q4_k"):
        q = wb.quantize(x, name)
        yield f"to {name}", partial(gguf.to_bytes, q), x.numel()
        yield f"from {name}", partial(gguf.from_bytes, gguf.to_bytes(q), name), x.numel()


MATMUL_SHAPES = {
    "odd shape": (61, 2053, 2039),
    "tall": (20_000, 64, 256),
    "shallow": (512, 8192, 48),
    "deep": (32, 96, 60_000),
    "ten times larger": (640, 2048, 2048),
}


def make_linear_family(activations):
    def iterate_cases():
        baseline_shape = 64, 2048, 2048
        schemes = {
            name: (baseline_shape, name)
            for name in ("int4-g24", "int4-g100", "int3-g128-asym", "int8", "nvfp4", "e4m3")
        }
        shapes = {
            label: (shape, "int4-g128")
            for label, shape in ({"usual": baseline_shape} | MATMUL_SHAPES).items()
        }
        for label, ((m, n, k), name) in (shapes | schemes).items():
            yield (
                label,
                partial(
                    wb.linear, make_floats(m, k), wb.quantize(make_floats(n, k), name), None, activations
                ),
                m * n * k,
            )

    return iterate_cases


def iterate_int_matmul_cases():
    for label, (m, n, k) in ({"usual": (64, 2048, 2048)} | MATMUL_SHAPES).items():
        yield (
            label,
            partial(wb.int_matmul, make_codes(m, k), wb.prepack(make_codes(k, n, dtype=torch.int8))),
            m * n * k,
        )
    a, b = make_codes(64, 2048), make_codes(2048, 2048, dtype=torch.int8)
    yield "not prepacked", partial(wb.int_matmul, a, b), 64 * 2048**2
    yield "NumPy", partial(wb.int_matmul, a.numpy(), wb.prepack(b.numpy())), 64 * 2048**2


def iterate_bit_matmul_cases():
    for label, (m, n, k) in ({"usual": (64, 2048, 2048)} | MATMUL_SHAPES).items():
        a, w = (wb.bitpack(make_floats(rows, 8 * k) > 0, 1) for rows in (m, n))
        yield label, partial(wb.bit_matmul, a, w), m * n * k


def iterate_conv_cases():
    for label, channels, image_size, outputs, kernel_size, groups in [
        ("usual", 64, 56, 64, 3, 1),
        ("7 x 7 on 3 channels", 3, 224, 64, 7, 1),
        ("deep, 7 x 7 pixels", 512, 7, 512, 3, 1),
        ("depthwise", 128, 56, 128, 3, 128),
    ]:
        filters = wb.prepack_conv2d(
            make_codes(outputs, channels // groups, kernel_size, kernel_size, dtype=torch.int8)
        )
        for layout, shape in {
            "NCHW": (2, channels, image_size, image_size),
            "NHWC": (2, image_size, image_size, channels),
        }.items():
            call = partial(
                wb.int_conv2d,
                make_codes(*shape),
                filters,
                padding=kernel_size // 2,
                groups=groups,
                layout=layout,
            )
            yield (
                f"{label}, {layout}".removesuffix(", NCHW"),
                call,
                2 * image_size**2 * np.prod(filters.shape),
            )


def iterate_calibration_cases():
    for label, (rows, columns) in {
        "usual": (1024, 1024),
        "odd shape": (1021, 1031),
        "tall": (10_240, 1024),
    }.items():
        weight, inputs = make_floats(rows, columns), torch.randn(512, columns)
        yield label, partial(wb.calibrate_weight, weight, "int4-g64-asym", "gptq", inputs), weight.numel()


def iterate_layer_cases():
    for label, (m, n, k) in ({"usual": (64, 2048, 2048)} | MATMUL_SHAPES).items():
        layer = wb.quantize_model(torch.nn.Sequential(torch.nn.Linear(k, n, bias=False)), "int4-g128")
        yield label, partial(layer, make_floats(m, k)), m * n * k


def make_table_family(consume_table):
    """Count one unit of work per call, since a plot's cost should barely depend on the table size."""

    def iterate_cases():
        sizes = {"usual": (8, 100), "3 schemes": (8, 3), "500 schemes": (8, 500), "500 tensors": (500, 100)}
        for label, (tensor_count, scheme_count) in sizes.items():
            tensors = {f"layers.{i}.weight": make_floats(8, 1152).roll(i) for i in range(tensor_count)}
            table = wb.sweep(
                tensors, schemes=MANY_SCHEMES[:: 504 // scheme_count][:scheme_count], progress=False
            )
            yield label, partial(consume_table, table), 1

    return iterate_cases


def write_report(table):
    with tempfile.TemporaryDirectory() as directory:
        wb.report(table, Path(directory) / "report.html")


FAMILIES = {
    "quantize": make_cast_family(lambda x, scheme: partial(wb.quantize, x, scheme)),
    "dequantize": make_cast_family(lambda x, scheme: wb.quantize(x, scheme).dequantize),
    "fake_quantize": make_cast_family(lambda x, scheme: partial(wb.fake_quantize, x, scheme)),
    "sweep": iterate_sweep_cases,
    "affine": iterate_affine_cases,
    "gguf": iterate_gguf_cases,
    "linear": make_linear_family(None),
    "linear, int8 inputs": make_linear_family("int8"),
    "int_matmul": iterate_int_matmul_cases,
    "bit_matmul": iterate_bit_matmul_cases,
    "int_conv2d": iterate_conv_cases,
    "calibrate_weight": iterate_calibration_cases,
    "quantize_model": iterate_layer_cases,
    "summarize": make_table_family(wb.summarize),
    "pareto": make_table_family(lambda table: wb.plot.pareto(table).figure.savefig(io.BytesIO())),
    "report": make_table_family(write_report),
}


def measure_call_seconds(call):
    call()
    return time_call(call, lambda: None, 0.05).median


def measure_family(family, cases):
    for label, call, work_units in cases():
        if label == "usual" and work_units > 1:
            with use_threads(1):
                per_core_work = work_units * numba.config.NUMBA_NUM_THREADS
                yield family, "one thread", measure_call_seconds(call), per_core_work
        yield family, label, measure_call_seconds(call), work_units


def measure_import_seconds():
    """Time the import, excluding torch's, and a first small cast with a warm kernel cache."""
    program = (
        "import torch; from time import perf_counter as now; start = now();"
        "import workbench as wb; imported = now(); wb.quantize(torch.ones(4, 32), 'int4');"
        "print(imported - start, now() - start)"
    )
    runs = [subprocess.check_output([sys.executable, "-c", program], text=True).split() for _ in range(3)]
    return np.array(runs, float).min(0)


if __name__ == "__main__":
    selected_families = {
        name: cases for name, cases in FAMILIES.items() if name.split(",")[0] in (sys.argv[1:] or FAMILIES)
    }
    rows = [row for family, cases in selected_families.items() for row in measure_family(family, cases)]
    table = pd.DataFrame(rows, columns=["family", "case", "ms", "work"])
    table["ms"] *= 1e3
    cost = table["ms"] / table.pop("work")
    table["times_usual"] = cost / cost.where(table["case"] == "usual").groupby(table["family"]).transform(
        "max"
    )
    Path("build").mkdir(exist_ok=True)
    table.to_csv("build/wide.csv", index=False)
    print(table.sort_values("times_usual", ascending=False).round(2).to_string(index=False))
    if not sys.argv[1:]:
        print("import: {:.3f} s; with a first cast: {:.2f} s".format(*measure_import_seconds()))
