"""Overwrite protection, permissions, write errors and cleanup, for files and directories."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import workbench as wb
from workbench.storage import (
    MANIFEST_NAME,
    FileType,
    OverwriteError,
    check_output_directory,
    check_output_file,
    write_directory,
    write_file,
)

NOTE = FileType("a note", lambda path: path.read_text().startswith("note"))
NOTES = FileType("a set of notes", lambda path: NOTE.matches(path / "index.txt"))
PATTERNS = ["index.txt", "part-*.txt"]


def write_note(path, text="note", **options):
    with write_file(path, NOTE, **options) as temporary_path:
        temporary_path.write_text(text)
        temporary_path.chmod(0o600)  # as safetensors does


def write_notes(path, names, text="note", **options):
    with write_directory(path, NOTES, PATTERNS, **options) as directory:
        for name in ("index.txt", *names):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_text(text)
            (directory / name).chmod(0o600)


def list_names(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*")} - {MANIFEST_NAME}


def get_mode(path):
    return path.stat().st_mode & 0o777


@pytest.fixture
def umask_027():
    previous = os.umask(0o027)
    yield
    os.umask(previous)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("content", [b"", b"note 1"])
def test_write_file_replaces_empty_file_or_same_type(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    write_note(tmp_path / "a", "note 2")
    assert (tmp_path / "a").read_text() == "note 2"
    assert list_names(tmp_path) == {"a"}


@pytest.mark.parametrize("content", [b"data", b"\xff\xfe"])
def test_write_file_rejects_other_type(tmp_path, content):
    (tmp_path / "a").write_bytes(content)
    (tmp_path / "link").symlink_to("a")
    for name in ("a", "link"):
        with pytest.raises(OverwriteError, match=f"{name}: it exists and is not a note"):
            write_note(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == content


def test_write_file_rejects_file_created_during_write(tmp_path):
    with pytest.raises(OverwriteError), write_file(tmp_path / "a", NOTE):
        (tmp_path / "a").write_text("data")
    assert (tmp_path / "a").read_text() == "data"


def test_write_file_rejects_special_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OverwriteError, match="special file"):
        write_note(tmp_path / "pipe")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_write_file_rejects_source_through_link(tmp_path, link):
    write_note(tmp_path / "source")
    link(tmp_path / "source", tmp_path / "alias")
    with pytest.raises(OverwriteError, match="also the input"):
        check_output_file(tmp_path / "alias", NOTE, sources=["owner/model", tmp_path / "source"])


def test_write_file_rejects_hub_cache(tmp_path):
    repository = tmp_path / "models--owner--model"
    (snapshot := repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "blobs").mkdir()
    (repository / "blobs" / "123").write_text("note")
    (snapshot / "a").symlink_to("../../blobs/123")
    for name in ("a", "new"):
        with pytest.raises(OverwriteError, match="Hugging Face cache"):
            write_note(snapshot / name)


def test_write_file_applies_umask_and_preserves_mode(tmp_path, umask_027):
    write_note(path := tmp_path / "a")
    assert get_mode(path) == 0o640
    path.chmod(0o664)
    os.utime(path, (0, 0))
    write_note(path)
    assert get_mode(path) == 0o664
    assert path.stat().st_mtime > 0


def write_with_tokenizers(path):
    tokenizers = pytest.importorskip("tokenizers")
    model = tokenizers.models.WordLevel({str(index): index for index in range(2000)}, "0")
    tokenizers.Tokenizer(model).save(str(path))


LIBRARY_WRITERS = {
    "python": lambda path: path.write_bytes(bytes(100_000)),
    "safetensors": lambda path: save_file({"x": torch.ones(50_000)}, path),
    "pyarrow": lambda path: pd.DataFrame({"x": np.arange(50_000.0)}).to_parquet(path),
    "numpy": lambda path: np.ones(50_000).tofile(path),  # as gguf does
    "tokenizers": write_with_tokenizers,
    "shutil": lambda path: shutil.copyfile(torch.__file__, path),
}


@pytest.mark.parametrize("library", LIBRARY_WRITERS)
def test_write_error_names_destination(tmp_path, library):
    write_note(path := tmp_path / "a")
    with (
        pytest.raises(OSError, match="Errno") as raised,
        limit_file_size(4096),
        write_file(path, NOTE) as temporary_path,
    ):
        LIBRARY_WRITERS[library](temporary_path)
    assert raised.value.filename == str(path)
    assert raised.value.errno in (errno.EFBIG, errno.ENOSPC)
    assert path.read_text() == "note"
    assert list_names(tmp_path) == {"a"}


def test_write_file_propagates_unrelated_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"), write_file(tmp_path / "a", NOTE):
        (tmp_path / "missing").read_bytes()


def test_staging_directory_is_removed_only_after_writer_is_killed(tmp_path):
    program = (
        "import sys\nfrom workbench.storage import write_file\n"
        "with write_file(sys.argv[1], None) as path:\n"
        "    path.write_text('partial'); print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_note(tmp_path / "b")
        assert len(list(tmp_path.glob(".workbench-*/a"))) == 1
        writer.send_signal(signal.SIGKILL)
        writer.wait()
    write_note(tmp_path / "b")
    assert list_names(tmp_path) == {"b"}


def test_staging_directory_without_local_lock_is_removed_by_age(tmp_path):
    entries = {
        "settings": "config.json",
        "oldhost1": ".lock-other",
        "version1": "a",
        "newhost1": ".lock-other",
    }
    for suffix, name in entries.items():
        (directory := tmp_path / f".workbench-{suffix}").mkdir()
        (directory / name).touch()
        if suffix != "newhost1":
            os.utime(directory, (time.time() - 2 * 24 * 3600,) * 2)
    write_note(tmp_path / "a")
    assert set(os.listdir(tmp_path)) == {"a", ".workbench-settings", ".workbench-newhost1"}


def test_concurrent_writers_all_succeed(tmp_path):
    names = [str(index) for index in range(400)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write_note, (tmp_path / name for name in names)))
    assert set(os.listdir(tmp_path)) == set(names)


def test_write_directory_removes_stale_files_and_keeps_user_files(tmp_path, umask_027):
    write_notes(path := tmp_path / "out", ["part-1.txt", "extra/old.txt", "vocabulary"])
    assert (get_mode(path), get_mode(path / "index.txt")) == (0o750, 0o640)
    (path / "README.md").write_text("mine")
    (path / "index.txt").chmod(0o604)
    write_notes(path, ["part-2.txt"], "note 2")
    assert list_names(path) == {"index.txt", "part-2.txt", "README.md"}
    assert (path / "index.txt").read_text() == "note 2"
    assert get_mode(path / "index.txt") == 0o604


def test_write_directory_uses_patterns_without_manifest(tmp_path):
    write_notes(tmp_path, ["part-1.txt", "unlisted"])
    (tmp_path / MANIFEST_NAME).unlink()
    write_notes(tmp_path, [])
    assert list_names(tmp_path) == {"index.txt", "unlisted"}


def test_write_directory_rejects_other_content(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(OverwriteError, match=r"README\.md is not from an earlier output"):
        write_notes(tmp_path, ["README.md"])
    (tmp_path / "index.txt").write_text("data")
    with pytest.raises(OverwriteError, match=r"contains index\.txt and is not a set of notes"):
        check_output_directory(tmp_path, NOTES, PATTERNS)
    assert list_names(tmp_path) == {"README.md", "index.txt"}


def test_write_directory_rejects_source(tmp_path):
    write_notes(tmp_path, [])
    with pytest.raises(OverwriteError, match="also the input"):
        write_notes(tmp_path, [], sources=[tmp_path])


def test_write_directory_keeps_previous_output_on_write_error(tmp_path):
    write_notes(tmp_path, ["part-1.txt"])
    with pytest.raises(OSError, match="Errno") as raised, limit_file_size(4096):
        write_notes(tmp_path, [], "note" * 10_000)
    assert raised.value.filename == str(tmp_path)
    assert list_names(tmp_path) == {"index.txt", "part-1.txt"}


def test_save_rejects_checkpoint_and_exported_model(tmp_path):
    q = wb.quantize(torch.ones(4, 32), "int4")
    save_file({"weight": torch.ones(4, 32)}, checkpoint := tmp_path / "checkpoint.safetensors")
    model = wb.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)), "int8")
    exported = wb.export(model, tmp_path / "exported.safetensors")
    q.save(tensors := tmp_path / "q.safetensors")
    for path in (checkpoint, exported):
        with pytest.raises(OverwriteError, match="not a file of quantized tensors"):
            q.save(path)
    for path in (checkpoint, tensors):
        with pytest.raises(OverwriteError, match="not an exported model"):
            wb.export(model, path)
    tensors.write_bytes(tensors.read_bytes()[:-5])
    q.save(tensors)
    assert wb.load_quantized(tensors).shape == (4, 32)
    assert wb.export(model, exported) == exported


def test_save_rejects_name_that_shadows_checkpoint(tmp_path):
    torch.save({"weight": torch.ones(4, 32)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(OverwriteError, match=r"instead of the pytorch_model\.bin"):
        wb.quantize(torch.ones(4, 32), "int4").save(tmp_path / "model.safetensors")
