"""Tracers and function transforms give the eager result or raise an error."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.helpers import random_normal
from workbench.interop import bitsandbytes, deepspeed, gguf, tilekernels

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
X, OTHER_X, WEIGHTS = (torch.from_numpy(random_normal(32, 32, seed=seed)) for seed in range(3))


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


TRACERS = {
    "make_fx": lambda function: make_fx(function)(X),
    "pre_dispatch": lambda function: make_fx(function, pre_dispatch=True)(X),
    "symbolic": lambda function: make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(X),
    "jit": lambda function: torch.jit.trace(function, X, check_trace=False),
    "export": lambda function: torch.export.export(FunctionModule(function), (X,)).module(),
}


def build_traceable(name):
    q = wb.quantize(WEIGHTS, "nvfp4")
    layer = wb.quantize_model(nn.Sequential(nn.Linear(32, 32)), "nvfp4").requires_grad_(False)
    return {
        "linear": lambda x: wb.linear(x, q, x[0], activations="int8"),
        "fake_quantize": lambda x: wb.fake_quantize(x, "int4", group=8),
        "dequantize": lambda x: x * q.dequantize(torch.float16),
        "layer": lambda x: layer(x) + layer[0].weight.T,
    }[name]


def build_untraceable(name):
    planes, q = wb.bitpack(X > 0, 1), wb.quantize(WEIGHTS, "q4_0")
    return {
        "quantize": lambda x: wb.quantize(x, "int4").dequantize(),
        "quantize_per_tensor": lambda x: wb.quantize_per_tensor(x, 0.1, 0),
        "dequantize_per_tensor": lambda x: wb.dequantize_per_tensor(x.char(), 0.1, 0),
        "int_matmul": lambda x: wb.int_matmul(x.char(), x.char()),
        "int_conv2d": lambda x: wb.int_conv2d(x.char()[None, None], x.char()[None, None]),
        "bit_matmul": lambda x: x + wb.bit_matmul(planes, planes),
        "deepspeed": lambda x: deepspeed.ds_quantize_fp32(x.clone(), 1, 4),
        "tilekernels": lambda x: tilekernels.cast(x, "e4m3", (1, 32))[1],
        "bitsandbytes": lambda x: bitsandbytes.quantize_4bit(x)[0],
        "gguf": lambda x: gguf.to_bytes(q),
    }[name]


TRACEABLE = ["linear", "fake_quantize", "dequantize", "layer"]
UNTRACEABLE = [
    *("quantize", "quantize_per_tensor", "dequantize_per_tensor", "int_matmul", "int_conv2d", "bit_matmul"),
    *("deepspeed", "tilekernels", "bitsandbytes", "gguf"),
]


@pytest.mark.parametrize("was_called", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", TRACEABLE)
def test_traced_graph_matches_eager_call_on_other_input(name, tracer, was_called):
    function = build_traceable(name)
    if was_called:
        function(X)
    assert torch.equal(TRACERS[tracer](function)(OTHER_X), function(OTHER_X))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", UNTRACEABLE)
def test_tracing_a_call_without_an_operator_raises(name, tracer):
    function = build_untraceable(name)
    with pytest.raises(RuntimeError, match="cannot record this call"):
        TRACERS[tracer](function)


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_compile_and_observing_modes_run_calls_without_an_operator(name):
    function = build_untraceable(name)
    expected = function(X)
    with FlopCounterMode(display=False):
        assert torch.equal(function(X), expected)
    compiled = torch.compile(function, backend="eager")
    compiled(OTHER_X)
    assert torch.equal(compiled(X), expected)


def test_compile_does_not_free_the_temporaries_of_a_cast():
    def compute(x):
        return wb.quantize(x.double().T, "q4_k").dequantize() + wb.quantize_per_tensor(x.T * 2, 0.1, 0)

    x = torch.from_numpy(random_normal(300, 300))
    assert torch.equal(torch.compile(compute, backend="aot_eager")(x), compute(x))


def test_fake_mode_does_not_affect_later_calls():
    q, array = wb.quantize(WEIGHTS, "int4"), X.numpy()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert wb.linear(X, q).shape == (32, 32)
        with pytest.raises(RuntimeError, match="cannot record this call"):
            wb.linear(array, q)
    torch.testing.assert_close(wb.linear(X, q), X @ q.dequantize().T)


def compute_tangent_with_duals(function, primals, tangents):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents)))


@pytest.mark.parametrize("compute_jvp", [compute_tangent_with_duals, torch.func.jvp])
def test_forward_mode_gradients_match_dense_computation(compute_jvp):
    layer = wb.quantize_model(nn.Linear(32, 32), "int4-g8")
    q, dense = layer.quantized_weight.tensor, layer.weight.clone()
    for function, expected in (
        (lambda x, bias: wb.linear(x, q, bias), OTHER_X @ dense.T + OTHER_X[0]),
        (lambda x, bias: wb.linear(X, q, bias), OTHER_X[0].expand(32, 32)),
        (lambda x, bias: layer(x), OTHER_X @ dense.T),
        (lambda x, bias: wb.fake_quantize(x, "int4"), OTHER_X),
    ):
        with torch.no_grad():
            eager = function(X, X[0])
        primal, tangent = compute_jvp(function, (X, X[0].clone()), (OTHER_X, OTHER_X[0].clone()))
        assert torch.equal(primal, eager)
        torch.testing.assert_close(tangent, expected)


@pytest.mark.parametrize("jacobian", [torch.func.jacfwd, torch.func.jacrev])
def test_jacobian_of_linear_is_the_dense_weights(jacobian):
    q = wb.quantize(WEIGHTS, "int4")
    result = jacobian(lambda x: wb.linear(wb.fake_quantize(x, "int8"), q))(X[0])
    torch.testing.assert_close(result, q.dequantize())


def test_vmap_quantizes_each_sample_separately():
    q = wb.quantize(WEIGHTS, "int4")

    def compute(x):
        return wb.linear(wb.fake_quantize(x, "int4-tensor"), q, activations="int4-tensor")

    assert torch.equal(torch.vmap(compute, 1)(X), torch.stack([compute(column) for column in X.T]))
    with pytest.raises(ValueError, match=r"torch\.func transform"):
        torch.vmap(lambda x: wb.quantize_per_tensor(x, 0.1, 0))(X)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["rtn", "awq"])
def test_layers_follow_autocast(dtype, method):
    for dense, x in ((nn.Linear(32, 8), X), (nn.Conv2d(2, 4, 3), X.view(2, 2, 16, 16))):
        layer = wb.quantize_model(dense, "int8", method=method, calibration=x if method == "awq" else None)
        x = x.clone().requires_grad_()
        with torch.autocast("cpu", dtype):
            result, expected = layer(x), dense(x)
            assert layer(x.double()).dtype is torch.float64
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.03)
        gradients = (torch.autograd.grad(y.sum(), x)[0] for y in (result, expected))
        torch.testing.assert_close(*gradients, rtol=0.02, atol=0.03)


@pytest.mark.parametrize("method", ["gptq", "awq", "hqq", "hadamard+gptq"])
def test_autocast_does_not_change_calibration(method):
    expected = wb.calibrate_weight(WEIGHTS, "int3-g16", method, X).dequantize()
    with torch.autocast("cpu"):
        assert torch.equal(wb.calibrate_weight(WEIGHTS, "int3-g16", method, X).dequantize(), expected)
