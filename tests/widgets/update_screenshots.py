"""Regenerate the screenshots in docs/images: `python -m tests.widgets.update_screenshots`."""

import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from tests.browser import run_notebook_in_browser, start_jupyter_lab

IMAGE_DIRECTORY = Path(__file__).parents[2] / "docs" / "images"
CELLS = {
    "inspector": """\
import workbench as wb
wb.explore(None, "int4-g32", tensor="smollm2.layers.11.mlp.down_proj", pins=["nvfp4", "int6-g32-asym"])""",
    "sweep_builder": "wb.sweep_builder(bits=[3, 4, 5, 6]).run()",
}

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as directory,
        start_jupyter_lab(Path(directory)) as server,
        run_notebook_in_browser(server, CELLS.values(), device_scale_factor=1.5) as page,
    ):
        for index, name in enumerate(CELLS):
            widget, path = page.locator(".wb-widget").nth(index), IMAGE_DIRECTORY / f"{name}.png"
            widget.scroll_into_view_if_needed()
            expect(widget.locator("img").first).to_be_visible()
            widget.screenshot(path=path, style=".wb-widget { padding: 10px; box-sizing: content-box }")
            Image.open(path).convert("RGB").save(path, optimize=True)
