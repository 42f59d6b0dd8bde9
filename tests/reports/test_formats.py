"""Each report format, read back by a third-party parser."""

import html
import re
from urllib.parse import unquote

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from pypdf import PdfReader

import workbench as wb
from tests.example_tables import INJECTION_NAMES, make_gaussian_tensors, make_speed_table, run_sweep
from workbench.reports import kinds
from workbench.reports.document import Chapter, Finding, Kind, Paragraph, Section

NAMES = [
    *INJECTION_NAMES,
    "a|b `c` *d* _e_ ~~f~~ \\",
    "[link](x) ![image](y) www.example.com",
    '<img src="absent.png"/> &amp; </para>',
    "1. item",
    "# q_proj",
]


@pytest.fixture(scope="module")
def tables():
    errors = run_sweep(make_gaussian_tensors([*NAMES, "two\nlines"]), schemes=["int4-g32", "int8-g32"])
    errors.attrs.update(source="<b>*x*", left_out={"- <i>": "<u>"}, call="wb.sweep('```')")
    return [errors, make_speed_table(["nf4"]).tail(1)]


def test_markdown_escapes_names_and_links_figures(tables, tmp_path):
    text = wb.report(tables, tmp_path / "my report.md").read_text(encoding="utf-8")
    page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)
    cells = [html.unescape(cell) for cell in re.findall("<td[^>]*>([^<]*)</td>", page)]
    assert {*NAMES, "two\\nlines"} <= set(cells)
    assert not re.search("<(script|a|b|i|u|em|s|ol)[ >]", page)
    assert "<p>- &lt;i&gt;</p>" in page
    assert "wb.sweep('```')" in page
    assert re.search("<h2>(.*)</h2>", page)[1] == "Findings"
    figures = [Image.open(tmp_path / unquote(link)) for link in re.findall('<img src="([^"]*)', page)]
    assert len(figures) >= 3
    assert all(figure.width > 300 for figure in figures)


def test_markdown_overwrite_removes_only_stale_figures(tables, tmp_path):
    wb.report(tables[1], tmp_path / "r.md")
    (stale_figure,) = (tmp_path / "r-figures").iterdir()
    user_figure = stale_figure.with_name("mine.png")
    user_figure.write_bytes(b"mine")
    wb.report(make_speed_table(["int4-g32"]).tail(1), tmp_path / "r.md")
    assert (stale_figure.exists(), user_figure.exists(), len(list(stale_figure.parent.iterdir()))) == (
        False,
        True,
        2,
    )


def test_pdf_starts_with_findings_and_escapes_names(tables, tmp_path):
    pages = PdfReader(wb.report(tables, tmp_path / "report.pdf")).pages
    text = " ".join(" ".join(page.extract_text() for page in pages).split())
    assert text.index("Findings") < text.index("int4-g32 loses least") < text.index("The Pareto front")
    for expected in [*NAMES, "two\\nlines", "<b>*x*", "- <i>", "wb.sweep('```')"]:
        assert expected in text
    assert sum(len(page.images) for page in pages) >= 3


def test_pdf_renders_long_name_and_missing_glyph(tmp_path):
    errors = run_sweep(make_gaussian_tensors(["w" * 9000, "\u5c42"]), schemes=["int4-g32"])
    text = "".join(page.extract_text() for page in PdfReader(wb.report(errors, tmp_path / "r.pdf")).pages)
    assert text.count("w") >= 9000
    assert "\\u5c42" in text


def test_unknown_suffix_error_lists_formats(tables, tmp_path):
    with pytest.raises(ValueError, match=r"\.html.*\.pdf.*\.csv"):
        wb.report(tables, tmp_path / "report.docx")
    assert not list(tmp_path.iterdir())


def test_report_accepts_registered_kind(monkeypatch, tmp_path):
    def build_chapter(table):
        return Chapter([Finding(f"{table['watts'].max()} W.", "")], [Section("Power", [Paragraph("Hot.")])])

    class TableProvider:
        def report_tables(self):
            return [pd.DataFrame({"watts": [3, 7]})]

    monkeypatch.setattr(kinds, "KINDS", [Kind("power", {"watts"}, build_chapter)])
    monkeypatch.setattr("workbench.reports.runs.KINDS", kinds.KINDS)
    text = wb.report(TableProvider(), tmp_path / "r.md").read_text(encoding="utf-8")
    assert text.index("7 W.") < text.index("## Power") < text.index("## How this was made")
