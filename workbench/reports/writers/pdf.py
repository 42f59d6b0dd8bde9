"""PDF writer: A4 pages with searchable text, in the fonts that matplotlib bundles."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, assert_never
from xml.sax.saxutils import escape

import matplotlib
from reportlab import platypus
from reportlab.lib.colors import HexColor
from reportlab.lib.enums import TA_RIGHT
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.pdfmetrics import registerFont, stringWidth
from reportlab.pdfbase.ttfonts import TTFont

from workbench.plot.formatting import escape_unprintable, truncate_name
from workbench.plot.style import GRID_COLOR, MUTED_COLOR, TEXT_COLOR
from workbench.reports.document import (
    Block,
    Code,
    Document,
    Facts,
    Finding,
    Findings,
    Folded,
    Gallery,
    Paragraph,
    Picture,
    Table,
)
from workbench.storage import FileType, write_file

_REGULAR_FONT, _BOLD_FONT, _MONOSPACE_FONT = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono"
_ACCENT_COLOR, _BACKGROUND_COLOR = "#0072b2", "#f6f8fa"
# Lengths are in points.
_MARGIN, _FRAME_PADDING, _CELL_PADDING, _CELL_FONT_SIZE = 42, 6, 3, 7
_WIDTH, _HEIGHT = (side - 2 * (_MARGIN + _FRAME_PADDING) for side in A4)
_POINTS_PER_PLOT_INCH = _WIDTH / 9  # a plot of the default width fills the page
_DPI = 170
_DOT = "\N{BLACK CIRCLE} "


def _build_style(font: str, size: float, color: str, **options: Any) -> ParagraphStyle:
    return ParagraphStyle(
        "", fontName=font, fontSize=size, leading=1.35 * size, textColor=HexColor(color), **options
    )


_BODY_STYLE = _build_style(_REGULAR_FONT, 8.5, MUTED_COLOR, spaceAfter=6)
_TITLE_STYLE = _build_style(_BOLD_FONT, 19, TEXT_COLOR, spaceAfter=3)
_HEADING_STYLE = _build_style(_BOLD_FONT, 12, TEXT_COLOR, spaceBefore=16, spaceAfter=9)
_SUBHEADING_STYLE = _build_style(_BOLD_FONT, 9, TEXT_COLOR, spaceBefore=9, spaceAfter=3)
_CODE_STYLE = _build_style(
    _MONOSPACE_FONT,
    7.5,
    TEXT_COLOR,
    backColor=_BACKGROUND_COLOR,
    borderPadding=5,
    spaceBefore=6,
    spaceAfter=10,
)
_CELL_STYLES = [
    _build_style(_REGULAR_FONT, _CELL_FONT_SIZE, TEXT_COLOR),
    _build_style(_REGULAR_FONT, _CELL_FONT_SIZE, TEXT_COLOR, alignment=TA_RIGHT),
]
_COLUMN_HEADING_STYLES = [
    _build_style(_REGULAR_FONT, _CELL_FONT_SIZE, MUTED_COLOR),
    _build_style(_REGULAR_FONT, _CELL_FONT_SIZE, MUTED_COLOR, alignment=TA_RIGHT),
]

# reportlab stores a title that is not ASCII as UTF-16, in octal escapes.
_TITLE_ENTRY = re.compile(
    rb"/Title \((\\376\\377)?" + b"".join(rb"(\\000)?%c" % c for c in b"Quantization report:")
)
FILE_TYPE = FileType("a PDF report", lambda path: bool(_TITLE_ENTRY.search(path.read_bytes())))


def write(document: Document, path: Path) -> None:
    _register_fonts()
    story = [
        _render_paragraph("QUANTIZATION REPORT", _build_style(_BOLD_FONT, 7.5, _ACCENT_COLOR)),
        _render_paragraph(document.title, _TITLE_STYLE),
        _render_paragraph(document.subtitle, _BODY_STYLE),
    ]
    for section in document.sections:
        flowables = [flowable for block in section.blocks for flowable in _render_block(block)]
        # Keep a heading and its caption on the page of the first picture, or of the first table rows.
        caption_heights = [
            flowable.wrap(_WIDTH, _HEIGHT)[1]
            for flowable in flowables[:2]
            if isinstance(flowable, platypus.Paragraph)
        ]
        image_heights = [
            flowable.drawHeight for flowable in flowables[:3] if isinstance(flowable, platypus.Image)
        ]
        required_height = 50 + min(sum(caption_heights), 60) + (image_heights[0] if image_heights else 90)
        story += [
            platypus.CondPageBreak(min(required_height, _HEIGHT - 1)),
            _render_paragraph(section.title, _HEADING_STYLE),
            *flowables,
        ]

    def draw_footer(canvas: Any, _: Any) -> None:
        canvas.setFont(_REGULAR_FONT, 7)
        canvas.setFillColor(MUTED_COLOR)
        canvas.drawString(
            _MARGIN + _FRAME_PADDING, _MARGIN / 2, _escape_missing_glyphs(truncate_name(document.title, 80))
        )
        canvas.drawRightString(_MARGIN + _FRAME_PADDING + _WIDTH, _MARGIN / 2, str(canvas.getPageNumber()))

    margins: dict[str, Any] = dict.fromkeys(
        ("leftMargin", "rightMargin", "topMargin", "bottomMargin"), _MARGIN
    )
    title = f"Quantization report: {escape_unprintable(document.title)}"
    with write_file(path, FILE_TYPE) as temporary_path:
        template = platypus.SimpleDocTemplate(
            str(temporary_path), pagesize=A4, title=title, author="", **margins
        )
        template.build(story, onFirstPage=draw_footer, onLaterPages=draw_footer)


@cache
def _register_fonts() -> frozenset[str]:
    """Register the fonts with reportlab, and return the characters that all of them have."""
    font_directory = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = [
        TTFont(name, str(font_directory / f"{name}.ttf"))
        for name in (_REGULAR_FONT, _BOLD_FONT, _MONOSPACE_FONT)
    ]
    for font in fonts:
        registerFont(font)
    shared = set.intersection(*(set(font.face.charToGlyph) for font in fonts))
    return frozenset(filter(str.isprintable, map(chr, shared)))


def _escape_missing_glyphs(text: str) -> str:
    """Escape characters that the fonts lack, so that different names never render identically."""
    return escape_unprintable(text, _register_fonts().__contains__)


def _render_paragraph(text: str, style: ParagraphStyle, prefix: str = "") -> platypus.Flowable:
    return platypus.Paragraph(prefix + escape(_escape_missing_glyphs(text)), style)


def _render_finding(finding: Finding) -> platypus.Flowable:
    headline_text = escape(_escape_missing_glyphs(finding.headline))
    headline = f'<font name="{_BOLD_FONT}" color="{TEXT_COLOR}">{headline_text}</font><br/>'
    card_style = _build_style(
        _REGULAR_FONT,
        8.5,
        MUTED_COLOR,
        backColor=_BACKGROUND_COLOR,
        borderPadding=5,
        spaceBefore=8,
        spaceAfter=14,
    )
    card_style.leftIndent = card_style.rightIndent = 5
    return _render_paragraph(finding.detail, card_style, prefix=headline)


def _render_block(block: Block) -> Iterator[platypus.Flowable]:
    match block:
        case Paragraph(text):
            yield _render_paragraph(text, _BODY_STYLE)
        case Findings(findings):
            yield from map(_render_finding, findings)
        case Picture():
            yield _render_picture(block)
            yield platypus.Spacer(0, 6)
        case Gallery(pictures):
            yield from _render_gallery([_render_picture(picture) for picture in pictures])
        case Table():
            yield _render_table(block)
        case Folded(title, size, content):
            yield platypus.CondPageBreak(70)
            yield _render_paragraph(f"{title} ({size})", _SUBHEADING_STYLE)
            yield from _render_block(content)
        case Code(text):
            yield platypus.Paragraph(
                "<br/>".join(escape(_escape_missing_glyphs(line)) for line in text.split("\n")), _CODE_STYLE
            )
        case Facts(facts):
            cells = [
                [
                    _render_paragraph(label, _COLUMN_HEADING_STYLES[0]),
                    _render_paragraph(value, _CELL_STYLES[0]),
                ]
                for label, value in facts.items()
            ]
            if cells:
                yield platypus.Table(cells, [90, _WIDTH - 90], style=_build_padding_style(1), spaceAfter=6)
        case _:
            assert_never(block)


def _render_picture(picture: Picture) -> platypus.Image:
    width, height = picture.ax.figure.figure.get_size_inches()
    scale = min(_POINTS_PER_PLOT_INCH, _WIDTH / width, (_HEIGHT - 120) / height)
    return platypus.Image(
        io.BytesIO(picture.encode("png", _DPI)), width * scale, height * scale, hAlign="LEFT"
    )


def _render_gallery(images: list[platypus.Image]) -> Iterator[platypus.Flowable]:
    lines: list[list[platypus.Image]] = []
    for image in images:
        if not lines or sum(item.drawWidth for item in [*lines[-1], image]) > _WIDTH + 1:
            lines.append([])
        lines[-1].append(image)
    for line in lines:
        yield platypus.Table(
            [line], [item.drawWidth for item in line], style=_build_padding_style(3, 0), hAlign="LEFT"
        )


def _build_padding_style(vertical: float, horizontal: float = _CELL_PADDING) -> list[Any]:
    sides = {"TOP": vertical, "BOTTOM": vertical, "LEFT": horizontal, "RIGHT": horizontal}
    paddings = [(f"{side}PADDING", (0, 0), (-1, -1), points) for side, points in sides.items()]
    return [*paddings, ("VALIGN", (0, 0), (-1, -1), "TOP")]


def _render_table(table: Table) -> platypus.Flowable:
    """Render a table. Cells are plain strings where possible, since Paragraph cells are slow to lay out."""
    texts = [[_escape_missing_glyphs(cell) for cell in row.cells] for row in table.rows]
    cell_widths = [
        [
            _measure_cell_width(_DOT * heading.has_dot + cell)
            for heading, cell in zip(table.headings, row, strict=True)
        ]
        for row in texts
    ]
    min_widths = [
        max(map(_measure_cell_width, _escape_missing_glyphs(heading.text).split()), default=0)
        for heading in table.headings
    ]
    widths = _fit_column_widths([max(column) for column in zip(min_widths, *cell_widths, strict=True)])

    cells: list[list[Any]] = [
        [
            _render_paragraph(heading.text, _COLUMN_HEADING_STYLES[heading.is_number])
            for heading in table.headings
        ]
    ]
    for row, row_texts, row_widths in zip(table.rows, texts, cell_widths, strict=True):
        cells.append([])
        for heading, text, cell_width, width in zip(
            table.headings, row_texts, row_widths, widths, strict=True
        ):
            dot = f'<font color="{row.color}">{_DOT}</font>' * heading.has_dot
            is_unwrapped = cell_width <= width and not dot
            cells[-1].append(
                text if is_unwrapped else _render_paragraph(text, _CELL_STYLES[heading.is_number], prefix=dot)
            )
    style = [
        *_build_padding_style(2),
        ("FONT", (0, 0), (-1, -1), _REGULAR_FONT, _CELL_FONT_SIZE, 1.35 * _CELL_FONT_SIZE),
        ("TEXTCOLOR", (0, 0), (-1, -1), TEXT_COLOR),
        ("VALIGN", (0, 0), (-1, 0), "BOTTOM"),
        ("LINEBELOW", (0, 0), (-1, -1), 0.4, GRID_COLOR),
        *(
            ("ALIGN", (index, 0), (index, -1), "RIGHT")
            for index, heading in enumerate(table.headings)
            if heading.is_number
        ),
    ]
    return platypus.LongTable(cells, widths, style=style, repeatRows=1, splitInRow=1, spaceAfter=8)


def _measure_cell_width(text: str) -> float:
    return stringWidth(text, _REGULAR_FONT, _CELL_FONT_SIZE) + 2 * _CELL_PADDING + 1


def _fit_column_widths(preferred: Sequence[float]) -> list[float]:
    """Return widths that fill the page. If `preferred` is too wide, the widest columns shrink and wrap."""
    remaining_width, widths = _WIDTH, list(preferred)
    if sum(preferred) <= remaining_width:
        return [width + (remaining_width - sum(preferred)) / len(preferred) for width in preferred]
    for fitted_count, column in enumerate(sorted(range(len(preferred)), key=preferred.__getitem__)):
        widths[column] = min(preferred[column], remaining_width / (len(preferred) - fitted_count))
        remaining_width -= widths[column]
    return widths
