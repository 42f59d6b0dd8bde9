"""Summaries, plots and findings compare schemes only on the same tensors."""

import pandas as pd
import pytest

import workbench as wb
from tests.example_tables import make_speed_table, run_sweep
from tests.helpers import random_normal
from tests.sweeps.test_interrupts import list_findings
from workbench.reports.compose import compose_document
from workbench.reports.document import Picture
from workbench.reports.runs import group_into_runs

GAUSSIAN, HEAVY_TAILED = random_normal(8, 256), random_normal(8, 256, seed=1) ** 5
INTEGERS, FLOATS = ["int3-g32", "int4-g32"], ["e2m0-g32", "e2m1-g32"]
PLOTS = [wb.plot.pareto, wb.plot.heatmap, wb.plot.ranking]


def plot_curves(table):
    return wb.plot.curves(table, "bits", "sqnr_db", by="family")


@pytest.fixture(scope="module", params=[("a", "b"), ("tensor", "tensor")])
def disjoint_sweeps(request):
    first, second = request.param
    return run_sweep({first: GAUSSIAN}, schemes=INTEGERS), run_sweep({second: HEAVY_TAILED}, schemes=FLOATS)


def list_picture_titles(document):
    return [block.title for _, blocks in document.sections for block in blocks if isinstance(block, Picture)]


@pytest.mark.parametrize("function", [wb.summarize, *PLOTS, plot_curves, wb.plot.tensors])
def test_joined_disjoint_sweeps_are_rejected(disjoint_sweeps, function):
    with pytest.raises(ValueError, match="has int3-g32 but not e2m0-g32"):
        function(pd.concat(disjoint_sweeps))


@pytest.mark.parametrize("function", [*PLOTS, plot_curves])
def test_joined_disjoint_summaries_are_rejected(disjoint_sweeps, function):
    with pytest.raises(ValueError, match="summaries of different tensors"):
        function(pd.concat(map(wb.summarize, disjoint_sweeps)))


def test_joined_summaries_of_same_tensors_are_plotted():
    summaries = [wb.summarize(run_sweep(GAUSSIAN, schemes=schemes)) for schemes in (INTEGERS, FLOATS)]
    assert len(wb.plot.ranking(pd.concat(summaries, ignore_index=True)).patches) == 4


def test_output_plot_distinguishes_tensors_with_one_name():
    inputs = random_normal(4, 256, seed=2)
    pairs = (GAUSSIAN, INTEGERS), (HEAVY_TAILED, FLOATS)
    with pytest.raises(ValueError, match="only on the same tensors"):
        wb.plot.outputs(pd.concat(run_sweep(x, schemes=schemes, inputs=inputs) for x, schemes in pairs))


@pytest.mark.parametrize("join", [list, pd.concat])
def test_report_separates_disjoint_sweeps(disjoint_sweeps, join):
    document = compose_document(group_into_runs(join(disjoint_sweeps)))
    findings = [
        " ".join(map(" ".join, block.findings))
        for _, blocks in document.sections
        for block in blocks
        if hasattr(block, "findings")
    ]
    assert [("int4-g32" in text, "e2m1-g32" in text) for text in findings[1:]] == [
        (True, False),
        (False, True),
    ]
    assert "The Pareto front of each run" not in list_picture_titles(document)


def test_summarize_uses_shared_tensors():
    both_tensors, one_tensor = {"a": GAUSSIAN, "b": HEAVY_TAILED}, {"a": GAUSSIAN}
    joined = pd.concat([run_sweep(both_tensors, schemes=INTEGERS), run_sweep(one_tensor, schemes=FLOATS)])
    summary = wb.summarize(joined)
    pd.testing.assert_frame_equal(summary, wb.summarize(run_sweep(one_tensor, schemes=INTEGERS + FLOATS)))
    assert summary.attrs["excluded_tensors"] == ["b"]
    assert "excluded_tensors" not in joined.attrs


def test_report_pools_sweeps_that_complete_one_grid():
    tensors = {"a": GAUSSIAN, "b": HEAVY_TAILED}
    pairs = ("a", INTEGERS), ("b", FLOATS), ("a", FLOATS), ("b", INTEGERS)
    tables = [run_sweep({name: tensors[name]}, schemes=schemes) for name, schemes in pairs]
    assert list_findings(tables) == list_findings(run_sweep(tensors, schemes=INTEGERS + FLOATS))


def test_report_of_partial_sweep_excludes_unfinished_tensor():
    table = run_sweep({"a": GAUSSIAN, "b": HEAVY_TAILED}, schemes=INTEGERS).head(3)
    table.attrs["unfinished_rows"] = 1
    assert "The results exclude 1 tensor (b)." in list_findings(table)


def test_findings_do_not_rank_schemes_that_failed_on_different_tensors():
    table = run_sweep({"a": GAUSSIAN, "b": HEAVY_TAILED}, schemes=INTEGERS)
    table.loc[[0, 3], ["status", "sqnr_db", "mse"]] = "scale overflow", float("nan"), float("nan")
    assert not [text for text in list_findings(table) if "loses least" in text]


def test_timings_compare_only_on_one_shape():
    speeds = pd.concat([make_speed_table(["int4-g32"]), make_speed_table(["int8-g32"]).assign(rows=64)])
    with pytest.raises(ValueError, match="only on one shape"):
        wb.plot.throughput(speeds)
    findings = " ".join(list_findings(speeds))
    assert "on 64 x 1000, int8-g32 is fastest" in findings
    assert "on 1000 x 1000, int4-g32 is fastest" in findings


def test_tradeoff_rejects_different_texts():
    columns = {"method": "rtn", "activations": "", "bits_per_value": 4.5, "kl": 0.1, "kl_se": 0.01}
    with pytest.raises(ValueError, match="only on the same data"):
        wb.plot.tradeoff(pd.DataFrame({"scheme": INTEGERS, "text": ["a.txt", "b.txt"], **columns}))
