"""Each library's files load as the tensors that were saved, and corrupted files give a one-line error."""

import argparse
import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from safetensors.torch import save_file
from torch import nn

from tests.helpers import random_normal
from workbench.cli import main
from workbench.sources import load

X = random_normal(8, 64)


def load_and_pickle(path, **options):
    """Load the source and round-trip it through pickle, as for a worker."""
    return pickle.loads(pickle.dumps(load(path, **options)))


def assert_tensors_equal(tensors, expected):
    assert tensors.shapes == {name: tuple(x.shape) for name, x in expected.items()}
    for name, x in expected.items():
        torch.testing.assert_close(tensors[name], torch.as_tensor(x), rtol=0, atol=0)


def write_gguf(path, tensors, alignment=None, file_type=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    if file_type:
        writer.add_type(file_type)
    if alignment:
        writer.add_custom_alignment(alignment)
        writer.add_array("nested", [[1, 2], [3]])
        for value_type in set(gguf.GGUFValueType) - {gguf.GGUFValueType.STRING, gguf.GGUFValueType.ARRAY}:
            writer.add_key_value(value_type.name, 1, value_type)
    writer.add_token_list(["a", "bc", "\u00e9"])
    writer.add_token_scores([0.5, 1.5, 2.5])
    for name, (data, value_type) in tensors.items():
        writer.add_tensor(name, data.copy(), raw_dtype=value_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_onnx(path, nodes, weights, **options):
    initializers = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [], [], initializers)), path, **options)


WRITERS = {
    ".safetensors": lambda path: save_file({"x": torch.from_numpy(X)}, path),
    ".pt": lambda path: torch.save({"x": torch.from_numpy(X)}, path),
    ".bin": lambda path: torch.save({"x": torch.from_numpy(X)}, path, _use_new_zipfile_serialization=False),
    ".npy": lambda path: np.save(path, X),
    ".npz": lambda path: np.savez_compressed(path, x=X),
    ".gguf": lambda path: write_gguf(path, {"x": (X, None)}),
    ".onnx": lambda path: write_onnx(path, [], {"x": X}),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_file_type_loads_and_corruption_gives_one_line_error(suffix, tmp_path, capsys):
    path = tmp_path / f"x{suffix}"
    WRITERS[suffix](path)
    assert_tensors_equal(load_and_pickle(path), {"x": X})
    assert_tensors_equal(load_and_pickle(tmp_path), {"x": X})
    valid_content = path.read_bytes()
    corruptions = [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"<!DOCTYPE html><p>Not found</p>", "incomplete or is not"),
        *(
            (valid_content[:length], "incomplete")
            for length in [*range(1, len(valid_content) - 100, 61), len(valid_content) - 40]
        ),
    ]
    for content, cause in corruptions:
        path.write_bytes(content)
        assert main(["sweep", str(path), "--out", str(tmp_path / "report.html")]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert path.name in line
        assert cause in line, len(content)


def write_external_onnx(path):
    write_onnx(path, [], {"x": X}, save_as_external_data=True, location="x.data", size_threshold=0)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npy", ".npz", ".gguf", ".data"])
def test_truncation_after_opening_keeps_read_tensors_and_fails_new_reads(suffix, tmp_path):
    data_path = tmp_path / f"x{suffix}"
    path = tmp_path / "x.onnx" if suffix == ".data" else data_path
    WRITERS.get(suffix, write_external_onnx)(path)
    tensors = load(path)
    tensor = tensors["x"]
    if sys.platform == "linux":  # no mapping exists that could raise SIGBUS
        assert str(data_path) not in Path("/proc/self/maps").read_text()
    os.truncate(data_path, 0)
    np.testing.assert_array_equal(tensor, X)
    with pytest.raises(ValueError, match=f"{data_path.name} has changed.*truncated"):
        tensors["x"]


@pytest.mark.parametrize(
    "spec",
    [
        {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
        {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        {"dtype": "F32", "shape": [-1, -2], "data_offsets": [0, 8]},
        {"dtype": "text", "shape": [2], "data_offsets": [0, 8]},
        None,
    ],
)
def test_safetensors_rejects_inconsistent_header(spec, tmp_path):
    header = json.dumps({"x": spec}).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(8))
    with pytest.raises(ValueError, match="not a safetensors file"):
        load(tmp_path / "a.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc")
def test_oversized_header_is_rejected_before_allocation(tmp_path):
    huge_count, npy = 1 << 36, io.BytesIO()
    np.lib.format.write_array_header_1_0(
        npy, {"descr": "<f4", "fortran_order": False, "shape": (huge_count,)}
    )
    (tmp_path / "a.npy").write_bytes(npy.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy.getvalue())
    header = json.dumps(
        {"x": {"dtype": "F32", "shape": [huge_count], "data_offsets": [0, 4 * huge_count]}}
    ).encode()
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    (tmp_path / "b.safetensors").write_bytes(struct.pack("<Q", huge_count) + header)
    (tmp_path / "a.gguf").write_bytes(b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 0, huge_count))
    (tmp_path / "b.gguf").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, huge_count, 0) + bytes(64))
    (tmp_path / f"c-1-of-{huge_count}.gguf").write_bytes(b"GGUF")
    torch.save({"x": torch.ones(1).expand(huge_count)}, tmp_path / "a.pt")
    tensor = onnx.TensorProto(
        name="x", dims=[huge_count], data_type=onnx.TensorProto.FLOAT, raw_data=bytes(4)
    )
    onnx.save(helper.make_model(helper.make_graph([], "g", [], [], [tensor])), tmp_path / "a.onnx")
    program = """
import pathlib, resource, sys, gguf, onnx
from workbench.sources import load
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (256 << 20),) * 2)
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        load(path)
    except (ValueError, FileNotFoundError) as error:
        print(error, isinstance(error.__cause__, MemoryError))
"""
    lines = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).splitlines()
    assert len(lines) == 9
    assert all(line.endswith("again. False") for line in lines), lines


