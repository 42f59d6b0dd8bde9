"""Colours and markers shared by all plots."""

from collections.abc import Iterable
from typing import NamedTuple

from workbench.schemes.palette import FAMILY_COLORS, OTHER_COLOR

TEXT_COLOR = "#1f2933"
MUTED_COLOR = "#66727f"
BORDER_COLOR = "#aab3bd"
GRID_COLOR = "#e7eaee"
WARNING_COLOR = "#a8400a"


class FamilyStyle(NamedTuple):
    color: str
    marker: str


# Markers distinguish the families in greyscale print and for colour-blind readers.
FAMILY_STYLES = {
    family: FamilyStyle(color, marker)
    for (family, color), marker in zip(FAMILY_COLORS.items(), "osDPXphv", strict=True)
}
DEFAULT_FAMILY_STYLE = FamilyStyle(OTHER_COLOR, "<")
# For lines without a format family: dark, and so distinct from every family's colour.
NEUTRAL_COLORS = ("#332288", "#882255", "#7f7f7f", "#117733", "#8c510a")
THIN_MARKERS = "PXp"


def get_family_style(family: str) -> FamilyStyle:
    return FAMILY_STYLES.get(family, DEFAULT_FAMILY_STYLE)


def sort_families(families: Iterable[str]) -> list[str]:
    """Return the distinct families: those of the palette in its order, then the others by name."""
    present = set(families)
    return [name for name in FAMILY_STYLES if name in present] + sorted(present - FAMILY_STYLES.keys())
