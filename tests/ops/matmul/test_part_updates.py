"""In-place changes to a quantized tensor's parts invalidate its prepacked weights."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import workbench as wb
from tests.helpers import random_normal
from workbench.interop.torch_dtypes import from_torch, to_torch
from workbench.ops.matmul.linear import get_packed_weights
from workbench.ops.rows import dequantize_rows


def view_bytes(part):
    return part.reshape(-1).view(torch.uint8)


# Each takes a part, and returns a function that overwrites it. Aliases are created before the first call.
WRITERS = {
    "copy_": lambda part: part.copy_,
    "new data alias": lambda part: lambda source: part.data.copy_(source),
    "held data alias": lambda part: part.data.copy_,
    "data assignment": lambda part: lambda source: setattr(part, "data", source),
    "storage": lambda part: lambda source: part.untyped_storage().copy_(source.untyped_storage()),
    "new array": lambda part: lambda source: np.copyto(view_bytes(part).numpy(), view_bytes(source).numpy()),
    "held array": lambda part: (
        lambda source, array=view_bytes(part).numpy(): np.copyto(array, view_bytes(source).numpy())  # noqa: B008
    ),
}


def assert_linear_matches(x, q, expected_weights):
    torch.testing.assert_close(q.dequantize(), expected_weights, rtol=0, atol=0)
    torch.testing.assert_close(wb.linear(x, q), x @ expected_weights.T, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close(dequantize_rows(q, torch.tensor([3])), expected_weights[3:4])


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4", "lloyd3-g32", "nf4-2level"])
def test_linear_repacks_after_write_to_any_part(name, writer):
    x = torch.from_numpy(random_normal(2, 64))
    q, source = (
        wb.quantize(torch.from_numpy(random_normal(16, 64, seed=seed)) * seed, name) for seed in (1, 2)
    )
    writers = {part_name: WRITERS[writer](part) for part_name, part in q.parts.items()}
    for part_name, write in writers.items():
        before = wb.linear(x, q)
        write(source.parts[part_name])
        copy = wb.QuantizedTensor(q.scheme, q.shape, {key: part.clone() for key, part in q.parts.items()})
        assert_linear_matches(x, q, copy.dequantize())
        assert not torch.equal(wb.linear(x, q), before)
    assert_linear_matches(x, q, source.dequantize())


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("inference_mode", [False, True])
def test_linear_repacks_after_write_to_pooled_memory(writer, inference_mode):
    with torch.inference_mode(inference_mode):
        x, weights = torch.from_numpy(random_normal(1, 1024)), torch.from_numpy(random_normal(1024, 1024))
        q, source = wb.quantize(weights, "int8"), wb.quantize(-weights, "int8")
        write = WRITERS[writer](q.parts["codes"])
        assert get_packed_weights(q) is get_packed_weights(q)
        write(source.parts["codes"])
        assert_linear_matches(x, q, source.dequantize())


def test_write_invalidates_all_tensors_that_share_storage():
    x, q = (
        torch.from_numpy(random_normal(2, 64)),
        wb.quantize(torch.from_numpy(random_normal(16, 64)), "e4m3-g32"),
    )
    shared, expected = from_torch(*to_torch(q), scheme=q.scheme), 2 * q.dequantize()
    assert get_packed_weights(shared) is get_packed_weights(q)
    to_torch(q).scales.data.mul_(2)
    assert_linear_matches(x, q, expected)
    assert_linear_matches(x, shared, expected)


@pytest.mark.parametrize("name", ["int3-g32-asym", "nvfp4", "lloyd3-g32", "q4_k", "nf4-2level"])
def test_reading_parts_does_not_repack(name):
    q = wb.quantize(torch.from_numpy(random_normal(16, 256)), name)
    packed, aliases = get_packed_weights(q), [part.detach() for part in q.parts.values()]
    wb.linear(torch.ones(1, 256, requires_grad=True), q).sum().backward()
    dequantize_rows(q, torch.tensor([1]))
    q.dequantize(), q.levels(), [alias.clone() for alias in aliases]
    assert get_packed_weights(q) is packed


def test_prepacked_weights_are_freed_with_the_parts():
    q = wb.quantize(torch.from_numpy(random_normal(16, 64)), "lloyd4-g32")
    reference = weakref.ref(get_packed_weights(q))
    del q
    gc.collect()
    assert reference() is None


def test_concurrent_first_calls_share_weights_safely():
    x, weights = torch.from_numpy(random_normal(1, 1024)), torch.from_numpy(random_normal(1024, 1024))
    expected = wb.linear(x, wb.quantize(weights, "int8"))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(10):
            q = wb.quantize(weights, "int8")
            assert all(torch.equal(y, expected) for y in pool.map(wb.linear, [x] * 4, [q] * 4))


def test_prepacked_integer_operands_are_copies():
    a, b = torch.ones(2, 8, dtype=torch.uint8), torch.ones(8, 8, dtype=torch.uint8)
    matrix, planes, filters = wb.prepack(b), wb.bitpack(b, 1), wb.prepack_conv2d(b.view(8, 8, 1, 1))
    b.zero_()
    planes.words.zero_()
    assert (wb.int_matmul(a, matrix) == 8).all()
    assert (wb.bit_matmul(wb.bitpack(a, 1), planes) == 8).all()
    assert (wb.int_conv2d(a.view(2, 8, 1, 1), filters) == 8).all()
