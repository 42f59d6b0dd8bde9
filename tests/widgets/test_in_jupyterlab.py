"""Browser tests of both widgets. Set WORKBENCH_SCREENSHOTS to a directory to keep the screenshots."""

import json
import os
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file

import workbench as wb
from tests.browser import enter_text, find_chromium, find_control, run_notebook_in_browser, start_jupyter_lab
from tests.example_tables import make_gaussian_tensors, run_sweep

CELLS = [
    "import workbench as wb\nwb.explore()",
    """\
import threading, torch
from workbench.sources.tensors import TensorEntry, Tensors

release, weight = threading.Event(), torch.randn(8, 256)
# Reading this entry blocks the run until it is cancelled.
blocking = TensorEntry((8, 256), "float32", lambda: release.wait(300) and weight)
entries = {"a": TensorEntry.from_tensor(weight), "b": blocking, "c": blocking}
builder = wb.sweep_builder(Tensors("slow", entries))
builder.cancel_button.on_click(lambda _: release.set())
builder""",
]


def test_widgets_respond_to_input_in_jupyterlab(tmp_path):
    assert find_chromium(), "these tests need Chromium or Chrome on PATH"
    screenshot_directory = Path(os.environ.get("WORKBENCH_SCREENSHOTS", tmp_path))
    with start_jupyter_lab(tmp_path) as server:
        check_server(server, tmp_path / "work")
        with run_notebook_in_browser(server, CELLS) as page:
            inspector, builder = (page.locator(".wb-widget").nth(index) for index in range(2))
            drive_inspector(inspector, tmp_path / "work", screenshot_directory)
            drive_builder(builder, tmp_path / "work", screenshot_directory)


def check_server(server, directory):
    assert server["hostname"] == "127.0.0.1"
    assert len(server["token"]) >= 32
    client = build_opener(ProxyHandler({}))
    with pytest.raises(HTTPError, match="403"):
        client.open(f"{server['url']}api/contents")
    listing = json.load(client.open(f"{server['url']}api/contents?token={server['token']}"))
    assert "01_tour.ipynb" in {entry["name"] for entry in listing["content"]}
    assert (directory / "01_tour.ipynb").exists()


def drive_inspector(inspector, directory, screenshot_directory):
    picture, metrics, page = inspector.locator("img"), inspector.locator(".wb-figures"), inspector.page
    first_tensor = dict([next(iter(wb.load().items()))])

    def expect_scheme(scheme, tensors=first_tensor):
        expect(find_control(inspector, "scheme").locator("input")).to_have_value(scheme)
        expect(metrics).to_contain_text(f"{run_sweep(tensors, schemes=[scheme])['sqnr_db'][0]:.1f} dB")
        expect(picture).to_be_visible()

    expect_scheme("int4-g32")
    before = picture.screenshot()
    inspector.get_by_role("button", name="Pin").click()
    find_control(inspector, "bits").locator(".noUi-handle").press("ArrowLeft")
    expect_scheme("int3-g32")
    assert picture.screenshot() != before

    track = find_control(inspector, "group").locator(".noUi-base").bounding_box()
    find_control(inspector, "group").locator(".noUi-handle").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + 0.7 * track["width"], track["y"], steps=12)
    page.mouse.up()
    expect_scheme("int3-row")

    find_control(inspector, "format").locator("select").select_option("mxfp4")
    expect_scheme("mxfp4")
    find_control(inspector, "scale").locator("select").select_option("e8m0 rceil")
    expect_scheme("mxfp4-rceil")
    find_control(inspector, "rounding").locator("select").select_option("toward zero")
    expect_scheme("mxfp4-rceil-toward_zero")
    enter_text(inspector, "scheme", "e4m3-g48")
    expect_scheme("e4m3-g48")
    expect(find_control(inspector, "bits").locator(".widget-readout")).to_have_text("8")
    expect(find_control(inspector, "group").locator(".widget-readout")).to_have_text("48")
    inspector.screenshot(path=screenshot_directory / "inspector.png")
    inspector.locator(".wb-select-pin").click()
    expect_scheme("int4-g32")

    enter_text(inspector, "source", "./<b>absent.safetensors")
    expect(inspector.get_by_role("alert")).to_contain_text("<b>absent.safetensors does not exist")
    expect(picture).to_be_hidden()
    inspector.screenshot(path=screenshot_directory / "inspector_error.png")
    user_tensors = make_gaussian_tensors(["mine"])
    save_file(user_tensors, directory / "mine.safetensors")
    enter_text(inspector, "source", "mine.safetensors")
    expect_scheme("int4-g32", user_tensors)


def drive_builder(builder, directory, screenshot_directory):
    def click_control(name, role="button"):
        builder.get_by_role(role, name=name).last.click()

    builder.scroll_into_view_if_needed()
    expect(builder).to_contain_text("25 schemes on 3 tensors")
    click_control("nvfp4")
    expect(builder).to_contain_text("24 schemes on 3 tensors")
    click_control("Run")
    expect(builder).to_contain_text("24 of 72 rows")
    click_control("Cancel")
    expect(builder).to_contain_text("Cancelled: kept 48 of 72 rows")
    expect(builder.locator("img:visible")).to_have_count(1)
    builder.screenshot(path=screenshot_directory / "builder_cancelled.png")
    click_control("Continue")
    expect(builder).to_contain_text("Done: 24 schemes on 3 tensors")

    enter_text(builder, "source", "sample")
    expect(builder).to_contain_text("24 schemes on 8 tensors. The results below are of an earlier grid")
    click_control("Run")
    expect(builder).to_contain_text("Done: 24 schemes on 8 tensors")
    for tab in ("Heat maps", "Tensors", "Pareto front"):
        click_control(tab, "tab")
        expect(builder.locator("img:visible").first).to_be_visible()
        builder.screenshot(path=screenshot_directory / f"builder_{tab.split()[0].lower()}.png")
    click_control("Table", "tab")
    expect(builder.locator("tbody tr")).to_have_count(24)
    builder.screenshot(path=screenshot_directory / "builder_table.png")

    click_control("Export")
    expect(builder).to_contain_text("Wrote report.html")
    assert "int4-g32-asym" in (directory / "report.html").read_text(encoding="utf-8")
    click_control("Python", "tab")
    click_control("Copy")
    expect(builder).to_contain_text("Copied")
    builder.screenshot(path=screenshot_directory / "builder_python.png")
    copied = builder.page.evaluate("navigator.clipboard.readText()")
    assert "wb.sweep(wb.load(), formats=['int', 'int-asym', 'fp', 'mxfp4', 'nf4'], bits=[3, 4, 8]" in copied
