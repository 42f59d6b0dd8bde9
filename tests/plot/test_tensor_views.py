import numpy as np
import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests.example_tables import make_gaussian_tensors, run_sweep
from tests.plot.text_extraction import get_plot_text, get_row_labels


@pytest.fixture
def x():
    return make_gaussian_tensors("x")["x"]


@pytest.mark.parametrize("plot", [wb.plot.histogram, wb.plot.close_up, wb.plot.error_map])
def test_view_shows_scheme_and_sqnr_and_uses_given_axes(plot, x):
    assert plot(x, "nf4")._repr_png_().startswith(b"\x89PNG")
    ax = Figure().add_subplot()
    assert plot(x, "nf4", ax=ax) is ax
    assert f"nf4, {run_sweep(x, schemes=['nf4'])['sqnr_db'][0]:.1f} dB" in get_plot_text(ax)


def test_histogram_shows_levels_and_values_clipped_by_floor_rule(x):
    def get_histogram_extent(scheme):
        ax = wb.plot.histogram(x, scheme)
        assert set(np.abs(ax.lines[0].get_xdata()[::3])) == {0, 0.5, 1, 1.5, 2, 3, 4, 6}
        positions, heights = ax.patches[0].get_xy().T
        return np.abs(positions[heights > 0]).max()

    assert 7.5 < get_histogram_extent("mxfp4") < 8.1
    assert 5.5 < get_histogram_extent("mxfp4-rceil") < 6.1


def test_close_up_rounds_each_value_to_level_of_its_group(x):
    levels, rounding_errors, points = wb.plot.close_up(x, "int3-g48-asym", around=(2, 200)).lines
    np.testing.assert_array_equal(points.get_xydata(), np.column_stack([range(128, 256), x[2, 128:]]))
    lefts, rights, heights = levels.get_xdata()[::3], levels.get_xdata()[1::3], levels.get_ydata()[::3]
    assert set(lefts) == {127.5, 143.5, 191.5, 239.5}
    amax = np.abs(x[2, 128:]).max()
    for column, dequantized in rounding_errors.get_xydata()[1::3]:
        assert (
            abs(dequantized) > amax
            or np.isclose(heights[(lefts < column) & (column < rights)], dequantized).any()
        )


def test_error_map_highlights_outlier_group(x):
    x[5, 70] = 50
    cells = wb.plot.error_map(x, "int4-g32").images[0].get_array()
    rows, columns = np.nonzero(cells > 6)
    assert set(rows) == {5}
    assert set(columns * 2 // 32) == {2}


def test_levels_plot_normalizes_fixed_and_fitted_levels(x):
    fitted, codebook = wb.quantize(x, "lloyd2-g32"), wb.scheme("codebook", levels=range(-8, 8))
    ax = wb.plot.levels(["int2-g32", fitted, codebook])
    first, second, _ = ([segment[0, 0] for segment in lines.get_segments()] for lines in ax.collections)
    assert first == [-1, -0.5, 0, 0.5]
    np.testing.assert_allclose(second, fitted.levels() / np.abs(fitted.levels()).max(), rtol=1e-6)
    assert get_row_labels(ax) == ["int2-g32", "lloyd2-g32", "codebook[-8,-7,…]-row"]
    assert len(wb.plot.levels("e2m1", log=True).collections[0].get_segments()) == 7
