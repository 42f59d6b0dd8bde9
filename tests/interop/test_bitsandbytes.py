import numpy as np
import pytest
import torch

import workbench as wb
from tests.vectors import assert_same_bytes, load_vectors, make_gaussian
from workbench.interop.bitsandbytes import dequantize_4bit, quantize_4bit

VECTORS = load_vectors("bitsandbytes_nf4")


def test_quantize_4bit_matches_vectors():
    packed, state = quantize_4bit(VECTORS["x"])
    assert_same_bytes(packed, VECTORS["q"][:, None])
    assert_same_bytes(state["absmax"], VECTORS["absmax"])
    assert_same_bytes(state["quant_map"], VECTORS["code"])
    assert_same_bytes(dequantize_4bit(packed, state), VECTORS["y"])


def test_nf4_preset_matches_vectors():
    q = wb.quantize(VECTORS["x"], "nf4")
    assert_same_bytes(q.parts["scales"][0], VECTORS["absmax"])
    assert_same_bytes(q.dequantize(), VECTORS["y"])


def test_double_quantization_matches_vectors():
    packed, state = quantize_4bit(VECTORS["x"], compress_statistics=True)
    assert_same_bytes(packed, VECTORS["q"][:, None])
    torch.testing.assert_close(state["nested_absmax"], VECTORS["dq_absmax2"])
    # Upstream's encoder misses the nearest table entry for one of these scales.
    assert (state["absmax"].int() - VECTORS["dq_absmax_q"]).abs().sum() <= 1
    upstream_state = {
        "absmax": VECTORS["dq_absmax_q"],
        "nested_absmax": VECTORS["dq_absmax2"],
        "nested_offset": VECTORS["dq_offset"],
        "nested_quant_map": VECTORS["dq_code"],
    }
    assert_same_bytes(dequantize_4bit(packed, state | upstream_state), VECTORS["dq_y"])


@pytest.mark.parametrize("double_quantize", [False, True])
@pytest.mark.parametrize("shape", [(0, 3), (7,), (30, 576), (16, 100)])
def test_blocks_span_the_flattened_tensor(double_quantize, shape):
    x = make_gaussian(*shape, dtype=torch.float16)
    y = dequantize_4bit(*quantize_4bit(x.numpy(), 128, double_quantize))
    assert isinstance(y, np.ndarray)
    assert_same_bytes(
        y, wb.fake_quantize(x.view(-1), "nf4-g128", scale_levels=1 + double_quantize).view(shape)
    )


def test_partial_last_block_stores_clamped_amax():
    packed, state = quantize_4bit(torch.zeros(67))
    assert_same_bytes(state["absmax"], torch.tensor([0, 1e-38]))
    assert packed.unique().tolist() == [0x77]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quant_type": "fp4"}, "quant_type must be .*, got 'fp4'"),
        ({"shape": (4, 65)}, "packed must be 130 values"),
        ({"blocksize": 32}, "absmax must be 8 values"),
        ({"blocksize": 48}, "blocksize must be .*, got 48"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"quant_map": torch.linspace(-1, 1, 16)}, "standard table"),
        ({"nested_absmax": torch.ones(1)}, "no 'nested_blocksize'"),
    ],
)
def test_dequantize_4bit_rejects_mismatched_state(change, message):
    packed, state = quantize_4bit(make_gaussian(4, 64))
    with pytest.raises(ValueError, match=message):
        dequantize_4bit(packed, state | change)
