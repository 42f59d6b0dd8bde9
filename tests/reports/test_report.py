import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import workbench as wb
from tests.example_tables import (
    INJECTION_NAMES,
    make_gaussian_tensors,
    make_speed_table,
    run_sweep,
    sweep_edge_case_tensors,
)
from workbench.reports.compose import compose_document
from workbench.reports.kinds import detect_table_kind
from workbench.reports.runs import group_into_runs
from workbench.schemes import PRESETS
from workbench.sweeps import Sweep
from workbench.sweeps.summary import select_best_per_bit_budget, select_schemes_to_benchmark


@pytest.fixture(scope="module")
def errors():
    return run_sweep(make_gaussian_tensors("abc"))


@pytest.fixture
def render_html(tmp_path):
    return lambda tables: wb.report(tables, tmp_path / "report.html").read_text(encoding="utf-8")


def join_findings(tables):
    (findings_block, *_) = compose_document(group_into_runs(tables)).sections[0].blocks
    return " ".join(f"{headline} {detail}" for headline, detail in findings_block.findings)


def test_html_report_is_self_contained(errors, render_html, tmp_path):
    text = render_html([make_speed_table(["int4-g32", "nf4"]), errors])
    assert re.findall("<h2>(.*)</h2>", text) == [
        "Findings",
        "The best scheme at each size",
        "The Pareto front",
        "Bit width and group size",
        "Tensor by tensor",
        "Throughput",
        "Tables",
        "What is missing",
        "How this was made",
    ]
    assert re.findall('alt="SQNR of ([^"]*)', text) == ["int", "int asym", "float"]
    assert set(re.findall(r'(?:src|href)="([^:"]*)', text)) == {"data"}
    assert not re.search(r"<script|<link|url\(|@import|\bnan\b", re.sub('src="[^"]*"', "", text))
    for expected in [errors.attrs["call"], *errors.attrs["machine"].values(), *errors["scheme"].unique()]:
        assert expected in html.unescape(text)
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


def test_report_accepts_single_table_without_attrs(render_html):
    errors = run_sweep(make_gaussian_tensors("a"), schemes=["nf4"])
    errors.attrs = {}
    assert "nf4 loses least" in render_html(errors)
    assert "no record of the machine" in render_html(errors)
    text = render_html(make_speed_table(["nf4"]))
    assert "<h2>Throughput" in text
    assert "Pareto" not in text


def test_report_explains_int8_activation_timings(render_html):
    speeds = make_speed_table(["nf4"]).tail(1)
    assert "no SQNR here counts" in render_html(speeds.assign(operation="linear_int8"))


def test_best_per_bit_budget_matches_brute_force(errors):
    summary = wb.summarize(errors)
    best = select_best_per_bit_budget(summary)
    assert best["budget_bits"].is_unique
    for budget in np.arange(2.5, 9.5, 0.5):
        expected = summary[summary["bits_per_value"] < budget + 0.005]["sqnr_db"].max()
        assert best[best["budget_bits"] <= budget]["sqnr_db"].iloc[-1] == expected


def test_large_sweep_benchmarks_presets_and_one_scheme_per_width(errors):
    summary = wb.summarize(errors)
    timed = summary[summary["scheme"].isin(select_schemes_to_benchmark(summary))]
    assert len(timed) <= 16
    assert set(timed["bits"]) == set(summary["bits"])
    assert set(timed["scheme"]) >= PRESETS.keys() & set(summary["scheme"])
    assert select_schemes_to_benchmark(summary[:3]) == list(summary["scheme"][:3])


def test_findings_match_table_values():
    tensors = make_gaussian_tensors(["a", "spiky", "c"])
    tensors["spiky"][:, 0] = 8
    errors = run_sweep(tensors, schemes=["int3-g32", "int4-g32", "int4-row", "int8-g32", "e4m3-g32"])
    sqnr_db = wb.summarize(errors).set_index("scheme")["sqnr_db"]
    findings = join_findings([errors, make_speed_table(["quick", "level", "slow"])])
    assert f"Within 4.5 bits a value, int4-g32 loses least. It gives {sqnr_db['int4-g32']:.1f} dB" in findings
    assert "Within 8.5 bits a value, int8-g32 loses least" in findings
    assert f"Smaller groups buy {sqnr_db['int4-g32'] - sqnr_db['int4-row']:.1f} dB" in findings
    assert "spiky suffers most" in findings
    assert "batch 32, quick is fastest: 2.00x" in findings
    assert "Of 3 schemes timed, 1 beat dense torch" in findings


def test_report_formats_limits_and_warns_when_exceeded(render_html):
    speeds = make_speed_table(["a"])
    speeds.attrs["limits"] = {"read_gb_per_s": 11.23}
    assert "<dt>Limit, read</dt><dd>11.2 GB/s</dd>" in render_html(speeds)
    assert "pass the measured hardware limit" not in render_html(speeds)
    assert "pass the measured hardware limit" in render_html(speeds.assign(share_of_limit=2.0))


def test_report_deduplicates_overlapping_sweeps(render_html):
    tensors = make_gaussian_tensors("ab")
    first, second = (run_sweep(tensors, schemes=["nf4", other]) for other in ("int4-g32", "int8-g32"))
    (run,) = group_into_runs([first, second]).values()
    assert len(run.merge_tables(detect_table_kind(first))) == 2 * 3
    text = render_html([first, second])
    assert "2 tensors · 4,096 values · 3 schemes swept" in text
    assert (text.count("wb.sweep("), text.count("<dt>Processor")) == (2, 1)


def test_report_marks_partial_sweep_until_finished(render_html):
    sweep = Sweep(make_gaussian_tensors("abc"), schemes=["nf4"])
    next(iter(sweep))
    partial_table = sweep.table()
    assert "It lacks 2 rows" in render_html(partial_table)
    assert "stopped" not in render_html([partial_table, sweep.finish(progress=False)])


def test_report_lists_failures_underflow_and_skipped_tensors(render_html):
    errors = sweep_edge_case_tensors()
    errors.loc[0, "flushed_blocks"] = 5
    errors.attrs["left_out"] = {"norm.weight": "not a matrix"}
    text = render_html(errors)
    for expected in [
        "4 of 12 error measurements failed",
        "Failed: non-finite input",
        "Failed: scale overflow",
        "5 blocks",
        "All zeros",
        "Left out: not a matrix",
        "norm.weight",
    ]:
        assert expected in text
    assert "3 of 3 error measurements failed" in render_html(errors[errors["tensor"] == "broken"])


def test_html_report_escapes_names(render_html):
    errors = run_sweep(make_gaussian_tensors(INJECTION_NAMES), schemes=["nf4"])
    errors.attrs.update(source="<script>", left_out={"<script>": "<script>"}, call="<script>")
    text = render_html(errors)
    assert "<script" not in text
    assert all(name in html.unescape(text) for name in INJECTION_NAMES)


def test_report_omits_absolute_paths(render_html, tmp_path):
    save_file(make_gaussian_tensors("ab"), tmp_path / "weights.safetensors")
    text = render_html(run_sweep(tmp_path / "weights.safetensors", schemes=["nf4"]))
    assert "weights.safetensors" in text
    assert str(tmp_path) not in text
    assert f"{Path.home()}/." not in text


@pytest.mark.parametrize("tables", [[], [pd.DataFrame({"a": [1]})], ["errors.csv"]])
def test_invalid_tables_preserve_existing_report(tables, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises((ValueError, TypeError), match=r"wb\.sweep"):
        wb.report(tables, path)
    assert path.read_text() == "old"
