import json
from math import prod

import huggingface_hub
import pytest
import torch
from safetensors.torch import save

from tests.mock_hub import serve_mock_hub
from workbench.sources import hub, load

INDEX = "model.safetensors.index.json"


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    with serve_mock_hub(tmp_path / "cache", monkeypatch) as server:
        yield server


def serialize_weight(value, name="up.weight"):
    return save({name: torch.full((4, 4), float(value))})


def build_model_files(value):
    return {"config.json": b"{}", "tf_model.h5": b"x", "model.safetensors": serialize_weight(value)}


def build_sharded_files(value):
    shards = {"a.weight": "a.safetensors", "b.weight": "b.safetensors"}
    files = {shard: serialize_weight(value, name) for name, shard in shards.items()}
    return files | {"config.json": b"{}", INDEX: json.dumps({"weight_map": shards}).encode()}


def test_load_downloads_only_config_and_one_copy_of_weights(mock_hub):
    files = build_sharded_files(1)
    mock_hub.commit(files | {"consolidated.safetensors": serialize_weight(1), "tf_model.h5": b"x"})
    assert load("owner/model").name == "owner/model"
    assert mock_hub.list_cached_files() == set(files)


def test_load_downloads_torch_weights_only_without_safetensors(mock_hub, tmp_path):
    torch.save({"up.weight": torch.ones(4, 4)}, tmp_path / "weights")
    torch_files = {"config.json": b"{}", "pytorch_model.bin": (tmp_path / "weights").read_bytes()}
    mock_hub.commit(torch_files | build_model_files(0))
    assert not load("owner/model")["up.weight"].any()
    assert "pytorch_model.bin" not in mock_hub.list_cached_files()
    mock_hub.commit(torch_files)
    assert load("owner/model")["up.weight"].all()


@pytest.mark.parametrize("file", ["part/a-2-of-2.safetensors", "part/a.safetensors.index.json"])
def test_file_url_downloads_its_shards_only(file, mock_hub):
    shards = {f"x{index}": f"a-{index}-of-2.safetensors" for index in (1, 2)}
    shard_files = {f"part/{shard}": serialize_weight(1, name) for name, shard in shards.items()}
    index_file = {"part/a.safetensors.index.json": json.dumps({"weight_map": shards}).encode()}
    mock_hub.commit(shard_files | index_file | build_model_files(0) | {"part/b.safetensors": b"x"})
    assert "x2" in load(f"hf://owner/model/{file}")
    assert mock_hub.list_cached_files() == {"config.json", file, *shard_files}


def test_quantized_model_is_rejected_before_weights_are_downloaded(mock_hub):
    mock_hub.commit(build_model_files(1) | {"config.json": b'{"quantization_config": {"bits": 4}}'})
    with pytest.raises(ValueError, match="already quantized"):
        load("owner/model")
    assert mock_hub.list_cached_files() == {"config.json"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/modle", "owner/modle .*spelling"),
        ("owner/model@v9", "owner/model has no revision 'v9'"),
        ("owner/model", "no .safetensors.*hf://owner/model/FILE"),
        ("hf://owner/model/m.gguf", "owner/model has no file m.gguf"),
    ],
)
def test_missing_model_raises_file_not_found(name, message, mock_hub):
    mock_hub.commit({"config.json": b"{}"})
    with pytest.raises(FileNotFoundError, match=message):
        load(name)


def test_load_uses_one_commit_when_branch_moves_during_download(mock_hub):
    first_commit = mock_hub.commit(build_sharded_files(1))

    def move_branch(path):
        if path.endswith(INDEX):
            mock_hub.commit(build_sharded_files(2))

    mock_hub.on_request = move_branch
    tensors = load("owner/model")
    assert mock_hub.refs["main"] != first_commit
    assert tensors.revision == first_commit
    assert [tensor.unique().item() for tensor in tensors.values()] == [1, 1]
    assert tensors.expression == repr(f"owner/model@{first_commit}")


