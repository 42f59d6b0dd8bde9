import numpy as np
import pytest

import workbench as wb
from tests.example_tables import run_sweep
from workbench.analysis.tensor_analysis import MAX_SAMPLE_SIZE, TensorAnalyzer
from workbench.schemes import PRESETS

NON_PRESET_SCHEMES = [
    "int3-g20-asym",
    "int4-3x7",
    "int4-allx1",
    "lloyd3-g32",
    "nf4-2level",
    "deepspeed_int4-asym",
    "int4-g32-had32",
]


def make_heavy_tailed(*shape):
    return np.random.default_rng(0).standard_t(4, shape).astype(np.float32)


@pytest.mark.parametrize("name", [*PRESETS, *NON_PRESET_SCHEMES])
def test_normalized_elements_round_to_their_dequantized_level(name):
    analysis = TensorAnalyzer(make_heavy_tailed(2, 5, 300)).analyze(name)
    sample = analysis.sample
    nearest = analysis.levels[np.abs(sample.normalized[:, None] - analysis.levels).argmin(1)]
    is_close = np.isclose(nearest * sample.scale + sample.offset, sample.dequantized, rtol=1e-4, atol=1e-5)
    assert is_close.mean() > 0.98  # not all: some libraries divide by a scale before they round it


@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_metrics_match_sweep_and_error_map_matches_numpy(magnitude):
    x = magnitude * make_heavy_tailed(256, 640)
    analysis, row = TensorAnalyzer(x).analyze("int4-g32"), run_sweep(x, schemes=["int4-g32"]).iloc[0]
    for metric in ("sqnr_db", "mse", "max_error", "bits_per_value"):
        assert getattr(analysis, metric) == pytest.approx(row[metric], rel=1e-5, abs=0)
    squares = np.square(wb.fake_quantize(x, "int4-g32").astype(float) - x)
    np.testing.assert_allclose(analysis.cell_mse, squares.reshape(128, 2, 128, 5).mean((1, 3)), rtol=1e-5)
    assert len(analysis.sample.original) == MAX_SAMPLE_SIZE < x.size


def test_error_map_has_partial_edge_cells():
    x = make_heavy_tailed(131, 259)
    analysis, squares = TensorAnalyzer(x).analyze("nf4"), np.square(wb.fake_quantize(x, "nf4") - x)
    assert (analysis.cell_shape, analysis.cell_mse.shape) == ((2, 3), (66, 87))
    assert analysis.cell_mse[-1, -2:] == pytest.approx([squares[130, 255:258].mean(), squares[130, 258]])
    assert analysis.mse == pytest.approx(squares.mean(), rel=1e-5)


def test_segment_contains_requested_element():
    x = make_heavy_tailed(9, 300)
    x[7, 290] = -99
    analyzer = TensorAnalyzer(x)
    analysis = analyzer.analyze("nf4", analyzer.amax_index)
    assert analysis.segment_start == (7, 256)
    np.testing.assert_array_equal(analysis.segment.original, x[7, 256:])
    np.testing.assert_array_equal(analysis.segment.dequantized, wb.fake_quantize(x, "nf4")[7, 256:])
    with pytest.raises(ValueError, match="no value at row 9"):
        analyzer.analyze("nf4", (9, 0))


def test_analyzer_copies_its_input():
    x = make_heavy_tailed(4, 64)
    analyzer, expected = TensorAnalyzer(x), run_sweep(x, schemes=["nf4"])["sqnr_db"][0]
    x *= 2
    assert analyzer.analyze("nf4").sqnr_db == pytest.approx(expected)


@pytest.mark.parametrize(
    ("x", "error"),
    [(np.array([1, np.nan]), wb.NonFiniteError), (np.zeros((0, 4)), ValueError), (np.arange(4), TypeError)],
)
def test_analyzer_rejects_invalid_tensor(x, error):
    with pytest.raises(error):
        TensorAnalyzer(x)
