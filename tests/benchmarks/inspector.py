"""Measure the inspector's latency from a control change to the new image, on 4096 x 4096 tensors, two pins.

Run as `python -m tests.benchmarks.inspector`, with `kernel` or `browser` for one mode. `kernel` times until
the PNG is assigned to the widget; `browser`, in JupyterLab, from the input event to the painted frame.
"""

import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

TARGET_MS = 200
ROUNDS = 2
# Each round ends on the value that the inspector opened with.
CHANGES = {
    "bits": ("bits", [3, 2, 5, 8, 4]),
    "group": ("group", [8, 128, -1, (128, 128), 32]),
    "scale": ("scale", ["f32", "e8m0 floor", "bf16"]),
    "rounding": ("rounding", ["stochastic", "toward_zero", "nearest"]),
    "format": ("format", ["int-asym", "fp", "nf4", "nvfp4", "mxfp8", "mxfp4", "int"]),
    "rotation": ("rotation", [32, 128, 0]),
    "search": ("search", [True, False]),
    "format that searches or fits": ("format", ["q4_k", "iq4_nl", "lloyd", "int"]),
    "tensor": ("tensor", ["b", "a"]),
}
# A first, small inspector loads every kernel, so that no sample includes compilation.
OPENING_CODE = f"""\
import torch, workbench as wb
torch.manual_seed(0)
for size in (256, 4096):
    tensors = {{name: 0.02 * torch.randn(size, size) for name in "ab"}}
    inspector = wb.explore(tensors, pins=["nf4", "int8-row"])
    for control, values in {list(CHANGES.values())} * (size == 256):
        for value in values:
            getattr(inspector, control).value = value
            inspector.wait()
inspector"""
NEXT_PAINT = """image => {
    let start;
    for (const kind of ['keydown', 'change'])
        document.addEventListener(kind, event => start ??= event.timeStamp, {capture: true, once: true});
    window.painted = new Promise(done => image.addEventListener('load', () => image.decode().finally(
        () => requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)))), {once: true}));
}"""


def print_timing(mode, label, milliseconds):
    median, slowest = statistics.median(milliseconds), max(milliseconds)
    verdict = (
        ""
        if slowest < TARGET_MS
        else f"  over {TARGET_MS} ms: {sum(ms >= TARGET_MS for ms in milliseconds)} of {len(milliseconds)}"
    )
    print(f"{mode:8}{label:30} median {median:4.0f} ms, slowest {slowest:4.0f} ms{verdict}", flush=True)


def time_kernel():
    namespace = {}
    exec(OPENING_CODE, namespace)
    inspector = namespace["inspector"]

    def time_change(control, value):
        start = time.perf_counter()
        getattr(inspector, control).value = value
        milliseconds = 1e3 * (time.perf_counter() - start)
        assert inspector.picture.value, inspector.readout.value
        inspector.wait()
        return milliseconds

    for label, (control, values) in CHANGES.items():
        print_timing("kernel", label, [time_change(control, value) for value in values * ROUNDS])


def time_browser():
    from playwright.sync_api import expect

    from tests.browser import find_control, run_notebook_in_browser, start_jupyter_lab

    with (
        tempfile.TemporaryDirectory() as directory,
        start_jupyter_lab(Path(directory)) as server,
        run_notebook_in_browser(server, [OPENING_CODE]) as page,
    ):
        widget = page.locator(".wb-widget")

        def time_change(action):
            expect(widget.locator(".wb-figures")).to_contain_text("usual scheme")
            page.wait_for_timeout(100)
            widget.locator("img").evaluate(NEXT_PAINT)
            action()
            return page.evaluate("window.painted")

        def list_slider_actions(label):
            keys = ["ArrowRight"] * 2 + ["ArrowLeft"] * 2
            return [partial(find_control(widget, label).locator(".noUi-handle").press, key) for key in keys]

        def list_dropdown_actions(label, *options):
            return [
                partial(find_control(widget, label).locator("select").select_option, option)
                for option in options
            ]

        for label, actions in {
            "bits": list_slider_actions("bits"),
            "group": list_slider_actions("group"),
            "scale": list_dropdown_actions("scale", "f32", "bf16"),
            "rounding": list_dropdown_actions("rounding", "stochastic", "nearest"),
            "format": list_dropdown_actions("format", "fp", "nf4", "mxfp4", "int"),
            "tensor": list_dropdown_actions("tensor", "b", "a"),
        }.items():
            print_timing("browser", label, [time_change(action) for action in actions * ROUNDS])


if __name__ == "__main__":
    for mode_name in sys.argv[1:] or ["kernel", "browser"]:
        {"kernel": time_kernel, "browser": time_browser}[mode_name]()
