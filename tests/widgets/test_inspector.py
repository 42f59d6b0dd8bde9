import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

import workbench as wb
from tests.example_tables import INJECTION_NAMES, make_gaussian_tensors, run_sweep


@pytest.fixture
def tensors():
    tensors = make_gaussian_tensors(["first", "second", "<b>broken"])
    tensors["second"][:, 0] = 9
    tensors["<b>broken"][0, 0] = np.inf
    return tensors


def measure_sqnr_db(tensor, scheme):
    return run_sweep(tensor, schemes=[scheme])["sqnr_db"][0]


def get_pixels(inspector):
    inspector.wait()
    return np.asarray(Image.open(io.BytesIO(inspector.picture.value)).convert("RGB"))


@pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning")
def test_inspector_metrics_match_sweep_after_each_control_change(tensors):
    inspector = wb.explore(tensors)
    images = {bytes(inspector.picture.value)}
    steps = [
        (inspector.bits, 3, "int3-g32"),
        (inspector.group, -1, "int3-row"),
        (inspector.format, "int-asym", "int3-row-asym"),
        (inspector.tensor, "second", "int3-row-asym"),
        (inspector.scale, "e4m3", "int3-row-asym-e4m3"),
        (inspector.format, "fp", "e2m0-row-e4m3"),
        (inspector.bits, 8, "e4m3-row-e4m3"),
        (inspector.exponent, 5, "e5m2-row-e4m3"),
        (inspector.scale, "e8m0 even", "e5m2-row-e8m0-even"),
        (inspector.format, "int-asym", "int8-row-asym"),  # int-asym has no such scale rule
        (inspector.format, "q4_k", "q4_k"),
        (inspector.format, "int", "int4-g32"),  # the preset's scale search is not inherited
        (inspector.rounding, "stochastic", "int4-g32-stochastic"),
        (inspector.rotation, 32, "int4-g32-had32-stochastic"),
        (inspector.rounding, "nearest", "int4-g32-had32"),
        (inspector.search, True, "int4-g32-search-had32"),
        (inspector.name, "codebook[-1,0,0.5]-g24", "codebook[-1,0,0.5]-g24"),
        (inspector.group, (32, 32), "codebook[-1,0,0.5]-32x32"),
    ]
    for control, value, expected in steps:
        control.value = value
        row = run_sweep(tensors[inspector.tensor.value], schemes=[expected]).iloc[0]
        assert inspector.scheme == wb.scheme(expected) == wb.scheme(inspector.name.value)
        assert f"{row['sqnr_db']:.1f} dB" in inspector.readout.value
        assert f"{row['bits_per_value']:.3f}" in inspector.readout.value
        images.add(bytes(inspector.picture.value))
    assert len(images) == len(steps) + 1


def test_inspector_disables_controls_fixed_by_format(tensors):
    inspector = wb.explore(tensors)
    for name in inspector.format.options:
        inspector.format.value = name
        assert (
            inspector.bits.disabled
            == inspector.group.disabled
            == (name not in ("int", "int-asym", "fp", "lloyd"))
        )
        for bits in [] if inspector.bits.disabled else [inspector.bits.min, inspector.bits.max]:
            inspector.bits.value = bits
            assert inspector.scheme.bits == bits
        assert "SQNR" in inspector.readout.value
        assert (inspector.format.value, inspector.bits.value) == (name, inspector.scheme.bits)
        assert inspector.group.value in (inspector.scheme.group, inspector.scheme.block)


def test_inspector_image_is_independent_of_history(tensors):
    inspector = wb.explore(tensors, "e5m2-g8-f32", pins=["nf4", "ternary"])
    inspector.zoom.value, inspector.close_up.value = True, "largest value"
    inspector.zoom.value, inspector.close_up.value = False, "middle row"
    inspector.unpin("ternary")
    inspector.tensor.value, inspector.scheme = "second", "int3-g64"
    np.testing.assert_array_equal(
        get_pixels(inspector), get_pixels(wb.explore(tensors, "int3-g64", tensor="second", pins=["nf4"]))
    )


def test_inspector_pareto_gap_matches_default_sweep(tensors):
    inspector = wb.explore(tensors, "int4-g32")
    for name in ("first", "second"):
        inspector.tensor.value = name
        inspector.wait()
        rows = run_sweep(tensors[name]).set_index("scheme").query("bits_per_value < 4.505")["sqnr_db"]
        assert f"{rows.max() - rows['int4-g32']:.1f} dB short" in inspector.readout.value
        assert f"of {rows.idxmax()}," in inspector.readout.value
    inspector.scheme = rows.idxmax()
    assert "on the front" in inspector.readout.value


