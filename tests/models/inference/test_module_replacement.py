"""Quantized models against dense copies with fake-quantized weights."""

import copy
import io
import pickle

import pytest
import torch
import transformers
from torch import nn

import workbench as wb
from tests.models.packed_models import (
    TOKENS,
    assert_close,
    build_causal_lm,
    build_seeded,
    compute_logits,
    fake_quantize_model,
)
from workbench.methods.layer import CalibratedWeight
from workbench.models.inference.module_replacement import replace_layers
from workbench.models.inference.modules import QuantizedLayer, QuantizedWeight
from workbench.models.loading.layers import find_layers

SCHEME = "int4-g32-asym"


def list_quantized_layers(model):
    return [module for module in model.modules() if isinstance(module, QuantizedLayer)]


@pytest.mark.parametrize(("family", "layer_count"), [("llama", 14), ("gpt2", 8)])
def test_language_model_matches_fake_quantized_reference(family, layer_count):
    model = build_causal_lm(family)
    original_logits = compute_logits(model)
    quantized, reference = wb.quantize_model(model, SCHEME), fake_quantize_model(model, SCHEME)
    assert len(list_quantized_layers(quantized)) == layer_count
    assert_close(compute_logits(quantized), compute_logits(reference))
    actual, expected = (
        m.generate(TOKENS[:1], max_new_tokens=8, do_sample=False) for m in (quantized, reference)
    )
    assert torch.equal(actual, expected)
    assert torch.equal(compute_logits(model), original_logits)
    assert quantized.lm_head.weight is quantized.get_input_embeddings().weight
    assert torch.equal(quantized.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize(
    ("family", "head"), [("llama", "int8"), ("llama", "int4-3x32-asym-had32"), ("gemma", SCHEME)]
)
def test_tied_embedding_shares_quantized_head_weight(family, head):
    model = build_causal_lm(family)
    quantized = wb.quantize_model(model, SCHEME, head=head)
    assert quantized.lm_head.quantized_weight is quantized.model.embed_tokens.quantized_weight
    assert_close(compute_logits(quantized), compute_logits(fake_quantize_model(model, SCHEME, head)))
    with pytest.raises(IndexError):
        quantized(torch.tensor([[10_000]]))


def test_bert_keeps_tied_bias():
    config = transformers.BertConfig(
        vocab_size=320, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
    )
    model = build_seeded(transformers.BertForMaskedLM, config)
    quantized = wb.quantize_model(model, SCHEME, head=SCHEME)
    assert quantized.cls.predictions.bias is quantized.cls.predictions.decoder.bias
    assert_close(compute_logits(quantized), compute_logits(fake_quantize_model(model, SCHEME, SCHEME)))


def test_resnet_matches_fake_quantized_reference():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    model, images = build_seeded(transformers.ResNetForImageClassification, config), torch.randn(2, 3, 33, 40)
    quantized = wb.quantize_model(model, SCHEME)
    assert not any(isinstance(module, nn.Conv2d) for module in quantized.modules())
    assert_close(
        compute_logits(quantized, images), compute_logits(fake_quantize_model(model, SCHEME), images)
    )


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"kernel_size": 4, "padding": "same", "padding_mode": "reflect"},
        {"kernel_size": 1, "stride": 2, "bias": False},
    ],
)
@torch.no_grad()
def test_conv2d_keeps_geometry_and_memory_format(options):
    conv, images = build_seeded(lambda: nn.Conv2d(5, 7, **options)), torch.randn(3, 5, 9, 8)
    quantized, reference = wb.quantize_model(conv, SCHEME), fake_quantize_model(conv, SCHEME)
    for x in (images, images[0], images.contiguous(memory_format=torch.channels_last)):
        assert_close(quantized(x), reference(x))
        assert quantized(x).stride() == reference(x).stride()
    assert quantized(images[:0]).shape == reference(images[:0]).shape
    with pytest.raises(ValueError, match="5 channels"):
        quantized(images[:, :4])


