import numpy as np
import pytest
import torch

import workbench as wb
from tests.methods.layers import compute_output_error, make_layer
from workbench.methods.gptq import round_with_error_feedback
from workbench.methods.moments import DAMPING, SHRINKAGE, InputMoments


def compute_candidate_values(q):
    """Return the rows x columns x levels values that each weight can take, from the stored arrays."""
    _, scales, shifts = q.get_encoded_arrays()
    height, width = q.blocks.block_shape

    def expand_to_elements(array):
        expanded = np.kron(array.float().numpy(), np.ones((height, width), np.float32))
        return expanded[: q.shape[0], : q.shape[1], None]

    levels, scale = q.levels(), expand_to_elements(scales) * np.float32(q.tensor_scale)
    if shifts is None:
        return levels * scale
    return (
        (levels - expand_to_elements(shifts)) * scale
        if "zero_points" in q.parts
        else levels * scale + expand_to_elements(shifts)
    )


def run_reference_gptq(weight, x, values):
    """Run the paper's algorithm, with its inverse Hessian, in float64."""
    hessian = x.T @ x / len(x)
    diagonal = np.diag(hessian) + DAMPING * np.diag(hessian).mean()
    hessian *= 1 - SHRINKAGE
    np.fill_diagonal(hessian, diagonal)
    order = np.argsort(-diagonal)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    residual, result = weight[:, order].copy(), np.empty_like(weight)
    for step, column in enumerate(order):
        nearest = np.abs(values[:, column] - residual[:, step, None]).argmin(1)
        result[:, column] = values[np.arange(len(weight)), column, nearest]
        residual -= np.outer((residual[:, step] - result[:, column]) / upper[step, step], upper[step])
    return result


@pytest.mark.parametrize(
    "scheme", ["int4-g32-asym", "int3", "int4-16x24", "nvfp4", "e5m6", "lloyd4", "nf4-2level", "q4_k"]
)
def test_gptq_matches_reference_for_any_scheme(scheme):
    weight, x, _ = make_layer(columns=83)
    initial = wb.quantize(weight, scheme)
    result = round_with_error_feedback(weight, initial, InputMoments(83, True).add(x).get_cholesky_factor())
    expected = run_reference_gptq(
        weight.double().numpy(), x.double().numpy(), compute_candidate_values(initial)
    )
    # A near tie in float32 changes the rest of its row.
    same_rows = np.isclose(result.dequantize().numpy(), expected, rtol=1e-5, atol=1e-7).all(1)
    assert same_rows.mean() > (0.7 if scheme == "e5m6" else 0.9)
    assert result.nbytes == initial.nbytes


@pytest.mark.parametrize("scheme", ["int4-g32-asym", "nvfp4", "lloyd4-had32", "int4-stochastic-seed0"])
def test_gptq_reduces_error_on_held_out_inputs(scheme):
    weight, x, held_out = make_layer()
    result = wb.calibrate_weight(weight, scheme, "gptq", x)
    rtn_error = compute_output_error(weight, wb.fake_quantize(weight, scheme), held_out)
    assert compute_output_error(weight, result.dequantize(), held_out) < 0.6 * rtn_error
    assert result.weight.scheme == wb.scheme(scheme)


def test_gptq_damps_singular_hessian_and_reports_damping():
    weight, x, _ = make_layer(rows=8, columns=32, samples=4)
    x[:, 7] = 0
    result = wb.calibrate_weight(weight, "int4-g32-asym", "gptq", x)
    assert result.damping == 0.01
    assert (result.dequantize() - weight).abs().max() < weight.abs().max()
    assert result.dequantize()[:, 7].any()  # other data may activate that channel


def test_gptq_with_zero_inputs_equals_scale_search():
    weight, x, _ = make_layer()
    result = wb.calibrate_weight(weight, "int4-g32-asym", "gptq", torch.zeros_like(x))
    assert torch.equal(result.dequantize(), wb.fake_quantize(weight, "int4-g32-asym-search"))


def test_gptq_preserves_zero_rows_and_groups():
    weight, x, _ = make_layer()
    weight[2], weight[5, :32] = 0, 0
    dequantized = wb.calibrate_weight(weight, "int4-g32-asym", "gptq", x).dequantize()
    assert not dequantized[2].any()
    assert not dequantized[5, :32].any()


@pytest.mark.parametrize("shape", [(1, 4), (3, 5), (17, 7), (16, 12)])
def test_gptq_handles_small_shapes(shape):
    weight, x, _ = make_layer(*shape)
    dequantized = wb.calibrate_weight(weight.numpy(), "int8", "gptq", x.numpy()).dequantize()
    assert (dequantized - weight).abs().max() < 0.1 * weight.abs().max()


def test_gptq_is_independent_of_thread_count(on_one_thread):
    weight, x, _ = make_layer(rows=100)
    arguments = weight, "int4-g32-asym", "gptq", x
    single_threaded = on_one_thread(wb.calibrate_weight, *arguments)
    assert torch.equal(single_threaded.dequantize(), wb.calibrate_weight(*arguments).dequantize())


def test_input_moments_accumulate_across_batches():
    _, x, _ = make_layer(columns=400)
    moments = InputMoments(400, True).add(x[:100]).add(x[100:])
    torch.testing.assert_close(moments.compute_hessian(), x.T @ x / len(x), rtol=1e-4, atol=1e-2)
    assert torch.equal(moments.channel_amax, x.abs().amax(0))


def test_gptq_rejects_invalid_inputs():
    weight, x, _ = make_layer()
    with pytest.raises(ValueError, match="needs the layer's inputs"):
        wb.calibrate_weight(weight, "int4", "gptq")
    with pytest.raises(ValueError, match="rows of 80 values"):
        wb.calibrate_weight(weight, "int4", "gptq", x[:, 1:])
    x[0, 0] = torch.nan
    with pytest.raises(wb.NonFiniteError, match="inputs"):
        wb.calibrate_weight(weight, "int4", "gptq", x)
