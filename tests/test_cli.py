import re
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.example_tables import make_gaussian_tensors, make_speed_table, run_sweep
from workbench.cli import main
from workbench.hardware.machine import describe_kernel_cache, describe_machine
from workbench.reports import report


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_sweep_of_sample_benchmarks_and_writes_report(tmp_path, capsys):
    assert main(["sweep", "--schemes", "int4-g128"]) == 0
    assert "int4-g128" in capsys.readouterr().out
    assert "<h2>Throughput" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_sweep_of_file_prints_best_schemes_and_skipped_tensors(tmp_path, capsys):
    tensors = make_gaussian_tensors(["good", "broken"]) | {"steps": np.arange(4)}
    tensors["broken"][0, 0] = np.nan
    save_file(tensors, "w.safetensors")
    grid = "--formats int --bits 3 4 --groups 32 row"
    assert main(f"sweep w.safetensors --out mine.html {grid} --no-benchmark".split()) == 0
    stdout = capsys.readouterr().out
    for expected in ["int3-g32", "int4-g32", "Left out 1 tensor", "non-finite input", "Wrote mine.html"]:
        assert expected in stdout
    text = (tmp_path / "mine.html").read_text(encoding="utf-8")
    assert "int4-row" in text
    assert "<h2>Throughput" not in text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--formats int99", "int99"),
        ("--formats int --bits 40", "40"),
        ("--formats int --groups 0", "group"),
        ("./absent.safetensors", "absent.safetensors"),
        # The source is invalid too: the output path is validated first.
        ("./absent.safetensors --out nowhere/report.html", "Cannot write nowhere/report.html"),
        ("./absent.safetensors --out .", "a report is a file"),
    ],
)
def test_invalid_arguments_print_one_error_line(arguments, expected, tmp_path, capsys):
    assert main(["sweep", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line
    assert not list(tmp_path.iterdir())


def test_missing_extra_prints_one_error_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["recommend", "./model"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "[models]" in line


def test_sweep_benchmarks_on_requested_device(monkeypatch):
    devices = []

    def benchmark(schemes, store, device):
        devices.append(device)
        return make_speed_table(schemes)

    monkeypatch.setattr("workbench.timing.benchmark", benchmark)
    assert main(["sweep", "--schemes", "int4-g32", "--device", "cpu:0", "--out", "r.csv"]) == 0
    assert devices == ["cpu:0"]


def test_doctor_prints_machine_and_kernel_cache(capsys):
    assert main(["doctor"]) == 0
    stdout = capsys.readouterr().out
    assert all(text in stdout for text in (describe_machine() | describe_kernel_cache()).values())


def test_help_does_not_import_large_dependencies():
    program = "from workbench.cli import main; main(['sweep', '--help'])"
    command = [sys.executable, "-X", "importtime", "-c", program]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-benchmark" in process.stdout
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "workbench.cli" in imported
    assert not imported & {"torch", "numba", "pandas", "matplotlib"}


def test_sweep_writes_several_formats_and_preserves_source(tmp_path, capsys):
    np.savetxt("w.csv", make_gaussian_tensors("a")["a"], delimiter=",")
    command, before = "sweep w.csv --schemes int4-g32 --no-benchmark --out", (tmp_path / "w.csv").read_bytes()
    assert main(f"{command} w.csv".split()) == 1
    assert (tmp_path / "w.csv").read_bytes() == before
    assert main(f"{command} r.md --out r.parquet".split()) == 0
    assert capsys.readouterr().out.splitlines()[-2:] == ["Wrote r.md", "Wrote r.parquet"]


def test_report_compares_saved_tables_and_rejects_invalid_input(tmp_path, capsys):
    errors = run_sweep(make_gaussian_tensors("a"), schemes=["int4-g32"])
    report(errors, "a.parquet")
    report(errors, "b.csv")
    assert main(["report", "--run", "old", "a.parquet", "--run", "new", "b.csv", "--out", "both.md"]) == 0
    assert "old and new lose the same" in (tmp_path / "both.md").read_text(encoding="utf-8")
    errors.drop(columns="mse").to_csv("cut.csv")
    for arguments, expected in (
        ("cut.csv", "cut.csv: .* no column mse"),
        ("--run old", "label and then its tables"),
    ):
        assert main(["report", *arguments.split()]) == 1
        assert re.search(expected, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--export tiny/model.safetensors", "is not an exported model"),
        ("--export tiny --target compressed-tensors", "is also the input"),
        ("--plan tiny/config.json", "is not a plan"),
        ("--plan r-plan.csv --out r.csv", "two outputs"),
    ],
)
def test_recommend_rejects_output_path_before_loading_model(
    arguments, expected, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tiny/model.safetensors").write_bytes(b"weights")
    assert main(["recommend", "tiny", *arguments.split()]) == 1
    assert expected in capsys.readouterr().err