@pytest.mark.parametrize("row_count", [1, 5])
@pytest.mark.parametrize("activations", [None, "int8", "mxfp8"])
@torch.no_grad()
def test_inputs_are_scaled_and_then_quantized(activations, row_count):
    linear, x, scales = build_seeded(nn.Linear, 64, 20), torch.randn(row_count, 64), torch.rand(64) + 0.5
    q = wb.quantize(linear.weight / scales, SCHEME)
    weight = QuantizedWeight(
        CalibratedWeight(q, scales, activations and wb.scheme(activations)), "awq", torch.float32
    )
    quantized = replace_layers(linear, find_layers(linear), {"": weight})
    inputs = wb.fake_quantize(x * scales, activations) if activations else x * scales
    assert_close(quantized(x), inputs @ q.dequantize().T + linear.bias)
    assert_close(quantized.weight, q.dequantize() * scales)


class CustomForwardLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


def test_coverage_lists_every_layer_with_skip_reason():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(9, 32),
            "wide": nn.Linear(32, 64),
            "kept": nn.Linear(32, 8),
            "odd": CustomForwardLinear(32, 8),
            "depthwise": nn.Conv2d(8, 8, 3, groups=8),
            "audio": nn.Conv1d(8, 8, 3),
            "attention": nn.MultiheadAttention(8, 2),
            "lm_head": nn.Linear(32, 9),
        }
    )
    with pytest.warns(UserWarning, match="of the weights stay dense"):
        table = wb.coverage(wb.quantize_model(model, {"wide": SCHEME})).set_index("layer")
    reasons = {"table": "embedding", "wide": "", "kept": "plan", "odd": "forward of its own"}
    reasons |= {"depthwise": "grouped", "audio": "Conv1d", "attention.in_proj_weight": "parameter"}
    reasons |= {"attention.out_proj": "MultiheadAttention", "lm_head": "head"}
    assert list(table.index) == list(reasons)
    assert all(phrase in table.loc[name, "reason"] for name, phrase in reasons.items())
    assert list(table.index[table["quantized"]]) == ["wide"]
    assert table.loc["wide", "bits_per_value"] == 4.625
    assert table.loc["kept", "bytes"] == 32 * 8 * 4


def test_quantize_model_raises_if_no_layer_is_quantized():
    with pytest.raises(ValueError, match=r"Nothing in Conv1d.*Conv1d is not"):
        wb.quantize_model(nn.Conv1d(4, 4, 3), SCHEME)
    with pytest.raises(ValueError, match="no weight matrix"):
        wb.quantize_model(nn.ReLU(), SCHEME)
    with pytest.raises(ValueError, match="dense"):
        wb.quantize_model(nn.Linear(4, 4), "dense")
    with pytest.raises(ValueError, match="already quantized"):
        wb.quantize_model(wb.quantize_model(nn.Linear(32, 4), SCHEME), SCHEME)


def test_shared_layers_and_shared_weights_stay_shared():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    model = nn.Sequential(first, second, first)
    quantized = wb.quantize_model(model, SCHEME)
    assert quantized[0] is quantized[2]
    assert quantized[0].quantized_weight is quantized[1].quantized_weight
    assert wb.coverage(quantized)["bytes"].tolist() == [quantized[0].quantized_weight.tensor.nbytes, 0]
    with pytest.raises(ValueError, match="shares its weight"):
        wb.quantize_model(model, {"0": SCHEME, "1": "int8"})


@pytest.mark.filterwarnings("ignore:.*stay dense")
@torch.no_grad()
def test_layer_weight_is_readable_and_read_only():
    encoder_layer = build_seeded(lambda: nn.TransformerEncoderLayer(32, 2, 64, batch_first=True))
    quantized, reference = (
        wb.quantize_model(encoder_layer, SCHEME),
        fake_quantize_model(encoder_layer, SCHEME),
    )
    x = torch.randn(2, 5, 32)
    assert_close(quantized(x), reference(x))
    assert (quantized.linear1.weight.detach().numpy() == reference.linear1.weight.numpy()).all()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        quantized.linear1.weight.data.zero_()


@torch.no_grad()
def test_replacement_keeps_hooks_and_weight_norm():
    linear, x = nn.utils.parametrizations.weight_norm(build_seeded(nn.Linear, 32, 8)), torch.randn(3, 32)
    linear.register_forward_hook(lambda module, inputs, output: -output)
    expected = -nn.functional.linear(x, wb.fake_quantize(linear.weight, SCHEME), linear.bias)
    assert_close(wb.quantize_model(linear, SCHEME)(x), expected)


