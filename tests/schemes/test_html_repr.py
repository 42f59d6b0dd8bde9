import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

import workbench as wb
from workbench.plot.style import get_family_style
from workbench.schemes import PRESETS


def parse_tick_positions(card):
    svg = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]*)', card)[1]))
    return np.array(re.findall(r"M([\d.]+)", svg.find("{*}path").get("d")), float)


@pytest.mark.parametrize("name", [*PRESETS, "int3-allx1-asym", "e5m6", "lloyd2", "codebook[-1,0,3]-had32"])
def test_scheme_html_uses_family_color(name):
    scheme = wb.scheme(name)
    card = scheme._repr_html_()
    assert f"<b>{scheme}</b>" in card
    assert f"{scheme.bits}-bit" in card
    assert get_family_style(scheme.family).color in card


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("int4-g128-asym", "one bf16 for every 128 values, with a zero point"),
        ("mxfp4", "one e8m0 (floor rule) for every 32 values"),
        ("nvfp4", "times one f32 for the tensor"),
        ("q4_k", "itself quantized, with an offset, searched"),
        ("e4m3-128x128-stochastic-seed3", "every block of 128 x 128"),
        ("e4m3-stochastic-seed3", "stochastic, seed 3"),
    ],
)
def test_scheme_html_describes_options(name, text):
    assert text in wb.scheme(name)._repr_html_()


def test_level_axis_ticks_are_proportional_to_levels():
    positions = parse_tick_positions(wb.scheme("e2m1")._repr_html_())
    expected = [-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]
    np.testing.assert_allclose(12 * (positions - positions[0]) / np.ptp(positions) - 6, expected, atol=0.03)


def test_quantized_tensor_html_shows_bytes_and_fitted_levels():
    x = np.random.default_rng(0).standard_normal((8, 256), dtype=np.float32)
    card = wb.quantize(x, "int4-g32")._repr_html_()
    assert "8 x 256 as int4-g32" in card
    assert "4.5 bits a value" in card
    assert "1,152: codes 1,024, scales 128" in card
    assert len(parse_tick_positions(wb.quantize(x, "lloyd2-g32")._repr_html_())) == 4
