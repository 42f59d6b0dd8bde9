"""GGUF files, read by gguf-py, scored by transformers and, where it is installed, by llama.cpp."""

import json

import gguf
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

import workbench as wb
from tests.models.export import llama_cpp
from tests.models.packed_models import (
    TEXT,
    VOCABULARY_SIZE,
    assert_close,
    build_byte_tokenizer,
    build_causal_lm,
    compute_logits,
)
from workbench.models.export.gguf_vocabulary import _PRE_TOKENIZER_NAMES
from workbench.models.export.targets import GGUF
from workbench.models.loading.layers import find_layers
from workbench.models.planning.candidates import list_options

ALL_TYPES_PLAN = {
    "*": "q4_0",
    "*.0.*.q_proj": "q4_1",
    "*.0.*.k_proj": "q5_0",
    "*.0.*.v_proj": "q5_1",
    "*.0.*.o_proj": "iq4_nl",
    "*.0.*.down_proj": "q4_k",
    "*.1.*.q_proj": "mxfp4",
    "*.1.*.k_proj": "dense",
    "*.1.*.v_proj": "int8-g32",
    "*.1.*.o_proj": "int5-g32",
    "*.1.*.up_proj": "int4-g32",
}
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}


def quantize_and_export(directory, model, plan="q4_0", tokenizer=None, **options):
    quantized = wb.quantize_model(model, plan, **options)
    compute_logits(quantized)
    return quantized, wb.export(
        quantized, directory / "model.gguf", tokenizer=tokenizer or build_byte_tokenizer()
    )


@pytest.mark.parametrize(
    ("family", "plan", "head", "overrides"),
    [
        ("llama", ALL_TYPES_PLAN, None, {"intermediate_size": 256}),
        ("llama", "q4_0", "q8_0", {}),
        ("qwen2", "q4_0", "q8_0", {"tie_word_embeddings": False}),
        ("qwen3", "q4_0", None, {"head_dim": 128}),  # the only size that transformers reads
    ],
)
def test_transformers_logits_match_quantized_model(tmp_path, family, plan, head, overrides):
    quantized, path = quantize_and_export(tmp_path, build_causal_lm(family, **overrides), plan, head=head)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, gguf_file=path.name, dtype=torch.float32
    )
    assert_close(compute_logits(loaded), compute_logits(quantized))


def test_gguf_has_planned_types_tokenizer_and_one_copy_of_tied_weight(tmp_path):
    quantized, path = quantize_and_export(
        tmp_path, build_causal_lm(intermediate_size=256), ALL_TYPES_PLAN, head="q8_0"
    )
    reader = gguf.GGUFReader(path)
    quantized_tensors = [tensor for tensor in reader.tensors if tensor.tensor_type.name != "F32"]
    ggml_types = {tensor.tensor_type.name for tensor in quantized_tensors}
    assert ggml_types == {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "Q4_K", "MXFP4"}
    assert (
        sum(tensor.n_bytes for tensor in quantized_tensors)
        == wb.coverage(quantized).query("quantized")["bytes"].sum()
    )
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == VOCABULARY_SIZE
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == build_byte_tokenizer().encode(TEXT)


def build_model_with_tiny_weights():
    model = build_causal_lm()
    model.model.layers[1].mlp.up_proj.weight.data *= 1e-7
    return model


@pytest.mark.parametrize(
    ("build", "plan", "message"),
    [
        (build_causal_lm, "int4-g32-asym", "q_proj and 13 more: it supports q8_0, .* but not int4-g32-asym"),
        (build_causal_lm, "q4_k", "multiple of 256, not 64"),
        (build_causal_lm, "q4_0 + hadamard", "rotation"),
        (build_causal_lm, "q4_0, int8 activations", "activations"),
        (build_model_with_tiny_weights, "int4-g32", r"layers\.1\.mlp\.up_proj: its scales are beyond"),
        (lambda: build_causal_lm("gpt2"), "q4_0", "not for GPT2LMHeadModel"),
        (lambda: build_causal_lm(hidden_act="gelu"), "q4_0", "SiLU"),
        (lambda: build_causal_lm(rope_parameters=YARN | {"rope_type": "dynamic"}), "q4_0", "rotary"),
    ],
)
def test_rejected_export_keeps_previous_file(tmp_path, build, plan, message):
    previous_bytes = quantize_and_export(tmp_path, build_causal_lm())[1].read_bytes()
    with pytest.raises(ValueError, match=message):
        quantize_and_export(tmp_path, build(), plan)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [previous_bytes]


def export_with_stop_tokens(directory, token_texts):
    tokenizer, model = build_byte_tokenizer(), build_causal_lm()
    tokenizer.add_special_tokens({"additional_special_tokens": token_texts})
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(token_texts)
    return quantize_and_export(directory, model, tokenizer=tokenizer)[1], model.generation_config.eos_token_id


def test_gguf_has_tokenizer_and_generation_stop_tokens(tmp_path):
    path, token_ids = export_with_stop_tokens(tmp_path, ["<stop>", "<turn>"])
    fields = gguf.GGUFReader(path).fields
    written_ids = [fields[f"tokenizer.ggml.{key}_token_id"].contents() for key in ("eos", "eot", "eom")]
    assert written_ids == [0, *token_ids]


