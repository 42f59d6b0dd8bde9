import itertools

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
from workbench.plot.labels import LineEndLabels
from workbench.plot.style import FAMILY_STYLES, get_family_style


def make_curve_table(names):
    return pd.DataFrame(
        [(name, x, x * index) for index, name in enumerate(names, 1) for x in (4, 1, 2)],
        columns=["scheme", "batch", "median_ms"],
    )


def test_curves_sorts_points_and_uses_family_colors_only_for_formats():
    ax = wb.plot.curves(make_curve_table(["nf4", "mxfp4", "mine"]), "batch", "median_ms", log="xy")
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[1, 2], [2, 4], [4, 8]])
    colors = [line.get_color() for line in ax.lines]
    assert colors[:2] == [get_family_style("code book").color, get_family_style("MX").color]
    assert colors[2] not in {style.color for style in FAMILY_STYLES.values()}
    assert ax.get_ylabel() == "median (ms)"


@pytest.mark.parametrize(
    "names", [INJECTION_NAMES, [f"int4-g{size}" for size in range(1, 301)]], ids=["3", "300"]
)
def test_curve_labels_do_not_overlap_or_leave_figure(names):
    ax = wb.plot.curves(make_curve_table(names), "batch", "median_ms")
    ax.figure.draw_without_rendering()
    (labels,) = ax.findobj(LineEndLabels)
    boxes = [text.get_window_extent() for text in labels.texts if text.get_visible()]
    assert len(boxes) >= min(len(names), 15)
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))
    assert all(ax.figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.corners())


def test_curves_reports_omitted_rows_and_rejects_duplicates():
    table = make_curve_table(["a", "b"]).astype({"median_ms": float})
    table.loc[[0, 4], "median_ms"] = np.nan, 0
    assert "axes: 1 row (a)" in get_plot_text(wb.plot.curves(table, "batch", "median_ms"))
    assert "axes: 2 rows (a, b)" in get_plot_text(wb.plot.curves(table, "batch", "median_ms", log="y"))
    with pytest.raises(ValueError, match="a has several rows with batch = 4"):
        wb.plot.curves(pd.concat([table, table]), "batch", "median_ms")
    with pytest.raises(ValueError, match="no column speed"):
        wb.plot.curves(table, "batch", "speed")


def test_ranking_of_large_sweep_shows_highest_and_lowest():
    errors = run_sweep(
        make_gaussian_tensors("ab"), formats=["int", "fp"], bits=range(2, 9), groups=range(16, 257, 16)
    )
    ranked = wb.summarize(errors).sort_values("sqnr_db", ascending=False, kind="stable")
    expected, ax = pd.concat([ranked.head(15), ranked.tail(15)]), wb.plot.ranking(errors)
    assert get_row_labels(ax) == list(expected["scheme"])
    assert [bar.get_width() for bar in ax.patches] == list(expected["sqnr_db"])
    assert [to_hex(bar.get_facecolor()) for bar in ax.patches] == [
        get_family_style(family).color for family in expected["family"]
    ]
    assert f"highest and lowest 15 of {len(ranked)}" in get_plot_text(ax)


def test_ranking_reports_failures():
    errors = sweep_edge_case_tensors()
    assert "Some tensors failed" in get_plot_text(wb.plot.ranking(errors))
    by_tensor = wb.plot.ranking(errors.query("scheme == 'int4-g32'"), by="tensor")
    assert "No figure, so not drawn: zeros, broken" in get_plot_text(by_tensor)
    with pytest.raises(ValueError, match="several rows"):
        wb.plot.ranking(errors, by="tensor")


def test_roofline_derives_ceilings_from_table():
    speeds = make_speed_table(["a"]).assign(bits=4)
    speeds.loc[speeds["batch"] == 32, "limit"] = "compute"
    ax = wb.plot.roofline(speeds)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[2, 2], [64, 64]])
    assert "memory, 2 GB/s" in get_plot_text(ax)  # half of the limit is 1 GB/s
    assert "float, 128 GOP/s" in get_plot_text(ax)
    with pytest.raises(ValueError, match="no timed product"):
        wb.plot.roofline(speeds.query("operation == 'quantize'"))


def test_column_plots_use_given_axes():
    table, speeds = make_curve_table(["nf4"]), make_speed_table(["a"]).assign(bits=4)
    axes = Figure().subplots(3)
    assert wb.plot.curves(table, "batch", "median_ms", ax=axes[0]) is axes[0]
    assert wb.plot.ranking(table, "median_ms", by="batch", ax=axes[1]) is axes[1]
    assert wb.plot.roofline(speeds, ax=axes[2]) is axes[2]
    assert all(ax.has_data() for ax in axes)
