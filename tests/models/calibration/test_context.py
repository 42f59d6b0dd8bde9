"""The calibration cache, its keys, and the jobs that fill it."""

import pickle

import pytest
import torch
from torch import nn

from tests.models.packed_models import build_seeded
from workbench.methods.layer_config import parse_layer_config
from workbench.models.calibration.context import CalibrationContext
from workbench.models.calibration.layer_inputs import ReferenceInputs
from workbench.models.calibration.layer_job import LayerJob
from workbench.models.loading.batches import convert_to_batch
from workbench.models.loading.reference_model import ReferenceModel

GPTQ, HQQ = (parse_layer_config("int4-g32", method) for method in ("gptq", "hqq"))


@pytest.fixture
def reference_model():
    return ReferenceModel(build_seeded(lambda: nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))))


@pytest.fixture
def executed_jobs(monkeypatch):
    jobs, run = [], LayerJob.run
    monkeypatch.setattr(LayerJob, "run", lambda job: jobs.append(job) or run(job))
    return jobs


def build_inputs(reference_model, seed=0):
    x = torch.randn(64, 32, generator=torch.Generator().manual_seed(seed))
    return ReferenceInputs(reference_model, convert_to_batch(x))


def test_new_context_on_filled_cache_runs_only_missing_jobs(reference_model, executed_jobs):
    cache, requests = {}, [("0", GPTQ), ("1", GPTQ)]
    CalibrationContext(reference_model, cache, False).calibrate(requests[:1], build_inputs(reference_model))
    resumed, expected = (
        CalibrationContext(reference_model, used, False).calibrate(requests, build_inputs(reference_model))
        for used in (cache, {})
    )
    assert [job.layer_name for job in executed_jobs] == ["0", "1", "0", "1"]
    assert all(torch.equal(resumed[key].dequantize(), expected[key].dequantize()) for key in requests)


def test_other_batch_recomputes_only_methods_that_use_inputs(reference_model, executed_jobs):
    context = CalibrationContext(reference_model, {}, False)
    for seed in (0, 1):
        context.calibrate([("0", GPTQ), ("0", HQQ)], build_inputs(reference_model, seed))
    assert [job.config for job in executed_jobs] == [GPTQ, HQQ, GPTQ]


def test_changed_inputs_digest_invalidates_only_its_layer(reference_model, executed_jobs):
    context, inputs = CalibrationContext(reference_model, {}, False), build_inputs(reference_model)
    for digests in ({"0": "a", "1": "b"}, {"0": "a", "1": "c"}):
        inputs.get_digest = digests.get
        context.calibrate([("0", GPTQ), ("1", GPTQ)], inputs)
    assert [job.layer_name for job in executed_jobs] == ["0", "1", "1"]


def test_pickled_job_gives_same_result(reference_model, executed_jobs):
    context = CalibrationContext(reference_model, {}, False)
    (expected,) = context.calibrate([("1", GPTQ)], build_inputs(reference_model)).values()
    actual = pickle.loads(pickle.dumps(executed_jobs[0])).run()
    assert torch.equal(actual.dequantize(), expected.dequantize())
