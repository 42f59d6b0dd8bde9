import re

import nbformat
import pytest

from tests.notebooks.refresh import NOTEBOOKS, WIDGET_MIME_TYPE, execute_notebook

HUB_NOTEBOOK = "08_whole_model.ipynb"


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def count_images(notebook):
    return sum("image/png" in output.get("data", {}) for output in list_outputs(notebook))


def check_outputs(notebook):
    assert [output.text for output in list_outputs(notebook) if output.get("name") == "stderr"] == []
    answer = notebook.cells[-1].outputs[-1].data["text/markdown"]
    assert re.search(r"\d", answer)
    assert not re.search(r"\b(nan|inf|None)\b", answer)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.name, marks=[pytest.mark.hub] * (path.name == HUB_NOTEBOOK))
        for path in NOTEBOOKS
    ],
)
def test_notebook_executes_and_renders_saved_images(path, tmp_path, monkeypatch):
    if path.name != HUB_NOTEBOOK:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = execute_notebook(path, tmp_path)
    check_outputs(notebook)
    assert count_images(notebook) >= count_images(nbformat.read(path, as_version=4)) > 0  # a GPU adds some


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_saved_notebook_is_executed_clean_and_small(path):
    notebook, text = nbformat.read(path, as_version=4), path.read_text(encoding="utf-8")
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert re.match(r"# .*\?\n", notebook.cells[0].source)
    check_outputs(notebook)
    assert WIDGET_MIME_TYPE not in text
    assert "widgets" not in notebook.metadata
    assert not re.search(r"[ '\"(]/(tmp|home|root|Users)/", text)
    assert len(text) < 600_000
