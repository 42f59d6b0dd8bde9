"""Fused decoder layers against transformers' original forward, with the same quantized modules."""

import functools
import inspect
import pickle
import textwrap

import pytest
import torch
import transformers
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.models.llama import modeling_llama

import workbench as wb
from tests.models.packed_models import TOKENS, assert_close, build_causal_lm
from workbench.models.inference import fused_layers
from workbench.models.inference.fusion_check import matches_original
from workbench.ops.cpu import decoder_ops
from workbench.ops.cpu.decoder_ops import AttentionArguments, compute_attention

PLAN = {"*": "int4-g32-asym", "*.k_proj": "dense", "*.1.mlp.*": "int4-g32-asym-had64"}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.fixture
def fused_calls(monkeypatch):
    """Record each fused rotary-embedding call, except those of the comparison with the original forward."""
    calls, apply_rotary_embedding = [], decoder_ops.apply_rotary_embedding

    def compare_without_recording(*arguments):
        call_count, is_match = len(calls), matches_original(*arguments)
        del calls[call_count:]
        return is_match

    monkeypatch.setattr(fused_layers, "matches_original", compare_without_recording)
    monkeypatch.setattr(
        decoder_ops,
        "apply_rotary_embedding",
        lambda *arguments: calls.append(apply_rotary_embedding(*arguments)),
    )
    return calls


def quantize_fused_and_unfused(model):
    return wb.quantize_model(model, PLAN), wb.quantize_model(model, PLAN, fuse=False)


def generate_logits(model, tokens=TOKENS[:1], **options):
    """Return the logits of each generated token. Tokens are forced, so near ties cause no divergence."""
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    constraint = {"prefix_allowed_tokens_fn": lambda _, prefix: [len(prefix)]}
    return torch.stack(model.generate(tokens, **constraint, **options).logits)


@pytest.mark.parametrize(
    ("family", "overrides", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
        ("llama", {"head_dim": 40, "hidden_size": 72}, {"cache_implementation": "static"}),
        ("mistral", {"sliding_window": 5}, {}),
        ("qwen2", {"num_key_value_heads": 4}, {"attention_mask": torch.arange(12)[None] > 2}),
        ("qwen3", {"head_dim": 32, "rope_parameters": YARN, "max_position_embeddings": 32}, {}),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 14, "max_window_layers": 1},
            {"cache_implementation": "static"},
        ),
    ],
)
def test_fused_generation_matches_unfused(fused_calls, family, overrides, options):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm(family, **overrides))
    expected = generate_logits(unfused, **options)
    assert not fused_calls
    assert_close(generate_logits(fused, **options), expected, 1e-5)
    assert len(fused_calls) == 2 * (2 + 5)  # prefill rotates queries and keys in separate calls


def test_unpickled_bfloat16_model_is_fused(fused_calls):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm().bfloat16())
    assert_close(generate_logits(pickle.loads(pickle.dumps(fused))), generate_logits(unfused), 0.02)
    assert fused_calls


def add_hook(layer):
    layer.mlp.up_proj.register_forward_hook(lambda module, inputs, output: -output)


def replace_norm(layer):
    layer.post_attention_layernorm = nn.Identity()


def patch_forward(layer):
    layer.mlp.forward = lambda x: x


def change_norm_dtype(layer):
    layer.input_layernorm.weight.data = layer.input_layernorm.weight.data.bfloat16()


def change_attention_scaling(layer):
    layer.self_attn.scaling = 3.0


def change_norm_epsilon(layer):
    layer.input_layernorm.variance_epsilon = 0.1


def replace_quantized_weight(layer):
    layer.mlp.up_proj.quantized_weight = layer.mlp.gate_proj.quantized_weight


