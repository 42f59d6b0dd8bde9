"""Matmuls and convolutions on the GPU, against int64 and float64 references."""

import itertools

import numpy as np
import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_identical, assert_linear_agrees
from tests.ops.matmul.checks import (
    BYTE_DTYPE_PAIRS,
    compute_reference_bit_matmul,
    compute_reference_matmul,
    make_random_bytes,
)
from tests.vectors import make_gaussian
from workbench.ops.matmul.programs import use_schedule_selector
from workbench_kernels.cuda import launcher
from workbench_kernels.cuda.gemm.schedules import Schedule

pytestmark = pytest.mark.usefixtures("gpu")


def to_gpu(array):
    return torch.from_numpy(array).cuda()


def assert_exact(actual, expected):
    assert_identical(actual, torch.from_numpy(expected.astype(np.int32)))


@pytest.mark.parametrize(("a_dtype", "b_dtype"), BYTE_DTYPE_PAIRS)
def test_int_matmul_is_exact_for_signed_and_unsigned(a_dtype, b_dtype):
    a, b = make_random_bytes((3, 333), a_dtype), make_random_bytes((333, 37), b_dtype, 1)
    assert_exact(wb.int_matmul(to_gpu(a), to_gpu(b)), compute_reference_matmul(a, b))


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 130, 2500), (13, 16, 128), (33, 70, 400), (150, 515, 300), (130, 770, 1100)],
    ids=str,
)
def test_int_matmul_is_exact_under_default_schedule(shape):
    m, n, k = shape
    a, b = make_random_bytes((m, k), np.uint8), make_random_bytes((n, k), np.int8, 1)
    assert_exact(wb.int_matmul(to_gpu(a), wb.prepack(to_gpu(b).T)), compute_reference_matmul(a, b.T))


SCHEDULES = [
    Schedule(16, 8, 1, 1, 1, 2),
    Schedule(32, 16, 2, 2, 2, 3),
    Schedule(16, 32, 4, 1, 2, 5),
    Schedule(16, 8, 4, 1, 1, 2, wgmma=True),
    Schedule(16, 64, 4, 2, 1, 3, wgmma=True),
    Schedule(16, 16, 8, 1, 2, 3, wgmma=True),
    Schedule(16, 16, 2, 2, 2, 3, gemv=True),
]


def skip_without_wgmma():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("wgmma needs sm_90")


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: str(tuple(schedule)))
def test_gemm_is_correct_under_explicit_schedules(schedule):
    if schedule.wgmma:
        skip_without_wgmma()
    a, b = make_random_bytes((139, 1100), np.int8), make_random_bytes((1100, 70), np.int8, 1)
    with use_schedule_selector(lambda problem: schedule):
        assert_exact(wb.int_matmul(to_gpu(a), to_gpu(b)), compute_reference_matmul(a, b))
        assert_linear_agrees(
            make_gaussian(35, 700, dtype=torch.bfloat16), wb.quantize(make_gaussian(70, 700), "int4-g32")
        )


def test_int_matmul_accepts_strided_and_misaligned_inputs():
    a, b = make_random_bytes((7, 200), np.uint8), make_random_bytes((64, 20), np.int8, 1)
    for view in (
        lambda t: t[:, 3:67],
        lambda t: t[::2, :128:2],
        lambda t: t.reshape(-1)[: 64 * 5].reshape(64, 5).T,
    ):
        assert_exact(wb.int_matmul(view(to_gpu(a)), to_gpu(b)), compute_reference_matmul(view(a), b))


@pytest.mark.parametrize("outputs", [20, 21])
@pytest.mark.parametrize(
    "epilogue",
    [
        None,
        wb.Wrap(),
        wb.FloorDivide(1000),
        wb.FloorDivide(7, clip=False),
        wb.Requantize(1e-3, 7),
        wb.ScaleToFloat(0.1),
    ],
    ids=repr,
)
def test_zero_points_biases_and_epilogues_match_cpu(epilogue, outputs):
    a = torch.from_numpy(make_random_bytes((5, 90), np.uint8))
    b = torch.from_numpy(make_random_bytes((90, outputs), np.int8, 1))
    by_row, by_column = torch.arange(5).view(5, 1) * 50, torch.arange(outputs) - 9
    for terms in [(3, -4, 1000), (by_row, by_column, by_column * 99), (0, 0, by_row)]:
        options = dict(zip(("a_zero_point", "b_zero_point", "bias"), terms, strict=True), epilogue=epilogue)
        gpu_options = {
            name: value.cuda() if torch.is_tensor(value) else value for name, value in options.items()
        }
        assert_identical(wb.int_matmul(a.cuda(), b.cuda(), **gpu_options), wb.int_matmul(a, b, **options))


