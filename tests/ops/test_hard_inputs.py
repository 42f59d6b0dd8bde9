"""Degenerate groups, extreme magnitudes, odd shapes and strides, in every family of schemes."""

import os
import pickle

import numpy as np
import pytest
import torch

import workbench as wb
from tests import reference
from tests.helpers import REPRESENTATIVE_SCHEMES, assert_same_bits, random_normal
from workbench.ops.bitstream import pack_bits, unpack_bits

pytestmark = pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning")
parametrize_families = pytest.mark.parametrize("name", REPRESENTATIVE_SCHEMES)
FLOAT32_MAX = np.finfo(np.float32).max


def run_round_trip(x, name, **options):
    """Return the fake-quantized `x`, and assert that quantize followed by dequantize equals it."""
    dequantized = wb.fake_quantize(x, name, **options)
    assert_same_bits(wb.quantize(x, name, **options).dequantize(x.dtype), dequantized, f"{name} on {x.shape}")
    return dequantized


@parametrize_families
def test_round_trip_preserves_zeros(name):
    x = random_normal(8, 64)
    x[2] = 0
    assert not run_round_trip(x, name)[2].any()
    assert not run_round_trip(np.zeros((300, 64), np.float32), name).any()


def test_per_tensor_scale_preserves_sign_of_zero():
    assert not np.signbit(run_round_trip(np.zeros((300, 64), np.float32), "int8-tensor")).any()


@parametrize_families
def test_round_trip_preserves_shape(name):
    for shape in [(), (1,), (64,), (63,), (2, 3, 32), (0, 64), (4, 0), (7, 45), (700, 21), (3, 9001)]:
        assert run_round_trip(random_normal(*shape), name).shape == shape


@parametrize_families
def test_packed_and_fake_quantization_agree_for_any_block(name):
    for block in [(1, 1), (1, 7), (1, 21), (-1, -1), (16, 1), (5, 6)]:
        assert np.isfinite(run_round_trip(random_normal(700, 21), name, block=block)).all()


@parametrize_families
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input_raises_non_finite_error(name, value):
    for shape, position in [((7, 45), -1), ((300, 64), 9000)]:
        x = random_normal(*shape)
        x.flat[position] = value
        for operation in (wb.quantize, wb.fake_quantize):
            with pytest.raises(wb.NonFiniteError):
                operation(x, name)


@parametrize_families
def test_finite_input_stays_finite_or_raises_scale_overflow(name):
    mask_fill, both_extremes = random_normal(4, 64), random_normal(4, 64)
    mask_fill[1, 3], both_extremes[0, :2] = -FLOAT32_MAX, (FLOAT32_MAX, -FLOAT32_MAX)
    cases = [mask_fill, both_extremes, np.full((4, 64), FLOAT32_MAX), np.full((300, 64), -FLOAT32_MAX)]
    for x in cases + [
        random_normal(4, 64) * np.float32(magnitude) for magnitude in (1e-44, 1e-38, 1e-20, 1e7, 1e20, 1e37)
    ]:
        try:
            dequantized = run_round_trip(x, name)
        except wb.ScaleOverflowError:
            assert abs(x).max() > 1e4
        else:
            assert np.isfinite(dequantized).all()
            # TileKernels' scales have a lower bound, so its finest step is about 1e-15.
            assert abs(dequantized - x.astype(float)).max() <= 2.0 * float(abs(x).max()) + 1e-14


@parametrize_families
def test_quantized_tensor_pickles_and_reports_nbytes(name):
    q = wb.quantize(random_normal(7, 45), name)
    assert_same_bits(pickle.loads(pickle.dumps(q)).dequantize(), q.dequantize())
    assert q.nbytes == sum(part.nbytes for part in q.parts.values())
    assert q.parts["codes"].nbytes == 7 * -(-45 * q.scheme.bits // 8)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        *[("int4-g32", 4.5), ("int4-g32-asym", 4.625), ("int3-g64-asym", 3 + 19 / 64), ("mxfp6", 6.25)],
        *[("nf4", 4.5), ("q4_k", 4.5), ("q8_0", 8.5), ("nvfp4-1level", 4.5)],
    ],
)
def test_bits_per_value_includes_qparams(name, bits):
    assert wb.quantize(random_normal(8, 256), name).bits_per_value == bits


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30, reason="needs 12 GB of memory"
)
def test_element_count_above_int32_max():
    x = torch.from_numpy(np.zeros(2**31 + 64, np.int16)).view(torch.bfloat16)  # its pages stay untouched
    x[-1] = 1
    dequantized = wb.quantize(x, "int4-g32-e8m0").dequantize(x.dtype)
    assert dequantized[-1] == 1
    assert np.count_nonzero(dequantized.view(torch.int16).numpy()) == 1
    assert wb.sweep(x, schemes=["mxfp4"], progress=False)["signal_power"].item() == 1 / len(x)


def test_asymmetric_scheme_handles_all_positive_groups():
    ramp = np.linspace(5, 6, 32, dtype=np.float32)
    assert abs(run_round_trip(ramp, "int4-asym") - ramp).max() <= 0.2
    assert run_round_trip(np.full(32, 0.37, np.float32), "int4-asym") == pytest.approx(0.37, rel=2**-8)