@pytest.mark.parametrize(
    "modify",
    [
        add_hook,
        replace_norm,
        patch_forward,
        change_norm_dtype,
        change_attention_scaling,
        change_norm_epsilon,
        replace_quantized_weight,
    ],
)
def test_fused_layer_reflects_later_modification(modify):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm())
    generate_logits(fused)
    for model in (fused, unfused):
        modify(model.model.layers[1])
    assert_close(generate_logits(fused), generate_logits(unfused), 1e-5)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (modeling_llama.LlamaDecoderLayer, "forward"),
        (modeling_llama.LlamaMLP, "forward"),
        (modeling_llama, "apply_rotary_pos_emb"),
        (modeling_llama, "rotate_half"),
        (transformers.AttentionInterface._global_mapping, "sdpa"),
    ],
    ids=["layer", "mlp", "rotary", "half", "attention"],
)
def test_fused_layer_reflects_patch_to_transformers(monkeypatch, owner, name):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm())
    unpatched_logits, is_mapping = generate_logits(fused), isinstance(owner, dict)
    original = owner[name] if is_mapping else getattr(owner, name)

    @functools.wraps(original)
    def double_output(*args, **kwargs):
        result = original(*args, **kwargs)
        return (2 * result[0], result[1]) if isinstance(result, tuple) else 2 * result

    (monkeypatch.setitem if is_mapping else monkeypatch.setattr)(owner, name, double_output)
    expected = generate_logits(unfused)
    assert not torch.equal(expected, unpatched_logits)
    assert_close(generate_logits(fused), expected, 1e-5)


def simulate_release(monkeypatch, class_name, old_code, new_code):
    """Recompile an edited `forward` in transformers' own module, so that it is not recognized as a patch."""
    module_class, namespace = getattr(modeling_llama, class_name), {}
    source = textwrap.dedent(inspect.getsource(module_class.forward))
    assert old_code in source
    exec(source.replace(old_code, new_code), vars(modeling_llama), namespace)
    monkeypatch.setattr(module_class, "forward", namespace["forward"])


