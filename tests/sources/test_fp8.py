"""An fp8 checkpoint loads as its elements times their scales."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers import random_normal
from workbench.cli import main
from workbench.sources import load

FP8_BLOCK_128_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}
COMPRESSED_TENSORS_CONFIG = {
    "format": "float-quantized",
    "config_groups": {"g": {"weights": {"block_structure": [100, 64]}}},
}


def save_fp8_checkpoint(directory, shape, scales, suffix="weight_scale_inv", settings=None):
    codes = torch.from_numpy(random_normal(*shape)).to(torch.float8_e4m3fn)
    save_file({"experts.up.weight": codes}, directory / "model-1-of-2.safetensors")
    save_file({f"experts.up.{suffix}": scales}, directory / "model-2-of-2.safetensors")
    if settings:
        (directory / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return codes.float().numpy()


@pytest.mark.parametrize(
    ("shape", "counts", "block", "suffix", "settings"),
    [
        ((200, 300), (2, 3), (128, 128), "weight_scale_inv", FP8_BLOCK_128_CONFIG),
        ((200, 300), (2, 5), (100, 64), "weight_scale", COMPRESSED_TENSORS_CONFIG),
        ((576, 256), (5, 2), (128, 128), "scale", None),
        ((3, 200, 256), (3, 2, 2), (128, 128), "weight_scale_inv", FP8_BLOCK_128_CONFIG),
        ((3, 8, 8), (3,), (8, 8), "weight_scale", None),
        ((8, 8), (8,), (1, 8), "weight_scale", FP8_BLOCK_128_CONFIG),
        ((8, 16), (8, 1), (1, 16), "weight_scale", None),
        ((8, 16), (), (8, 16), "scale_weight", None),
    ],
)
def test_each_element_is_multiplied_by_its_block_scale(shape, counts, block, suffix, settings, tmp_path):
    scales = torch.rand(counts, generator=torch.Generator().manual_seed(0))
    codes = save_fp8_checkpoint(tmp_path, shape, scales, suffix, settings)
    scale_grid = scales.numpy().reshape(counts + (1,) * (len(shape) - len(counts)))
    expected = codes * np.kron(scale_grid, np.ones(block, np.float32))[..., : shape[-2], : shape[-1]]
    tensors = load(tmp_path, everything=True)
    assert tensors.restored == {"experts.up.weight": "float8_e4m3fn"}
    assert list(tensors.left_out) == [f"experts.up.{suffix}"]
    np.testing.assert_array_equal(tensors["experts.up.weight"], expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_e8m0_scales_are_decoded_as_exponents(dtype, tmp_path):
    codes = save_fp8_checkpoint(
        tmp_path, (1, 64), torch.tensor([[125, 128]], dtype=torch.uint8).view(dtype), "weight_scale"
    )
    np.testing.assert_array_equal(load(tmp_path)["experts.up.weight"], codes * np.repeat([0.25, 2], 32))


@pytest.mark.parametrize(
    ("counts", "settings"), [((2, 2), None), ((4, 4), FP8_BLOCK_128_CONFIG), ((2,), None), ((2, 2, 2), None)]
)
def test_ambiguous_block_shape_is_rejected(counts, settings, tmp_path):
    save_fp8_checkpoint(tmp_path, (200, 256), torch.ones(counts), settings=settings)
    with pytest.raises(ValueError, match="does not specify how the scales"):
        load(tmp_path)


def test_sweep_command_reports_dequantized_weights(tmp_path, capsys):
    save_fp8_checkpoint(tmp_path, (8, 64), torch.ones(()))
    options = ["--schemes", "int4-g32", "--no-benchmark", "--out", str(tmp_path / "r.csv")]
    assert main(["sweep", str(tmp_path), *options]) == 0
    assert "1 tensor came as float8_e4m3fn" in capsys.readouterr().out
