"""Gradients and torch.compile, against dense torch."""

import gc
import weakref

import pytest
import torch
from torch.nn.functional import linear as dense_linear
from torch.testing import assert_close

import workbench as wb
from tests.helpers import run_python
from tests.vectors import make_gaussian
from workbench.ops.backend import load_backend
from workbench.ops.torch_ops import to_operator_arguments


def compile_full_graph(function, backend="aot_eager", **options):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def compute_output_and_gradients(function, *inputs):
    leaves = [value.clone().requires_grad_() for value in inputs]
    output = function(*leaves)
    return output, *torch.autograd.grad(
        output, leaves, make_gaussian(*output.shape, dtype=output.dtype, seed=9)
    )


@pytest.fixture
def packed_references(monkeypatch):
    backend = load_backend("cpu")
    references, pack = [], backend.pack_weights

    def record_packing(q, outdated):
        packed = pack(q, outdated)
        references.append(weakref.ref(packed))
        return packed

    monkeypatch.setattr(backend, "pack_weights", record_packing)
    return references


@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4", "mxfp4", "int4-g32-had16"])
@pytest.mark.parametrize("wrap", [lambda function: function, compile_full_graph], ids=["eager", "compiled"])
def test_linear_gradients_match_dense_linear(name, wrap):
    q, inputs = (
        wb.quantize(make_gaussian(20, 64), name),
        (make_gaussian(1, 2, 64, seed=1), make_gaussian(20, seed=2)),
    )
    dense = q.dequantize()
    expected = compute_output_and_gradients(lambda x, bias: dense_linear(x, dense, bias), *inputs)
    actual = compute_output_and_gradients(wrap(lambda x, bias: wb.linear(x, q, bias)), *inputs)
    assert_close(actual, expected, atol=2e-5, rtol=1e-5)


def test_bias_gradient_has_bias_dtype():
    q, bias = (
        wb.quantize(make_gaussian(20, 64), "int4-g32"),
        make_gaussian(20, dtype=torch.bfloat16).requires_grad_(),
    )
    wb.linear(make_gaussian(2, 64), q, bias).sum().backward()
    assert_close(bias.grad, torch.full_like(bias, 2))


def test_activation_gradient_is_straight_through_after_weights_are_deleted():
    q, x = wb.quantize(make_gaussian(20, 64).numpy(), "int4-g32"), make_gaussian(64).requires_grad_()
    output, expected = wb.linear(x, q, make_gaussian(20).numpy(), "int8"), q.dequantize().sum(0)
    del q
    output.sum().backward()
    assert_close(x.grad, torch.from_numpy(expected))


def test_operators_record_no_graph_under_no_grad():
    q, x = wb.quantize(make_gaussian(20, 64), "int4-g32"), make_gaussian(2, 64).requires_grad_()
    with torch.no_grad():
        assert not wb.linear(x, q).requires_grad
        assert not wb.fake_quantize(x, "int4").requires_grad


def test_pooled_result_supports_in_place_autograd():
    x = make_gaussian(1024, 512).requires_grad_()
    output = wb.fake_quantize(x, "int4-g32").relu_()
    output.sum().backward()
    assert torch.equal(x.grad, (output > 0).float())


def test_compiled_linear_packs_each_weight_once_across_batch_sizes(packed_references):
    weights = [wb.quantize(make_gaussian(20, 64, seed=seed), "int4-g32") for seed in range(2)]
    layer = compile_full_graph(lambda x, q: wb.linear(x, q).relu())
    for m in (1, 2, 2, 1):
        for q in weights:
            x = make_gaussian(m, 64, seed=m)
            assert_close(layer(x, q), (x @ q.dequantize().T).relu())
            assert torch.equal(layer(x, q), wb.linear(x, q).relu())
    assert len(packed_references) == 2
    del weights, q
    torch.compiler.reset()
    gc.collect()
    assert [packed() for packed in packed_references] == [None, None]


