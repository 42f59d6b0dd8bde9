"""Batches whose image tensors are concatenated over the samples."""

from functools import cache

import pytest
import torch
import transformers

import workbench as wb
from tests.models.packed_models import build_seeded, fake_quantize_model
from workbench.models.loading import batches

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense")

IMAGE_TOKEN = 99
TEXT_CONFIG = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TEXT_CONFIG |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
GRIDS = [[(2, 4)], [], [(4, 4), (2, 2)], [(4, 2)]]  # the patch grid of each image of each sample


@cache
def build_model(family):
    if family == "llava":
        vision = {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        vision |= {"image_size": 4, "patch_size": 2}
        config = transformers.LlavaConfig(
            vision_config=vision, text_config=dict(TEXT_CONFIG), image_token_index=IMAGE_TOKEN
        )
        return build_seeded(transformers.LlavaForConditionalGeneration, config)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
    config = transformers.Qwen2VLConfig(
        text_config=TEXT_CONFIG | {"rope_parameters": rope},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE_TOKEN,
    )
    return build_seeded(transformers.Qwen2VLForConditionalGeneration, config)


def build_samples(family, seed):
    """Processor outputs of one sample each. The text does not depend on `seed`."""
    generator, samples = torch.Generator().manual_seed(seed), []
    for grids in GRIDS:
        token_counts = [4 if family == "llava" else height * width // 4 for height, width in grids]
        token_ids = [token for count in token_counts for token in (1, *[IMAGE_TOKEN] * count, 2)]
        sample = {"input_ids": torch.tensor([token_ids + list(range(3, 30))])}
        if family == "qwen2_vl":
            sample["mm_token_type_ids"] = (sample["input_ids"] == IMAGE_TOKEN).long()
        if grids and family == "llava":
            sample["pixel_values"] = torch.randn(len(grids), 3, 4, 4, generator=generator)
        elif grids:
            sample["pixel_values"] = torch.randn(4 * sum(token_counts), 24, generator=generator)
            sample["image_grid_thw"] = torch.tensor([(1, *grid) for grid in grids])
        samples.append(sample)
    return samples


def collate(samples):
    def concatenate(name):
        tensors = [sample[name] for sample in samples if name in sample]
        if not name.endswith(("ids", "mask")):
            return torch.cat(tensors)
        return torch.nn.utils.rnn.pad_sequence([x[0] for x in tensors], True, padding_side="left")

    samples = [sample | {"attention_mask": torch.ones_like(sample["input_ids"])} for sample in samples]
    return transformers.BatchFeature({name: concatenate(name) for name in samples[0]})


@pytest.mark.parametrize("family", ["qwen2_vl", "llava"])
@torch.no_grad()
def test_evaluate_keeps_images_with_their_samples(monkeypatch, family):
    monkeypatch.setattr(batches, "_TOKENS_PER_MICROBATCH", 1)
    model, samples = build_model(family), build_samples(family, 0)
    p, q = (
        torch.cat([variant(**sample).logits[0] for sample in samples]).double().log_softmax(-1)
        for variant in (model, fake_quantize_model(model, "int4-g32"))
    )
    for inputs in (collate(samples), samples):
        result = wb.evaluate(model, "int4-g32", inputs=inputs).iloc[0]
        assert result["tokens"] == len(p)
        assert result["kl"] == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-3)


def test_default_calibration_uses_first_half_of_image_batch():
    model, samples = build_model("qwen2_vl"), build_samples("qwen2_vl", 0)
    options = {"schemes": "int4-g32", "methods": "gptq"}
    expected = wb.evaluate(model, inputs=samples[2:], calibration=samples[:2], **options)["kl"].item()
    assert wb.evaluate(model, inputs=samples, **options)["kl"].item() == pytest.approx(expected, rel=1e-2)


def test_same_prompt_with_other_images_is_distinct_calibration_data():
    model = build_model("qwen2_vl")
    scored, first, second = (collate(build_samples("qwen2_vl", seed)[2:]) for seed in range(3))
    plan = wb.recommend(model, 6, inputs=scored, calibration=first, schemes=["int4", "int8"], compare=[])
    assert plan.sensitivity.set_index("layer").filter(like="visual", axis=0)["kl"].gt(0).all()
    assert wb.evaluate(model, plan, inputs=scored, calibration=first)["kl"].item() == plan.kl
    assert wb.evaluate(model, plan, inputs=scored, calibration=second)["kl"].item() != plan.kl


def test_truncated_placeholders_and_token_limit_are_rejected():
    model, inputs = build_model("qwen2_vl"), collate(build_samples("qwen2_vl", 0))
    with pytest.raises(ValueError, match="tokens=32 applies to text"):
        wb.evaluate(model, "int8", inputs=inputs, tokens=32)
    inputs["input_ids"][2, 1] = 0
    with pytest.raises(ValueError, match="Cannot assign pixel_values"):
        wb.evaluate(model, "int8", inputs=inputs)
