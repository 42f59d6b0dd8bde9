"""Calibration and evaluation data in the forms that users have it."""

import json
from functools import cache

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers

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
    IMAGES,
    SCORING_IDS,
    build_resnet,
    compute_kl_per_position,
    get_nonuniform_llama,
)
from workbench.models.data.datasets import CALIBRATION, load_batch, load_splits
from workbench.models.loading.reference_model import ReferenceModel

DOCUMENTS = ['The "ferry" left at 7:45,\nwith a piano.', "and/or", "Nobody asked why the café sold toast."]
RECORDS = [{"id": f"row-{index}", "text": text} for index, text in enumerate(DOCUMENTS)]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CHAT_TEMPLATE = "{% for m in messages %}<end>[{{ m.role }}] {{ m.content }}{% endfor %}"
CONVERSATIONS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in (("When did it leave?", "At 7:45."), ("Who followed?", "Two gulls, slowly."))
]


@cache
def get_tokenizer(padding_side="right"):
    tokenizer = build_byte_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, padding_side
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def read_sequences(data):
    return load_batch(ReferenceModel(build_causal_lm(), get_tokenizer()), data, CALIBRATION).get_sequences()


def generate_text(word_count, seed=0):
    return " ".join(np.random.default_rng(seed).choice(TEXT.split(), word_count))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.jsonl", JSON_LINES),
        ("DATA.NDJSON", "\ufeff\r\n" + JSON_LINES.replace("}\n", "}\r\n\r\n") + '{"text": null}'),
        ("data.jsonl", '{"id": 0, "text": null}\n' + JSON_LINES),
        ("data.json", JSON_LINES),
        ("data.txt", JSON_LINES),
        ("data.json", json.dumps(RECORDS, indent=1)),
        ("data.jsonl", "\n".join(map(json.dumps, DOCUMENTS))),
        ("data.jsonl", "\n".join(json.dumps({"prompt": t[:3], "completion": t[3:]}) for t in DOCUMENTS)),
        ("data.csv", pd.DataFrame(RECORDS).to_csv()),
        ("data.parquet", pd.DataFrame(RECORDS).to_parquet()),
    ],
    ids=range(10),
)
def test_record_file_gives_tokens_of_its_text_field(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with path.open() as file:
        for data in (str(path), tmp_path.glob("*"), file):
            assert read_sequences(data) == [get_tokenizer().encode("\n\n".join(DOCUMENTS))]


@pytest.mark.parametrize(
    "convert",
    [
        lambda dataset: dataset,
        lambda dataset: dataset["text"],
        lambda dataset: dataset[:],
        lambda dataset: dataset.to_iterable_dataset(),
        lambda dataset: dataset.to_list(),
        lambda dataset: dataset.data.table,
        lambda dataset: dataset.add_column("label", [0, 1, 0]).with_format("torch"),
        lambda dataset: pd.Series([None, *dataset["text"]]),
        lambda dataset: dataset.to_pandas(),
        lambda dataset: dataset.to_pandas()["text"],
        lambda dataset: np.array(list(dataset["text"])),
        lambda dataset: list(dataset["text"]),
        lambda dataset: (text for text in ["", None, *dataset["text"]]),
    ],
)
def test_dataset_gives_tokens_of_its_text_column(convert):
    expected = [get_tokenizer().encode("\n\n".join(DOCUMENTS))]
    assert read_sequences(convert(datasets.Dataset.from_list(RECORDS))) == expected


def test_unbounded_iterable_is_read_up_to_token_limit():
    for item in (TEXT, {"input_ids": SCORING_IDS[0].tolist()}):
        assert sum(map(len, read_sequences(iter(lambda item=item: item, None)))) == CALIBRATION.max_tokens


def test_chat_messages_go_through_chat_template(tmp_path):
    expected = get_tokenizer().apply_chat_template(CONVERSATIONS, return_dict=True)["input_ids"]
    records = [{"messages": conversation, "source": "web"} for conversation in CONVERSATIONS]
    (path := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, records)))
    sharegpt = [
        {"conversations": [{"from": "human", "value": q["content"]}, {"from": "gpt", "value": a["content"]}]}
        for q, a in CONVERSATIONS
    ]
    dataset = datasets.Dataset.from_list(records)
    for data in (CONVERSATIONS, records, path, sharegpt, dataset, dataset["messages"], dataset.to_pandas()):
        assert read_sequences(data) == expected
    assert read_sequences(CONVERSATIONS[1]) == expected[1:]
    with pytest.raises(ValueError, match="no chat_template"):
        wb.evaluate(get_nonuniform_llama(), "int8", CONVERSATIONS, tokenizer=build_byte_tokenizer())


