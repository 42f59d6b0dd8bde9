"""Image encoding for widgets, and the static image that replaces a widget where no kernel runs."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import ipywidgets
from matplotlib.axes import Axes
from PIL import Image

from workbench.plot.canvas import NOTEBOOK_DPI, create_figure, encode_figure, escape_plot_text
from workbench.plot.style import MUTED_COLOR, TEXT_COLOR

DPI = 150  # sharp on high-DPI screens, and fast enough to redraw while a slider moves
LINE_HEIGHT_INCHES = 0.24
DEFAULT_WIDTH_INCHES = 9.0


def encode_png(image: Image.Image, **options: Any) -> bytes:
    """Encode `image` with a 256-colour palette, which halves a plot's encoding time and size."""
    buffer, palette_image = (
        io.BytesIO(),
        image.quantize(method=Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE),
    )
    # Palette quantization shifts pure white, which would show as a box on the page.
    palette_image.putpalette(
        [255 if channel > 250 else channel for channel in palette_image.getpalette() or []]
    )
    palette_image.save(buffer, "png", **options)
    return buffer.getvalue()


def render_image(ax: Axes) -> Image.Image:
    return Image.open(io.BytesIO(encode_figure(ax, "tiff", DPI))).convert("RGB")


def create_image_widget() -> Any:
    return ipywidgets.Image(
        format="png", layout={"max_width": "100%", "align_self": "flex-start", "display": "none"}
    )


def show_image(widget: Any, image: Image.Image | None) -> None:
    widget.value = b"" if image is None else encode_png(image, compress_level=1)
    widget.layout.display = "none" if image is None else None
    if image is not None:
        widget.layout.width = f"{image.width * NOTEBOOK_DPI // DPI}px"


def build_static_mimebundle(lines: Sequence[str], picture: Image.Image | None) -> dict[str, str]:
    """Render `lines`, the first as a heading, above `picture`, for a widget's `_repr_mimebundle_`."""
    width = DEFAULT_WIDTH_INCHES if picture is None else picture.width / DPI
    height = LINE_HEIGHT_INCHES * (len(lines) + 0.5)
    ax = create_figure(width, height).add_axes((0, 0, 1, 1), frameon=False, xticks=[], yticks=[])
    for index, line in enumerate(lines):
        style: dict[str, Any] = (
            {"size": 9.5, "color": MUTED_COLOR}
            if index
            else {"size": 11, "color": TEXT_COLOR, "weight": "bold"}
        )
        ax.text(0.012, 1 - LINE_HEIGHT_INCHES * (index + 0.9) / height, escape_plot_text(line), **style)
    combined = caption = render_image(ax)
    if picture is not None:
        combined = Image.new("RGB", (picture.width, caption.height + picture.height), "white")
        combined.paste(caption)
        combined.paste(picture, (0, caption.height))
    return {
        "text/plain": "\n".join(lines),
        "image/png": base64.b64encode(encode_png(combined, optimize=True)).decode(),
    }
