import numpy as np
import pytest
import torch

import workbench as wb
from tests.vectors import assert_same_bytes, load_vectors, make_gaussian


def quantize_eager(x, scale, zero_point, dtype=torch.uint8):
    limits = torch.iinfo(dtype)
    return (x.float() / scale + zero_point).round().clamp(limits.min, limits.max).to(dtype)


def make_channel_qparams(shape, axis):
    index, broadcast_shape = torch.arange(shape[axis]), [1] * len(shape)
    broadcast_shape[axis] = shape[axis]
    return 0.01 + index % 13 / 256, 100 + index % 41, broadcast_shape


def quantize_with_onnxruntime(x, scale, zero_point, axis):
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    inputs = {"x": x, "scale": scale, "zero_point": zero_point}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("QuantizeLinear", list(inputs), ["q"], axis=axis)],
        "quantize",
        [],
        [onnx.ValueInfoProto(name="q")],
        [onnx.numpy_helper.from_array(array, name) for name, array in inputs.items()],
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {})[0]


@pytest.mark.parametrize("case", range(4))
def test_quantize_per_tensor_matches_torch_vectors(case):
    vectors = {
        key[3:]: value for key, value in load_vectors("torch_affine").items() if key.startswith(f"c{case}_")
    }
    qparams = vectors["scale"], vectors["zp"]
    assert_same_bytes(wb.quantize_per_tensor(vectors["x"], *qparams), vectors["q_eager"])
    assert_same_bytes(wb.quantize_per_tensor(vectors["x"], *qparams, rule="torch"), vectors["q_native"])
    assert_same_bytes(wb.quantize_per_tensor(vectors["x_bf16"], *qparams), vectors["q_eager_bf16"])


@pytest.mark.parametrize(
    ("rule", "codes"), [("eager", [2, 2, 4, 0, 0]), ("torch", [2, 2, 4, 0, 0]), ("onnx", [1, 3, 3, 1, -1])]
)
def test_ties_follow_the_rule(rule, codes):
    ties = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5])
    assert wb.quantize_per_tensor(ties, 1, 1, torch.int8, rule).tolist() == codes


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_onnx_rule_equals_onnxruntime(dtype):
    scales, zero_points = np.float32([0.05, 0.25, 0.3]), dtype([1, 7, 100])
    x = np.arange(-300, 300, 0.5, dtype=np.float32)[:, None] * scales
    q = wb.quantize_per_tensor(x, scales[0], zero_points[0], dtype, "onnx")
    np.testing.assert_array_equal(q, quantize_with_onnxruntime(x, scales[0], zero_points[0], 0), strict=True)
    q = wb.quantize_per_channel(x, scales, zero_points, 1, dtype, "onnx")
    np.testing.assert_array_equal(q, quantize_with_onnxruntime(x, scales, zero_points, 1), strict=True)


def test_torch_rule_per_channel_rounds_the_product_before_adding():
    scales, zero_points = torch.tensor([0.05, 0.25, 0.3]), torch.tensor([1, 7, 100])
    x = scales[:, None] * torch.arange(-300, 300, 0.5)
    expected = (x * (1 / scales[:, None]) + zero_points[:, None]).round().clamp(0, 255).to(torch.uint8)
    assert_same_bytes(wb.quantize_per_channel(x, scales, zero_points, 0, rule="torch"), expected)


@pytest.mark.parametrize("shape", [(), (0, 5), (1,), (2, 81), (3, 5, 7), (300, 1001)])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_per_tensor_round_trip_for_any_shape(shape, source, dtype):
    x, scale = make_gaussian(*shape, dtype=source), torch.tensor(0.013)
    q = wb.quantize_per_tensor(x, scale[None], torch.tensor([3]), dtype)
    torch.testing.assert_close(q, quantize_eager(x, scale, 3, dtype), rtol=0, atol=0)
    assert_same_bytes(wb.dequantize_per_tensor(q, 0.013, 3, source), ((q.float() - 3) * scale).to(source))