def test_inductor_runs_both_operators_without_repacking(packed_references):
    with torch.inference_mode():
        q, x = wb.quantize(make_gaussian(20, 64), "mxfp4"), make_gaussian(2, 64, seed=1)
        layer = compile_full_graph(lambda x: wb.linear(wb.fake_quantize(x, "int4", group=32), q), "inductor")
        for _ in range(3):
            assert_close(layer(x), wb.quantize(x, "int4-g32").dequantize() @ q.dequantize().T)
    assert len(packed_references) == 1


def test_compiled_linear_repacks_after_parts_change():
    q, other = (wb.quantize(make_gaussian(20, 64, seed=seed), "int4-g32") for seed in range(2))
    x, layer = make_gaussian(2, 64), compile_full_graph(lambda x, q: wb.linear(x, q))
    layer(x, q)
    for name, part in q.parts.items():
        part.copy_(other.parts[name])
    assert_close(layer(x, wb.QuantizedTensor(q.scheme, q.shape, q.parts)), x @ other.dequantize().T)


@pytest.mark.parametrize("wrap", [lambda function: function, compile_full_graph], ids=["eager", "compiled"])
def test_fake_quantize_has_a_straight_through_gradient(wrap):
    x, scheme = make_gaussian(64, 8).T, wb.scheme("int4", group=32, symmetric=False)
    forms = [
        lambda x: wb.fake_quantize(x, scheme),
        lambda x: wb.fake_quantize(x, "int4", block=(1, 32), symmetric=False),
    ]
    for form in forms:
        output, gradient = compute_output_and_gradients(wrap(form), x)
        assert torch.equal(output, wb.quantize(x, scheme).dequantize())
        assert torch.equal(gradient, make_gaussian(8, 64, seed=9))


def test_compiled_fake_quantize_accepts_previously_unused_scheme():
    x, new_scheme = make_gaussian(8, 74), wb.scheme("int5", group=37)  # no other test names this one
    actual = compile_full_graph(lambda x: wb.fake_quantize(x, new_scheme))(x)
    assert torch.equal(actual, wb.quantize(x, new_scheme).dequantize())


def test_compiled_fake_quantize_respecializes_on_changed_options():
    x, fake_quantize = (
        make_gaussian(8, 64),
        compile_full_graph(lambda x, group: wb.fake_quantize(x, "int4", group=group)),
    )
    for group in (16, 32, 64):
        assert torch.equal(fake_quantize(x, group), wb.quantize(x, "int4", group=group).dequantize())


def test_operators_pass_opcheck():
    q, x = wb.quantize(make_gaussian(20, 64), "int4-g32"), make_gaussian(2, 64).requires_grad_()
    wb.linear(x, q)
    torch.library.opcheck(
        torch.ops.workbench.linear.default, (x, make_gaussian(20), None, *to_operator_arguments(q))
    )
    torch.library.opcheck(torch.ops.workbench.fake_quantize.default, (x, None, "int4", "{}"))


def test_linear_backward_imports_no_dynamo_pandas_or_tuner():
    program = """
        import sys, torch, workbench as wb

        x = torch.ones(2, 64, requires_grad=True)
        wb.linear(wb.fake_quantize(x, "int4-g32"), wb.quantize(x, "int4-g32")).sum().backward()
        print([name for name in ("torch._dynamo", "pandas", "workbench.tuning") if name in sys.modules])
    """
    assert run_python(program) == "[]"


@pytest.mark.parametrize("requires_grad", [False, True])
def test_compiled_stochastic_rounding_draws_a_seed_for_each_call(requires_grad):
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).requires_grad_(requires_grad)
    q = wb.quantize(x, "int8")

    def compute_differences(x):
        casts = [wb.fake_quantize(x, "int3", rounding="stochastic", seed=None) for _ in range(2)]
        outputs = [wb.linear(x, q, activations="int3-stochastic") for _ in range(2)]
        return casts[0] - casts[1], outputs[0] - outputs[1]

    compiled_function = torch.compile(compute_differences, fullgraph=True, backend="aot_eager")
    torch.manual_seed(0)
    first, second = compiled_function(x), compiled_function(x)
    torch.manual_seed(0)
    for expected, repeated, other in zip(first, compiled_function(x), second, strict=True):
        assert expected.any()
        assert torch.equal(repeated, expected)
        assert not torch.equal(other, expected)
