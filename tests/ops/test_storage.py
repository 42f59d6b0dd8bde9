from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import workbench as wb
from tests.vectors import assert_same_bytes, make_gaussian
from workbench.ops import file_format

VERSION_1_PATH = Path(__file__).with_name("version_1.safetensors")
FAMILIES = [
    *("int3-g16", "int4-g32-asym", "int8-tensor-f32-had16", "e4m3-8x8-f16", "e5m6", "e2m2-bias3-e8m0"),
    *("mxfp4", "mxint8", "nvfp4", "nf4", "nf4-2level", "q4_1", "q4_k", "ternary", "binary", "lloyd3"),
    *("codebook[-1,0,0.3,1]", "tilekernels_e4m3-e8m0", "deepspeed_int4-asym", "int4-stochastic-seed7"),
]


def assert_same_tensor(loaded, q):
    assert (loaded.scheme, loaded.shape, loaded.from_numpy) == (q.scheme, q.shape, q.from_numpy)
    assert loaded.parts.keys() == q.parts.keys()
    for name, part in q.parts.items():
        assert_same_bytes(loaded.parts[name], part)


def rewrite_file(path, edit):
    with safe_open(path, "pt") as file:
        arrays, metadata = {key: file.get_tensor(key).clone() for key in file.offset_keys()}, file.metadata()
    edit(arrays, metadata)
    save_file(arrays, path, metadata)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "q.safetensors"
    wb.quantize(make_gaussian(8, 64), "int4-g32").save(path)
    return path


@pytest.mark.parametrize("scheme", FAMILIES)
def test_every_family_round_trips(scheme, path):
    q = wb.quantize(make_gaussian(2, 5, 80), scheme)
    wb.save_quantized(q, path)
    assert_same_tensor(wb.load_quantized(path), q)


def test_dict_round_trip_preserves_names_order_and_array_types(path):
    tied = wb.quantize(make_gaussian(4, 32), "int8")
    tensors = {"z": tied, "a:codes": tied, "": wb.quantize(np.float32(2), "int8")}
    tensors["empty"] = wb.quantize(torch.ones(0, 64), "mxfp4")
    wb.save_quantized(tensors, str(path))
    loaded = wb.load_quantized(str(path))
    assert list(loaded) == list(tensors)
    for name, q in tensors.items():
        assert_same_tensor(loaded[name], q)
    wb.save_quantized({}, path)
    assert wb.load_quantized(path) == {}


def test_parts_that_are_views_round_trip(path):
    elements, scales = make_gaussian(4, 8).to(torch.float8_e4m3fn)[2:], make_gaussian(3, 3)[1:2, 1]
    q = wb.interop.from_torch(elements, scales, scheme="e4m3-tensor-f32")
    q.save(path)
    assert_same_tensor(wb.load_quantized(path), q)


def test_version_1_file_loads():
    loaded = wb.load_quantized(VERSION_1_PATH)
    assert list(loaded) == ["int4-g8-asym", "mxfp4", "nvfp4", "nf4-2level", "q4_k", "lloyd2"]
    expected = np.load(VERSION_1_PATH.with_suffix(".npy"))
    for (name, q), values in zip(loaded.items(), expected, strict=True):
        assert q.scheme == wb.scheme(name)
        np.testing.assert_allclose(q.dequantize(), values, rtol=1e-6)


def test_loaded_tensor_is_independent_of_its_file(path):
    q = wb.load_quantized(path)
    original = q.dequantize()
    path.write_bytes(bytes(path.stat().st_size))
    assert_same_bytes(q.dequantize(), original)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    def raise_disk_full(arrays, temporary_path, metadata):
        temporary_path.write_bytes(b"half")
        raise OSError("No space left on device")

    original = path.read_bytes()
    monkeypatch.setattr("safetensors.torch.save_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        wb.save_quantized({}, path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (original, [path])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda arrays, metadata: metadata.update({file_format.VERSION_KEY: "2"}), "version 2 .* upgrade"),
        (lambda arrays, metadata: metadata.update({file_format.VERSION_KEY: "x"}), "damaged"),
        (lambda arrays, metadata: metadata.pop(file_format.VERSION_KEY), "not written by save_quantized"),
        (lambda arrays, metadata: metadata.update({"quant_workbench.tensors": "[1"}), "damaged"),
        (lambda arrays, metadata: metadata.update({"quant_workbench.tensors": "[1]"}), "damaged"),
        (lambda arrays, metadata: arrays.pop("scales"), "damaged"),
        (lambda arrays, metadata: arrays["codes"][0, 0].add_(1), "checksum"),
        (lambda arrays, metadata: arrays.update(codes=arrays["codes"].view(-1)), "needs contiguous codes"),
    ],
)
def test_load_rejects_modified_file(path, edit, message):
    rewrite_file(path, edit)
    with pytest.raises(ValueError, match=message):
        wb.load_quantized(path)


@pytest.mark.parametrize("kept_bytes", [0, 20, -1])
def test_truncated_file_error_names_the_path(path, kept_bytes):
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"q\.safetensors is damaged, incomplete"):
        wb.load_quantized(path)


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing"):
        wb.load_quantized(tmp_path / "nothing")


@pytest.mark.parametrize("invalid", [torch.ones(3), {"w": torch.ones(3)}])
def test_save_rejects_unquantized_tensors(path, invalid):
    with pytest.raises(TypeError, match="QuantizedTensor"):
        wb.save_quantized(invalid, path)


def test_load_rejects_file_of_quantized_tensors(path):
    for source in (path, path.parent):
        with pytest.raises(ValueError, match="load_quantized"):
            wb.load(source)