@pytest.mark.parametrize(
    ("dtype", "magnitude"), [(torch.bfloat16, 0.02), (torch.half, 1e-5), (torch.float, 1e-8)]
)
def test_error_of_small_values_is_at_most_half_a_step(dtype, magnitude):
    x = torch.from_numpy(random_normal(8, 64) * magnitude).to(dtype)
    error = wb.quantize(x, "int8-f32").dequantize() - x
    assert (error.abs().amax(1) <= x.float().abs().amax(1) / 254).all()


def test_scale_underflow_warns_and_overflow_raises():
    with pytest.warns(wb.ScaleUnderflowWarning, match="f16"):
        assert not wb.fake_quantize(random_normal(8, 64) * 1e-8, "int8-f16").any()
    with pytest.raises(wb.ScaleOverflowError, match="f16"):
        wb.quantize(random_normal(8, 64) * 1e7, "int8-f16")


def test_float64_beyond_float32_range_raises_non_finite_error():
    with pytest.raises(wb.NonFiniteError, match="float32"):
        wb.quantize(np.array([1e300, 1]), "int4")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_output_saturates(dtype):
    max_value = torch.finfo(dtype).max
    for name in ("int4", "int4-asym"):
        assert (
            run_round_trip(torch.tensor([max_value, -max_value, 0.9 * max_value], dtype=dtype), name)
            .isfinite()
            .all()
        )


def test_result_is_independent_of_strides():
    x = random_normal(200, 136)
    tensor, original = torch.from_numpy(x), x.copy()
    read_only = np.broadcast_to(x[0], x.shape)
    field = np.rec.fromarrays([x, x.astype(np.int8)])["f0"]
    views = [x.T, x[::2], x[::-1, ::-1], x[1:, 3:], read_only, field, tensor.T, tensor[5:, :77].T]
    views += [tensor.bfloat16().T, tensor.double().T, tensor.view(4, 50, 136).permute(2, 0, 1)]
    for view in [*views, tensor[:, :1].expand(200, 9), torch.nn.Parameter(tensor)]:
        copy = view.detach().contiguous() if torch.is_tensor(view) else np.array(view, order="C")
        assert_same_bits(run_round_trip(view, "int4-g32"), run_round_trip(copy, "int4-g32"))
    run_round_trip(x, "int4-g32-had16")
    assert np.array_equal(x, original)


def test_partial_last_group_ignores_padding():
    x = random_normal(7, 45)
    scales = wb.quantize(x, "int4-g32-f32").parts["scales"]
    assert scales.shape == (7, 2)
    assert_same_bits(scales[:, 1], abs(x[:, 32:]).max(axis=1) / np.float32(7.5))


@pytest.mark.parametrize("group", [-1, 96, 128, "row", 2**70])
def test_group_spanning_the_row_has_one_scale(group):
    assert wb.quantize(random_normal(4, 96), "int4", group=group).parts["scales"].shape == (4, 1)


def test_ties_round_to_even_before_the_zero_point_is_added():
    q = wb.quantize(np.float32([0.5, 1.5, 2.5, -0.5, -1, 254]), "int8-asym")
    assert q.parts["zero_points"].tolist() == [1]
    assert q.parts["codes"].tolist() == [[1, 3, 3, 1, 0, 255]]


@pytest.mark.parametrize("count", [67, 70001])
@pytest.mark.parametrize("bits", range(1, 9))
def test_bit_packing_is_dense(bits, count):
    codes = (torch.arange(count) % 2**bits).to(torch.uint8)
    packed = pack_bits(codes, bits)
    assert len(packed) == -(-count * bits // 8)
    assert np.array_equal(packed, reference.pack_codes(codes.numpy()[None], bits)[0])
    assert torch.equal(unpack_bits(packed, bits, (count,)), codes)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([1.0, 2.0], TypeError, "torch tensor or a NumPy array"),
        (np.arange(4), TypeError, "floating-point"),
        (np.array(["a"]), TypeError, "floating-point"),
        (torch.ones(4, dtype=torch.complex64), TypeError, "floating-point"),
        (torch.ones(4).to(torch.float8_e4m3fn), TypeError, "float32"),
        (torch.ones(4, device="meta"), ValueError, "meta device and has no values"),
        (torch.eye(4).to_sparse(), ValueError, "to_dense"),
    ],
)
def test_unsupported_input_error_names_the_alternative(x, error, message):
    with pytest.raises(error, match=message):
        wb.fake_quantize(x, "int4")


@pytest.mark.parametrize("dtype", [None, torch.int8, torch.float8_e5m2, np.longdouble], ids=str)
def test_dequantize_rejects_unsupported_dtypes(dtype):
    with pytest.raises(TypeError, match="float32"):
        wb.quantize(random_normal(4), "int4").dequantize(dtype)


def test_constructor_rejects_mismatched_parts():
    q = wb.quantize(random_normal(4, 64), "int4-g32")
    with pytest.raises(ValueError, match="codes"):
        wb.QuantizedTensor(q.scheme, (8, 64), q.parts)
    with pytest.raises(ValueError, match="zero_points"):
        wb.QuantizedTensor(wb.scheme("int4-g32-asym"), q.shape, q.parts)


def test_unavailable_dtype_error_names_the_fix(monkeypatch):
    q = wb.quantize(random_normal(4, 64), "int4-g32")
    with pytest.raises(TypeError, match="'bfloat16', not 'bf16'"):
        q.dequantize("bf16")
    monkeypatch.setattr(np, "sctypeDict", {})  # as if ml_dtypes had never been imported
    with pytest.raises(TypeError, match="ml_dtypes"):
        q.dequantize(torch.bfloat16)
