import json
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save, save_file

import workbench as wb
from workbench.sources import load

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded_directory(tmp_path):
    directory = tmp_path / "sharded"
    directory.mkdir()
    weight_map = {}
    for shard, layer in ((1, 10), (2, 2)):
        name, file = f"layers.{layer}.weight", f"model-0000{shard}-of-00002.safetensors"
        save_file({name: torch.full((4, 8), float(layer))}, directory / file)
        weight_map[name] = file
    (directory / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return directory


def test_non_model_file_loads_every_float_tensor_as_stored(tmp_path):
    floats = {
        "activations": torch.randn(2, 3, 8).bfloat16(),
        "bias": torch.randn(5).half(),
        "embedding": torch.randn(4, 8).double(),
        "empty": torch.ones(0, 8),
        "scalar": torch.tensor(2.0),
    }
    save_file(floats | {"ids": torch.arange(3), "keep": torch.ones(3).bool()}, tmp_path / "mine.safetensors")
    tensors = pickle.loads(pickle.dumps(load(tmp_path / "mine.safetensors")))
    assert tensors.name == "mine.safetensors"
    torch.testing.assert_close(dict(tensors), floats, rtol=0, atol=0)
    assert tensors.left_out == {"ids": "not a float (int64)", "keep": "not a float (bool)"}


def test_data_after_unpadded_header_is_aligned(tmp_path):
    x = torch.randn(4, 8)
    content = save({"x": x})
    header, data = content[8 : -x.nbytes] + b" ", content[-x.nbytes :]
    (tmp_path / "old.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    loaded = load(tmp_path / "old.safetensors")["x"]
    assert torch.equal(loaded, x)
    assert loaded.numpy().flags.aligned


def test_modifying_tensor_does_not_modify_file(tmp_path):
    save_file({"x": torch.ones(8)}, tmp_path / "x.safetensors")
    tensors = load(tmp_path / "x.safetensors")
    tensors["x"].zero_()
    assert tensors["x"].sum() == 8


def test_read_raises_if_file_was_replaced(tmp_path):
    save_file({"x": torch.ones(8)}, tmp_path / "x.safetensors")
    tensors = load(tmp_path / "x.safetensors")
    save_file({"a": torch.zeros(64), "x": torch.ones(8)}, tmp_path / "x.safetensors")
    with pytest.raises(ValueError, match="has changed"):
        tensors["x"]


def test_thousands_of_tensors_can_be_loaded_simultaneously(tmp_path):
    save_file({f"t{i}": torch.full((4,), float(i)) for i in range(2000)}, tmp_path / "many.safetensors")
    loaded = list(load(tmp_path / "many.safetensors").values())
    assert [tensor[0].item() for tensor in loaded] == list(range(2000))


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
def test_resident_memory_does_not_grow_with_tensors_read(tmp_path):
    def get_resident_bytes():
        return 1024 * int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    largest = torch.ones(1024, 2048)
    save_file({f"t{i}": largest.clone() for i in range(12)}, tmp_path / "big.safetensors")
    tensors, expected = load(tmp_path / "big.safetensors"), largest.sum()
    initial_bytes = get_resident_bytes()
    for tensor in tensors.values():
        assert tensor.sum() == expected
        assert get_resident_bytes() - initial_bytes < 2 * largest.nbytes


@pytest.mark.parametrize("source_type", ["directory", "index", "directory without an index"])
def test_shards_are_joined_in_layer_order(sharded_directory, source_type):
    if source_type == "directory without an index":
        (sharded_directory / INDEX).unlink()
    tensors = load(sharded_directory / INDEX if source_type == "index" else str(sharded_directory))
    assert [(name, t[0, 0]) for name, t in tensors.items()] == [
        ("layers.2.weight", 2),
        ("layers.10.weight", 10),
    ]


def test_shards_load_through_symbolic_links(sharded_directory, tmp_path):
    for number, file in enumerate(list(sharded_directory.iterdir())):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert load(sharded_directory)["layers.2.weight"][0, 0] == 2


@pytest.mark.parametrize("indexed", [True, False])
def test_missing_shard_error_names_the_file(sharded_directory, indexed):
    (sharded_directory / "model-00002-of-00002.safetensors").unlink()
    if not indexed:
        (sharded_directory / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=r"model-00002-of-00002\.safetensors is missing"):
        load(sharded_directory)


def test_index_with_path_outside_its_directory_is_rejected(sharded_directory, tmp_path):
    save_file({"x": torch.ones(2)}, tmp_path / "other.safetensors")
    for target in ("../other.safetensors", str(tmp_path / "other.safetensors")):
        (sharded_directory / INDEX).write_text(json.dumps({"weight_map": {"x": target}}))
        with pytest.raises(ValueError, match="outside its directory"):
            load(sharded_directory)


@pytest.mark.parametrize("file_name", ["pytorch_model.bin", "weights.safetensors", "weights.pt"])
def test_directory_load_skips_quantized_outputs(file_name, tmp_path):
    weights = {"x": torch.ones(4, 32)}
    (save_file if file_name.endswith(".safetensors") else torch.save)(weights, tmp_path / file_name)
    wb.quantize(weights["x"], "int8").save(tmp_path / "quantized.safetensors")
    torch.testing.assert_close(dict(load(tmp_path)), weights)


def test_duplicate_tensor_in_two_files_is_rejected(tmp_path):
    for name in ("a", "b"):
        save_file({"x": torch.ones(2)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match="both contain x"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.safetensors", b"", "is empty"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.safetensors", save({"x": torch.ones(64)})[:-5], "incomplete"),
        ("a.safetensors", b"<html>Not found</html>", "not a safetensors file"),
        ("a.safetensors", save({}), "nothing to sweep"),
        ("a.h5", b"PK", "not a supported type"),
        (INDEX, b"{", "not valid JSON"),
        (INDEX, b"[]", "JSON object"),
        (INDEX, b"{}", "no weight_map"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        load(tmp_path / name)


@pytest.mark.parametrize("path", ["gone.safetensors", "models/gone.safetensors", "./gone", "a/b/c"])
def test_missing_path_is_not_treated_as_hub_name(path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load(path)


def test_directory_without_weights_is_rejected(tmp_path):
    (tmp_path / "results.csv").write_text("1")
    with pytest.raises(FileNotFoundError, match="contains no weights"):
        load(tmp_path)
