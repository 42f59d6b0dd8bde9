"""Reports of result tables, as HTML, PDF, Markdown or data files."""

from workbench.reports.reading import read_table
from workbench.reports.writing import report

__all__ = ["read_table", "report"]