@pytest.mark.filterwarnings("ignore:.*stay dense", "ignore::FutureWarning")
def test_skipped_layers_keep_computed_weight_and_patched_forward():
    def build_model():
        model = nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 2, 1)), nn.Linear(32, 32), nn.Linear(32, 8))
        model[2].forward = torch.tanh
        return model

    model, x = build_seeded(build_model), torch.randn(2, 32)
    quantized = wb.quantize_model(model, SCHEME)
    hidden = nn.functional.linear(
        model[0](x), wb.fake_quantize(model[1].weight.detach(), SCHEME), model[1].bias
    )
    assert_close(quantized(x), hidden.tanh())
    assert "forward was replaced" in wb.coverage(quantized)["reason"][2]


def test_state_dict_round_trips_quantized_tensors():
    quantized = wb.quantize_model(build_causal_lm(), SCHEME)
    state = quantized.state_dict()
    stored_bytes = sum(tensor.nbytes for key, tensor in state.items() if "_proj" in key)
    assert stored_bytes == wb.coverage(quantized).query("quantized")["bytes"].sum()
    other = build_causal_lm()
    other.model.layers[0].mlp.up_proj.weight.data.neg_()
    other = wb.quantize_model(other, SCHEME)
    assert not torch.equal(compute_logits(other), compute_logits(quantized))
    file = io.BytesIO()
    torch.save(state, file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(compute_logits(other), compute_logits(quantized))


def test_state_dict_of_another_scheme_with_equal_shapes_is_rejected():
    first, second = (wb.quantize_model(nn.Linear(32, 8), name) for name in ("int4-g32", "e2m1-g32"))
    with pytest.raises(RuntimeError, match="saved as int4-g32"):
        second.load_state_dict(first.state_dict())


def test_copies_are_independent_of_original():
    quantized = wb.quantize_model(build_causal_lm(), "mxfp4", head="int8")
    expected = compute_logits(quantized)
    copies = [copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))]
    for part in quantized.buffers():
        part.zero_()
    del quantized
    for model_copy in copies:
        assert torch.equal(compute_logits(model_copy), expected)
        assert model_copy.lm_head.quantized_weight is model_copy.model.embed_tokens.quantized_weight


def test_dtype_conversion_keeps_scales():
    quantized = wb.quantize_model(build_causal_lm(), "int4-g32-asym-f32", head="int8")
    expected = compute_logits(quantized)
    scales = quantized.model.layers[0].mlp.up_proj.quantized_weight.scales.clone()
    quantized.to(torch.bfloat16)
    assert torch.equal(quantized.model.layers[0].mlp.up_proj.quantized_weight.scales, scales)
    assert quantized(TOKENS).logits.dtype is torch.bfloat16
    assert_close(compute_logits(quantized), expected, 0.05)
    assert all(part.is_meta for part in quantized.to("meta").buffers())


def test_dense_parameters_get_gradients_after_quantizing_in_inference_mode():
    model = build_causal_lm("gpt2")
    with torch.inference_mode():
        quantized = wb.quantize_model(model, SCHEME)
        compute_logits(quantized)
    reference = fake_quantize_model(model, SCHEME)
    for trained_model in (quantized, reference):
        trained_model(TOKENS, labels=TOKENS).loss.backward()
    for name, parameter in quantized.named_parameters():
        assert_close(parameter.grad, reference.get_parameter(name).grad, 1e-3)


def test_quantized_model_compiles_as_one_graph():
    quantized = wb.quantize_model(build_causal_lm(num_hidden_layers=1), SCHEME, head="int8")
    compiled = torch.compile(quantized, fullgraph=True, backend="aot_eager")
    assert_close(compute_logits(compiled), compute_logits(quantized))


def test_save_pretrained_raises_and_suggests_export(tmp_path):
    with pytest.raises(ValueError, match=r"wb\.export"):
        wb.quantize_model(build_causal_lm(), SCHEME).save_pretrained(tmp_path)
