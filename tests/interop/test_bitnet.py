import pytest
import torch
from transformers.integrations.bitnet import WeightQuant

import workbench as wb
from tests.vectors import make_gaussian


@pytest.mark.parametrize(("shape", "magnitude"), [((8, 50), 0.02), ((200, 300), 3.0), ((8, 50), 1e-5)])
def test_ternary_equals_transformers(shape, magnitude):
    x = make_gaussian(*shape) * magnitude
    with torch.compiler.set_stance("force_eager"):
        expected = WeightQuant.apply(x)
    # The mean's last bit depends on the order of summation.
    torch.testing.assert_close(wb.quantize(x, "ternary").dequantize(), expected, rtol=1e-6, atol=0)


def test_binary_is_the_sign_times_each_rows_mean_magnitude():
    x = make_gaussian(8, 50)
    expected = x.sign() * x.abs().mean(1, keepdim=True)
    torch.testing.assert_close(wb.quantize(x, "binary-f32").dequantize(), expected, rtol=1e-6, atol=0)
