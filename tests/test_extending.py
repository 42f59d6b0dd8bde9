"""The extension points in docs/architecture.md need no other change to the code."""

import sys
from types import SimpleNamespace

import numpy as np
import torch

import workbench as wb
from tests.example_tables import run_sweep
from tests.helpers import random_normal
from workbench.cli import main
from workbench.reports.writing import FORMATS
from workbench.schemes.elements import CodeBookFormat
from workbench.schemes.presets import PRESETS, Format, find_format
from workbench.sources.files import READERS
from workbench.sources.stored import Contents
from workbench.sources.tensors import TensorEntry

X = random_normal(16, 64)


def test_new_format_needs_only_a_preset_entry(monkeypatch, tmp_path):
    levels = CodeBookFormat((-4, -2, -1, 0, 1, 2, 4))
    monkeypatch.setitem(PRESETS, "powers", Format("logarithmic", levels, (1, 32)))
    try:
        wb.quantize(X, "powers").save(tmp_path / "q.safetensors")
        q = wb.load_quantized(tmp_path / "q.safetensors")
        np.testing.assert_allclose(wb.linear(X, q), X @ q.dequantize().T, atol=1e-4)
        assert "7 levels" in q._repr_html_()
        page = wb.report(run_sweep(X, formats=["powers"]), tmp_path / "r.html").read_text(encoding="utf-8")
        assert "powers loses least" in page
    finally:
        find_format.cache_clear()


def test_new_file_type_and_report_format_need_only_registry_entries(monkeypatch, tmp_path):
    def read_raw(path):
        return Contents({path.stem: TensorEntry.from_tensor(torch.from_numpy(np.fromfile(path, np.float32)))})

    writer = SimpleNamespace(write=lambda document, path: path.write_text(document.title))
    monkeypatch.setitem(READERS, ".raw", read_raw)
    monkeypatch.setitem(FORMATS, ".txt", "Text")
    monkeypatch.setitem(sys.modules, "workbench.reports.writers.text", writer)
    X.tofile(tmp_path / "w.raw")
    options = ["--schemes", "int4-g32", "--no-benchmark", "--out", str(tmp_path / "r.txt")]
    assert main(["sweep", str(tmp_path), *options]) == 0
    assert (tmp_path / "r.txt").read_text() == tmp_path.name