def test_requantize_accepts_row_and_column_multipliers():
    a = torch.from_numpy(make_random_bytes((5, 90), np.uint8))
    b = torch.from_numpy(make_random_bytes((90, 21), np.int8, 1))
    for multiplier in (make_gaussian(5, 1) / 999, make_gaussian(21) / 999):
        actual = wb.int_matmul(a.cuda(), b.cuda(), epilogue=wb.Requantize(multiplier.cuda(), 100))
        assert_identical(actual, wb.int_matmul(a, b, epilogue=wb.Requantize(multiplier, 100)))


def test_matmul_accepts_empty_operands():
    for m, n, k in [(0, 3, 4), (3, 0, 4), (3, 4, 0)]:
        a, b = torch.ones(m, k, dtype=torch.uint8), torch.ones(k, n, dtype=torch.int8)
        assert_identical(wb.int_matmul(a.cuda(), b.cuda(), bias=2), wb.int_matmul(a, b, bias=2))
        assert_linear_agrees(make_gaussian(m, k), wb.quantize(make_gaussian(n, k), "int4"), make_gaussian(n))


def test_packed_matrix_unpacks_for_pickling():
    b = torch.from_numpy(make_random_bytes((150, 21), np.int8))
    _, (unpacked,) = wb.prepack(b.cuda()).__reduce__()
    assert_identical(unpacked, b)


@pytest.mark.parametrize("word_bits", [8, 16, 32, 64])
def test_bitpack_matches_cpu(word_bits):
    x = torch.from_numpy(make_random_bytes((5, 203), np.uint8) >> 5)
    assert_identical(wb.bitpack(x.cuda(), 3, word_bits).planes, wb.bitpack(x, 3, word_bits).planes)
    with pytest.raises(ValueError, match="2 bits hold 0 to 3, but x runs from 0 to 7"):
        wb.bitpack(x.long().cuda(), 2, word_bits)


@pytest.mark.parametrize("mode", ["and", "bipolar", "xnor"])
@pytest.mark.parametrize(("a_bits", "w_bits", "shape"), [(1, 1, (40, 70, 2048)), (2, 3, (5, 19, 1111))])
def test_bit_matmul_is_exact(mode, a_bits, w_bits, shape):
    m, n, k = shape
    a = make_random_bytes((m, k), np.uint8) >> 8 - a_bits
    w = make_random_bytes((n, k), np.uint8, 1) >> 8 - w_bits
    actual = wb.bit_matmul(wb.bitpack(to_gpu(a), a_bits), wb.bitpack(to_gpu(w), w_bits), mode)
    assert_exact(actual, compute_reference_bit_matmul(a, a_bits, w, w_bits, mode))


