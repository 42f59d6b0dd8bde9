"""Reports that compare runs."""

import html
import re

import pytest

import workbench as wb
from tests.example_tables import make_gaussian_tensors, make_speed_table, run_sweep
from workbench.reports import read_table
from workbench.reports.comparison import compare_errors, compare_speeds
from workbench.reports.runs import group_into_runs

SCHEMES = ["int3-g32", "int4-g32", "int8-g32"]


@pytest.fixture(scope="module")
def sweeps():
    with_outliers = make_gaussian_tensors("abc")
    with_outliers["b"][:, ::32] = 8
    return {
        "base": run_sweep(make_gaussian_tensors("abc"), schemes=SCHEMES),
        "tuned": run_sweep(with_outliers, schemes=SCHEMES),
    }


def make_machine_speed_table(processor, slowdown=1):
    speeds = make_speed_table(["nf4", "int4-g32"]).query("batch == 1")
    speeds = speeds.assign(median_ms=speeds["median_ms"] * slowdown)
    speeds.attrs["machine"] = {"Processor": processor, "Python": "3"}
    return speeds


def join_findings(chapter):
    return " ".join(" ".join(finding) for finding in chapter.findings)


def test_compare_errors_uses_shared_schemes(sweeps):
    base, tuned = (wb.summarize(errors).set_index("scheme")["sqnr_db"] for errors in sweeps.values())
    text = join_findings(compare_errors(sweeps))
    assert f"base keeps {(base - tuned).median():.1f} dB more SQNR than tuned" in text
    assert "b differs most" in text
    assert "lose the same" in join_findings(
        compare_errors({"x": sweeps["base"], "y": sweeps["base"].query("bits > 3")})
    )
    disjoint = {"x": sweeps["base"].query("bits == 3"), "y": sweeps["base"].query("bits > 3")}
    assert "no scheme to compare" in join_findings(compare_errors(disjoint))


def test_compare_speeds_uses_geometric_mean():
    runs = {
        "old": make_machine_speed_table("A", slowdown=[2, 8]),
        "new": make_machine_speed_table("B"),
        "same": make_machine_speed_table("A", [2.02, 8]),
    }
    text = join_findings(compare_speeds(runs))
    assert "new is 4.00x as fast as old" in text
    assert "old and same are level" in text
    other_shape = {"old": runs["old"], "new": runs["new"].assign(rows=7)}
    assert "no timing in common" in join_findings(compare_speeds(other_shape))


def test_conflicting_tables_form_separate_runs(sweeps):
    assert list(group_into_runs(list(sweeps.values()))) == ["run 1", "run 2"]
    assert list(group_into_runs([make_machine_speed_table("A"), make_machine_speed_table("B (znver4)")])) == [
        "A",
        "B",
    ]
    assert len(group_into_runs([make_machine_speed_table("A"), make_machine_speed_table("A", 2)])) == 2
    assert (
        len(
            group_into_runs(
                [sweeps["base"], make_machine_speed_table("A"), make_machine_speed_table("A"), sweeps["base"]]
            )
        )
        == 1
    )
    with pytest.raises(ValueError, match="its own label"):
        group_into_runs({"both": list(sweeps.values())})


def test_comparison_survives_parquet_round_trip(sweeps, tmp_path):
    runs = {
        "<old>": [sweeps["base"], make_machine_speed_table("A", 3)],
        "$new$": [sweeps["tuned"], make_machine_speed_table("B")],
    }
    wb.report(runs, tmp_path / "both.parquet")
    saved = [read_table(tmp_path / name) for name in ("both.parquet", "both-speeds.parquet")]
    page = wb.report(saved, tmp_path / "both.html").read_text(encoding="utf-8")
    assert "<old>" not in page
    text = html.unescape(page)
    assert re.findall("<h2>(.*)</h2>", text)[:4] == [
        "Findings",
        "Error, run against run",
        "Speed, run against run",
        "What differs between the runs",
    ]
    assert "$new$ is 3.00x as fast as <old>" in text
    assert "$new$: The Pareto front" in text
    assert re.search(r"<td>Processor</td>\s*<td>.*A</td>\s*<td>.*B</td>", text)
