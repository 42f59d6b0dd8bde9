"""HTML writer. The page is self-contained: no external files, scripts or network access."""

import base64
from pathlib import Path

import jinja2

from workbench.plot.formatting import escape_unprintable
from workbench.reports.document import Document, Picture
from workbench.storage import FileType, read_prefix, write_file

FILE_TYPE = FileType(
    "an HTML report", lambda path: b"<title>Quantization report: " in read_prefix(path, 1024)
)


def write(document: Document, path: Path) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        data_uri=_encode_data_uri,
        escape_unprintable=escape_unprintable,
        type_name=lambda block: type(block).__name__,
    )
    page = environment.get_template("page.html").render(document=document)
    with write_file(path, FILE_TYPE) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def _encode_data_uri(picture: Picture) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.encode('svg')).decode()}"