@pytest.mark.parametrize(
    ("class_name", "old_code", "new_code"),
    [
        ("LlamaDecoderLayer", "residual + hidden_states", "residual + 0.999 * hidden_states"),
        ("LlamaRMSNorm", "self.weight *", "(1 + self.weight) *"),
        ("LlamaRMSNorm", "+ self.variance_epsilon", "+ 2 * self.variance_epsilon"),
        ("LlamaMLP", "self.up_proj(x)", "self.up_proj(x).clamp(-7, 7)"),
        ("LlamaAttention", "scaling=self.scaling", "scaling=self.scaling * 1.01"),
        ("LlamaAttention", "key_states, cos, sin)", "key_states, cos, -sin)"),
        (
            "LlamaAttention",
            "=self.scaling",
            "=self.scaling * (1 + int(kwargs['position_ids'].max()) // 8192)",
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_layer_uses_original_after_release_changes_arithmetic(
    monkeypatch, fused_calls, dtype, class_name, old_code, new_code
):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm().to(dtype))
    generate_logits(fused)
    serialized = pickle.dumps(fused)
    fused_calls.clear()
    simulate_release(monkeypatch, class_name, old_code, new_code)
    assert torch.equal(generate_logits(pickle.loads(serialized)), generate_logits(unfused))
    assert not fused_calls


def test_fused_layer_is_compared_once_even_with_quantized_activations(monkeypatch):
    results = []
    monkeypatch.setattr(
        fused_layers, "matches_original", lambda *args: results.append(matches_original(*args)) or results[-1]
    )
    model, generator_state = wb.quantize_model(build_causal_lm().bfloat16(), "w4a4"), torch.get_rng_state()
    generate_logits(model)
    generate_logits(model.float())
    assert results == [True, True]
    assert torch.equal(torch.get_rng_state(), generator_state)


@torch.no_grad()
def test_custom_cache_receives_original_arguments():
    class RecordingCache(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            recorded_kwargs.append(repr(kwargs))
            return super().update(*args, **kwargs)

    recorded_kwargs = []
    for model in quantize_fused_and_unfused(build_causal_lm()):
        model(TOKENS[:1, :1], cache=RecordingCache())
    assert recorded_kwargs[:2] == recorded_kwargs[2:]


def test_output_hidden_states_does_not_disable_fusion(fused_calls):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm())
    with torch.no_grad():
        actual, expected = (
            m(TOKENS[:1, :1], output_hidden_states=True).hidden_states for m in (fused, unfused)
        )
    assert_close(torch.stack(actual), torch.stack(expected), 1e-5)
    fused_calls.clear()
    assert_close(generate_logits(fused), generate_logits(unfused), 1e-5)
    assert len(fused_calls) == 2 * (2 + 5)  # prefill rotates queries and keys in separate calls


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_fused_model_matches_unfused_for_padding_beams_and_long_prompts(fused_calls, family):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm(family, max_position_embeddings=256))
    padding = {"attention_mask": torch.arange(12) >= 3 * torch.arange(len(TOKENS))[:, None]}
    assert_close(generate_logits(fused, TOKENS, **padding), generate_logits(unfused, TOKENS, **padding), 1e-5)
    assert torch.equal(*(m.generate(TOKENS[:1], num_beams=2, max_new_tokens=3) for m in (fused, unfused)))
    fused_calls.clear()
    with torch.no_grad():
        assert_close(*(m(TOKENS.repeat(2, 17)).logits for m in (fused, unfused)), 1e-5)
    assert fused_calls


def test_gradients_and_output_attentions_use_original_forward(fused_calls):
    fused, _ = quantize_fused_and_unfused(build_causal_lm())
    fused(TOKENS[:1, :1]).logits.sum().backward()
    assert fused.model.layers[0].input_layernorm.weight.grad.any()
    fused.set_attn_implementation("eager")
    with torch.no_grad():
        assert len(fused(TOKENS[:1, :1], output_attentions=True).attentions) == 2
    assert not fused_calls


@pytest.mark.parametrize(("token_count", "query_scale"), [(1, 1), (37, 30), (1500, 1)])
def test_attention_kernel_matches_float64_sdpa(token_count, query_scale):
    generator = torch.Generator().manual_seed(0)
    query = query_scale * torch.randn(1, 6, 1, 16, generator=generator)
    keys, values = torch.randn(2, 1, 2, token_count, 16, generator=generator)

    def run_attention(mask):
        result = torch.empty_like(query)
        addresses = (
            0 if array is None else array.data_ptr() for array in (query, keys, values, mask, result)
        )
        compute_attention(AttentionArguments(*addresses, token_count, 3, 0.2), "f32", 6, 16)
        return result

    random_mask = torch.rand(1, 1, 1, token_count, generator=generator) < 0.7
    for mask in (None, random_mask, torch.zeros_like(random_mask)):
        float64_inputs = (tensor.double() for tensor in (query, keys, values))
        expected = nn.functional.scaled_dot_product_attention(
            *float64_inputs, mask, scale=0.2, enable_gqa=True
        )
        assert_close(run_attention(mask), expected, 1e-5)
    keys[0, 1, 0, 0] = torch.nan
    assert run_attention(None).isnan().flatten().tolist() == [False] * 48 + [True] * 48


def test_swiglu_kernel_matches_torch():
    gates = torch.cat([torch.linspace(-20, 20, 999), torch.tensor([-1e30, -200, 0, 200, 1e30, torch.nan])])
    expected, values = 3 * nn.functional.silu(gates.double()).float(), torch.full_like(gates, 3)
    decoder_ops.apply_swiglu("f32", gates.data_ptr(), values.data_ptr(), len(gates))
    torch.testing.assert_close(gates, expected, rtol=2e-6, atol=1e-30, equal_nan=True)


def test_fused_layer_uses_updated_weights():
    fused, unfused = quantize_fused_and_unfused(build_causal_lm())
    other = wb.quantize_model(build_causal_lm(initializer_range=0.1), PLAN)
    generate_logits(fused)
    for model in (fused, unfused):
        model.load_state_dict(other.state_dict())
        model.model.layers[0].input_layernorm.weight.data = torch.full([64], 2.0)
    assert_close(generate_logits(fused), generate_logits(unfused), 1e-5)


def test_compiled_step_is_fused(fused_calls):
    fused, unfused = quantize_fused_and_unfused(build_causal_lm())
    fused.forward = torch.compile(fused.forward, fullgraph=True, backend="aot_eager")
    actual, expected = (
        generate_logits(model, TOKENS[:1, :1], cache_implementation="static") for model in (fused, unfused)
    )
    assert_close(actual, expected, 1e-5)
    assert len(fused_calls) == 2 * 6


@pytest.mark.parametrize("token_count", [1, 5])
@torch.no_grad()
def test_make_fx_graph_matches_eager_on_another_input(fused_calls, token_count):
    """A tracer cannot record kernel calls on raw addresses, so fused layers must fall back."""
    model = wb.quantize_model(build_causal_lm(), PLAN)
    traced_tokens, replayed_tokens = TOKENS[:, None, :token_count]

    def compute_logits(tokens):
        return model(tokens).logits

    expected = compute_logits(replayed_tokens)
    assert fused_calls
    assert not torch.allclose(compute_logits(traced_tokens), expected)
    graph = make_fx(compute_logits)(traced_tokens)
    assert_close(graph(replayed_tokens), expected, 1e-5)
