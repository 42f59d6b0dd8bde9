"""Helpers that start `workbench lab` on loopback and open its pages in headless Chromium."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

TIMEOUT_SECONDS = 600  # the first cell compiles kernels, possibly concurrently with other tests
BROWSER_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]
JUPYTER_CONFIG = {
    "LabApp": {
        "expose_app_in_browser": True,
        "news_url": None,
        "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
        "extension_manager": "readonly",
    },
    "ServerApp": {"ip": "localhost"},  # the command must override this setting
}


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def start_jupyter_lab(directory):
    """Start a server that keeps all its files in `directory`, and yield its runtime information."""
    directory_variables = ("JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    settings = directory / "jupyter" / "lab" / "user-settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    (directory / "jupyter" / "jupyter_server_config.json").write_text(json.dumps(JUPYTER_CONFIG))
    environment = (
        os.environ | dict.fromkeys(directory_variables, str(directory / "jupyter")) | {"HF_HUB_OFFLINE": "1"}
    )
    command = [Path(sys.executable).with_name("workbench"), "lab", directory / "work", "--port", "0"]
    with (directory / "server.log").open("w") as log:
        server = subprocess.Popen(
            [*command, "--no-browser", "--allow-root"], env=environment, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while "is running at" not in (log_text := (directory / "server.log").read_text()):
            assert server.poll() is None, log_text
            assert time.monotonic() < deadline, log_text
            time.sleep(0.1)
        yield json.loads((directory / "jupyter" / f"jpserver-{server.pid}.json").read_text())
    finally:
        server.terminate()
        server.wait(TIMEOUT_SECONDS)


@contextmanager
def run_notebook_in_browser(server, cells, height=1150, device_scale_factor=1):
    """Open a new notebook of `cells`, run all of them, and yield the Playwright page."""
    path = Path(server["root_dir"]) / "session.ipynb"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)], metadata=kernel), path
    )
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS / 2)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=BROWSER_ARGUMENTS)
        page = browser.new_page(
            viewport={"width": 1280, "height": height},
            device_scale_factor=device_scale_factor,
            permissions=["clipboard-read", "clipboard-write"],
        )
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.goto(f"{server['url']}doc/tree/{path.name}?token={server['token']}")
        kernel_status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
        page.wait_for_function(f"{kernel_status} === 'idle'")
        page.evaluate("""async () => {
            jupyterapp.shell.collapseLeft();
            await jupyterapp.commands.execute('notebook:run-all-cells');
        }""")
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
        yield page
        browser.close()


def find_control(widget, label):
    """Locate the control in `widget` that has `label`."""
    return widget.locator(".widget-inline-hbox").filter(has=widget.page.locator(f"label:text-is('{label}')"))


def enter_text(widget, label, text):
    input_box = find_control(widget, label).locator("input")
    input_box.fill(text)
    input_box.press("Enter")
