"""`quantize_static` with its defaults in a default onnxruntime session, and what it may overwrite."""

import json
import stat

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from tests.interop.test_onnx import (
    build_cnn,
    build_gemm,
    build_model,
    build_node,
    compute_sqnr_db,
    draw_normal,
    quantize_with_onnxruntime,
    read_initializers,
    run_onnxruntime,
)
from workbench.interop.onnx import calibrate, load, quantize_static
from workbench.storage import OverwriteError

SENTENCES = [
    "The ferry left at dawn with three hundred passengers and a piano.",
    "How do I reset my password?",
    "Interest rates rose again on Tuesday, and bank shares fell.",
    "Preheat the oven, then whisk the eggs with sugar until they are pale.",
    "Mitochondria supply most of the energy of a cell.",
    "Thank you very much for your help.",
    "The goalkeeper saved two penalties in the final, which was played in heavy rain before 60,000 people.",
    "Rome was founded on seven hills beside the Tiber.",
    "A man is playing a guitar.",
    "The compiler reports an error on line 42 because the variable is never declared.",
    "Is it going to snow tomorrow?",
    "She had never seen the sea, and she was not sure that she wanted to.",
    "Take one tablet twice a day after meals.",
    "The court dismissed the appeal and ordered the company to pay costs.",
    "Cheap flights to Lisbon",
    "Whales migrate thousands of kilometres between their feeding and breeding grounds.",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "quantized.onnx"


def run_default_session(path, inputs):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def assert_gemm_cannot_saturate(path):
    """Without VNNI, two uint8 x int8 products are added in int16. Other operand types are widened first."""
    for codes in read_initializers(path).values():
        assert codes.dtype != np.int8 or 2 * 255 * np.abs(codes.astype(int)).max() < 2**15


@pytest.mark.parametrize("reduce_range", [False, True])
@pytest.mark.parametrize("op_type", ["Conv", "Gemm", "MatMul"])
def test_quantize_static_avoids_saturation_at_extreme_codes(op_type, reduce_range, path):
    spatial_shape = (1, 1) * (op_type == "Conv")
    weight = np.ones((64, 64, *spatial_shape), np.float32)
    model = build_model([build_node(op_type, "x w", "y")], [64, *spatial_shape], w=weight)
    x = np.ones((8, 64, *spatial_shape), np.float32)
    quantize_static(model, path, [x], reduce_range=reduce_range)
    assert_gemm_cannot_saturate(path)
    np.testing.assert_allclose(run_default_session(path, {"x": x}), 64, rtol=1e-5)


def test_unsigned_weights_give_the_result_of_signed_weights(path):
    x, signed_path = draw_normal(8, 3, 12, 12), path.with_name("signed.onnx")
    quantize_static(build_cnn(), path, [x])
    quantize_static(build_cnn(), signed_path, [x], signed_weights=True)
    np.testing.assert_array_equal(load(path)(x), load(signed_path)(x))


@pytest.mark.parametrize("fill_value", [-1e4, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("is_constant_mask", [False, True])
@pytest.mark.parametrize("op_type", ["Gemm", "MatMul"])
def test_mask_fill_value_sets_no_range(op_type, is_constant_mask, fill_value, path):
    mask = np.where(np.arange(24) < 20, 0, fill_value).astype(np.float32)
    nodes = [
        build_node(op_type, "x w", "scores"),
        build_node("Add", "x mask", "computed_mask"),
        build_node("Add", "scores mask" if is_constant_mask else "scores computed_mask", "masked"),
        build_node("Softmax", "masked", "probabilities"),
        build_node(op_type, "probabilities w", "y"),
    ]
    model, x = build_model(nodes, [24], w=draw_normal(24, 24, seed=1) / 5, mask=mask), draw_normal(96, 24)
    quantize_static(model, path, [x])
    assert compute_sqnr_db(run_default_session(path, {"x": x}), run_onnxruntime(model, x)) > 28


def test_residual_connection_stays_in_float(path):
    nodes = [build_node("MatMul", "x w", "branch"), build_node("Add", "branch x", "y")]
    x = draw_normal(96, 24)
    quantize_static(build_model(nodes, [24], w=np.zeros((24, 24), np.float32)), path, [x])
    np.testing.assert_array_equal(run_default_session(path, {"x": x}), x)


def test_outlier_channel_is_smoothed_also_from_saved_ranges(path):
    weight, x = draw_normal(24, 24, seed=1), draw_normal(96, 24)
    x[:, 3] *= 40
    weight[3] /= 40
    model = build_model([build_node("MatMul", "x w", "y")], [24], w=weight)
    ranges = json.loads(json.dumps(calibrate(model, [x])))
    assert ranges["x[3]"] == [x[:, 3].min(), x[:, 3].max()]
    quantize_static(model, path, ranges={"x": ranges["x"]})
    unsmoothed_sqnr_db = compute_sqnr_db(load(path)(x), x @ weight)
    quantize_static(model, path, ranges=ranges)
    for result in (load(path)(x), run_default_session(path, {"x": x})):
        assert compute_sqnr_db(result, x @ weight) > unsmoothed_sqnr_db + 7


@pytest.mark.parametrize("opset", [11, 19])
def test_quantize_static_keeps_metadata(opset, path):
    model = build_model(
        [build_node("Gemm", "x w b", "y")], [24], opset, w=draw_normal(24, 24), b=draw_normal(24)
    )
    helper.set_model_props(model, {"labels": "cat,dog"})
    model.graph.metadata_props.add(key="license", value="MIT")
    quantize_static(model, path, [draw_normal(4, 24)])
    written = onnx.load(path)
    assert list(written.metadata_props) == list(model.metadata_props)
    assert list(written.graph.metadata_props) == list(model.graph.metadata_props)


def test_quantize_static_rejects_overflowing_scale(path):
    with pytest.raises(ValueError, match="finite float32 scale"):
        quantize_static(build_gemm(), path, ranges={"x": (0, 1e300), "y": (0, 1)})


def test_quantize_static_overwrites_no_other_file(tmp_path):
    source, batches = tmp_path / "source.onnx", [draw_normal(4, 24)]
    onnx.save(build_gemm(), source, save_as_external_data=True, location="weights", size_threshold=0)
    quantize_with_onnxruntime(build_gemm(), tmp_path / "peer.onnx", batches)
    (tmp_path / "link.onnx").symlink_to(source)
    (tmp_path / "notes.txt").write_text("mine")
    contents = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for file in contents:
        for model in (source, build_gemm()):
            with pytest.raises(OverwriteError, match=file.name):
                quantize_static(model, file, batches)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == contents


def test_quantize_static_replaces_its_output_and_keeps_the_mode(path):
    quantize_static(build_cnn(), path, [draw_normal(1, 3, 12, 12)])
    path.chmod(0o640)
    quantize_static(build_gemm(), path, [draw_normal(4, 24)])
    assert (stat.S_IMODE(path.stat().st_mode), load(path).integer_layers) == (0o640, ["y_node"])


@pytest.mark.hub
def test_minilm_embeddings_keep_their_cosine_similarity(path):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    name = "Xenova/all-MiniLM-L6-v2"
    source, tokenizer = hf_hub_download(name, "onnx/model.onnx"), AutoTokenizer.from_pretrained(name)
    calibration, inputs = (
        dict(tokenizer(SENTENCES[i::2], padding=True, return_tensors="np")) for i in (0, 1)
    )
    quantize_static(source, path, [calibration])
    assert_gemm_cannot_saturate(path)

    def compute_embeddings(model_path):
        sums = (run_default_session(model_path, inputs) * inputs["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    assert (compute_embeddings(source) * compute_embeddings(path)).sum(1).mean() > 0.99
