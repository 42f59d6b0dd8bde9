import gguf
import numpy as np
import pytest
import torch

import workbench as wb
from tests.vectors import assert_same_bytes, load_vectors, make_gaussian
from workbench.interop.gguf import BLOCK_TYPES, from_bytes, to_bytes


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0"])
@pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning")
def test_to_bytes_matches_vectors(name):
    vectors = load_vectors("gguf_blocks")
    q = wb.quantize(vectors["x"], name.lower())
    assert_same_bytes(to_bytes(q), vectors[f"{name}_bytes"])
    assert_same_bytes(q.dequantize(), vectors[f"{name}_y"])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q4_K"])
def test_from_bytes_matches_vectors(name):
    vectors = load_vectors("gguf_blocks")
    q = from_bytes(vectors[f"{name}_bytes"], name)
    assert_same_bytes(q.dequantize(), vectors[f"{name}_y"])
    assert_same_bytes(to_bytes(q), vectors[f"{name}_bytes"])


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_bytes_equal_gguf_py(name):
    x = make_gaussian(300, 256, dtype=torch.bfloat16).float().numpy()  # coarse values tie often
    expected = gguf.quants.quantize(x, gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_array_equal(to_bytes(wb.quantize(x, name)), expected, strict=True)


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("shape", [(256,), (3, 37, 768)])
def test_gguf_py_decodes_our_bytes(name, shape):
    q = wb.quantize(make_gaussian(*shape).numpy(), name)
    data = to_bytes(q)
    assert data.nbytes == q.nbytes
    assert_same_bytes(gguf.quants.dequantize(data, gguf.GGMLQuantizationType[name.upper()]), q.dequantize())
    assert_same_bytes(from_bytes(data.tobytes(), name, shape).dequantize(), q.dequantize())


def test_empty_matrix_round_trips():
    assert from_bytes(to_bytes(wb.quantize(torch.ones(0, 64), "q4_0")), "q4_0").shape == (0, 64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_bytes(wb.quantize(torch.ones(2, 32), "int4")), "format must be .*, got 'int4'"),
        (lambda: to_bytes(wb.quantize(torch.ones(2, 64), "q4_0-g64")), "groups of 32"),
        (lambda: to_bytes(wb.quantize(torch.ones(2, 64), "q4_0-had32")), "no rotation"),
        (lambda: to_bytes(wb.quantize(torch.ones(2, 40), "q4_0")), "multiple of 32"),
        (lambda: to_bytes(wb.quantize(torch.ones(2, 576), "q4_k")), "multiple of 256"),
        (lambda: from_bytes(bytes(18), "q6_k"), "format must be .*, got 'q6_k'"),
        (lambda: from_bytes(bytes(19), "q4_0"), "multiple of 18"),
        (lambda: from_bytes(torch.ones(18), "q4_0"), "must be uint8"),
        (lambda: from_bytes(bytes(18), "q4_0", (2, 32)), "must have 36 bytes, got 18"),
        (lambda: from_bytes(b"\xff" * 18, "q4_0").dequantize(), "not a finite number"),
    ],
)
def test_gguf_rejects_invalid_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.hub
@pytest.mark.parametrize(("name", "ggml_db"), [("q4_k", 22.67), ("iq4_nl", 22.09)])
def test_scale_search_sqnr_is_at_least_that_of_ggml(name, ggml_db):
    summary = wb.summarize(wb.sweep("distilbert/distilgpt2", schemes=[name]))
    assert summary["sqnr_db"].item() >= ggml_db
