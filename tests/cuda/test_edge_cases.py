"""Views, empty tensors, extreme magnitudes and non-finite values, on the GPU."""

import pickle

import pytest
import torch

import workbench as wb
from tests.cuda.checks import assert_casts_agree, assert_same_parts, create_edge_case_matrix
from tests.helpers import REPRESENTATIVE_SCHEMES

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.filterwarnings("ignore::workbench.ScaleUnderflowWarning"),
]


def test_quantize_accepts_views_and_misaligned_memory():
    x = create_edge_case_matrix(33, 65)
    for view in (lambda t: t.T, lambda t: t[::2, 1:], lambda t: t.view(-1)[1:2049].view(32, 64)):
        assert_same_parts(wb.quantize(view(x.cuda()), "int4-g32"), wb.quantize(view(x), "int4-g32"))


@pytest.mark.parametrize("name", ["int4-g32-asym", "nvfp4", "nf4-2level", "q4_k", "lloyd3-g32"])
def test_cast_accepts_empty_tensors(name):
    for shape in [(0, 64), (3, 0)]:
        assert_casts_agree(torch.empty(shape), name)


@pytest.mark.parametrize("non_finite", [float("nan"), -float("inf")])
@pytest.mark.parametrize(
    "name", [name for name in REPRESENTATIVE_SCHEMES if not name.startswith(("tilek", "mxfp6", "q5"))]
)
def test_non_finite_input_dequantizes_to_nan(name, non_finite):
    x = create_edge_case_matrix(9, 203)
    x[6, 77] = non_finite
    for dequantized in (wb.quantize(x.cuda(), name).dequantize(), wb.fake_quantize(x.cuda(), name)):
        assert dequantized[6, 77].isnan()


@pytest.mark.parametrize("name", REPRESENTATIVE_SCHEMES)
def test_extreme_magnitudes_match_cpu_or_yield_nan_on_scale_overflow(name):
    small = create_edge_case_matrix(6, 203) * torch.tensor([1e-44, 1e-38, 1, 1e-20, 1e-8, 0]).view(-1, 1)
    small[2], small[5] = 0.37, torch.linspace(5, 6, 203)
    mask_fill = create_edge_case_matrix(6, 203) * torch.tensor([1, 1, 1, 1e7, 1e20, 1e35]).view(-1, 1)
    mask_fill[0, 3] = torch.finfo(torch.float32).min
    for x in (small, mask_fill):
        try:
            assert_casts_agree(x, name)
        except wb.ScaleOverflowError:
            assert x is mask_fill
            assert wb.quantize(x.cuda(), name).dequantize().isnan().any()


def test_scale_overflow_affects_only_its_block():
    x = create_edge_case_matrix(9, 203)
    expected = wb.fake_quantize(x, "int4-g32-f16")
    x[6, 77], expected[6, 64:96] = 1e7, torch.nan
    q = wb.quantize(x.cuda(), "int4-g32-f16")
    for dequantized in (q.dequantize(), wb.fake_quantize(x.cuda(), q.scheme)):
        torch.testing.assert_close(dequantized.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(wb.NonFiniteError):
        q.to("cpu").dequantize()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("int4-g32-f16", 1e7),
        *((name, torch.nan) for name in ("mxfp4", "nvfp4", "nf4-2level", "q4_k", "q4_0")),
    ],
)
def test_non_finite_cast_raises_before_it_reaches_the_host(name, value, tmp_path):
    x = create_edge_case_matrix(9, 256)
    x[6, 77] = value
    q = wb.quantize(x.cuda(), name)
    for call in (lambda: q.save(tmp_path / "q.safetensors"), lambda: q.to("cpu"), lambda: pickle.dumps(q)):
        with pytest.raises(wb.NonFiniteError, match="must be finite"):
            call()
    assert list(tmp_path.iterdir()) == []


def test_model_with_a_nan_scale_is_not_saved_exported_or_moved(tmp_path):
    model = wb.quantize_model(torch.nn.Sequential(torch.nn.Linear(32, 8, bias=False)), "int4-g32").cuda()
    model[0].quantized_weight.scales[3] = torch.nan
    for call in (model.state_dict, model.cpu, lambda: wb.export(model, tmp_path / "model.safetensors")):
        with pytest.raises(wb.NonFiniteError, match=r"scales of .* must be finite"):
            call()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_max_finite_values_stay_finite(dtype):
    x = torch.tensor([-1, 1, 0.5, -0.25] * 16, dtype=dtype) * torch.finfo(dtype).max
    assert_casts_agree(x.view(1, -1), "int4-g32")


@pytest.mark.parametrize(("name", "code"), [("e4m3", 0x7F), ("e5m2", 0x7C), ("codebook[-1,0,1]", 3)])
def test_invalid_code_dequantizes_to_nan(name, code):
    q = wb.quantize(create_edge_case_matrix(5, 32), name)
    q.parts["codes"][0, 0] = code
    dequantized = q.to("cuda").dequantize().cpu()
    assert dequantized[0, 0].isnan()
    assert dequantized.isnan().sum() == 1


@pytest.mark.usefixtures("real_gpu")
def test_cast_indexes_beyond_int32_range():
    x = torch.zeros(2**31 + 64, dtype=torch.bfloat16, device="cuda")
    x[-1] = 1
    for dequantized in (wb.quantize(x, "mxfp4").dequantize(x.dtype), wb.fake_quantize(x, "mxfp4")):
        assert dequantized[-1] == 1 == dequantized.sum(dtype=torch.float32)
