"""Calibration runs on the CPU, and copies GPU operands to the host."""

import copy

import pandas as pd
import torch
from torch import nn

import workbench as wb
from tests.methods.layers import make_layer


def test_evaluate_gpu_model_matches_cpu(gpu):
    weight, x, _ = make_layer(rows=16, columns=32, samples=64)
    model = nn.Linear(32, 16, bias=False)
    model.weight.data = weight
    gpu_model = copy.deepcopy(model)
    gpu_model.weight = nn.Parameter(weight.cuda(), requires_grad=False)
    actual, expected = (wb.evaluate(m, "int4-g32 + gptq", y) for m, y in ((gpu_model, x.cuda()), (model, x)))
    pd.testing.assert_frame_equal(actual, expected)


def test_calibration_methods_accept_gpu_tensors(gpu):
    weight, x, _ = make_layer(rows=16, columns=32, samples=64)
    actual, expected = (
        wb.calibrate_weight(w, "int4-g32", "gptq", y) for w, y in ((weight.cuda(), x.cuda()), (weight, x))
    )
    assert torch.equal(actual.dequantize(), expected.dequantize())
    options = {"schemes": ["int4-g32"], "methods": ["rtn", "gptq"]}
    tables = wb.sweep(weight.cuda(), inputs=x.cuda(), **options), wb.sweep(weight, inputs=x, **options)
    pd.testing.assert_frame_equal(*tables)
