"""Which existing files a report may replace, and how it fails."""

import errno
import os

import pandas as pd
import pytest

import workbench as wb
from tests.example_tables import make_gaussian_tensors, make_speed_table, run_sweep
from tests.storage.test_atomic_write import limit_file_size
from workbench.cli import main
from workbench.storage import OverwriteError

SUFFIXES = [".html", ".pdf", ".md", ".csv", ".parquet"]


@pytest.fixture(scope="module")
def errors():
    return run_sweep(make_gaussian_tensors(["a"]), schemes=["int4-g32"])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_report_replaces_own_output_and_survives_write_error(errors, tmp_path, suffix):
    table = errors.copy()
    table.attrs["source"] = "modèle 层"
    path = wb.report(table, tmp_path / f"r{suffix}")
    path.chmod(0o640)
    wb.report(errors, path)
    assert path.stat().st_mode & 0o777 == 0o640
    content, paths = path.read_bytes(), set(tmp_path.rglob("*"))
    with pytest.raises(OSError, match=rf"Errno {errno.EFBIG}") as raised, limit_file_size(100):
        wb.report(errors, path)
    assert raised.value.filename == str(path)
    assert (path.read_bytes(), set(tmp_path.rglob("*"))) == (content, paths)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_report_rejects_user_file(errors, tmp_path, suffix):
    path, data = tmp_path / f"data{suffix}", pd.DataFrame({"scheme": ["a"], "x": [1.5]})
    writers = {".parquet": data.to_parquet, ".html": data.to_html}
    writers.get(suffix, data.to_csv)(path)
    content = path.read_bytes()
    with pytest.raises(OverwriteError, match=rf"data\{suffix}: it exists and is not"):
        wb.report(errors, path)
    assert path.read_bytes() == content


def test_report_rejects_plan_file(errors, tmp_path):
    plan_path = os.path.join(os.path.dirname(__file__), "../models/plans/plan_version_1.csv")
    wb.load_plan(plan_path).save(path := tmp_path / "plan.csv")
    with pytest.raises(OverwriteError, match="not a table of results"):
        wb.report(errors, path)


def test_report_rejects_companion_file_of_other_kind(errors, tmp_path):
    wb.report(errors, tmp_path / "r-speeds.csv")
    with pytest.raises(OverwriteError, match=r"r-speeds\.csv: it exists and is not a table of speeds"):
        wb.report([errors, make_speed_table(["int8"])], tmp_path / "r.csv")
    assert os.listdir(tmp_path) == ["r-speeds.csv"]


def test_cli_rejects_companion_file_that_is_an_input_or_another_output(errors, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    wb.report([errors, make_speed_table(["int8"])], "a.csv")
    wb.report(errors, "b.csv")
    assert main(["report", "b.csv", "a-speeds.csv", "--out", "a.csv"]) == 1
    assert "a-speeds.csv: it is also the input" in capsys.readouterr().err
    assert main(["sweep", "--out", "c.csv", "--out", "c-speeds.csv"]) == 1
    assert "two outputs" in capsys.readouterr().err