@pytest.mark.parametrize("shape", [(5, 7, 3), (64, 33, 3, 3), (301, 257), (2, 70_001), (4, 0, 2)])
def test_per_channel_round_trip_on_every_axis(shape):
    x = make_gaussian(*shape)
    for axis in range(-1, len(shape)):
        scales, zero_points, broadcast_shape = make_channel_qparams(shape, axis)
        q = wb.quantize_per_channel(x, scales, zero_points.tolist(), axis)
        assert_same_bytes(
            q, quantize_eager(x, scales.view(broadcast_shape), zero_points.view(broadcast_shape))
        )
        expected = (q - zero_points.view(broadcast_shape)) * scales.view(broadcast_shape)
        assert_same_bytes(wb.dequantize_per_channel(q, scales, zero_points, axis), expected)


def test_dequantize_per_channel_with_output_larger_than_cache():
    q = torch.arange(4096).to(torch.uint8).repeat(1600, 1)
    scales, zero_points, _ = make_channel_qparams(q.shape, 1)
    assert torch.equal(wb.dequantize_per_channel(q, scales, zero_points, 1), (q - zero_points) * scales)


def test_per_tensor_accepts_strided_views_and_numpy_arrays():
    x = make_gaussian(40, 50)
    assert_same_bytes(wb.quantize_per_tensor(x.T, 0.02, 128), quantize_eager(x.T, torch.tensor(0.02), 128))
    q = wb.quantize_per_tensor(x.numpy()[::-2], 0.02, 128)
    assert isinstance(wb.dequantize_per_tensor(q, 0.02, 128), np.ndarray)
    assert_same_bytes(q, wb.quantize_per_tensor(x, 0.02, 128).flip(0)[::2])


def test_extreme_values_saturate():
    assert wb.quantize_per_tensor(torch.tensor([3e38, -3e38]), 1e-30, 9).tolist() == [255, 0]
    assert wb.dequantize_per_tensor(torch.tensor([255], dtype=torch.uint8), 3e38, 0).isfinite().all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", [0, 161])
def test_non_finite_input_is_rejected(value, index):
    x = torch.zeros(2, 81)
    x.view(-1)[index] = value
    with pytest.raises(wb.NonFiniteError):
        wb.quantize_per_tensor(x, 1.0, 0)
    with pytest.raises(wb.NonFiniteError):
        wb.quantize_per_channel(x, [1, 1], [0, 0], 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(((scale, 0), "scale must be a positive") for scale in (0, -1.0, np.nan, np.inf, 1e-60, 1e39)),
        *(((1.0, zero_point), "from 0 to 255") for zero_point in (-1, 256, 0.5, np.nan)),
        ((1.0, 128, torch.int8), "from -128 to 127, not 128"),
        ((torch.ones(2), 0), "one-element"),
        (("1", 0), "one-element"),
        ((1.0, 0, torch.int32), "uint8 or int8"),
        ((1.0, 0, torch.uint8, "fast"), "not 'fast'"),
    ],
)
def test_per_tensor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        wb.quantize_per_tensor(torch.ones(4), *arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 1], [0, 0, 0], 1), r"shape \(3,\), not \(2,\)"),
        (([1, 1, 1], [0], 1), "zero_points must have one value per channel"),
        (([1, 0, 1], [0, 0, 0], 1), "not 0.0"),
        (([1, np.nan, 1], [0, 0, 0], 1), "not nan"),
        (([1, 1, 1], [0, 1.5, 3], 1), "not 1.5"),
        (([1, 1, 1], [0, 300, 3], 1), "not 300"),
        (([1, 1, 1], [0, 0, 0], 2), "axis 2 is out of bounds"),
    ],
)
def test_per_channel_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        wb.quantize_per_channel(torch.ones(2, 3), *arguments)
    with pytest.raises(ValueError, match=message):
        wb.dequantize_per_channel(torch.ones(2, 3, dtype=torch.uint8), *arguments)


def test_dequantize_requires_8_bit_codes_and_float_output():
    with pytest.raises(ValueError, match="Codes must be uint8 or int8"):
        wb.dequantize_per_tensor(torch.ones(3), 1.0, 0)
    with pytest.raises(ValueError, match="dtype must be float32"):
        wb.dequantize_per_tensor(torch.ones(3, dtype=torch.int8), 1.0, 0, torch.int32)
