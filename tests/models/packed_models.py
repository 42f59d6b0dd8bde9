"""Tiny models for the tests of quantized modules and exports, and their fake-quantized references."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import workbench as wb
from workbench.models.loading.layers import find_layers, select_body_layers

TEXT = (
    "The ferry left at 7:45, with 312 passengers and a piano. Nobody had asked why it's always late; "
    "the café sold tea, toast and naïve little maps of the harbour.\n\n  Two gulls followed it out.\n"
)
VOCABULARY_SIZE = 320
TOKENS = torch.randint(VOCABULARY_SIZE, (2, 12), generator=torch.Generator().manual_seed(0))


def build_seeded(build, *arguments):
    """Build a model from a fixed seed, with noise added so that biases are not 0 and norm weights not 1."""
    torch.manual_seed(0)
    model = build(*arguments).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def build_causal_lm(family="llama", **overrides):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "vocab_size": VOCABULARY_SIZE,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    if family == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": VOCABULARY_SIZE}
    sizes |= {"tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **sizes | overrides)
    return build_seeded(transformers.AutoModelForCausalLM.from_config, config)


def build_byte_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE - 8,
        special_tokens=["<end>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<end>", eos_token="<end>"
    )


def fake_quantize_model(model, scheme, head=None):
    """Return a dense copy of `model` with fake-quantized weights."""
    reference = copy.deepcopy(model)
    layers = find_layers(reference)
    layer_schemes = [(layer, scheme) for layer in select_body_layers(layers)]
    for layer, name in layer_schemes + [(layer, head) for layer in layers if head and layer.is_head]:
        layer.module.weight.data.copy_(layer.to_module_layout(wb.fake_quantize(layer.weight, name)))
    return reference


@torch.no_grad()
def compute_logits(model, tokens=TOKENS):
    return model(tokens).logits.float()


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
