"""The adapters for other libraries' APIs, on CUDA tensors."""

import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_identical, assert_same_parts
from tests.vectors import make_gaussian
from workbench.interop import bitsandbytes, deepspeed, gguf, tilekernels, torch_dtypes

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    ("fmt", "block", "layout"),
    [
        ("e4m3", (1, 128), {}),
        ("e4m3", (128, 128), {"round_sf": True, "use_tma_aligned_col_major_sf": True}),
        ("e4m3", (128, 1), {}),
        (
            "e2m1",
            (32, 32),
            {"round_sf": True, "use_tma_aligned_col_major_sf": True, "use_packed_ue8m0": True},
        ),
        ("e5m6", (1, 160), {}),
    ],
)
def test_tilekernels_cast_matches_cpu(fmt, block, layout):
    x, special_format = make_gaussian(131, 160, dtype=torch.bfloat16), fmt if fmt == "e5m6" else None
    x[5, 1:] *= 1e-9  # e5m6 has its own rounding of subnormals
    expected, actual = (tilekernels.cast(tensor, fmt, block, **layout) for tensor in (x, x.cuda()))
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_identical(actual_part, expected_part)
        assert actual_part.stride() == expected_part.stride()
    dequantized = [tilekernels.cast_back(pair, "bf16", block, special_format) for pair in (actual, expected)]
    assert_identical(*dequantized)
    assert tilekernels.calc_diff(dequantized[0], x.cuda()) == pytest.approx(
        tilekernels.calc_diff(dequantized[1], x)
    )


@pytest.mark.parametrize(
    "name", ["ds_quantize_fp32", "ds_quantize_asym_fp16", "ds_sr_quantize_fp16", "ds_sr_quantize_asym_fp32"]
)
def test_deepspeed_in_place_quantizer_matches_cpu(name):
    x = make_gaussian(6, 40, dtype=torch.float16 if "fp16" in name else torch.float32)
    call, seed, on_gpu = getattr(deepspeed, name), [5] * ("_sr_" in name), x.cuda()
    assert call(on_gpu, 3, 4, *seed) is on_gpu
    assert_identical(on_gpu, call(x, 3, 4, *seed))


@pytest.mark.parametrize(
    ("bits", "kind"), [(4, deepspeed.Symmetric), (4, deepspeed.Asymmetric), (8, deepspeed.Asymmetric)]
)
def test_deepspeed_packed_quantizer_matches_cpu(bits, kind):
    x = make_gaussian(6, 30)
    expected, actual = (deepspeed.quantize(tensor, 4, bits, kind) for tensor in (x, x.cuda()))
    for actual_part, expected_part in zip(actual, expected, strict=True):
        assert_identical(actual_part, expected_part)
    assert_identical(*(deepspeed.dequantize(*pair, 4, bits, kind) for pair in (actual, expected)))


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_4bit_matches_cpu(nested):
    x = make_gaussian(7, 45)
    expected, actual = (bitsandbytes.quantize_4bit(tensor, 64, nested) for tensor in (x, x.cuda()))
    assert_identical(actual[0], expected[0])
    assert_identical(actual[1]["absmax"], expected[1]["absmax"])
    assert_identical(bitsandbytes.dequantize_4bit(*actual), bitsandbytes.dequantize_4bit(*expected))


def test_gguf_bytes_match_cpu():
    q = wb.quantize(make_gaussian(3, 64), "q4_0")
    data = gguf.to_bytes(q.to("cuda"))
    assert_identical(data, gguf.to_bytes(q))
    assert_same_parts(gguf.from_bytes(data, "q4_0"), q)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp6"])
def test_torch_dtypes_round_trip_on_gpu(name):
    q = wb.quantize(make_gaussian(3, 64), name)
    assert_same_parts(torch_dtypes.from_torch(*torch_dtypes.to_torch(q.to("cuda")), scheme=name), q)


def test_cast_back_rejects_mixed_devices():
    codes, scales = tilekernels.cast(make_gaussian(4, 32), "e4m3", (1, 32))
    with pytest.raises(ValueError, match="codes on cuda:0 and scales on cpu"):
        tilekernels.cast_back((codes.cuda(), scales), "fp32", (1, 32))
