"""Casts on the GPU are bit-identical to the CPU."""

import numpy as np
import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_casts_agree, assert_identical, assert_same_parts, create_edge_case_matrix
from tests.helpers import REPRESENTATIVE_SCHEMES, random_normal

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning"),
]


@pytest.mark.parametrize("name", REPRESENTATIVE_SCHEMES)
def test_cast_matches_cpu_on_ragged_shape(name):
    assert_casts_agree(create_edge_case_matrix(9, 203), name)


@pytest.mark.parametrize(
    "name",
    [
        "int4-g32",
        "int4-g128-asym",
        "int3-g24",
        "mxfp8",
        "mxfp8_e5m2",
        "mxfp6",
        "nvfp4",
        "nf4",
        "q4_0",
        "q4_1",
    ],
)
def test_vectorized_cast_matches_cpu_across_tiles(name):
    assert_casts_agree(create_edge_case_matrix(35, 384), name)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_cast_matches_cpu_for_each_dtype(dtype):
    for columns in (64, 45):
        assert_casts_agree(create_edge_case_matrix(7, columns).to(dtype), "int4-g32")


BLOCKS = [(1, 1), (1, 7), (1, 16), (1, 24), (1, 100), (1, 2049), (1, 17000), (1, -1), (-1, -1)]
BLOCKS += [(128, 1), (32, 32), (128, 128), (130, 136), (3, 5), (-1, 1), (-1, 48), (2, -1)]


@pytest.mark.parametrize(
    "shape", [(1, 1), (17,), (2, 3, 67), (135, 272), (2, 20011), (1, 40960), (4200, 3)], ids=str
)
def test_cast_matches_cpu_for_each_block_shape(shape):
    x = torch.from_numpy(random_normal(*shape))
    for block in BLOCKS:
        assert_casts_agree(x, "int4-asym", block=block)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "ternary", "int4-search"])
def test_order_dependent_statistics_match_cpu(name):
    x = create_edge_case_matrix(20, 1000).bfloat16().float().clamp(-3, 3)
    for block in [(3, 40), (1, 100)] + [(-1, -1)] * ("search" not in name):
        assert_casts_agree(x, name, block=block)


def test_importance_weighted_search_matches_cpu():
    assert_casts_agree(
        create_edge_case_matrix(6, 70), "int4-g32-search", torch.from_numpy(random_normal(70)).square()
    )


@pytest.mark.parametrize(
    "name",
    [
        "int4-toward_zero",
        "e2m1-ties_away",
        "e4m3-stochastic-seed7",
        "nf4-stochastic-seed0",
        "int4-asym-stochastic-seed0",
        *(f"{name}-stochastic-seed0" for name in ("nvfp4", "q4_1", "q4_k", "nf4-2level")),
    ],
)
def test_rounding_modes_match_cpu(name):
    assert_casts_agree(create_edge_case_matrix(9, 203), name, group=32)


def test_large_code_book_matches_cpu():
    assert_casts_agree(
        create_edge_case_matrix(9, 203), "codebook", levels=np.sinh(np.linspace(-3, 2, 200)), group=32
    )


@pytest.mark.parametrize(("size", "columns"), [(2, 64), (64, 203), (512, 1024), (4096, 8192 + 1365)])
def test_hadamard_rotation_matches_cpu(size, columns):
    assert_casts_agree(create_edge_case_matrix(5, columns), "int4-g32", rotate=size)


@pytest.mark.parametrize("name", ["int4", "e2m1", "e4m3-bias100"])
@pytest.mark.parametrize(
    ("scale", "exponents"), [("f32", (-150, 30)), ("f16", (-28, 15)), ("e8m0", (-140, 120))]
)
def test_cast_matches_cpu_across_scale_range(name, scale, exponents):
    x = random_normal(1024, 16) * np.exp2(np.linspace(*exponents, 1024))[:, None]
    x *= wb.scheme(name).levels()[-1] / 8
    assert_casts_agree(torch.from_numpy(x.astype(np.float32)), name, scale=scale)


def test_reciprocal_division_rounds_correctly_near_ties():
    """A plain multiplication by the reciprocal misrounds thousands of these values."""
    scales = np.random.default_rng(0).uniform(1, 2, (256, 1)).astype(np.float32)
    ties = (np.arange(-127, 127, dtype=np.float32) + 0.5) * scales
    x = np.hstack(
        [127.5 * scales, np.nextafter(ties, 999), ties, np.nextafter(ties, -999), scales.repeat(5, 1)]
    )
    assert_casts_agree(torch.from_numpy(x), "int8-f32")


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_fp8_cast_matches_cpu_with_and_without_hardware_conversion(simulator, name, architecture):
    bfloat16_values = torch.arange(-(1 << 15), 1 << 15, 5).short().view(torch.bfloat16).float()
    max_level = float(wb.scheme(name).levels()[-1])
    x = bfloat16_values[bfloat16_values.abs() <= max_level][:4096].view(-1, 32).clone()
    x[:, 0] = max_level
    simulator.architecture = architecture
    assert_casts_agree(x, name, group=32, scale="f32")


def test_quantized_tensors_move_copy_and_save(tmp_path):
    expected = wb.quantize(create_edge_case_matrix(9, 203), "nvfp4")
    q = expected.to("cuda")
    assert q.to("cuda") is q
    assert repr(q).endswith("on cuda:0)")
    assert q.tensor_scale == expected.tensor_scale
    assert_identical(q.dequantize(), q.to("cpu").dequantize())
    pytest.importorskip("safetensors")
    q.save(tmp_path / "q.safetensors")
    assert_same_parts(q, wb.load_quantized(tmp_path / "q.safetensors"))
