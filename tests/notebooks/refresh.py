"""Execute notebooks and save them as committed: `python -m tests.notebooks.refresh [NUMBER ...]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


def execute_notebook(path, directory):
    """Execute the notebook at `path` with `directory` as its working directory, and return it."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook, timeout=1800, record_timing=False, resources={"metadata": {"path": directory}}
    )
    client.execute(env=os.environ | {"WORKBENCH_TUNING_LOG": str(Path(directory) / "tuning.jsonl")})
    return strip_widget_state(notebook)


def strip_widget_state(notebook):
    """Remove widget state. Keep static images, and drop outputs without one, such as progress bars."""
    notebook.metadata.pop("widgets", None)
    notebook.metadata["language_info"] = {"name": "python"}
    for cell in notebook.cells:
        for output in list(cell.get("outputs", [])):
            if output.get("data", {}).pop(WIDGET_MIME_TYPE, None) and "image/png" not in output.data:
                cell.outputs.remove(output)
    return notebook


if __name__ == "__main__":
    for path in NOTEBOOKS:
        if not sys.argv[1:] or int(path.name[:2]) in map(int, sys.argv[1:]):
            with tempfile.TemporaryDirectory() as directory:
                nbformat.write(execute_notebook(path, directory), path)
            print(f"{path.name}: {path.stat().st_size / 1000:.0f} kB", flush=True)
