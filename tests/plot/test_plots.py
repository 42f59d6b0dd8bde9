import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

import workbench as wb
from tests.example_tables import (
    INJECTION_NAMES,
    make_gaussian_tensors,
    make_speed_table,
    run_sweep,
    sweep_edge_case_tensors,
)
from tests.plot.text_extraction import get_plot_text, get_row_labels
from workbench.plot.labels import PointLabels
from workbench.plot.style import get_family_style
from workbench.sweeps.summary import select_best_per_bit_budget

ERROR_PLOTS = [wb.plot.pareto, wb.plot.heatmap, wb.plot.tensors]


@pytest.fixture(scope="module")
def errors():
    return run_sweep(make_gaussian_tensors("abc"))


def get_pareto_labels(ax):
    ax.figure.draw_without_rendering()
    (labels,) = ax.findobj(PointLabels)
    return [text for text in labels.texts if text.get_visible()]


@pytest.mark.parametrize("plot", ERROR_PLOTS)
def test_plot_renders_png_or_uses_given_axes(plot, errors):
    assert plot(errors)._repr_png_().startswith(b"\x89PNG")
    ax = Figure().add_subplot()
    assert plot(errors, ax=ax) is ax
    assert ax.has_data()


def test_plotting_preserves_matplotlib_global_state():
    program = """
import sys, matplotlib
before = dict(dict.items(matplotlib.rcParams))
import workbench as wb
from tests.example_tables import make_speed_table
wb.plot.throughput(make_speed_table(["a"]))._repr_png_()
assert dict(dict.items(matplotlib.rcParams)) == before and "matplotlib.pyplot" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_pareto_points_match_summary(errors):
    summary, ax = wb.summarize(errors), wb.plot.pareto(errors)
    collections = [points for points in ax.collections if not points.get_label().startswith("_")]
    assert {points.get_label() for points in collections} == set(summary["family"])
    for points in collections:
        family_rows = summary[summary["family"] == points.get_label()]
        np.testing.assert_allclose(points.get_offsets(), family_rows[["bits_per_value", "sqnr_db"]])
        assert to_hex(points.get_facecolor()[0]) == get_family_style(points.get_label()).color
    assert {text.get_text() for text in get_pareto_labels(ax)} >= set(
        select_best_per_bit_budget(summary)["scheme"]
    )


@pytest.mark.parametrize("size", [(9, 5), (4, 1.5)])
@pytest.mark.parametrize(
    "grid",
    [
        {"schemes": ["nf4"]},
        {"schemes": ["nf4", "nvfp4", "int4-g32"]},
        {"formats": ["int", "fp"], "bits": range(2, 9), "groups": range(16, 257, 16)},
    ],
    ids=["one", "three", "hundreds"],
)
def test_pareto_labels_do_not_overlap_or_leave_axes(grid, size):
    ax = wb.plot.pareto(run_sweep(make_gaussian_tensors("a"), **grid), ax=Figure(size).add_subplot())
    boxes = [text.get_window_extent() for text in get_pareto_labels(ax)]
    assert boxes
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(ax.bbox.padded(2).contains(*corner) for box in boxes for corner in box.corners())


def test_plots_label_exact_schemes():
    exact = run_sweep({"ones": np.ones((4, 64), np.float32)}, schemes=["nf4"])
    ax = wb.plot.pareto(exact)
    assert np.isfinite(ax.collections[0].get_offsets()).all()
    assert "exact" in get_plot_text(ax)
    assert "exact" in get_plot_text(wb.plot.heatmap(exact))
    assert "Exact, so not drawn: 1 row (ones)" in get_plot_text(wb.plot.tensors(exact))


def test_plots_report_failed_tensors():
    errors = sweep_edge_case_tensors()
    assert "Hollow, as some tensors failed" in get_plot_text(wb.plot.pareto(errors))
    assert "* Some tensors failed" in get_plot_text(wb.plot.heatmap(errors))
    assert "Failed or all zeros, so not drawn: 7 rows" in get_plot_text(wb.plot.tensors(errors))
    broken = errors[errors["tensor"] == "broken"]
    assert "Not drawn, for want of a figure: 3 schemes" in get_plot_text(wb.plot.pareto(broken))
    assert "no figure" in get_plot_text(wb.plot.heatmap(broken))
    assert get_row_labels(wb.plot.tensors(broken)) == []


def test_heatmap_sorts_cells_by_bit_width_and_group_size():
    errors = run_sweep(make_gaussian_tensors("a"), formats=["int"], bits=[8, 3], groups=[-1, 128, 32])
    ax = wb.plot.heatmap(errors, "int")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["32", "128", "row"]
    assert get_row_labels(ax) == ["int3", "int8"]
    expected = errors.set_index("scheme").loc["int8-g128", "sqnr_db"]
    assert ax.collections[0].get_array()[1, 1] == pytest.approx(expected)


def test_plots_accept_unknown_family(errors):
    renamed = errors.replace({"family": {"int": "home-made"}})
    assert "home-made" in get_plot_text(wb.plot.pareto(renamed))
    assert get_row_labels(wb.plot.heatmap(renamed, "home-made"))[0] == "int2"


def test_tensors_plot_sorts_worst_tensor_first():
    tensors = make_gaussian_tensors(f"layer.{index}" for index in range(500))
    tensors["layer.321"][:, 0] = 8
    ax = wb.plot.tensors(run_sweep(tensors, schemes=["int4-row", "int6-row"]))
    assert "the worst 20 of 500" in get_plot_text(ax)
    assert len(get_row_labels(ax)) == 20
    assert get_row_labels(ax)[0] == "layer.321"


def test_tensor_names_are_not_parsed_as_mathtext():
    ax = wb.plot.tensors(run_sweep(make_gaussian_tensors(INJECTION_NAMES), schemes=["nf4"]))
    assert ax._repr_png_()  # invalid mathtext would raise
    assert {name.replace("\\$", "$") for name in get_row_labels(ax)} == set(INJECTION_NAMES)


@pytest.mark.filterwarnings("error")
def test_plot_escapes_missing_glyphs():
    ax = wb.plot.tensors(
        run_sweep(make_gaussian_tensors(["gewicht_ä", "权重", "two\nlines"]), schemes=["nf4"])
    )
    assert ax._repr_png_()
    assert set(get_row_labels(ax)) == {"gewicht_ä", "\\u6743\\u91cd", "two\\nlines"}


def test_throughput_uses_one_unit_for_speed_limit_and_dense():
    speeds = make_speed_table(["a", "b"])
    ax = wb.plot.throughput(speeds, "linear", batch=32)
    limits, bars = ([bar.get_width() for bar in group] for group in ax.containers[:2])
    assert bars == list(speeds.query("batch == 32")["gop_per_s"])
    assert limits == [128, 128]
    assert ax.collections[-1].get_segments()[0][0, 0] == 32
    assert "linear at batch 1" in get_plot_text(wb.plot.throughput(speeds))
    assert "values a second" in get_plot_text(wb.plot.throughput(speeds, "quantize"))


def test_throughput_reports_omitted_schemes():
    speeds = make_speed_table([f"s{index}" for index in range(300)])
    speeds.loc[speeds["scheme"] == "s7", ["median_ms", "status"]] = [np.nan, "wrong output"]
    ax = wb.plot.throughput(speeds)
    assert {"s0", "s299"} <= set(get_row_labels(ax))
    assert "Not timed (wrong output): s7" in get_plot_text(ax)
    assert "fastest and slowest 20 of 299 schemes" in get_plot_text(ax)


def test_plot_errors_list_valid_arguments(errors):
    speeds = make_speed_table(["a"])
    with pytest.raises(ValueError, match="it has int, int asym, float"):
        wb.plot.heatmap(errors, "posit")
    with pytest.raises(ValueError, match="it has quantize, linear"):
        wb.plot.throughput(speeds, "conv")
    with pytest.raises(ValueError, match=r"\[1, 32\]"):
        wb.plot.throughput(speeds, batch=7)
    with pytest.raises(ValueError, match=r"wb\.benchmark"):
        wb.plot.throughput(errors)
    for plot in ERROR_PLOTS:
        with pytest.raises(ValueError, match="no rows"):
            plot(errors[:0])
        with pytest.raises(ValueError, match=r"wb\.sweep"):
            plot(pd.DataFrame({"a": [1]}))
