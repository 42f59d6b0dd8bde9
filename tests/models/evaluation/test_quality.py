import copy
import math

import pytest
import torch
import transformers
from torch import nn

import workbench as wb
from tests.models.packed_models import (
    TEXT,
    build_byte_tokenizer,
    build_causal_lm,
    build_seeded,
    compute_logits,
    fake_quantize_model,
)
from tests.models.tiny_models import (
    CALIBRATION_IDS,
    IMAGES,
    SCORING_IDS,
    build_resnet,
    compute_kl_per_position,
    get_nonuniform_llama,
)
from workbench.models.data import sampling
from workbench.models.data.datasets import CALIBRATION, SCORING, load_batch
from workbench.models.evaluation import scoring
from workbench.models.loading.reference_model import ReferenceModel


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("scheme", ["int4-g32", "int8"])
def test_evaluate_metrics_match_fake_quantized_reference(family, scheme):
    model = build_causal_lm(family)
    reference = fake_quantize_model(model, scheme)
    row, position_kl = (
        wb.evaluate(model, scheme, SCORING_IDS).iloc[0],
        compute_kl_per_position(model, reference, SCORING_IDS),
    )
    assert row["kl"] == pytest.approx(float(position_kl.mean()), rel=1e-3)
    assert row["kl_se"] == pytest.approx(float(position_kl.mean(1).std()) / math.sqrt(8), rel=1e-2)
    with torch.no_grad():
        assert row["perplexity"] == pytest.approx(
            float(reference(SCORING_IDS, labels=SCORING_IDS).loss.exp()), rel=1e-4
        )
        assert row["original_perplexity"] == pytest.approx(
            float(model(SCORING_IDS, labels=SCORING_IDS).loss.exp()), rel=1e-4
        )
    top1_matches = compute_logits(model, SCORING_IDS).argmax(-1) == compute_logits(
        reference, SCORING_IDS
    ).argmax(-1)
    assert row["top1"] == pytest.approx(float(top1_matches.float().mean()), abs=0.005)
    assert (row["tokens"], row["windows"]) == (256, 8)


def test_evaluate_quantizes_activations():
    reference = fake_quantize_model(get_nonuniform_llama(), "int8")
    for module in reference.model.layers.modules():
        if isinstance(module, nn.Linear):
            module.register_forward_pre_hook(lambda _, x: wb.fake_quantize(x[0], "int4-g32"))
    table = wb.evaluate(get_nonuniform_llama(), ["int8"], SCORING_IDS, activations=[None, "int4-g32"])
    assert table["activations"].tolist() == ["", "int4-g32"]
    assert table["kl"][1] == pytest.approx(
        float(compute_kl_per_position(get_nonuniform_llama(), reference, SCORING_IDS).mean()), rel=0.05
    )
    assert table["kl"][1] > 10 * table["kl"][0]


