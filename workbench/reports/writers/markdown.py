"""GitHub-flavoured Markdown writer. Figures go in a directory next to the file."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import assert_never
from urllib.parse import quote

from workbench.plot.formatting import escape_unprintable
from workbench.reports.document import (
    Block,
    Code,
    Document,
    Facts,
    Findings,
    Folded,
    Gallery,
    Paragraph,
    Picture,
    Table,
)
from workbench.storage import FileType, read_prefix, write_file

_HEADING = "# Quantization report: "
FILE_TYPE = FileType("a Markdown report", lambda path: read_prefix(path, len(_HEADING)) == _HEADING.encode())
_PNG_FILE = FileType("a PNG image", lambda path: read_prefix(path, 4) == b"\x89PNG")
_DPI = 130
_FIGURE_NAME_PATTERN = re.compile(r"[a-z0-9-]*-[0-9a-f]{10}\.png")
_MARKUP_PATTERN = re.compile(
    r"[\\`*\[\]|$~#^{]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # an underscore inside a word is not markup
    r"|:(?=//)|(?<=www)\."  # autolinks
)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def write(document: Document, path: Path) -> None:
    """Write `document`. Figures are named by content hash, so the old report is valid until replaced."""
    figures = _FigureDirectory(path.with_name(f"{path.stem}-figures"))
    parts = [_HEADING + _escape_line(document.title), _escape_line(document.subtitle)]
    for section in document.sections:
        parts.append(f"## {_escape_line(section.title)}")
        parts += (part for block in section.blocks for part in _render_block(block, figures))
    old_report = path.read_bytes() if path.is_file() else b""
    with write_file(path, FILE_TYPE) as temporary_path:
        temporary_path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        figures.write_images()
    figures.remove_stale_images(old_report)


class _FigureDirectory:
    def __init__(self, directory: Path) -> None:
        self._directory, self._images = directory, dict[str, bytes]()

    def add_picture(self, picture: Picture) -> str:
        image, words = picture.encode("png", _DPI), re.findall("[a-z0-9]+", picture.title.lower())
        name = f"{'-'.join(words)[:60]}-{hashlib.sha256(image).hexdigest()[:10]}.png"
        self._images[name] = image
        return f"![{_escape_line(picture.title)}]({quote(self._directory.name)}/{name})"

    def write_images(self) -> None:
        with ExitStack() as stack:  # a failure leaves no image that the old report does not link to
            for name, image in self._images.items():
                self._directory.mkdir(exist_ok=True)
                stack.enter_context(write_file(self._directory / name, _PNG_FILE)).write_bytes(image)

    def remove_stale_images(self, old_report: bytes) -> None:
        for path in self._directory.glob("*.png"):
            is_in_old_report = (
                _FIGURE_NAME_PATTERN.fullmatch(path.name) and f"/{path.name})".encode() in old_report
            )
            if is_in_old_report and path.name not in self._images:
                path.unlink()


def _render_block(block: Block, figures: _FigureDirectory) -> Iterator[str]:
    match block:
        case Paragraph(text):
            yield _escape_line(text)
        case Findings(findings):
            yield "\n".join(
                f"- **{_escape_line(headline)}** {_escape_inline(detail)}" for headline, detail in findings
            )
        case Picture():
            yield figures.add_picture(block)
        case Gallery(pictures):
            yield "\n".join(map(figures.add_picture, pictures))
        case Table(headings, rows):
            delimiter_row = "|" + "".join("--:|" if heading.is_number else "---|" for heading in headings)
            yield "\n".join(
                [
                    _render_table_row([heading.text for heading in headings]),
                    delimiter_row,
                    *(_render_table_row(row.cells) for row in rows),
                ]
            )
        case Folded(title, size, content):
            yield f"### {_escape_line(title)} ({size})"
            yield from _render_block(content, figures)
        case Code(text):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            yield "\n".join([f"{fence}python", *map(escape_unprintable, text.split("\n")), fence])
        case Facts(facts):
            yield "\n".join(
                f"- {_escape_line(label)}: {_escape_line(value)}" for label, value in facts.items()
            )
        case _:
            assert_never(block)


def _render_table_row(cells: list[str]) -> str:
    return f"| {' | '.join(_escape_inline(cell) for cell in cells)} |"


def _escape_inline(text: str) -> str:
    """Escape Markdown syntax in text that does not start a line."""
    return _MARKUP_PATTERN.sub(r"\\\g<0>", escape_unprintable(text).strip()).translate(_ENTITIES)


def _escape_line(text: str) -> str:
    """Escape text that may start a line, where a leading sign or number would begin a list."""
    return re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))", r"\1\\", _escape_inline(text))
