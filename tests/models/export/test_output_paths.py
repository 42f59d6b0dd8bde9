"""What an export may overwrite, its permissions, and failed writes."""

import errno
import json
import os
import resource
import stat

import gguf
import numpy as np
import pytest
import torch

import workbench as wb
from tests.models.export.test_completeness import save_checkpoint
from tests.models.packed_models import build_byte_tokenizer, build_causal_lm
from workbench.storage import OverwriteError

FORMATS = ["safetensors", "gguf", "compressed-tensors"]


@pytest.fixture(scope="module")
def quantized():
    return wb.quantize_model(build_causal_lm(num_hidden_layers=1), "q8_0")


def export(model, path, format):
    return wb.export(model, path, format, tokenizer=build_byte_tokenizer())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def save_float_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("source")
    writer.add_tensor("token_embd.weight", np.ones((4, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("format", FORMATS)
def test_export_overwrites_no_source_and_no_other_file_type(tmp_path, format):
    source, peer = save_checkpoint(tmp_path / "source"), tmp_path / "peer"
    model = wb.quantize_model(source, "q8_0")
    save_float_gguf(tmp_path / "f16.gguf")
    (tmp_path / "link").symlink_to(source)
    config = json.loads((export(model, peer, "compressed-tensors") / "config.json").read_text())
    config["quantization_config"]["version"] = "0.21.0"  # as the library's own writer adds
    (peer / "config.json").write_text(json.dumps(config))
    paths = [
        source,
        *source.iterdir(),
        tmp_path / "f16.gguf",
        tmp_path / "link",
        peer,
        peer / "model.safetensors",
    ]
    paths += [export(model, tmp_path / other, other) for other in FORMATS if other != format]
    expected = read_files(tmp_path)
    for path in paths:
        with pytest.raises(ValueError, match=path.name) as error:
            export(model, path, format)
        assert error.type is OverwriteError or path.is_dir()
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_export_applies_umask_then_keeps_modes(tmp_path, quantized, format):
    previous_umask = os.umask(0o002)
    try:
        export(quantized, tmp_path / "export", format)
    finally:
        os.umask(previous_umask)
    paths = list(read_files(tmp_path))
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o664}
    for path in paths:
        path.chmod(0o640)
    export(quantized, tmp_path / "export", format)
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o640}


@pytest.mark.parametrize("missing_byte_count", [1, 5_000, 10**9])
@pytest.mark.parametrize("format", FORMATS)
def test_failed_write_raises_oserror_and_keeps_previous_export(
    tmp_path, quantized, format, missing_byte_count
):
    path, tokenizer = export(quantized, tmp_path / "export", format), build_byte_tokenizer()
    expected, limits = read_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    size_limit = max(100, max(map(len, expected.values())) - missing_byte_count)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(OSError, match="export") as error:
            wb.export(quantized, path, format, tokenizer=tokenizer)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (error.value.errno, error.value.filename) == (errno.EFBIG, str(path))
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", FORMATS)
def test_export_rejects_non_finite_scale(tmp_path, format, value):
    model = wb.quantize_model(build_causal_lm(num_hidden_layers=1), "q8_0")
    model.model.layers[0].mlp.down_proj.quantized_weight.scales[3, 1] = value
    with pytest.raises(wb.NonFiniteError, match=r"down_proj"):
        export(model, tmp_path / "export", format)
    assert not list(tmp_path.iterdir())