def test_evaluate_expands_methods_and_matches_quantize_model():
    table = wb.evaluate(
        get_nonuniform_llama(),
        ["int4-g32", "dense"],
        SCORING_IDS,
        methods=["rtn", "awq+gptq"],
        calibration=CALIBRATION_IDS,
    )
    assert table[["scheme", "method"]].to_numpy().tolist() == [
        ["int4-g32", "rtn"],
        ["int4-g32", "awq+gptq"],
        ["dense", ""],
    ]
    quantized = wb.quantize_model(
        get_nonuniform_llama(), "int4-g32", method="awq+gptq", calibration=CALIBRATION_IDS
    )
    assert table["kl"][1] == pytest.approx(
        float(compute_kl_per_position(get_nonuniform_llama(), quantized, SCORING_IDS).mean()), rel=1e-3
    )
    assert wb.evaluate(get_nonuniform_llama(), quantized, SCORING_IDS)["kl"].item() == pytest.approx(
        table["kl"][1]
    )
    assert (table["kl"][2], table["top1"][2]) == (0, 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # the second changes its logits after the head
@torch.no_grad()
def test_scorer_does_not_cache_large_reference_logits(monkeypatch, family):
    model = build_causal_lm(family)
    expected = wb.evaluate(model, ["int4-g32", "int8"], SCORING_IDS)
    monkeypatch.setattr(scoring, "_MAX_CACHED_OUTPUT_ELEMENTS", 0)
    reference_model = ReferenceModel(model)
    scorer = scoring.Scorer(reference_model, load_batch(reference_model, SCORING_IDS, SCORING))
    actual = [scorer.score(wb.quantize_model(model, name)).kl for name in ("int4-g32", "int8")]
    assert actual == pytest.approx(expected["kl"].tolist())
    captured = [
        cell.cell_contents for getter in scorer._reference_getters.values() for cell in getter.__closure__
    ]
    assert all(x.shape[-1] == 64 for x in captured if torch.is_tensor(x))
    assert not any(isinstance(x, scoring.ModelOutput) for x in captured)


def test_evaluate_reads_string_or_file_and_scores_partial_window(tmp_path):
    tokenizer, path = build_byte_tokenizer(), tmp_path / "ferry.txt"
    path.write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    ids = torch.tensor(tokenizer(TEXT)["input_ids"])
    reference = fake_quantize_model(get_nonuniform_llama(), "int4-g32")
    expected = torch.cat(
        [
            compute_kl_per_position(get_nonuniform_llama(), reference, window[None])[0]
            for window in ids.split(50)
        ]
    )
    (utf16_path := tmp_path / "wide.txt").write_text(TEXT, encoding="utf-16", newline="\r\n")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        wb.evaluate(get_nonuniform_llama(), "int4-g32", utf16_path, tokenizer=tokenizer)
    for text in (TEXT, path, str(path), ids.tolist()):
        row = wb.evaluate(get_nonuniform_llama(), "int4-g32", text, tokenizer=tokenizer, window=50).iloc[0]
        assert row["kl"] == pytest.approx(float(expected.mean()), rel=1e-3)
        assert row["tokens"] == len(ids)
    truncated_row = wb.evaluate(
        get_nonuniform_llama(), "int4-g32", path, tokenizer=tokenizer, tokens=40
    ).iloc[0]
    assert truncated_row["text"] == "the first 40 tokens of ferry.txt"
    assert truncated_row["kl_se"] > 0


def test_sampled_text_is_seeded_cached_and_different_for_each_purpose(text_cache_directory, monkeypatch):
    reference_model, state = ReferenceModel(get_nonuniform_llama()), torch.get_rng_state()

    def sample_ids(purpose, seed=5):
        return load_batch(reference_model, None, purpose, tokens=64, window=16, seed=seed).main_input

    before, first = set(text_cache_directory.iterdir()), sample_ids(SCORING)
    (path,) = set(text_cache_directory.iterdir()) - before
    assert torch.equal(state, torch.get_rng_state())
    assert (
        len({*map(tuple, torch.cat([first, sample_ids(CALIBRATION), sample_ids(SCORING, 6)]).tolist())}) == 12
    )
    path.write_bytes(path.read_bytes()[:-90] + bytes(90))
    assert torch.equal(sample_ids(SCORING), first)
    monkeypatch.setattr(sampling, "_generate_continuations", None)
    assert torch.equal(sample_ids(SCORING), first)


def test_sampled_text_matches_model_entropy_and_is_described():
    row = wb.evaluate(get_nonuniform_llama(), "dense", tokens=512, window=16).iloc[0]
    assert row["text"] == "sampled from the model, seed 0"
    ids = load_batch(ReferenceModel(get_nonuniform_llama()), None, SCORING, tokens=512, window=16).main_input
    entropy = (
        torch.distributions.Categorical(logits=compute_logits(get_nonuniform_llama(), ids)[:, :-1])
        .entropy()
        .mean()
    )
    assert math.log(row["perplexity"]) == pytest.approx(float(entropy), abs=0.25)


def test_evaluate_scores_any_module_without_modifying_it():
    model = build_resnet().train()
    state, reference = copy.deepcopy(model.state_dict()), fake_quantize_model(build_resnet(), "int4-g32")
    row = wb.evaluate(model, "int4-g32", inputs=IMAGES.numpy()).iloc[0]
    assert row["kl"] == pytest.approx(
        float(compute_kl_per_position(build_resnet(), reference, IMAGES).mean()), rel=1e-3
    )
    assert math.isnan(row["perplexity"])
    table = wb.evaluate(model, "int4-g32", IMAGES, methods=["rtn", "awq+gptq"])
    assert table["text"].tolist() == ["the second half of 24 given inputs"] * 2
    assert table["kl"][1] < table["kl"][0]
    assert model.training
    assert all(torch.equal(state[name], x) for name, x in model.state_dict().items())


def test_evaluate_scores_encoder_features_without_padding():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = build_seeded(transformers.BertModel, transformers.BertConfig(vocab_size=320, **sizes))
    inputs = {
        "input_ids": SCORING_IDS,
        "attention_mask": (torch.arange(32) < torch.arange(10, 26, 2)[:, None]).long(),
    }
    with torch.no_grad():
        y, z = (
            m(**inputs)[0][inputs["attention_mask"] == 1]
            for m in (model, fake_quantize_model(model, "int4-g32"))
        )
    row = wb.evaluate(model, "int4-g32", inputs).iloc[0]
    assert (row["outputs"], row["tokens"]) == ("features", len(y))
    assert row["kl"] == pytest.approx(float((z - y).square().sum() / y.square().sum() / 2), rel=1e-3)
    assert wb.sensitivity(model, "int4-g32", inputs)["kl"].sum() == pytest.approx(row["kl"], rel=0.35)


def test_evaluate_scores_encoder_decoder_on_labels_or_input_ids():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=320, decoder_start_token_id=0, **sizes)
    model = build_seeded(transformers.T5ForConditionalGeneration, config)
    mask = torch.arange(32) < torch.arange(10, 26, 2)[:, None]
    encoder_inputs, labels = (
        {"attention_mask": mask, "input_ids": SCORING_IDS},
        CALIBRATION_IDS[:8].masked_fill(~mask.flip(0), -100),
    )
    for inputs, decoder_labels in (
        (encoder_inputs | {"labels": labels}, labels),
        (encoder_inputs, SCORING_IDS.masked_fill(~mask, -100)),
    ):
        with torch.no_grad():
            models = model, fake_quantize_model(model, "int4-g32")
            p, q = (
                m(**encoder_inputs, labels=decoder_labels)
                .logits[decoder_labels >= 0]
                .double()
                .log_softmax(-1)
                for m in models
            )
        row = wb.evaluate(model, "int4-g32", inputs).iloc[0]
        assert row["tokens"] == len(p)
        assert row["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)
    tokenizer = build_byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    assert wb.evaluate(model, "int8", TEXT, tokenizer=tokenizer)["kl"].item() > 0


def test_bfloat16_inference_mode_model_is_scored_in_float32():
    with torch.inference_mode():
        bfloat16_model = copy.deepcopy(build_resnet()).bfloat16()
        actual = wb.sensitivity(bfloat16_model, "int4-g32", IMAGES.bfloat16())
        expected = wb.sensitivity(bfloat16_model.float(), "int4-g32", IMAGES.bfloat16())
    assert actual["kl"].tolist() == expected["kl"].tolist()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"text": "notes/missing.txt"}, FileNotFoundError, "missing.txt is not a file"),
        ({"text": "My Notes/missing.jsonl"}, FileNotFoundError, "missing.jsonl is not a file"),
        ({"text": " \n"}, ValueError, "no words"),
        ({"text": TEXT}, ValueError, "pass tokenizer="),
        ({"text": SCORING_IDS + 300}, ValueError, "has 320 tokens"),
        ({"text": SCORING_IDS, "window": 100}, ValueError, "longer than the 64 positions"),
        (
            {"text": SCORING_IDS, "calibration": SCORING_IDS.roll(3, 1), "methods": "gptq"},
            ValueError,
            "also calibrated on",
        ),
        ({"text": SCORING_IDS, "inputs": SCORING_IDS}, ValueError, "not both"),
        ({"methods": []}, ValueError, "nothing to evaluate"),
    ],
)
def test_evaluate_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        wb.evaluate(get_nonuniform_llama(), "int4-g32", **options)


def test_evaluate_rejects_unsupported_model_or_encoding(tmp_path):
    with pytest.raises(ValueError, match="pass a batch of inputs"):
        wb.evaluate(build_resnet(), "int8")
    with pytest.raises(ValueError, match="Nothing in ReLU can be quantized"):
        wb.evaluate(nn.ReLU(), "int8", IMAGES)
    (path := tmp_path / "old.txt").write_text(TEXT, encoding="cp1252")
    with pytest.raises(ValueError, match="not UTF-8"):
        wb.evaluate(get_nonuniform_llama(), "int8", path)


def test_interrupted_evaluation_keeps_finished_rows():
    class InterruptingModule(nn.Module):
        def forward(self, *_, **__):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        wb.evaluate(get_nonuniform_llama(), ["int8", InterruptingModule()], SCORING_IDS)
    table = wb.get_partial_table()
    assert table["kl"].tolist() == wb.evaluate(get_nonuniform_llama(), "int8", SCORING_IDS)["kl"].tolist()
    assert table.attrs["unfinished_schemes"] == 1