def test_gguf_rejects_stop_token_that_llama_cpp_would_ignore(tmp_path):
    with pytest.raises(ValueError, match="keys for 3 stop tokens"):
        export_with_stop_tokens(tmp_path, ["<stop>", "<turn>", "<tool>"])


@llama_cpp.needs_llama_cpp
def test_llama_cpp_stops_at_every_stop_token(tmp_path):
    path, token_ids = export_with_stop_tokens(tmp_path, ["<|im_end|>", "<|endoftext|>", "<stop>", "<turn>"])
    assert llama_cpp.read_stop_token_ids(path) == {0, *token_ids}


def test_gguf_has_sampling_defaults(tmp_path):
    model = build_causal_lm()
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=20)
    fields = gguf.GGUFReader(quantize_and_export(tmp_path, model)[1]).fields
    defaults = {key: field.contents() for key, field in fields.items() if ".sampling." in key}
    assert defaults == {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}


def test_missing_tokenizer_warns_and_unsupported_tokenizer_raises(tmp_path):
    with pytest.warns(UserWarning, match="no tokenizer"):
        wb.export(wb.quantize_model(build_causal_lm(), "q4_0"), tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="splits text by"):
        quantize_and_export(tmp_path, build_causal_lm(), tokenizer=build_split_tokenizer(r"\w+"))


@pytest.mark.parametrize(("in_features", "is_supported"), [(512, True), (576, False)])
def test_planner_lists_only_supported_candidates(in_features, is_supported):
    (layer,) = find_layers(torch.nn.Linear(in_features, 8))
    assert (
        wb.scheme("q4_k") in [candidate.scheme for candidate in list_options(layer, GGUF, None, None, None)]
    ) == is_supported


@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "plan", "head", "overrides"),
    [
        ("llama", ALL_TYPES_PLAN, None, {"intermediate_size": 256, "attention_bias": True, "mlp_bias": True}),
        ("llama", "q4_0", "q8_0", {"rope_parameters": LLAMA_3, "head_dim": 32}),
        (
            "llama",
            "q4_0",
            None,
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 99.0, "factor": 3.0}},
        ),
        ("mistral", "q4_0", "q8_0", {"tie_word_embeddings": False}),
        ("qwen2", "q4_0", None, {"rope_parameters": YARN, "max_position_embeddings": 128}),
        ("qwen3", "q4_0", None, {}),
    ],
)
def test_llama_cpp_matches_quantized_model(tmp_path, family, plan, head, overrides):
    model = build_causal_lm(family, **overrides)
    for layer in model.model.layers:  # large attention logits expose a wrong rotary embedding
        layer.self_attn.q_proj.weight.data *= 8
    quantized, path = quantize_and_export(tmp_path, model, plan, head=head)
    scores = llama_cpp.compute_log_probabilities(path, TEXT * 4, window=64)
    # llama.cpp quantizes activations to 8 bits, which adds far less error than the 4-bit weights.
    assert llama_cpp.compute_kl(quantized, *scores) < llama_cpp.compute_kl(model, *scores) / 10


def build_split_tokenizer(*patterns):
    tokenizer = build_byte_tokenizer()
    named_steps = {"each digit": pre_tokenizers.Digits(individual_digits=True)}
    steps = [
        named_steps.get(pattern) or pre_tokenizers.Split(Regex(pattern), "isolated")
        for pattern in patterns
        if "GPT-2" not in pattern
    ]
    byte_level_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="GPT-2" in patterns[-1])
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, byte_level_step])
    return tokenizer


def build_sentencepiece_tokenizer():
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        [TEXT.replace("\n", "")], trainers.BpeTrainer(vocab_size=61, show_progress=False)
    )
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    texts += sorted(trained.get_vocab(), key=trained.token_to_id)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    return transformers.LlamaTokenizer(
        {text: token_id for token_id, text in enumerate(texts)}, merges, add_bos_token=True
    )


@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize("ignores_merges", [False, True])
def test_llama_cpp_respects_ignore_merges(tmp_path, ignores_merges):
    (patterns,) = (patterns for patterns, name in _PRE_TOKENIZER_NAMES.items() if name == "llama-bpe")
    tokenizer_json = json.loads(build_split_tokenizer(*patterns).backend_tokenizer.to_str())
    tokenizer_json["model"]["vocab"]["Zebras"] = len(tokenizer_json["model"]["vocab"])  # no merge produces it
    tokenizer_json["model"]["ignore_merges"] = ignores_merges
    backend = Tokenizer.from_str(json.dumps(tokenizer_json))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    _, path = quantize_and_export(tmp_path, build_causal_lm(), tokenizer=tokenizer)
    assert llama_cpp.tokenize_text(path, "Zebras 1234") == tokenizer.encode("Zebras 1234")


@llama_cpp.needs_llama_cpp
@pytest.mark.parametrize(
    "patterns", [*_PRE_TOKENIZER_NAMES, None], ids=[*_PRE_TOKENIZER_NAMES.values(), "sentencepiece"]
)
def test_llama_cpp_tokenization_matches_tokenizer(tmp_path, patterns):
    tokenizer = build_split_tokenizer(*patterns) if patterns else build_sentencepiece_tokenizer()
    _, path = quantize_and_export(tmp_path, build_causal_lm(), tokenizer=tokenizer)
    text = TEXT + "Zebras: 1234567 λ"
    assert llama_cpp.tokenize_text(path, text) == tokenizer.encode(text)