def test_shared_system_prompt_is_not_overlap():
    def build_conversations(seeds):
        system = {"role": "system", "content": TEXT}
        return [[system, {"role": "user", "content": generate_text(6, seed)}] for seed in seeds]

    options = {"methods": "search", "calibration": build_conversations([0, 1]), "tokenizer": get_tokenizer()}
    assert (
        wb.evaluate(build_causal_lm(), "int8", build_conversations([2, 3]), **options)["windows"].item() == 2
    )
    with pytest.raises(ValueError, match="also calibrated on"):
        wb.evaluate(build_causal_lm(), "int8", build_conversations([1, 2]), **options)


TOKENIZER_OUTPUTS = {
    "ragged": lambda tokenizer: tokenizer(DOCUMENTS),
    "ragged ids": lambda tokenizer: tokenizer(DOCUMENTS).input_ids,
    "ragged numpy": lambda tokenizer: tokenizer(DOCUMENTS, return_tensors="np"),
    "padded lists": lambda tokenizer: tokenizer(DOCUMENTS, padding=True),
    "padded numpy": lambda tokenizer: tokenizer(DOCUMENTS, padding=True, return_tensors="np"),
    "left padded": lambda _: get_tokenizer("left")(DOCUMENTS, padding=True, return_tensors="pt"),
    "padded ids": lambda tokenizer: tokenizer(DOCUMENTS, padding=True, return_tensors="pt").input_ids,
    "left padded ids": lambda _: get_tokenizer("left")(DOCUMENTS, padding=True).input_ids,
    "metadata": lambda tokenizer: tokenizer(
        DOCUMENTS, return_offsets_mapping=True, return_length=True, return_token_type_ids=True
    ),
    "list of samples": lambda tokenizer: [tokenizer(text) for text in DOCUMENTS],
    "list of batches": lambda tokenizer: [tokenizer(text, return_tensors="pt") for text in DOCUMENTS],
    "list of tensors": lambda tokenizer: [tokenizer.encode(text, return_tensors="pt") for text in DOCUMENTS],
    "encodings": lambda tokenizer: tokenizer(DOCUMENTS, padding=True).encodings,
    "dataset": lambda tokenizer: datasets.Dataset.from_dict({"text": DOCUMENTS, **tokenizer(DOCUMENTS)}),
    "column": lambda tokenizer: datasets.Dataset.from_dict({**tokenizer(DOCUMENTS)})["input_ids"],
    "data loader": lambda tokenizer: torch.utils.data.DataLoader(
        [tokenizer(text) for text in DOCUMENTS], 2, collate_fn=transformers.DataCollatorWithPadding(tokenizer)
    ),
}


@pytest.mark.parametrize("form", TOKENIZER_OUTPUTS)
def test_tokenizer_output_is_scored_as_separate_unpadded_rows(form):
    model, tokenizer = build_causal_lm("gpt2"), get_tokenizer()  # absolute positions expose left padding
    reference = fake_quantize_model(model, "int4-g32")
    rows = [tokenizer.encode(text, return_tensors="pt") for text in DOCUMENTS]
    expected = torch.cat([compute_kl_per_position(model, reference, row)[0] for row in rows])
    result = wb.evaluate(model, "int4-g32", TOKENIZER_OUTPUTS[form](tokenizer)).iloc[0]
    assert result["tokens"] == len(expected)
    assert result["kl"] == pytest.approx(float(expected.mean()), rel=1e-3)


def test_tokenizer_output_longer_than_context_is_split_into_windows():
    tokenizer = get_tokenizer()
    expected = wb.evaluate(get_nonuniform_llama(), "int4-g32", TEXT, tokenizer=tokenizer)["kl"].item()
    for output in (tokenizer(TEXT), tokenizer(TEXT).encodings[0], tokenizer(TEXT, return_tensors="pt")):
        assert wb.evaluate(get_nonuniform_llama(), "int4-g32", output)["kl"].item() == expected


def test_encoder_takes_ragged_tokenizer_output():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = build_seeded(transformers.BertModel, transformers.BertConfig(vocab_size=320, **sizes))
    tokenizer = get_tokenizer()
    expected = wb.evaluate(model, "int4-g32", tokenizer(DOCUMENTS, padding=True, return_tensors="pt"))["kl"]
    for form in ("ragged", "ragged ids", "metadata", "list of batches", "encodings", "dataset"):
        actual = wb.evaluate(model, "int4-g32", TOKENIZER_OUTPUTS[form](tokenizer))["kl"]
        assert actual.item() == pytest.approx(expected.item(), rel=1e-5)


