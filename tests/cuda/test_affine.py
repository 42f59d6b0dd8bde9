"""Affine quantization on the GPU matches the CPU."""

import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_identical, create_edge_case_matrix

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning"),
]


@pytest.mark.parametrize("rule", ["eager", "torch", "onnx"])
def test_affine_quantization_matches_cpu(rule):
    x = (create_edge_case_matrix(15, 96) * 4).round().view(3, 5, 96) / 8
    for shape, dtype in [((3, 5, 96), torch.uint8), ((1, 3, 7), torch.int8), ((0, 5, 4), torch.uint8)]:
        subtensor = x[tuple(map(slice, shape))]
        codes = wb.quantize_per_tensor(subtensor, 0.25, 3, dtype, rule)
        assert_identical(wb.quantize_per_tensor(subtensor.cuda(), 0.25, 3, dtype, rule), codes)
        assert_identical(
            wb.dequantize_per_tensor(codes.cuda(), 0.25, 3), wb.dequantize_per_tensor(codes, 0.25, 3)
        )
        for axis, size in enumerate(shape):
            qparams = torch.linspace(0.01, 0.5, size), torch.arange(size) - 9 * (dtype is torch.int8), axis
            codes = wb.quantize_per_channel(subtensor, *qparams, dtype, rule)
            assert_identical(
                wb.quantize_per_channel(subtensor.cuda(), qparams[0].cuda(), *qparams[1:], dtype, rule), codes
            )
            assert_identical(
                wb.dequantize_per_channel(codes.cuda(), *qparams), wb.dequantize_per_channel(codes, *qparams)
            )


def test_quantize_per_tensor_raises_on_nan():
    x = torch.ones(20000)
    x[12345] = torch.nan
    with pytest.raises(wb.NonFiniteError):
        wb.quantize_per_tensor(x.cuda(), 0.1, 0)


def test_quantize_per_tensor_saturates_on_quotient_overflow():
    x = torch.tensor([3e38, -3e38] * 4)
    assert_identical(
        wb.quantize_per_tensor(x.cuda(), 1e-5, 3, rule="onnx"), torch.tensor([255, 0] * 4).byte()
    )
