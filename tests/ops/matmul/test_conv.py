"""int_conv2d against a float64 convolution, which is exact at these sizes."""

import pickle

import numpy as np
import pytest
import torch

import workbench as wb
from workbench.ops.arrays import make_contiguous

LAYOUTS = ["NCHW", "NHWC"]


def make_codes(shape, dtype, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape, dtype)


def compute_reference_conv(
    x, weight, x_zero_point=0, weight_zero_point=0, bias=0, padding=(0, 0, 0, 0), **options
):
    top, left, bottom, right = padding
    centered = np.pad(x - np.float64(x_zero_point), [(0, 0), (0, 0), (top, bottom), (left, right)])
    filters = weight.astype(np.float64) - np.reshape(weight_zero_point, (-1, 1, 1, 1))
    sums = torch.nn.functional.conv2d(torch.from_numpy(centered), torch.from_numpy(filters), **options)
    return sums.numpy().astype(np.int64) + np.reshape(bias, (-1, 1, 1))


def convolve(layout, x, weight, **options):
    """Convolve in `layout`, taking and returning NCHW arrays."""
    if layout == "NCHW":
        return wb.int_conv2d(x, weight, **options)
    result = wb.int_conv2d(np.ascontiguousarray(x.transpose(0, 2, 3, 1)), weight, layout=layout, **options)
    assert result.flags.c_contiguous
    return result.transpose(0, 3, 1, 2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "options"),
    [
        pytest.param((2, 33, 67, 45), (24, 33, 1, 1), {}, id="pointwise"),
        pytest.param((2, 8, 12, 12), (24, 8, 1, 1), {"stride": 2, "padding": (1, 0, 0, 1)}, id="strided 1x1"),
        pytest.param((2, 3, 47, 53), (24, 3, 7, 7), {"stride": 2, "padding": (3, 3, 3, 3)}, id="stem"),
        pytest.param((1, 130, 6, 7), (300, 130, 3, 3), {"padding": (1, 1, 1, 1)}, id="deep"),
        pytest.param((1, 5, 20, 31), (24, 5, 2, 3), {"stride": (1, 5), "dilation": (3, 2)}, id="dilated"),
        pytest.param((3, 6, 6, 9), (72, 2, 3, 2), {"groups": 3, "padding": (0, 2, 2, 0)}, id="grouped"),
        pytest.param((3, 6, 6, 4), (72, 2, 1, 1), {"groups": 3}, id="grouped 1x1"),
        pytest.param((2, 37, 31, 30), (37, 1, 3, 3), {"groups": 37, "padding": (1, 1, 1, 1)}, id="depthwise"),
        pytest.param((1, 20, 13, 9), (20, 1, 5, 5), {"groups": 20, "stride": 2}, id="depthwise 5x5"),
        pytest.param((3, 17, 8, 70), (17, 1, 2, 3), {"groups": 17, "dilation": 2}, id="depthwise 2x3"),
        pytest.param((2, 8, 9, 9), (4, 2, 3, 3), {"groups": 4, "stride": 2}, id="narrow groups"),
    ],
)
def test_int_conv2d_is_exact(layout, x_shape, weight_shape, options):
    x, weight, out_channels = (
        make_codes(x_shape, np.uint8),
        make_codes(weight_shape, np.int8, 1),
        weight_shape[0],
    )
    terms = {
        "x_zero_point": 77,
        "weight_zero_point": make_codes(out_channels, np.int8, 2),
        "bias": make_codes(out_channels, np.int16, 3),
    }
    result = convolve(layout, x, weight, **terms, **options)
    assert result.dtype == np.int32
    np.testing.assert_array_equal(result, compute_reference_conv(x, weight, **terms, **options))


