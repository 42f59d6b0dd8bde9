"""The directory that `workbench lab` opens. tests/widgets/test_in_jupyterlab.py tests the server."""

from pathlib import Path

import pytest

from workbench.cli import lab, main

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_lab_in_checkout_uses_repository_notebooks(tmp_path):
    assert lab.prepare_notebook_directory(None).resolve() == NOTEBOOKS.resolve()
    assert not list(tmp_path.iterdir())


def test_installed_lab_copies_missing_notebooks_and_preserves_edits(monkeypatch, capsys):
    monkeypatch.setattr("workbench.storage.bundled._BUNDLED_DIRECTORY", NOTEBOOKS.parent)
    originals = {path.name: path.read_bytes() for path in NOTEBOOKS.glob("*.ipynb")}
    directory = lab.prepare_notebook_directory(None)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == originals

    (directory / lab.TOUR_NOTEBOOK).write_text("my edits")
    (directory / max(originals)).unlink()
    lab.prepare_notebook_directory(None)
    assert {path.name: path.read_bytes() for path in directory.iterdir()} == originals | {
        lab.TOUR_NOTEBOOK: b"my edits"
    }
    assert "1 copied" in capsys.readouterr().out


def test_lab_rejects_file_as_directory(capsys):
    Path("notes").write_text("mine")
    assert main(["lab", "notes"]) == 1
    assert "notes is a file" in capsys.readouterr().err
    assert Path("notes").read_text() == "mine"
