import pytest
import torch

import workbench as wb
from tests.vectors import assert_same_bytes, make_gaussian
from workbench.interop import from_torch, to_torch


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_elements_equal_torch_cast(name, dtype):
    x = make_gaussian(2, 5, 45)
    q = wb.quantize(x, name, scale="f32")
    elements, scales, _ = to_torch(q)
    assert (elements.dtype, scales.shape) == (dtype, (2, 5, 1))
    assert_same_bytes(elements, (x / scales).to(dtype))
    assert_same_bytes(elements.float() * scales, q.dequantize())


@pytest.mark.parametrize("scheme", ["e4m3-32x32-f32", "e5m2-tensor", "e2m1-g16", "mxfp6", "nvfp4"])
@pytest.mark.parametrize("shape", [(72,), (3, 20, 72), (0, 72)])
def test_to_torch_and_from_torch_round_trip(scheme, shape):
    q = wb.quantize(make_gaussian(*shape), scheme)
    assert_same_bytes(from_torch(*to_torch(q), scheme=scheme).dequantize(), q.dequantize())


def test_from_torch_accepts_transposed_elements_with_one_scale():
    elements = make_gaussian(8, 24).to(torch.float8_e4m3fn).T
    q = from_torch(elements, torch.tensor(0.3), scheme="e4m3", group="tensor", scale="f32")
    assert_same_bytes(q.dequantize(), elements.float() * 0.3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e, s, t: to_torch(wb.quantize(torch.ones(4), "int8")), "got int8"),
        (lambda e, s, t: to_torch(wb.quantize(torch.ones(4), "e4m3-bias8")), "standard e4m3"),
        (lambda e, s, t: to_torch(wb.quantize(torch.ones(4), "e4m3-had4")), "without rotation"),
        (lambda e, s, t: to_torch(wb.quantize(torch.ones(5), "mxfp4")), "whole bytes"),
        (lambda e, s, t: from_torch(e, s, scheme="mxfp8"), "must be torch.float8_e4m3fn with"),
        (lambda e, s, t: from_torch(e, s.T, t, scheme="nvfp4"), r"scales of shape \(4, 2\)"),
        (lambda e, s, t: from_torch(e, s.float(), t, scheme="nvfp4"), "got torch.float32"),
        (lambda e, s, t: from_torch(e, s, scheme="nvfp4"), "tensor_scale"),
        (lambda e, s, t: from_torch(e, s, torch.inf, scheme="nvfp4"), "finite float32"),
    ],
)
def test_torch_conversion_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(*to_torch(wb.quantize(make_gaussian(4, 32), "nvfp4")))