@pytest.mark.parametrize(("layout", "groups"), [("NCHW", 1), ("NHWC", 1), ("NCHW", 24), ("NHWC", 24)])
def test_int_conv2d_requantizes_per_channel_with_signed_images_and_unsigned_filters(layout, groups):
    x, weight = make_codes((2, 24, 12, 12), np.int8), make_codes((24, 24 // groups, 3, 3), np.uint8, 1)
    options = {"x_zero_point": -9, "weight_zero_point": 120, "padding": (1, 2, 1, 0), "groups": groups}
    sums = compute_reference_conv(x, weight, bias=500, **options)
    multipliers = (np.linspace(20, 90, 24) / sums.std()).astype(np.float32)
    expected = np.clip(np.rint(sums.astype(np.float32) * multipliers[:, None, None]) + 100, 0, 255)
    result = convolve(layout, x, weight, bias=500, epilogue=wb.Requantize(multipliers, 100), **options)
    assert result.dtype == np.uint8
    np.testing.assert_array_equal(result, expected)


def test_packed_filters_are_a_picklable_copy_for_both_layouts():
    x, weight = make_codes((2, 8, 12, 12), np.uint8), make_codes((24, 8, 3, 3), np.int8, 1)
    bias = np.arange(24)
    expected, packed = (
        compute_reference_conv(x, weight, bias=bias, padding=(1, 1, 1, 1)),
        wb.prepack_conv2d(weight),
    )
    weight[:] = 0
    for filters in (packed, pickle.loads(pickle.dumps(packed))):
        for layout in LAYOUTS:
            np.testing.assert_array_equal(convolve(layout, x, filters, padding=1, bias=bias), expected)


def test_int_conv2d_accepts_views_and_empty_batches():
    x, weight, bias = (
        make_codes((2, 8, 24, 12), np.uint8),
        make_codes((24, 8, 1, 1), np.int8, 1),
        np.arange(24),
    )
    view = torch.from_numpy(x)[:, :, ::2].mT
    assert torch.equal(
        wb.int_conv2d(view, weight, bias=bias),
        torch.tensor(compute_reference_conv(view.numpy(), weight, bias=bias)),
    )
    assert wb.int_conv2d(x[:0], weight, stride=2).shape == (0, 24, 12, 6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": np.zeros((1, 4, 5, 5), np.float32)}, TypeError, "x must be uint8 or int8"),
        ({"x": np.zeros((4, 5, 5), np.uint8)}, ValueError, "four axes"),
        ({"weight": np.zeros((6, 4, 0, 3), np.int8)}, ValueError, "no empty axis"),
        ({"layout": "NHWC"}, ValueError, "5 channels as NHWC"),
        ({"layout": "CHWN"}, ValueError, "layout must be"),
        ({"groups": 4}, ValueError, "divides 6 outputs"),
        ({"stride": 0}, ValueError, "stride must be"),
        ({"padding": (1, 1, 1)}, ValueError, "one, two or four"),
        ({"padding": "same"}, ValueError, "padding must be"),
        ({"dilation": 3}, ValueError, r"spans \(7, 7\)"),
        ({"x_zero_point": 256}, ValueError, "from 0 to 255"),
        ({"x_zero_point": np.arange(6)}, ValueError, "x_zero_point must be one number"),
        ({"bias": np.arange(5)}, ValueError, r"shape \(6,\)"),
        ({"bias": 2**31 - 9}, OverflowError, "could overflow int32"),
    ],
)
def test_int_conv2d_rejects_invalid_arguments(options, error, message):
    valid_arguments = {"x": np.zeros((1, 4, 5, 5), np.uint8), "weight": np.zeros((6, 4, 3, 3), np.int8)}
    with pytest.raises(error, match=message):
        wb.int_conv2d(**valid_arguments | options)


@pytest.mark.parametrize("shape", [(1, 3, 5, 7), (2, 3, 5, 7), (2, 17, 19, 23), (2, 1, 70, 70)])
@pytest.mark.parametrize("axes", [(0, 2, 3, 1), (0, 3, 1, 2), (1, 0, 3, 2)])
def test_make_contiguous_copies_permuted_images(shape, axes):
    images = torch.from_numpy(make_codes(shape, np.int8)).permute(axes)
    result = make_contiguous(images)
    assert result.is_contiguous()
    assert torch.equal(result, images)
