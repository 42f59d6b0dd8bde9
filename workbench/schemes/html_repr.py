"""HTML representations for notebooks: a table of properties and an axis with a tick at each level."""

import base64
from collections.abc import Mapping
from html import escape

import numpy as np
from numpy.typing import NDArray

from workbench.schemes.palette import FAMILY_COLORS, OTHER_COLOR

LEVEL_AXIS_WIDTH, LEVEL_AXIS_MARGIN = 440, 10
_CELL_STYLE = "text-align:left;padding:1px 14px 1px 0;border:0"


def render_card(
    title: str, family: str, properties: Mapping[str, str], levels: NDArray[np.float32] | None
) -> str:
    color = FAMILY_COLORS.get(family, OTHER_COLOR)
    rows = "".join(
        f'<tr style="background:none"><td style="{_CELL_STYLE};opacity:.65">{escape(label)}</td>'
        f'<td style="{_CELL_STYLE}">{escape(text)}</td></tr>'
        for label, text in properties.items()
    )
    return (
        f'<div style="border-left:4px solid {color};padding:2px 0 2px 12px"><b>{escape(title)}</b>'
        f'<table style="margin:4px 0;border:0">{rows}</table>'
        f"{'' if levels is None else _render_level_axis(levels, color)}</div>"
    )


def _render_level_axis(levels: NDArray[np.float32], color: str) -> str:
    """Render an <img> element, because Jupyter strips inline SVG from untrusted notebooks."""
    low, high, right_edge = float(levels[0]), float(levels[-1]), LEVEL_AXIS_WIDTH - LEVEL_AXIS_MARGIN
    tick_positions = np.unique(np.interp(levels, [low, high], [LEVEL_AXIS_MARGIN, right_edge]).round())
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEVEL_AXIS_WIDTH}" height="36" '
        'font-family="sans-serif" font-size="11" fill="#66727f">'
        '<rect width="100%" height="100%" rx="3" fill="white"/>'
        f'<path d="{"".join(f"M{position:g} 4v15" for position in tick_positions)}" stroke="{color}" '
        f'stroke-width="{2 if len(levels) <= 64 else 0.8}"/>'
        f'<text x="{LEVEL_AXIS_MARGIN - 2}" y="32">{low:g}</text>'
        f'<text x="{right_edge + 2}" y="32" text-anchor="end">{high:g}</text></svg>'
    )
    encoded_svg = base64.b64encode(svg.encode()).decode()
    return f'<img alt="the levels, from {low:g} to {high:g}" src="data:image/svg+xml;base64,{encoded_svg}">'