class TestTorch:
    @pytest.fixture
    def model(self):
        layers = {"embed": nn.Embedding(9, 8), "conv": nn.Conv2d(2, 4, 3), "up": nn.Linear(8, 6)}
        model = nn.ModuleDict(layers | {"lm_head": nn.Linear(8, 9)}).bfloat16()
        model["lm_head"].weight = model["embed"].weight
        return model

    @pytest.mark.parametrize("zipped", [True, False])
    def test_training_checkpoint_loads_model_without_key_prefix(self, model, zipped, tmp_path):
        optimizer_state = {"state": {0: {"exp_avg": torch.ones(6, 8)}}, "param_groups": [{"lr": 0.1}]}
        training_metadata = {
            "args": argparse.Namespace(out=tmp_path),
            "best": np.float64(0.5),
            "rng": np.random.get_state(),
        }
        saved = {
            "optimizer": optimizer_state,
            "model": {"state_dict": model.state_dict()},
            **training_metadata,
        }
        saved["itself"] = saved
        torch.save(saved, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
        safe_globals = set(torch.serialization.get_safe_globals())
        tensors = load_and_pickle(tmp_path / "a.pth")
        assert_tensors_equal(tensors, dict(load(model)))
        assert tensors.left_out == load(model).left_out | {
            "optimizer.state.0.exp_avg": "saved beside the model"
        }
        assert "optimizer.state.0.exp_avg" in load(tmp_path / "a.pth", everything=True)
        assert set(torch.serialization.get_safe_globals()) == safe_globals

    def test_model_saved_under_two_keys_keeps_its_names(self, model, tmp_path):
        torch.save(dict.fromkeys(["best", "state_dict"], model.state_dict()), tmp_path / "a.pt")
        assert_tensors_equal(load_and_pickle(tmp_path / "a.pt"), dict(load(model)))

    def test_nested_containers_and_bare_tensor_load(self, tmp_path):
        x = torch.from_numpy(X)
        torch.save({"a": [x[2:], {"b": nn.Parameter(x.T)}], "c": X, "d": x.to_sparse()}, tmp_path / "n.pt")
        tensors = load_and_pickle(tmp_path / "n.pt")
        tensors["a.0"].zero_()
        assert_tensors_equal(tensors, {"a.0": X[2:], "a.1.b": X.T, "c": X})
        assert list(tensors.left_out) == ["d"]
        torch.save(x, tmp_path / "bare.pt")
        assert_tensors_equal(load_and_pickle(tmp_path / "bare.pt"), {"bare": X})

    @pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
    def test_views_are_read_from_original_and_rezipped_files(self, compression, tmp_path):
        x, path = torch.from_numpy(X), tmp_path / "a.pt"
        views = {"rows": x[2:5], "columns": x[:, 3::7], "expanded": x[1].expand(2, 64), "half": x.half().T}
        views |= {"scalar": x[3, 3], "empty": torch.ones(0, 3)}
        torch.save(views, path)
        if compression is not None:
            with zipfile.ZipFile(path) as archive:
                records = {name: archive.read(name) for name in archive.namelist()}
            with zipfile.ZipFile(path, "w", compression) as archive:
                for name, content in records.items():
                    archive.writestr(name, content)
        tensors = load_and_pickle(path)
        assert_tensors_equal(tensors, views)
        assert {entry.in_memory for entry in tensors.entries.values()} == {compression is not None}

    def test_shards_load_and_trainer_files_are_skipped(self, tmp_path):
        weight_map = {f"h.{n}.weight": f"pytorch_model-{n}-of-2.bin" for n in (1, 2)}
        for name, file in weight_map.items():
            torch.save({name: torch.from_numpy(X)}, tmp_path / file)
        torch.save(nn.ReLU(), tmp_path / "training_args.bin")
        assert_tensors_equal(load_and_pickle(tmp_path), dict.fromkeys(weight_map, X))
        index = {"weight_map": weight_map | {"h.3.weight": "pytorch_model-2-of-2.bin"}}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
        with pytest.raises(ValueError, match=r"2-of-2\.bin lacks h\.3\.weight"):
            load(tmp_path)

    @pytest.mark.filterwarnings("ignore")
    def test_pickled_code_is_rejected_without_execution(self, model, tmp_path):
        class CreatesFileOnUnpickle:
            def __reduce__(self):
                return open, (str(tmp_path / "touched"), "w")

        for saved in (model, {"w": torch.ones(2), "other": CreatesFileOnUnpickle()}):
            torch.save(saved, tmp_path / "a.pt")
            with pytest.raises(ValueError, match=r"a\.pt contains a pickled .*state_dict"):
                load(tmp_path / "a.pt")
        assert not (tmp_path / "touched").exists()
        torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "a.pt")
        with pytest.raises(ValueError, match="TorchScript"):
            load(tmp_path / "a.pt")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_reader_accepts_any_order_endianness_and_width(save, tmp_path):
    arrays = {"f": np.asfortranarray(X), "big": X.astype(">f4"), "long": X.astype(np.longdouble)}
    others = {"brain": X.astype(ml_dtypes.bfloat16), "ids": np.arange(3), "notes": np.array([{}])}
    save(tmp_path / "a.npz", **arrays, **others)
    (tmp_path / "each").mkdir()
    for name, array in (arrays | others).items():
        np.save(tmp_path / "each" / name, array)
    for tensors in (load_and_pickle(tmp_path / "a.npz"), load_and_pickle(tmp_path / "each")):
        expected = {"f": X, "big": X, "long": X.astype(float), "brain": torch.from_numpy(X).bfloat16()}
        assert_tensors_equal(tensors, expected)
        assert tensors.left_out == {"ids": "not a float (int64)", "notes": "not a float (object)"}


