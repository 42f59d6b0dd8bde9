"""The finished rows of a measurement that stops early."""

import pandas as pd
import pytest
import torch

import workbench as wb
from tests.example_tables import make_gaussian_tensors
from workbench.progress import redirect_progress
from workbench.reports.compose import compose_document
from workbench.reports.runs import group_into_runs

TENSORS, SCHEMES = make_gaussian_tensors("abcd"), ["int4-g32", "int8-g32"]


def run_until_half(function, *arguments, error_type=KeyboardInterrupt, **options):
    def raise_at_half(fraction_done):
        if fraction_done >= 0.5:
            raise error_type

    with pytest.raises(error_type, match="get_partial_table") as raised, redirect_progress(raise_at_half):
        function(*arguments, **options)
    assert raised.value.partial_table is wb.get_partial_table()
    return wb.get_partial_table()


def list_findings(tables):
    return [
        finding.headline
        for finding in compose_document(group_into_runs(tables)).sections[0].blocks[0].findings
    ]


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, MemoryError])
def test_sweep_keeps_finished_rows(error_type):
    table = run_until_half(wb.sweep, TENSORS, schemes=SCHEMES, error_type=error_type)
    pd.testing.assert_frame_equal(table, wb.sweep(TENSORS, schemes=SCHEMES).head(4))
    assert table.attrs["unfinished_rows"] == 4


@pytest.mark.parametrize("name", ["r.csv", "r.parquet"])
def test_saved_partial_table_stays_marked(tmp_path, name):
    partial = run_until_half(wb.sweep, TENSORS, schemes=SCHEMES)
    table = wb.read_table(wb.report(partial, tmp_path / name))
    assert list(table) == list(partial)
    assert "The sweep was stopped before its end." in list_findings(table)
    runs = {"partial": partial, "complete": wb.sweep(TENSORS, schemes=SCHEMES)}
    findings = list_findings(wb.read_table(wb.report(runs, tmp_path / name)))
    assert [text for text in findings if "stopped" in text] == [
        "partial: The sweep was stopped before its end."
    ]


def test_benchmark_keeps_finished_schemes():
    table = run_until_half(wb.benchmark, SCHEMES, shape=(32, 64), batches=[])
    assert table["scheme"].tolist() == ["int4-g32"] * 2
    assert "The benchmark was stopped before its end." in list_findings(table)


def test_report_marks_partial_evaluation():
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    table = wb.evaluate(model, ["int4-g32"], inputs=torch.from_numpy(TENSORS["a"]).view(-1, 32))
    table.attrs["unfinished_schemes"] = 1
    assert "The evaluation was stopped before its end." in list_findings(table)