@pytest.mark.parametrize(
    ("source", "revision"),
    [
        ("owner/model@v1.0", None),
        ("owner/model@{commit}", None),
        ("owner/model@refs/pr/1", None),
        ("owner/model", "v1.0"),
        ("owner/model@v1.0", "v1.0"),
        ("hf://owner/model@v1.0/model.safetensors", None),
        ("hf://owner/model@refs/pr/1/model.safetensors", None),
        ("hf://owner/model/model.safetensors", "refs/pr/1"),
    ],
)
def test_load_uses_pinned_revision(source, revision, mock_hub):
    commit = mock_hub.refs["v1.0"] = mock_hub.refs["refs/pr/1"] = mock_hub.commit(build_model_files(1))
    mock_hub.commit(build_model_files(2))
    tensors = load(source.format(commit=commit), revision=revision)
    assert (tensors.revision, tensors["up.weight"].unique().item()) == (commit, 1)


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("owner/model@v1", "v2", "conflicts"),
        ("hf://owner/model@v1/m.gguf", "v2", "conflicts"),
        ("owner/model", "", "must be a branch"),
        ("owner/model", 3, "must be a branch"),
        ("tests", "v1", "requires a hub name.*the path 'tests'"),
        ({"x": torch.ones(2)}, "v1", "requires a hub name.*a dict"),
    ],
)
def test_load_rejects_invalid_revision(source, revision, message):
    with pytest.raises(ValueError, match=message):
        load(source, revision=revision)


@pytest.mark.parametrize("failure", ["disconnect", 503])
@pytest.mark.parametrize("path_fragment", ["/api/models/", "/model.safetensors"])
def test_load_retries_transient_failure(failure, path_fragment, mock_hub):
    mock_hub.commit(build_model_files(1))
    failures = [failure] * 2
    mock_hub.on_request = lambda path: failures.pop() if failures and path_fragment in path else None
    assert load("owner/model")["up.weight"].all()
    assert not failures


@pytest.mark.parametrize("failure", ["disconnect", 429, 503])
@pytest.mark.parametrize("path_fragment", ["/", "/model.safetensors"])
def test_persistent_failure_raises_connection_error(failure, path_fragment, mock_hub):
    mock_hub.commit(build_model_files(1))
    mock_hub.on_request = lambda path: failure if path_fragment in path else None
    with pytest.raises(ConnectionError, match=r"owner/model .*4 attempts.*network") as raised:
        load("owner/model")
    assert "spelling" not in str(raised.value)


@pytest.mark.parametrize("name", ["owner/model", "owner/model@{}", "hf://owner/model/model.safetensors"])
@pytest.mark.parametrize("is_offline_mode", [False, True])
def test_cached_model_loads_without_connection(name, is_offline_mode, mock_hub, monkeypatch):
    commit = mock_hub.commit(build_model_files(1))
    load("owner/model")
    mock_hub.on_request = lambda path: "disconnect"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_offline_mode)
    tensors = load(name.format(commit))
    assert (tensors.revision, tensors["up.weight"].unique().item()) == (commit, 1)


def test_partial_cache_without_connection_raises_connection_error(mock_hub):
    mock_hub.commit(build_model_files(1))
    huggingface_hub.hf_hub_download("owner/model", "config.json")
    mock_hub.on_request = lambda path: "disconnect"
    with pytest.raises(ConnectionError, match="network"):
        load("owner/model")


def test_uncached_model_in_offline_mode_names_the_variable(mock_hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        hub.resolve_snapshot("owner/model")


def count_tensors_and_elements(tensors):
    return len(tensors), sum(map(prod, tensors.shapes.values()))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("distilbert/distilgpt2", (24, 42_467_328)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (210, 106_168_320)),
    ],
)
def test_language_model_loads_identically_by_name_directory_and_module(name, size):
    from transformers import AutoModelForCausalLM

    by_name = load(name)
    assert count_tensors_and_elements(by_name) == size
    directory = huggingface_hub.snapshot_download(name, allow_patterns=["config.json"])
    for other in (load(directory), load(AutoModelForCausalLM.from_pretrained(name))):
        assert other.shapes == by_name.shapes
        assert all(torch.equal(other[key], by_name[key]) for key in by_name)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("google-bert/bert-base-uncased", 12 * 6 + 1),  # and the pooler
        ("google-t5/t5-small", 6 * 6 + 6 * 10),
        ("google/vit-base-patch16-224", 12 * 6 + 1),  # and the patch projection
        ("openai/whisper-tiny", 4 * 6 + 4 * 10 + 2),  # and two convolutions
        ("timm/resnet18.a1_in1k", 20),
        ("microsoft/resnet-50", 53),
    ],
)
def test_other_architectures_load_as_matrices(name, count):
    tensors = load(name)
    assert len(tensors) == count
    assert all(tensors[key].shape == (rows, columns) for key, (rows, columns) in tensors.shapes.items())


@pytest.mark.hub
def test_onnx_file_matches_its_source_model():
    exported = load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx")
    original = load("sentence-transformers/all-MiniLM-L6-v2")
    expected = {name: weight for name, weight in original.items() if "pooler" not in name}
    torch.testing.assert_close(dict(exported), expected, rtol=0, atol=0)
