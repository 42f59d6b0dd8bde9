"""The tuning log and pickled tensors as 0.2.0 wrote them. Both contain names of classes or fields.

The other formats' files of version 1 are beside the tests of their readers.
"""

import contextlib
import json
import pickle
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.ops.matmul import programs

LOG_PATH = Path(__file__).with_name("tuning_log_version_1.jsonl")
ENTRIES = [json.loads(line) for line in LOG_PATH.read_text().splitlines() if line]
# The calls that wrote the log, in order. Its timings come from a mock clock.
TUNING_CALLS = [
    ("int_matmul", {}),
    ("bit_matmul", {}),
    ("linear", {"scheme": "int4-g32", "activations": "int8"}),
    *(("linear", {"scheme": name}) for name in ("int4-g32", "nf4", "e2m1-g32", "e6m1-g32", "lloyd6-g32")),
    *(("linear", {"scheme": name, "device": "cuda"}) for name in ("e2m1-g32", "nf4")),
]
CHOSEN_ENTRIES = [entry for entry in ENTRIES if entry["stage"] == "chosen"]


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_TUNING_LOG", str(tmp_path / "tuning.jsonl"))
    programs.reload_tuning_log()
    yield tmp_path / "tuning.jsonl"
    programs.reload_tuning_log()


def test_tuning_trials_reads_every_version_1_entry(log_path):
    log_path.write_bytes(LOG_PATH.read_bytes())
    table = wb.tuning_trials()
    assert table["median_ms"].tolist() == [entry["median_ms"] for entry in ENTRIES]
    for name in ("block_words", "piece_rows", "stages", "warps_across"):
        assert table[name].dropna().tolist() == [
            e["schedule"][name] for e in ENTRIES if name in e["schedule"]
        ]


@pytest.mark.parametrize(("call", "entry"), list(zip(TUNING_CALLS, CHOSEN_ENTRIES, strict=True)))
def test_version_1_schedule_still_applies_to_its_operation(call, entry, log_path):
    operation, options = call
    device_context = contextlib.nullcontext
    if "device" in options and not torch.cuda.is_available():
        device_context = pytest.importorskip("tests.cuda.simulator.driver").simulate_gpu

    def tune():
        shape = entry["rows"], entry["outputs"], entry["depth"]
        return wb.tune(operation, shape, space={}, progress=False, **options)

    with device_context():
        hardware = tune()["cpu"].iloc[0]
        log_path.write_text(json.dumps(entry | {"cpu": hardware}) + "\n")
        previous = tune().query("candidate == 'previous'").iloc[0]
    assert previous["status"] == "ok"
    assert previous[list(entry["schedule"])].to_dict() == entry["schedule"]


def test_version_1_pickles_dequantize_to_the_same_values():
    for name, q, expected in pickle.loads(Path(__file__).with_name("tensors_version_1.pickle").read_bytes()):
        assert q.scheme == wb.scheme(name)
        assert torch.equal(q.dequantize(), expected)