def test_inspector_pins_update_with_tensor_and_restore_scheme(tensors):
    inspector = wb.explore(tensors | {"huge": tensors["first"] * 1e12}, pins=["q4_0"])
    inspector.pin_button.click()
    inspector.pin("q4_0")
    inspector.bits.value = 6
    assert inspector.pins == [wb.scheme("q4_0"), wb.scheme("int4-g32")]
    for name in ("first", "second"):
        inspector.tensor.value = name
        pinned, current = (measure_sqnr_db(tensors[name], scheme) for scheme in ("int4-g32", "int6-g32"))
        expected = f"int4-g32: {pinned:.1f} dB, 4.500 bits, {pinned - current:+.1f} dB and -2.000 bits"
        assert expected in inspector._repr_mimebundle_()["text/plain"]
    inspector.tensor.value = "huge"
    assert "q4_0: fails: The input is too large for f16" in inspector._repr_mimebundle_()["text/plain"]
    inspector._pins[1].select_button.click()
    inspector._pins[0].remove_button.click()
    assert inspector.pins == [inspector.scheme] == [wb.scheme("int4-g32")]
    assert inspector.bits.value == 4


@pytest.mark.parametrize(
    ("control", "invalid_value", "expected", "valid_value"),
    [
        ("tensor", "<b>broken", "&lt;b&gt;broken: non-finite input", "first"),
        ("name", "int99", "Unknown format", "int4"),
        ("source", "./absent.safetensors", "does not exist", "tensors"),
    ],
)
def test_inspector_shows_error_until_input_is_valid(tensors, control, invalid_value, expected, valid_value):
    inspector = wb.explore(tensors)
    getattr(inspector, control).value = invalid_value
    assert expected in inspector.readout.value
    assert not inspector.picture.value
    assert "image/png" not in inspector._repr_mimebundle_()
    if control != "name":
        inspector.bits.value = 5
        assert expected in inspector.readout.value
    getattr(inspector, control).value = valid_value
    assert inspector.picture.value
    assert inspector.picture.layout.display is None


def test_inspector_reloads_same_tensor_name_from_new_source(tensors, tmp_path):
    save_file({"first": tensors["second"]}, tmp_path / "other.safetensors")
    inspector = wb.explore(tensors)
    inspector.source.value = str(tmp_path / "other.safetensors")
    assert list(inspector.tensor.options) == ["first"]
    assert f"{measure_sqnr_db(tensors['second'], 'int4-g32'):.1f} dB" in inspector.readout.value


@pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning")
def test_inspector_reports_scale_underflow(tensors):
    tensors["first"][:2] *= 1e-12
    assert (
        "About 25% of the values are in blocks too small for f16" in wb.explore(tensors, "q4_0").readout.value
    )


@pytest.mark.parametrize(
    "tensor",
    [
        torch.linspace(-1, 1, 5),
        torch.tensor(2.0),
        torch.zeros(3, 40),
        torch.ones(3, 64),
        torch.linspace(-1, 1, 42).reshape(2, 3, 7).bfloat16(),
        torch.nn.Parameter(torch.linspace(-1e30, 1e30, 600).reshape(20, 30).T),
    ],
    ids=["vector", "scalar", "zeros", "exact", "bf16 in three dimensions", "huge transposed parameter"],
)
def test_inspector_renders_edge_case_tensors_without_mutation(tensor):
    before = tensor.clone()
    inspector = wb.explore({INJECTION_NAMES[1]: tensor}, "nf4", pins=["int4"])
    inspector.zoom.value = True
    assert "image/png" in inspector._repr_mimebundle_(), inspector.readout.value
    assert torch.equal(tensor, before)


def test_explore_rejects_invalid_arguments(tensors):
    with pytest.raises(ValueError, match="no tensor 'third'"):
        wb.explore(tensors, tensor="third")
    with pytest.raises(ValueError, match="meta"):
        wb.explore(tensors, device="meta")


def test_inspector_mimebundle_has_widget_and_static_image():
    bundle = wb.explore()._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert "SQNR" in bundle["text/plain"]
