"""Round trips of tables through Parquet and CSV."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save

import workbench as wb
from tests.example_tables import INJECTION_NAMES, make_gaussian_tensors, make_speed_table, run_sweep
from tests.mock_hub import serve_mock_hub
from workbench.cli import main
from workbench.reports import read_table
from workbench.reports.writers import data

NAMES = [
    *INJECTION_NAMES,
    "@x",
    "-y",
    " +z",
    "'=q",
    "'plain",
    "None",
    "NA",
    "007",
    "1e5",
    "TRUE",
    'a,"b";\nc',
    "é",
]


@pytest.fixture(scope="module")
def errors():
    tensors = make_gaussian_tensors(NAMES) | {
        "exact": np.ones((40, 256)) * 7,
        "broken": np.full((2, 64), np.nan),
    }
    return run_sweep(tensors, schemes=["int4-g32", "int4-row"], metrics=["bias"])


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_tables_round_trip_exactly(errors, suffix, tmp_path):
    speeds = make_speed_table(["nf4"])
    wb.report([speeds, errors], tmp_path / f"r{suffix}")
    loaded = read_table(tmp_path / f"r{suffix}")
    pd.testing.assert_frame_equal(loaded, errors, check_exact=True)
    pd.testing.assert_frame_equal(read_table(tmp_path / f"r-speeds{suffix}"), speeds, check_exact=True)
    assert loaded.attrs == (errors.attrs if suffix == ".parquet" else {})
    assert "format_version" not in errors.attrs


def test_csv_preserves_dtypes_of_empty_strings_and_counts(errors, tmp_path):
    table = errors.assign(activations="", tokens=2048)
    pd.testing.assert_frame_equal(read_table(wb.report(table, tmp_path / "r.csv")), table)


def test_csv_escapes_formula_and_number_names(errors, tmp_path):
    with wb.report(errors, tmp_path / "r.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    names = {row["tensor"] for row in rows}
    assert {"'=1+1", "'@x", "'-y", "' +z", "'007", "'1e5", "'TRUE", "None", INJECTION_NAMES[0]} <= names
    assert {row["group"] for row in rows} == {"32", "-1"}


@pytest.mark.parametrize("separator", [";", "\t", ","])
def test_read_table_accepts_csv_resaved_by_spreadsheet(errors, separator, tmp_path):
    def format_like_spreadsheet(name, cell):
        return f"{float(cell):.12E}".replace(".", ",") if cell and errors[name].dtype == float else cell

    path = wb.report(errors, tmp_path / "r.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer, blank = csv.writer(file, delimiter=separator), [""] * len(header)
        writer.writerows([[*header, ""], blank])
        writer.writerows([*map(format_like_spreadsheet, header, row), ""] for row in rows)
        writer.writerows([blank, blank])
    pd.testing.assert_frame_equal(read_table(path), errors, rtol=1e-11, atol=0)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "is empty"),
        (b"1,2\n3,4\n", "no header"),
        (b"My results,\nscheme,mse\nnf4,1.5\n", "remove any lines above"),
        (b"Results\nscheme,mse\nnf4,1.5\n", "above"),
        (b"scheme;mse\nnf4;0.25\nnf4;1,234\n", "line 3.*'1,234'.*one decimal mark"),
        (b"scheme;mse\nnf4;1.234,5\n", "line 2.*'1.234,5'.*thousands"),
        (b"scheme;values\nnf4;1.000\n", "line 2.*'1.000'.*integers"),
        (b"scheme,flushed_share\nnf4,5%\n", "line 2.*'5%'.*percent"),
        (b"scheme,mse\nnf4,#VALUE!\n", "line 2.*'#VALUE!'.*numbers"),
        (b"scheme,mse\nnf4,1,5\n", "2 fields in line 2"),
        (b"scheme,mse,mse\nnf4,1,5\n", "two columns named 'mse'"),
        (b"scheme,rows\nnf4,1.5\n", "must hold integers"),
        (b"scheme,mse,status\nnf4,1.5,ok\nnf4,1.", "line 3, has no status"),
        ("scheme,mse\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_read_table_rejects_malformed_csv_with_cause(content, expected, tmp_path):
    (tmp_path / "r.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"r.csv.*{expected}"):
        read_table(tmp_path / "r.csv")


def test_read_table_accepts_version_1_and_rejects_newer_or_truncated_parquet(errors, tmp_path, monkeypatch):
    version_1_path = Path(__file__).with_name("version_1.parquet")
    assert wb.summarize(read_table(version_1_path))["sqnr_db"].round(2).tolist() == [26.91]
    assert read_table(version_1_path).attrs["source"] == "tensor"
    (tmp_path / "cut.parquet").write_bytes(version_1_path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"cut\.parquet is incomplete"):
        read_table(tmp_path / "cut.parquet")
    monkeypatch.setattr(data, "FORMAT_VERSION", 3)
    with pytest.raises(ValueError, match="format 3"):
        read_table(wb.report(errors, tmp_path / "later.parquet"))


def test_hub_revision_is_recorded_in_table_and_report(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path / "cache", monkeypatch) as server:
        commit_hashes = [
            server.commit(
                {"config.json": b"{}", "model.safetensors": save({"up.weight": torch.full((2, 32), value)})}
            )
            for value in (1.0, 2.0)
        ]
        arguments = ["sweep", f"owner/model@{commit_hashes[0]}", "--schemes", "int8", "--no-benchmark"]
        assert main([*arguments, "--out", str(tmp_path / "r.parquet"), "--out", str(tmp_path / "r.md")]) == 0
        assert wb.sweep("owner/model", schemes="int8").attrs["revision"] == commit_hashes[1]
    table = read_table(tmp_path / "r.parquet")
    assert (table.attrs["revision"], table["signal_power"].item()) == (commit_hashes[0], 1)
    assert f"Hub revision: {commit_hashes[0]}" in (tmp_path / "r.md").read_text(encoding="utf-8")
