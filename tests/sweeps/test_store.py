"""A store returns only rows that were measured on the same inputs, and loses no finished row."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import save_file

import workbench as wb
from tests.helpers import random_normal
from workbench.jobs import result_store
from workbench.sweeps import Sweep, cache, tensor_job

SCHEMES = ["int4-g32", "int8-row", "int3-g64"]


def make_tensors(count=4):
    return {f"w{index}": random_normal(24, 96, seed=index) for index in range(count)}


def run_to_completion(source, schemes=SCHEMES, **options):
    sweep = Sweep(source, schemes=schemes, **options)
    sweep.finish(progress=False)
    return sweep


def assert_matches_uncached_sweep(sweep, source, schemes=SCHEMES, **options):
    pd.testing.assert_frame_equal(
        sweep.table(), run_to_completion(source, schemes, **options).table(), check_exact=True
    )


@pytest.fixture
def measured_schemes(monkeypatch):
    """The schemes that reach the kernels."""
    scheme_names, original = [], tensor_job.compute_error_sums

    def spy(matrix, schemes, *options):
        scheme_names.extend(map(str, schemes))
        return original(matrix, schemes, *options)

    monkeypatch.setattr(tensor_job, "compute_error_sums", spy)
    return scheme_names


def test_rerun_measures_only_missing_rows(tmp_path, measured_schemes):
    tensors = make_tensors() | {"nan": np.full((2, 64), np.nan), "zeros": np.zeros((2, 64))}
    run_to_completion(dict(list(tensors.items())[1:]), SCHEMES[1:], store=tmp_path)
    measured_schemes.clear()
    sweep = run_to_completion(tensors, store=tmp_path)
    assert sorted(measured_schemes) == sorted(SCHEMES + 5 * SCHEMES[:1])
    measured_schemes.clear()
    rerun = run_to_completion(tensors, store=tmp_path)
    assert (sweep.reused_rows, rerun.reused_rows, measured_schemes) == (10, 18, [])
    assert_matches_uncached_sweep(sweep, tensors)
    assert_matches_uncached_sweep(rerun, tensors)
    assert len(list(tmp_path.rglob("*.parquet"))) == 1
    assert len(pd.read_parquet(tmp_path / "errors")) == 18


def test_cache_key_depends_on_content_not_name(tmp_path):
    x = random_normal(24, 96)
    run_to_completion({"a": x}, store=tmp_path)
    renamed = run_to_completion({"b": torch.from_numpy(x.T.copy()).T}, store=tmp_path)
    assert renamed.reused_rows == 3
    assert set(renamed.table()["tensor"]) == {"b"}

    perturbed = x.copy()
    perturbed[11, 50] = np.nextafter(perturbed[11, 50], np.float32(9))
    float16_values = torch.from_numpy(x).half()
    for other in (perturbed, x.reshape(12, 192), float16_values, float16_values.view(torch.bfloat16)):
        assert run_to_completion({"a": other}, SCHEMES[:1], store=tmp_path).reused_rows == 0


def test_cache_key_includes_importance_seed_and_code_hash(tmp_path, monkeypatch):
    x, search = random_normal(8, 64), ["int4-g32-search"]
    for importance in (None, random_normal(64) ** 2, random_normal(64) ** 4):
        for expected_reused_rows in (0, 1):
            assert (
                run_to_completion(x, search, importance=importance, store=tmp_path).reused_rows
                == expected_reused_rows
            )
    for seed in (1, 2):
        assert (
            run_to_completion(
                x, [wb.scheme("int4", rounding="stochastic", seed=seed)], store=tmp_path
            ).reused_rows
            == 0
        )
    monkeypatch.setattr(cache, "_CODE_HASH", "another")
    assert run_to_completion(x, search, store=tmp_path).reused_rows == 0


def test_rows_with_metrics_are_reused_for_any_metrics(tmp_path):
    tensors = make_tensors(2)
    run_to_completion({"w0": tensors["w0"]}, store=tmp_path)
    assert run_to_completion(tensors, metrics=["bias"], store=tmp_path).reused_rows == 0
    other = run_to_completion(tensors, metrics=["cosine"], store=tmp_path)
    assert other.reused_rows == run_to_completion(tensors, store=tmp_path).reused_rows == 6
    assert_matches_uncached_sweep(other, tensors, metrics=["cosine"])


def test_tensor_modified_during_sweep_is_not_stored(tmp_path):
    x = random_normal(24, 96)
    steps = iter(Sweep(x, schemes=SCHEMES, store=tmp_path))
    next(steps)
    x *= 2
    with pytest.raises(ValueError, match="changed while"):
        list(steps)
    assert not list(tmp_path.rglob("*.parquet"))


def test_iteration_resumes_after_break(measured_schemes):
    tensors = make_tensors()
    sweep = Sweep(tensors, schemes=SCHEMES)
    assert sweep.table().empty
    for fraction_done in sweep:
        if fraction_done >= 0.5:
            break
    part = sweep.table()
    assert (len(part), sweep.finished_rows, part.attrs["unfinished_rows"], len(measured_schemes)) == (
        6,
        6,
        6,
        6,
    )
    assert list(part.attrs["left_out"]) == ["w2", "w3"]
    assert list(sweep) == [0.75, 1]
    assert "unfinished_rows" not in sweep.table().attrs
    assert_matches_uncached_sweep(sweep, tensors)


def test_full_disk_raises_and_keeps_finished_rows(tmp_path, monkeypatch):
    tensors, write_bytes, remaining_writes = make_tensors(), Path.write_bytes, iter(range(2))

    def write_until_full(path, content):
        if next(remaining_writes, None) is None:
            write_bytes(path, b"PAR1")
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_until_full)
        with pytest.raises(OSError, match=r"the store .*No space left"):
            run_to_completion(tensors, store=tmp_path)
    resumed = run_to_completion(tensors, store=tmp_path)
    assert resumed.reused_rows == 6
    assert_matches_uncached_sweep(resumed, tensors)


@pytest.mark.skipif(os.name != "posix", reason="syncs a directory")
def test_merge_syncs_file_and_directory_before_deleting_inputs(tmp_path, monkeypatch):
    store, synced = result_store.ResultStore(tmp_path, "errors", "1"), []
    for key in "ab":
        store.add_rows(key, {"mse": [1.0]})

    def record_fsync(descriptor):
        is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
        synced.append((is_directory, len(list(tmp_path.glob("errors/*.parquet")))))

    monkeypatch.setattr(os, "fsync", record_fsync)
    store.merge_small_files()
    assert synced == [(False, 2), (True, 3)]
    assert len(list(tmp_path.glob("errors/*"))) == 1


def test_concurrent_writers_keep_all_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(result_store, "_MAX_SMALL_FILES", 3)  # so that they merge each other's files
    parts = [
        {
            f"{index}.{inner_index}": random_normal(4, 64, seed=10 * index + inner_index)
            for inner_index in range(10)
        }
        for index in range(8)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda part: run_to_completion(part, store=tmp_path), parts))
    assert (
        run_to_completion({name: x for part in parts for name, x in part.items()}, store=tmp_path).reused_rows
        == 240
    )


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_killed_process_keeps_finished_rows(tmp_path, stop_signal):
    tensors = {f"w{index}": random_normal(2, 64, seed=index) for index in range(300)}
    save_file(tensors, tmp_path / "w.safetensors")
    program = (
        "import signal, sys, time; from workbench.sweeps import Sweep\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sweep = Sweep(sys.argv[1], schemes={SCHEMES}, store=sys.argv[2])\n"
        "for _ in sweep: print(sweep.finished_rows, flush=True)\n"
        "time.sleep(600)"
    )
    command = [sys.executable, "-c", program, tmp_path / "w.safetensors", tmp_path / "store"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        reported_rows = next(
            count for line in process.stdout if (count := int(line)) >= 3 * 127
        )  # about to merge
        process.send_signal(stop_signal)
        reported_rows = max([reported_rows, *map(int, process.stdout)])
    resumed = run_to_completion(tmp_path / "w.safetensors", store=tmp_path / "store")
    assert resumed.reused_rows >= reported_rows
    assert_matches_uncached_sweep(resumed, tmp_path / "w.safetensors")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-40],
        lambda content: content[:30] + b"\xff" + content[31:],
    ],
)
def test_corrupted_file_warns_and_rows_are_recomputed(tmp_path, corrupt):
    tensors = make_tensors()
    run_to_completion(tensors, store=tmp_path)
    (path,) = tmp_path.rglob("*.parquet")
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.warns(UserWarning, match=path.name):
        sweep = run_to_completion(tensors, store=tmp_path)
    assert sweep.reused_rows == 0
    assert_matches_uncached_sweep(sweep, tensors)


def test_store_of_version_1_opens(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("store_version_1"), tmp_path / "store")
    monkeypatch.setattr(cache, "_CODE_HASH", "frozen")
    x = np.arange(128, dtype=np.float32).reshape(2, 64)
    sweep = run_to_completion(x, store=tmp_path / "store")
    assert sweep.reused_rows == 3
    pd.testing.assert_frame_equal(sweep.table(), run_to_completion(x).table())


def test_invalid_store_and_device_are_rejected(tmp_path, monkeypatch):
    x = random_normal(2, 64)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="is a file"):
        run_to_completion(x, store=tmp_path / "file")
    with pytest.raises(ValueError, match="meta"):
        run_to_completion(x, device="meta")
    with monkeypatch.context() as patch:
        patch.setattr(result_store, "FORMAT_VERSION", 3)
        run_to_completion(x, store=tmp_path / "newer", device="cpu")
    with pytest.raises(ValueError, match="format 3"):
        run_to_completion(x, store=tmp_path / "newer")
