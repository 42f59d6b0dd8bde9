"""Format-independent document model of a report. All text is unescaped; each writer escapes it."""

from collections.abc import Callable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import pandas as pd
from matplotlib.axes import Axes

from workbench.plot import canvas

# Sections with equal titles are merged. These three come last in a report.
TABLES, MISSING, METHOD = "Tables", "What is missing", "How this was made"


class Finding(NamedTuple):
    headline: str
    detail: str


class Findings(NamedTuple):
    findings: Sequence[Finding]


class Paragraph(NamedTuple):
    text: str


class Code(NamedTuple):
    text: str


class Facts(NamedTuple):
    facts: Mapping[str, str]


class Picture(NamedTuple):
    title: str
    ax: Axes

    @classmethod
    def of(cls, ax: Axes) -> "Picture":
        return cls(ax.get_title("left").replace(r"\$", "$") or ax.get_title(), ax)

    def encode(self, image_format: Literal["png", "svg"], dpi: int = 100) -> bytes:
        return canvas.encode_figure(self.ax, image_format, dpi)


class Gallery(NamedTuple):
    """Small pictures, laid out side by side where the page width allows."""

    pictures: Sequence[Picture]


class Heading(NamedTuple):
    text: str
    is_number: bool
    has_dot: bool = False  # each cell starts with a dot in the row's colour


class Row(NamedTuple):
    color: str | None
    cells: list[str]


class Table(NamedTuple):
    headings: list[Heading]
    rows: list[Row]


class Folded(NamedTuple):
    """Long content that the HTML report shows collapsed."""

    title: str
    size: str  # such as "97 rows"
    content: Table | Paragraph


Block: TypeAlias = Findings | Paragraph | Code | Facts | Picture | Gallery | Table | Folded


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]


@dataclass
class Chapter:
    """The content that one kind of table adds to a report."""

    findings: list[Finding] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    scope: list[str] = field(default_factory=list)  # for the line under the title, such as "8 tensors"
    glossary: list[str] = field(default_factory=list)  # sentences that explain the findings' terms
    cautions: list[Finding] = field(default_factory=list)  # warnings about the findings' validity


class Kind(NamedTuple):
    """A type of table that reports accept."""

    name: str  # appended to the file stem when several kinds are written as data
    columns: AbstractSet[str]  # a table with all of these columns is of this kind
    write: Callable[[pd.DataFrame], Chapter]
    compare: Callable[[Mapping[str, pd.DataFrame]], Chapter] | None = None  # takes tables by run label
    clash: Callable[[pd.DataFrame, pd.DataFrame], bool] | None = None  # True if they are of different runs
    # An index for each row. Rows with different indices are reported as separate runs.
    partition: "Callable[[pd.DataFrame], pd.Series[int]] | None" = None


class Document(NamedTuple):
    title: str
    subtitle: str
    sections: list[Section]