def test_image_dataset_and_data_loader_equal_tensor():
    expected = wb.evaluate(build_resnet(), "int4-g32", IMAGES)["kl"].item()
    column = datasets.Dataset.from_dict({"x": IMAGES.tolist()})
    for data in (column, column["x"], torch.utils.data.DataLoader(torch.utils.data.TensorDataset(IMAGES), 5)):
        assert wb.evaluate(build_resnet(), "int4-g32", data)["kl"].item() == pytest.approx(expected)


@pytest.mark.parametrize(("word_count", "is_long"), [(100, False), (8000, True)])
def test_one_text_for_calibration_and_scoring_is_split(tmp_path, word_count, is_long):
    (path := tmp_path / "book.txt").write_text(text := generate_text(word_count), encoding="utf-8")
    token_ids, reference_model = (
        get_tokenizer().encode(text),
        ReferenceModel(get_nonuniform_llama(), get_tokenizer()),
    )
    boundary = 16384 if is_long else (len(token_ids) + 1) // 2
    for scored, calibration in ((path, str(path)), (text, text), (iterator := iter([text]), iterator)):
        splits = load_splits(
            reference_model, scored, calibration, tokens=None, window=None, seed=0, progress=False
        )
        assert sum(splits.calibration.get_sequences(), []) == token_ids[:boundary]  # noqa: RUF017
        assert sum(splits.scoring.get_sequences(), []) == token_ids[boundary:][:4096]  # noqa: RUF017


def test_saved_plan_recalibrates_on_same_part_of_split_text(tmp_path):
    (path := tmp_path / "book.txt").write_text(generate_text(100), encoding="utf-8")
    data = {"calibration": path, "tokenizer": get_tokenizer()}
    plan = wb.recommend(get_nonuniform_llama(), 5, text=path, schemes=["int4", "int8"], compare=[], **data)
    plan_path = plan.save(tmp_path / "plan.csv")
    expected = compute_logits(wb.quantize_model(get_nonuniform_llama(), plan))
    assert torch.equal(compute_logits(wb.quantize_model(get_nonuniform_llama(), plan_path, **data)), expected)
    assert wb.evaluate(get_nonuniform_llama(), plan_path, path, **data)["kl"].item() == plan.kl


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ("wikitext2", ValueError, "not downloaded by name"),
        ("the pile", ValueError, "not downloaded by name"),
        ("allenai/c4", FileNotFoundError, "allenai/c4 is not a file"),
        ("my notes on the ferry.parquet", FileNotFoundError, "is not a file"),
        ("~/My Documents/notes on the ferry", FileNotFoundError, "is not a file"),
        ("data/my notes on the ferry", FileNotFoundError, "is not a file"),
        (
            torch.utils.data.DataLoader(torch.utils.data.TensorDataset(SCORING_IDS, SCORING_IDS), 4),
            ValueError,
            "reads text, or",
        ),
        (["first.txt", "second.txt"], FileNotFoundError, "first.txt is not a file"),
        (["wikitext2", "c4"], ValueError, "too short for calibration"),
        ("It left at 7:45.", ValueError, "too short for calibration"),
        ([], ValueError, "no words"),
        ([{"question": TEXT, "answer": TEXT}], ValueError, r"fields \['question', 'answer'\]"),
        ([TEXT, CONVERSATIONS[0]], ValueError, "mixes plain text"),
        ([{"role": "user", "content": [{"type": "image"}]}], ValueError, "content other than text"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS)), ValueError, r"dataset\['train'\]"),
    ],
)
def test_unusable_calibration_data_is_rejected(data, error, message):
    with pytest.raises(error, match=message):
        wb.quantize_model(
            get_nonuniform_llama(), "int4", method="gptq", calibration=data, tokenizer=get_tokenizer()
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.jsonl", JSON_LINES[:-5], "line 3, is not valid JSON"),
        ("data.csv", "id;text\n1;ferry\n", "one column named 'text'"),
        ("data.csv", "text\nferry, piano\n", "line 2, is not valid CSV"),
        ("data.jsonl", '{"id": "a"}\n' + JSON_LINES, r"fields \['id'\]"),
        ("data.parquet", "text", "not a valid Parquet file"),
    ],
)
def test_malformed_record_file_is_rejected(tmp_path, name, content, message):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        read_sequences(path)