@pytest.mark.parametrize(("layout", "groups"), [("NCHW", 1), ("NHWC", 2), ("NCHW", 6)])
def test_int_conv2d_matches_cpu(layout, groups):
    x = torch.from_numpy(make_random_bytes((2, 6, 7, 6) if layout == "NHWC" else (2, 6, 6, 7), np.uint8))
    weight = torch.from_numpy(make_random_bytes((12, 6 // groups, 3, 2), np.int8, 1))
    options = {
        "stride": (2, 1),
        "padding": (1, 0, 2, 1),
        "dilation": (1, 2),
        "groups": groups,
        "layout": layout,
    }
    for zero_point in (0, 5, torch.arange(12) - 4):
        terms = options | {"x_zero_point": 9, "weight_zero_point": zero_point, "bias": torch.arange(12)}
        assert_identical(wb.int_conv2d(x.cuda(), weight.cuda(), **terms), wb.int_conv2d(x, weight, **terms))


WEIGHT_SCHEMES = [
    *("int2-g64", "int3-g24-asym", "int4-g128", "int4-g32-asym", "int5-4x16-f32", "int8", "int8-g100-asym"),
    *(
        "e4m3",
        "e5m2-g32-f16",
        "e2m0-g32",
        "mxfp4",
        "mxfp6",
        "mxint8",
        "nvfp4",
        "nf4",
        "nf4-2level",
        "q4_1",
        "q4_k",
    ),
    *("lloyd6-g32", "ternary", "binary", "int4-g4", "e5m6-g32", "int4-g32-had16"),
]


@pytest.mark.parametrize("name", WEIGHT_SCHEMES)
def test_linear_decodes_each_weight_scheme(name):
    assert_linear_agrees(
        make_gaussian(3, 203, seed=1), wb.quantize(make_gaussian(21, 203), name), make_gaussian(21)
    )


@pytest.mark.parametrize(
    ("dtype", "name"), list(itertools.product([torch.bfloat16, torch.float16], ["int4-g128", "nf4"])), ids=str
)
def test_linear_accepts_16_bit_inputs(dtype, name):
    for depth in (256, 200, 203):
        assert_linear_agrees(
            make_gaussian(2, 2, depth, dtype=dtype, seed=1), wb.quantize(make_gaussian(36, depth), name)
        )


@pytest.mark.parametrize(("rows", "outputs"), [(1, 200), (16, 200), (30, 40), (70, 520)])
def test_linear_is_correct_for_each_row_count(rows, outputs):
    q = wb.quantize(make_gaussian(outputs, 640), "int4-g128")
    assert_linear_agrees(make_gaussian(rows, 640, dtype=torch.bfloat16, seed=1), q, make_gaussian(outputs))


@pytest.mark.parametrize("name", ["e4m3", "e2m1", "e7m0", "e1m6", "e4m3-bias100", "int8", "int4"])
def test_linear_decodes_every_level_exactly(name):
    levels = torch.from_numpy(wb.scheme(name).levels())
    q = wb.quantize(levels.view(1, -1), name, scale="e8m0")
    assert torch.equal(wb.linear(torch.eye(len(levels)).cuda(), q.to("cuda")).cpu().T, q.dequantize())


@pytest.mark.parametrize("name", ["int8", "nf4"])
def test_float32_accuracy_holds_for_long_sums_of_positive_inputs(name):
    x, q = make_gaussian(3, 2048, seed=1).abs(), wb.quantize(make_gaussian(21, 2048).abs(), name, group=-1)
    actual = wb.linear(x.cuda(), q.to("cuda")).cpu().double()
    torch.testing.assert_close(actual, x.double() @ q.dequantize().double().T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["int2-g64", "int8-g32-asym", "nvfp4", "nf4", "q4_k", "int4-g4"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gemm_mainloop_decodes_each_weight_scheme(name, dtype):
    assert_linear_agrees(
        make_gaussian(35, 208, dtype=dtype, seed=1), wb.quantize(make_gaussian(70, 208), name)
    )


@pytest.mark.parametrize("row_count", [3, 40])
@pytest.mark.parametrize(
    ("name", "activations", "depth", "operand_type"),
    [
        ("int8", "int8", 272, "s8"),
        ("int4-g128", "int8-tensor", 272, "s8"),
        ("int6-g32-asym", "int8-g128", 272, "s8"),
        ("ternary", "int8", 272, "s8"),
        ("e4m3", "e4m3", 272, "e4m3"),
        ("e4m3-128x128-f32", "e4m3-g128", 272, "e4m3"),
        ("int4-g128", "int8", 203, "bf16"),
        ("int8-g128-asym", "int8", 272, "bf16"),
    ],
)
def test_quantized_activations_use_8_bit_tensor_cores(name, activations, depth, operand_type, row_count):
    x = make_gaussian(row_count, depth, dtype=torch.bfloat16, seed=1)
    q = wb.quantize(make_gaussian(70, depth), name)
    with launcher.record_launches() as launched:
        assert_linear_agrees(x, q, make_gaussian(70), activations)
    if operand_type != "e4m3" or torch.cuda.get_device_capability() >= (8, 9):
        assert launched[-1][0].options[0].decoding.operand_type == operand_type


def test_linear_propagates_infinity():
    x, q = torch.tensor([[torch.inf, 1.0], [1.0, 1.0]]), wb.quantize(torch.tensor([[1.0, 1.0]]), "mxfp4")
    assert wb.linear(x.cuda(), q.to("cuda")).tolist() == [[torch.inf], [2.0]]


def test_linear_custom_operator_matches_direct_call():
    x, q = make_gaussian(3, 203, seed=1).cuda(), wb.quantize(make_gaussian(21, 203), "int4-g128").to("cuda")
    actual = wb.linear(x.clone().requires_grad_(), q)
    assert actual.requires_grad
    assert_identical(actual.detach(), wb.linear(x, q))


@pytest.mark.usefixtures("real_gpu")
def test_linear_backward_is_straight_through():
    x = make_gaussian(3, 203, seed=1).cuda().requires_grad_()
    q = wb.quantize(make_gaussian(21, 203).cuda(), "int4-g128")
    wb.linear(wb.fake_quantize(x, "int8"), q).sum().backward()
    torch.testing.assert_close(x.grad, q.dequantize().sum(0).expand(3, -1))


def test_operations_reject_mixed_devices():
    x = make_gaussian(2, 32)
    q = wb.quantize(make_gaussian(4, 32), "int4")
    codes = torch.ones(4, 4, dtype=torch.uint8)
    for call in (
        lambda: wb.linear(x.cuda(), q),
        lambda: wb.linear(x, q.to("cuda")),
        lambda: wb.linear(x, q, make_gaussian(4).cuda()),
        lambda: wb.linear(x.cuda(), q.to("cuda"), make_gaussian(4)),
        lambda: wb.int_matmul(codes.cuda(), codes),
        lambda: wb.int_matmul(codes, codes.cuda()),
        lambda: wb.bit_matmul(wb.bitpack(codes, 1), wb.bitpack(codes.cuda(), 1)),
        lambda: wb.int_conv2d(codes[None, None].cuda(), codes[None, None]),
        lambda: wb.QuantizedTensor(q.scheme, q.shape, {**q.parts, "codes": q.parts["codes"].cuda()}),
    ):
        with pytest.raises(ValueError, match="Expected one device"):
            call()