class TestGguf:
    def test_quantized_tensors_are_dequantized(self, tmp_path):
        ggml_types, experts = gguf.GGMLQuantizationType, random_normal(3, 4, 64)
        stored = {
            "token_embd.weight": (X, None),
            "output.weight": (X, None),
            "blk.0.attn_norm.weight": (X[0], None),
            "blk.0.attn_k.weight": (X.astype(np.float16), None),
            "blk.0.attn_v.weight": (gguf.quantize(X, ggml_types.BF16), ggml_types.BF16),
            "blk.0.attn_q.weight": (gguf.quantize(X, ggml_types.Q4_0), ggml_types.Q4_0),
            "blk.0.ffn_up_exps.weight": (gguf.quantize(experts, ggml_types.Q8_0), ggml_types.Q8_0),
        }
        write_gguf(tmp_path / "m.gguf", stored, split_max_tensors=4)
        tensors = load_and_pickle(tmp_path / "m-00001-of-00002.gguf")
        expected = {name: gguf.dequantize(*stored[name]) for name in list(stored)[-2:]}
        x = torch.from_numpy(X)
        assert_tensors_equal(
            tensors, expected | {"blk.0.attn_k.weight": x.half(), "blk.0.attn_v.weight": x.bfloat16()}
        )
        assert tensors.restored == {"blk.0.attn_q.weight": "q4_0", "blk.0.ffn_up_exps.weight": "q8_0"}
        assert set(tensors.left_out.values()) == {"embedding", "output head", "norm"}

    @pytest.mark.parametrize(
        ("file_type", "tensor_name", "description"),
        [
            ("imatrix", "x", "importance matrix"),
            (None, "blk.0.attn_q.weight.in_sum2", "importance matrix"),
            ("adapter", "blk.0.attn_q.weight.lora_a", "LoRA adapter"),
            (None, "direction.1", "control vector"),
        ],
    )
    def test_non_model_file_is_rejected(self, file_type, tensor_name, description, tmp_path):
        write_gguf(tmp_path / "m.gguf", {tensor_name: (X, None)}, file_type=file_type)
        with pytest.raises(ValueError, match=f"m.gguf is an? {description}.*not a model's weights"):
            load(tmp_path / "m.gguf", everything=True)

    def test_nvfp4_is_multiplied_by_the_scale_of_its_tensor_or_expert(self, tmp_path):
        ggml_type, scales = gguf.GGMLQuantizationType.NVFP4, np.float32([0.25, 0.5, 4])
        blocks = np.random.default_rng(0).integers(1, 100, (3, 4, 36), np.uint8)
        stored = {
            "blk.0.attn_q.weight": (blocks[0], ggml_type),
            "blk.0.attn_q.scale": (scales[:1], None),
            "blk.0.ffn_up_exps.weight": (blocks, ggml_type),
            "blk.0.ffn_up_exps.scale": (scales, None),
        }
        write_gguf(tmp_path / "m.gguf", stored)
        weights = gguf.dequantize(blocks, ggml_type) * scales[:, None, None]
        tensors = load_and_pickle(tmp_path / "m.gguf")
        assert_tensors_equal(
            tensors, {"blk.0.attn_q.weight": weights[0], "blk.0.ffn_up_exps.weight": weights}
        )
        assert set(tensors.restored.values()) == {"nvfp4"}

    def test_header_skips_every_metadata_type_and_uses_custom_alignment(self, tmp_path):
        write_gguf(tmp_path / "m.gguf", {"x": (X[0, :3], None), "y": (X, None)}, alignment=1024)
        assert_tensors_equal(load_and_pickle(tmp_path / "m.gguf"), {"x": X[0, :3], "y": X})

    def test_big_endian_floats_load_and_unsupported_types_are_rejected(self, tmp_path):
        write_gguf(tmp_path / "big.gguf", {"x": (X, None)}, endianess=gguf.GGUFEndian.BIG)
        assert_tensors_equal(load_and_pickle(tmp_path / "big.gguf"), {"x": X})
        write_gguf(
            tmp_path / "odd.gguf", {"x": (np.zeros((2, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)}
        )
        with pytest.raises(ValueError, match=r"already quantized \(x is Q8_K"):
            load(tmp_path / "odd.gguf")
        (tmp_path / "odd.gguf").write_bytes(
            b"GGUF" + struct.pack("<IQQQcIQIQ", 3, 1, 0, 1, b"x", 1, 32, 999, 0)
        )
        with pytest.raises(ValueError, match=r"already quantized \(x is ggml's type 999"):
            load(tmp_path / "odd.gguf")
        with pytest.raises(ValueError, match="several checkpoints"):
            load(tmp_path)


class TestOnnx:
    EXTERNAL = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}  # noqa: RUF012

    @pytest.mark.parametrize("options", [{}, EXTERNAL], ids=["inside", "external"])
    def test_weights_load_as_out_by_in_for_every_operator(self, options, tmp_path):
        node, kernel = helper.make_node, random_normal(4, 2, 3, 3)
        branch = helper.make_graph([node("MatMul", ["x", "inner"], ["i"])], "b", [], [])
        nodes = [
            node("MatMul", ["x", "right"], ["a"]),
            node("MatMul", ["left", "x"], ["b"]),
            node("Gemm", ["x", "gemm"], ["c"], transB=1),
            node("Transpose", ["turned"], ["t"]),
            node("MatMul", ["x", "t"], ["d"]),
            node("Conv", ["x", "conv"], ["e"]),
            node("Gather", ["table", "ids"], ["f"]),
            node("MatMul", ["x", "last"], ["g"], name="/lm_head/MatMul"),
            node("Add", ["x", "mask"], ["h"]),
            node("If", ["c"], ["j"], then_branch=branch),
            node("Constant", [], ["fixed"], value=numpy_helper.from_array(X.T)),
            node("MatMul", ["x", "fixed"], ["k"]),
        ]
        weights = dict.fromkeys(["left", "gemm", "turned", "table", "mask"], X)
        weights |= dict.fromkeys(["right", "inner", "last"], X.T) | {"conv": kernel}
        write_onnx(tmp_path / "m.onnx", nodes, weights, **options)
        tensors = load_and_pickle(tmp_path / "m.onnx")
        linear = dict.fromkeys(["right", "left", "gemm", "turned", "inner", "fixed"], X)
        assert_tensors_equal(tensors, linear | {"conv": kernel.reshape(4, 18)})
        assert tensors.left_out == {
            "table": "embedding",
            "last": "output head",
            "mask": "not a weight matrix",
        }

    def test_function_weights_load_and_sparse_weights_are_left_out(self, tmp_path):
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("mine", 1)]
        matmul_nodes = [helper.make_node("MatMul", ["a", "b"], ["c"])]
        layer = helper.make_function("mine", "Layer", ["a", "b"], ["c"], matmul_nodes, opsets[:1])
        values, indices = numpy_helper.from_array(X[0], "thin"), numpy_helper.from_array(np.arange(64))
        graph = helper.make_graph(
            [helper.make_node("Layer", ["x", "w"], ["y"], domain="mine")],
            *("g", [], [], [numpy_helper.from_array(X.T, "w")]),
            sparse_initializer=[helper.make_sparse_tensor(values, indices, X.shape)],
        )
        onnx.save(helper.make_model(graph, functions=[layer], opset_imports=opsets), tmp_path / "m.onnx")
        tensors = load_and_pickle(tmp_path / "m.onnx")
        assert_tensors_equal(tensors, {"w": X})
        assert list(tensors.left_out) == ["thin"]

    def test_equal_names_in_two_branches_both_load(self, tmp_path):
        branches = {
            key: helper.make_graph([], key, [], [], [numpy_helper.from_array(x, "w")])
            for key, x in (("else_branch", X), ("then_branch", -X))
        }
        write_onnx(tmp_path / "m.onnx", [helper.make_node("If", ["c"], ["y"], **branches)], {})
        assert_tensors_equal(load_and_pickle(tmp_path / "m.onnx"), {"w": X, "w (2)": -X})

    def test_truncated_missing_or_outside_external_data_is_rejected(self, tmp_path):
        path, data = tmp_path / "m.onnx", tmp_path / "m.data"
        write_onnx(path, [], {"x": X}, **self.EXTERNAL)
        data.write_bytes(data.read_bytes()[:-4])
        with pytest.raises(ValueError, match=r"m\.data is incomplete"):
            load(path)
        data.unlink()
        with pytest.raises(FileNotFoundError, match=r"m\.data is missing"):
            load(path)
        path.write_bytes(path.read_bytes().replace(b"m.data", b"../out"))
        with pytest.raises(ValueError, match="outside its directory"):
            load(path)

    def test_quantized_model_is_rejected(self, tmp_path):
        nodes = [helper.make_node("DequantizeLinear", ["w", "s"], ["y"])]
        write_onnx(tmp_path / "m.onnx", nodes, {"w": X.astype(np.int8), "s": np.float32(1)})
        with pytest.raises(ValueError, match=r"already quantized \(w is int8"):
            load(tmp_path / "m.onnx")
