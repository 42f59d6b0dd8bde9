"""ONNX static quantization, with onnxruntime as the oracle."""

import tracemalloc
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization

import workbench as wb
from tests import vectors
from tests.helpers import assert_same_bits
from workbench.interop.onnx import UnsupportedModelError, calibrate, load, quantize_static


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def build_node(op_type, inputs, output, **attributes):
    return helper.make_node(op_type, inputs.split(), [output], f"{output}_node", **attributes)


def build_model(nodes, shape, opset=19, **constants):
    """Build a model with input "x", of any batch size, and output "y"."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    initializers = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "test", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9)
    return onnx.shape_inference.infer_shapes(model)


def run_onnxruntime(model, x, fused=True):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # avoids int16 saturation without VNNI
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run(None, {"x": x})[0]


def quantize_with_onnxruntime(model, path, batches, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": batch} for batch in batches)

        def get_next(self):
            return next(self.feeds, None)

    onnx.save(model, path.with_name("float.onnx"))
    options = {"activation_type": quantization.QuantType.QUInt8} | options
    quantization.quantize_static(path.with_name("float.onnx"), path, Reader(), **options)


def read_initializers(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def compute_sqnr_db(actual, expected):
    return 10 * np.log10(np.square(expected).sum() / max(np.square(actual - expected).sum(), 1e-30))


def build_gemm(**attributes):
    return build_model(
        [build_node("Gemm", "x w b", "y", **attributes)],
        [24],
        w=draw_normal(24, 24, seed=1),
        b=draw_normal(24, seed=2),
    )


def build_cnn():
    nodes = [
        build_node("Conv", "x w1 b1", "c1", pads=[1, 0, 1, 2]),
        build_node("Relu", "c1", "r1"),
        build_node("MaxPool", "r1", "p1", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        build_node("Conv", "p1 w2 b1", "c2", group=2, auto_pad="SAME_UPPER"),
        build_node("Add", "c2 p1", "sum"),
        build_node("Relu", "sum", "r2"),
        build_node(
            "AveragePool", "r2", "p2", kernel_shape=[3, 3], strides=[3, 3]
        ),  # an odd count has no ties
        build_node("Reshape", "p2 sizes", "rows"),
        build_node("MatMul", "rows w3", "m"),
        build_node("Flatten", "m", "flat"),
        build_node("Gemm", "flat w4 b4", "y", transB=1),
    ]
    shapes = {
        "w1": (24, 3, 3, 3),
        "b1": (24,),
        "w2": (24, 12, 2, 2),
        "w3": (4, 4),
        "w4": (10, 96),
        "b4": (10,),
    }
    weights = {
        name: draw_normal(*shape, seed=seed) / 5 for seed, (name, shape) in enumerate(shapes.items(), 10)
    }
    return build_model(nodes, [3, 12, 12], sizes=np.array([0, 24, -1]), **weights)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "quantized.onnx"


@pytest.mark.parametrize("case", ["nobias", "bias"])
def test_gemm_matches_recorded_qparams_and_output(case, path):
    recorded = {
        k.removeprefix(f"{case}_"): v.numpy() for k, v in vectors.load_vectors("onnxruntime_qdq_gemm").items()
    }
    weights = {name: recorded[name] for name in (["w", "b"] if case == "bias" else ["w"])}
    model = build_model(
        [build_node("Gemm", " ".join(["x", *weights]), "y")], recorded["x"].shape[1:], **weights
    )
    ranges = calibrate(model, [recorded["calib"].reshape(-1, recorded["x"].shape[1])])
    np.testing.assert_allclose(ranges["y"], recorded["y_range"], rtol=1e-5)
    ranges["y"] = tuple(recorded["y_range"])
    quantize_static(model, path, ranges=ranges, per_channel=False, signed_weights=True)
    written = read_initializers(path)
    for name in ["x_scale", "x_zp", "w_scale", "y_scale", "y_zp", *(f"{name}_q" for name in weights)]:
        assert (
            written[name.replace("_zp", "_zero_point").replace("_q", "_quantized")] == recorded[name]
        ).all()
    assert written.keys().isdisjoint(weights)
    assert_same_bits(load(path)(recorded["x"]), recorded["y"])


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_gemm_codes_and_output_match_onnxruntime(per_channel, reduce_range, path):
    batches, x, reference_path = (
        [draw_normal(32, 24, seed=3)],
        draw_normal(96, 24, seed=4),
        path.with_name("theirs.onnx"),
    )
    quantize_with_onnxruntime(
        build_gemm(transB=1), reference_path, batches, per_channel=per_channel, reduce_range=reduce_range
    )
    options = {"per_channel": per_channel, "reduce_range": reduce_range, "signed_weights": True}
    quantize_static(build_gemm(transB=1), path, batches, **options)
    for name in ("w_quantized", "b_quantized"):
        np.testing.assert_array_equal(read_initializers(path)[name], read_initializers(reference_path)[name])
    for model_path in (path, reference_path):
        assert_same_bits(load(model_path)(x), run_onnxruntime(model_path, x))


@pytest.mark.parametrize("write", [quantize_static, quantize_with_onnxruntime])
def test_integer_cnn_matches_onnxruntime(write, path):
    x = draw_normal(8, 3, 12, 12, seed=5)
    write(build_cnn(), path, [draw_normal(16, 3, 12, 12, seed=seed) for seed in range(3)], per_channel=True)
    onnx.checker.check_model(path, full_check=True)
    model = load(path)
    assert (model.integer_layers, model.float_layers) == (["c1_node", "c2_node", "m_node", "y_node"], {})
    result = model(torch.from_numpy(x)).numpy()
    assert compute_sqnr_db(result, run_onnxruntime(path, x)) > 50
    assert compute_sqnr_db(result, run_onnxruntime(build_cnn(), x)) > 24


@pytest.mark.parametrize(
    ("nodes", "shape", "constants"),
    [
        ([build_node("Gemm", "x w b", "y", alpha=0.5, beta=3.0)], [24], {"w": (24, 24), "b": (1, 24)}),
        ([build_node("Gemm", "x w b", "y", transA=1)], [24], {"w": (96, 24), "b": (24, 1)}),
        ([build_node("Transpose", "x", "t", perm=[0, 2, 1]), build_node("MatMul", "x t", "y")], [24, 8], {}),
        (
            [build_node("Conv", "x w b", "y", strides=[2], pads=[2, 1])],
            [4, 70],
            {"w": (24, 4, 3), "b": (24,)},
        ),
    ],
    ids=["alpha and beta", "bias by row", "two activations", "one spatial axis"],
)
def test_layer_variants_match_onnxruntime(nodes, shape, constants, path):
    weights = {name: draw_normal(*size, seed=1) for name, size in constants.items()}
    model, x = build_model(nodes, shape, **weights), draw_normal(96, *shape)
    quantize_static(model, path, [x], per_channel=True)
    assert compute_sqnr_db(load(path)(x), run_onnxruntime(path, x, fused=False)) > 55
    assert compute_sqnr_db(load(path)(x), run_onnxruntime(model, x)) > 28


@pytest.mark.parametrize("write", [quantize_static, quantize_with_onnxruntime])
def test_near_zero_weight_channel_keeps_bias(write, path):
    weight, x = draw_normal(24, 24), draw_normal(96, 24, seed=1)
    weight[:, 3] *= 1e-12
    model = build_model([build_node("Gemm", "x w b", "y")], [24], w=weight, b=np.full(24, 5, np.float32))
    write(model, path, [x], per_channel=True)
    np.testing.assert_allclose(load(path)(x)[:, 3], 5, atol=0.1)


@pytest.mark.parametrize(
    "pool",
    [
        build_node("MaxPool", "x", "y", kernel_shape=[3, 2], strides=[2, 3], ceil_mode=1, dilations=[1, 2]),
        build_node("MaxPool", "x", "y", kernel_shape=[2, 2], auto_pad="SAME_LOWER"),
        build_node(
            "AveragePool", "x", "y", kernel_shape=[3, 3], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1
        ),
        build_node("AveragePool", "x", "y", kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1),
        build_node("GlobalAveragePool", "x", "y"),
    ],
)
def test_pooling_matches_onnxruntime(pool):
    model, x = build_model([pool], [2, 8, 10]), draw_normal(3, 2, 8, 10)
    np.testing.assert_allclose(load(model)(x), run_onnxruntime(model, x), atol=1e-6)


def test_percentile_and_mse_clip_outliers_independently_of_batching():
    x = np.random.default_rng(0).laplace(size=(20_000, 24)).astype(np.float32)
    assert calibrate(build_gemm(), [x])["x"] == (x.min(), x.max())
    clipped = calibrate(build_gemm(), np.split(x, 8), "percentile", percentile=99.9)["x"]
    assert clipped == calibrate(build_gemm(), [x[::-1]], "percentile", percentile=99.9)["x"]
    np.testing.assert_allclose(clipped, np.percentile(x, [0.1, 99.9]), rtol=0.01)

    def compute_mse(low, high):
        scale = (high - low) / 255
        zero_point = round(-low / scale)
        return np.square((np.clip(np.rint(x / scale) + zero_point, 0, 255) - zero_point) * scale - x).mean()

    min_mse = min(compute_mse(x.min() * ratio, x.max() * ratio) for ratio in np.linspace(0.5, 1, 21))
    assert compute_mse(*calibrate(build_gemm(), [x], "mse")["x"]) < min(
        1.02 * min_mse, 0.9 * compute_mse(x.min(), x.max())
    )


def test_calibrate_does_not_retain_batches():
    tracemalloc.start()
    calibrate(build_gemm(), (draw_normal(1000, 24, seed=seed) for seed in range(300)), "percentile")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6  # the batches come to 29 MB


def test_load_reports_all_unsupported_operators(path):
    nodes = [build_node("Gemm", "x w", "g"), build_node("Erf", "g", "e"), build_node("Tanh", "e", "y")]
    quantize_static(build_model(nodes, [24], opset=11, w=draw_normal(24, 24)), path, [draw_normal(4, 24)])
    with pytest.raises(UnsupportedModelError, match=r"Erf 'e_node'.*\n.*Tanh 'y_node'"):
        load(path)


def test_float_layer_requires_exclude_and_allow_float(path):
    nodes = [build_node("Conv", "x w", "c"), build_node("ConvTranspose", "c w", "y")]
    with pytest.raises(UnsupportedModelError, match="ConvTranspose 'y_node'"):
        quantize_static(
            build_model(nodes, [2, 4, 4], w=draw_normal(2, 2, 1, 1)), path, [draw_normal(1, 2, 4, 4)]
        )

    x = draw_normal(8, 3, 12, 12)
    quantize_static(build_cnn(), path, [x], per_channel=True, exclude=["c1_node", "y_node"])
    with pytest.raises(UnsupportedModelError, match="Conv 'c1_node': its input is not quantized"):
        load(path)
    model = load(path, allow_float=True)
    assert list(model.float_layers) == ["c1_node", "y_node"]
    assert compute_sqnr_db(model(x), run_onnxruntime(path, x, fused=False)) > 50


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batches": iter([])}, ValueError, "nothing to calibrate on"),
        ({"batches": None}, ValueError, "either batches"),
        ({"batches": draw_normal(4, 24)}, TypeError, r"pass \[batch\]"),
        ({"batches": [draw_normal(4, 23)]}, ValueError, r"shape \(any, 24\)"),
        ({"batches": [{"image": draw_normal(4, 24)}]}, ValueError, r"inputs are \['x'\]"),
        ({"batches": [draw_normal(4, 24) * np.nan]}, wb.NonFiniteError, "'x'"),
        ({"batches": None, "ranges": {"x": (0, 1)}}, ValueError, "no entry for 'y'"),
        ({"method": "entropy"}, ValueError, "method must be"),
        ({"exclude": ["typo"]}, ValueError, "typo"),
    ],
)
def test_quantize_static_rejects_invalid_input_and_keeps_previous_file(options, error, message, path):
    quantize_static(build_cnn(), path, [draw_normal(1, 3, 12, 12)])
    previous_bytes = path.read_bytes()
    with pytest.raises(error, match=message):
        quantize_static(build_gemm(), path, **{"batches": [draw_normal(4, 24)]} | options)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, previous_bytes)]


def test_load_reports_incomplete_file(path):
    onnx.save(build_gemm(), path, save_as_external_data=True, location="weights", size_threshold=0)
    path.with_name("weights").unlink()
    messages_by_content = {
        path.read_bytes(): "incomplete",
        build_gemm().SerializeToString()[:900]: "incomplete",
        b"": "empty",
        b"version https://git-lfs.github.com/spec/v1": "git lfs pull",
    }
    for content, cause in messages_by_content.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"quantized\.onnx.*{cause}"):
            load(path)


@pytest.mark.hub
@pytest.mark.parametrize("write", [quantize_static, quantize_with_onnxruntime])
def test_resnet_50_accuracy_matches_onnxruntime(write, path):
    from matplotlib import cbook, image
    from transformers import AutoModelForImageClassification

    photo = torch.tensor(image.imread(cbook.get_sample_data("grace_hopper.jpg"))).permute(2, 0, 1)
    crops = torch.stack([photo[:, top : top + 448 : 2, 32:480:2] for top in (0, 50, 100, 150)])
    x = ((crops / 255 - 0.45) / 0.225).numpy()
    network = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False)
    exported = path.with_name("exported.onnx")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.tensor(x),), exported, input_names=["x"], dynamo=False)
    write(onnx.load(exported), path, [x], per_channel=True)
    model = load(path)
    result, reference, float_result = model(x), run_onnxruntime(path, x), run_onnxruntime(exported, x)
    assert len(model.integer_layers) == 54
    assert compute_sqnr_db(result, float_result) > max(28, compute_sqnr_db(reference, float_result) - 1)
