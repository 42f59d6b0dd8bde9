"""Every code and every tie of every small float, against ml_dtypes and gfloat."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
import torch

import workbench as wb
from tests import reference
from tests.helpers import FLOAT_FORMATS, assert_same_bits

ML_DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3-specials_ieee": ml_dtypes.float8_e4m3,
    "e3m4-specials_ieee": ml_dtypes.float8_e3m4,
}
GFLOAT_ROUNDING_MODES = {
    "nearest": gfloat.RoundMode.TiesToEven,
    "ties_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
}


def make_levels_ties_and_neighbors(name):
    """Return one row whose amax is the highest level, so that its scale is 1."""
    levels = wb.scheme(name).levels()
    points = np.concatenate([levels, levels[:-1] / 2 + levels[1:] / 2, np.float32([-0.0])])
    x = np.concatenate([points, np.nextafter(points, -np.inf), np.nextafter(points, np.inf)])
    return np.clip(x, levels[0], levels[-1])[None]


def to_gfloat_format(element):
    nan_count = {"none": 0, "nan": 1, "ieee": 2**element.mantissa_bits - 1}[element.specials]
    return gfloat.FormatInfo(
        "small",
        k=element.bits,
        precision=element.mantissa_bits + 1,
        bias=element.bias,
        is_signed=True,
        domain=gfloat.Domain.Extended if element.specials == "ieee" else gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=nan_count,
        has_subnormals=True,
        is_twos_complement=False,
    )


@pytest.mark.parametrize("name", ML_DTYPES)
def test_codes_and_values_equal_ml_dtypes(name):
    x = make_levels_ties_and_neighbors(name)
    q, expected = wb.quantize(x, name, scale="f32"), x.astype(ML_DTYPES[name])
    assert np.array_equal(q.parts["codes"], reference.pack_codes(expected.view(np.uint8), q.scheme.bits))
    assert_same_bits(q.dequantize(), expected)


@pytest.mark.parametrize("rounding", GFLOAT_ROUNDING_MODES)
@pytest.mark.parametrize("name", [*FLOAT_FORMATS, "e5m6", "e4m3-bias11", "e3m2-specials_nan"])
def test_values_equal_gfloat(name, rounding):
    x, element = make_levels_ties_and_neighbors(name), wb.scheme(name).element
    expected = gfloat.round_ndarray(
        to_gfloat_format(element), x.astype(float), GFLOAT_ROUNDING_MODES[rounding], sat=True
    )
    assert_same_bits(wb.quantize(x, name, scale="f32", rounding=rounding).dequantize(), expected)


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_dequantize_rejects_non_finite_codes(name):
    q = wb.quantize(torch.ones(1, 1), name)
    specials = np.flatnonzero(~np.isfinite(np.arange(256, dtype=np.uint8).view(ML_DTYPES[name])))
    for code in specials.tolist():
        parts = {**q.parts, "codes": torch.tensor([[code]], dtype=torch.uint8)}
        with pytest.raises(wb.NonFiniteError):
            wb.QuantizedTensor(q.scheme, q.shape, parts).dequantize()


def test_e4m3_saturates():
    x = np.float32([448, 464, 465, 511])
    assert wb.fake_quantize(x, "mxfp8").tolist() == [448] * 4


def test_codes_are_chosen_after_the_scale_is_rounded_up():
    q = wb.quantize(torch.full((32,), 5.0), "e4m3", scale="e8m0")
    assert q.parts["scales"].float().item() == 2**-6
    assert q.parts["codes"].view(torch.float8_e4m3fn).float().unique().tolist() == [320]
    assert q.dequantize().unique().tolist() == [5]
