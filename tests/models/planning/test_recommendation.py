import copy
import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from tests.models.packed_models import build_byte_tokenizer, build_causal_lm, build_seeded, compute_logits
from tests.models.tiny_models import (
    CALIBRATION_IDS,
    IMAGES,
    RECOMMEND_OPTIONS,
    SCORING_IDS,
    build_resnet,
    compute_kl_per_position,
    get_nonuniform_llama,
)
from workbench.cli import main
from workbench.models.calibration import layer_job
from workbench.models.data import datasets
from workbench.models.planning import allocation
from workbench.models.planning.allocation import ParetoFrontier

INTEGER_OPTIONS = {"schemes": ["int3", "int4", "int5", "int6", "int8"]}


@pytest.fixture(scope="module")
def plan():
    with torch.no_grad():
        return wb.recommend(
            get_nonuniform_llama(),
            4.5,
            **RECOMMEND_OPTIONS | {"compare": ["int4-g32", "lloyd4 + hadamard+gptq"]},
        )


@pytest.fixture
def calibrated_shapes(monkeypatch):
    """Record the shape of each weight that is quantized."""
    shapes, apply_method = [], layer_job.apply_method
    monkeypatch.setattr(
        layer_job, "apply_method", lambda w, *rest: shapes.append(tuple(w.shape)) or apply_method(w, *rest)
    )
    return shapes


def test_recommend_fills_budget_and_beats_uniform_schemes(plan):
    packed = [
        x
        for name, x in wb.quantize_model(get_nonuniform_llama(), plan).state_dict().items()
        if "quantized_weight" in name
    ]
    element_count = sum(x.numel() for name, x in get_nonuniform_llama().named_parameters() if "proj" in name)
    assert 4.4 < plan.bits_per_value == 8 * sum(x.nbytes for x in packed) / element_count <= 4.5
    table = plan.comparison
    assert table["scheme"].tolist() == ["plan", "int4-g32", "lloyd4-row", "dense"]
    assert plan.kl < 0.8 * table["kl"][1:3].min()
    assert (table[["decode_tokens_per_s", "prefill_tokens_per_s"]] > 0).all(axis=None)
    assert plan.sensitivity["kl"].sum() == pytest.approx(plan.kl, rel=0.3)


def test_quantize_model_reuses_results_of_recommend(plan, calibrated_shapes, tmp_path):
    quantized = wb.quantize_model(copy.deepcopy(get_nonuniform_llama()), plan)
    assert float(
        compute_kl_per_position(get_nonuniform_llama(), quantized, SCORING_IDS).mean()
    ) == pytest.approx(plan.kl, rel=1e-3)
    assert wb.evaluate(get_nonuniform_llama(), plan, SCORING_IDS)["kl"].item() == plan.kl
    assert not calibrated_shapes
    size = wb.export(quantized, tmp_path / "model.safetensors").stat().st_size
    assert 0 < size - 1e6 * plan.comparison["file_megabytes"][0] < 20_000  # the header


def test_edit_recalibrates_only_edited_layers_and_drops_measurements(plan, calibrated_shapes):
    edited = plan.edit("*.0.self_attn.k_proj", "int4-g32", "gptq")
    assert plan.is_measured
    assert not edited.is_measured
    with pytest.raises(ValueError, match="edited"):
        _ = edited.kl
    coverage = wb.coverage(wb.quantize_model(get_nonuniform_llama(), edited, head="int8")).set_index("layer")
    assert coverage.loc["model.layers.0.self_attn.k_proj", "scheme"] == "int4-g32"
    assert sorted(calibrated_shapes) == [(32, 64), (320, 64)]


def test_plan_results_are_not_reused_for_other_model(plan, calibrated_shapes):
    other = copy.deepcopy(get_nonuniform_llama())
    other.model.layers[0].mlp.up_proj.weight.data *= 2
    wb.quantize_model(other, plan)
    assert len(calibrated_shapes) == 14


def test_saved_plan_requires_calibration_data_and_reproduces_model(plan, tmp_path):
    path = plan.save(tmp_path / "plan.csv")
    recalibrated = wb.quantize_model(get_nonuniform_llama(), str(path), calibration=CALIBRATION_IDS)
    assert torch.equal(
        compute_logits(recalibrated), compute_logits(wb.quantize_model(get_nonuniform_llama(), plan))
    )
    with pytest.raises(ValueError, match="calibrated on the given tokens"):
        wb.quantize_model(get_nonuniform_llama(), path)


def test_plan_report_shows_size_kl_and_throughput(plan, tmp_path):
    page = wb.report(plan, tmp_path / "report.html").read_text()
    for expected_text in (
        f"The plan has a KL of {plan.kl:.3g}",
        "Decode (tokens/s)",
        "File (MB)",
        "int4-g32",
        "v_proj",
    ):
        assert expected_text in page
    assert f"KL {plan.kl:.3g} ±" in plan._repr_html_()


def test_recommend_meets_kl_limit_and_looser_limit_saves_bits():
    tight, loose = (
        wb.recommend(get_nonuniform_llama(), kl=kl, **RECOMMEND_OPTIONS, **INTEGER_OPTIONS)
        for kl in (0.003, 0.03)
    )
    assert 0.0015 < tight.kl <= 0.003
    assert 0.015 < loose.kl <= 0.03
    assert loose.bits_per_value < tight.bits_per_value - 1


@pytest.mark.parametrize(("target", "name"), [("gguf", "model.gguf"), ("compressed-tensors", "directory")])
def test_plan_for_target_exports_to_target(target, name, tmp_path):
    plan = wb.recommend(get_nonuniform_llama(), 5, target=target, **RECOMMEND_OPTIONS)
    assert 4.8 < plan.bits_per_value <= 5
    assert wb.export(
        wb.quantize_model(get_nonuniform_llama(), plan),
        tmp_path / name,
        target,
        tokenizer=build_byte_tokenizer(),
    ).exists()


def test_recommend_rejects_unsupported_model_before_calibrating(calibrated_shapes):
    with pytest.raises(ValueError, match="cannot load a Rwkv"):
        wb.recommend(build_causal_lm("rwkv"), target="compressed-tensors", **RECOMMEND_OPTIONS)
    assert not calibrated_shapes


def test_recommend_splits_one_batch_for_any_module(tmp_path):
    with torch.inference_mode():
        plan = wb.recommend(build_resnet(), 5, inputs=IMAGES, **INTEGER_OPTIONS)
    assert plan.bits_per_value <= 5
    assert (plan.comparison["samples_per_s"] > 0).all()
    for plan_or_path in (plan, plan.save(tmp_path / "plan.json")):
        assert wb.evaluate(build_resnet(), plan_or_path, IMAGES)["kl"].item() == plan.kl
        quantized = wb.quantize_model(build_resnet(), plan_or_path, calibration=IMAGES)
        assert float(compute_kl_per_position(build_resnet(), quantized, IMAGES[12:]).mean()) == pytest.approx(
            plan.kl, rel=1e-3
        )


def test_unquantizable_layers_count_against_budget():
    model = build_seeded(nn.Sequential, nn.Conv1d(4, 32, 8), nn.Flatten(), nn.Linear(32, 32))
    with pytest.raises(ValueError, match=r"the smallest has 17.75; 1 layer, such as 0, must stay dense"):
        wb.recommend(model, 4.5, inputs=IMAGES.view(-1, 4, 8), **INTEGER_OPTIONS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 1.5}, "No plan fits in 1.5 bits"),
        ({"bits": float("nan")}, "positive number"),
        ({"bits": 4, "kl": 0.1}, "not both"),
        ({"target": "onnx"}, "Unknown format"),
        ({"target": "gguf", "schemes": ["nf4"]}, "gguf can hold none"),
        ({"kl": 1e-12, "schemes": ["int4"]}, "No layer can be quantized"),
    ],
)
def test_recommend_rejects_invalid_or_infeasible_constraints(options, message):
    with pytest.raises(ValueError, match=message):
        wb.recommend(get_nonuniform_llama(), **RECOMMEND_OPTIONS, **options)


@pytest.mark.parametrize("seed", range(3))
def test_pareto_frontier_matches_exhaustive_search(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    sizes, losses = generator.integers(1, 500, (6, 4)), generator.random((6, 4))
    combinations = np.array(list(itertools.product(range(4), repeat=6)))
    total_sizes, total_losses = (table[np.arange(6), combinations].sum(1) for table in (sizes, losses))
    exact = ParetoFrontier(sizes, losses)
    monkeypatch.setattr(allocation, "_MAX_STATE_COUNT", 8)
    merged = ParetoFrontier(sizes, losses)
    for budget in np.quantile(total_sizes, [0, 0.1, 0.5, 1]):
        assert losses[
            range(6), exact.get_option_indices(exact.find_point_within_size(budget))
        ].sum() == pytest.approx(total_losses[total_sizes <= budget].min())
        assert (
            sizes[range(6), merged.get_option_indices(merged.find_point_within_size(budget))].sum() <= budget
        )


def test_recommend_command_samples_text_and_keeps_existing_plan(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "SAMPLED_WINDOW", 8)
    build_causal_lm(num_hidden_layers=1, hidden_size=32, intermediate_size=32).save_pretrained("tiny")
    (tmp_path / "plan.csv").write_text("edited by hand")
    arguments = "recommend tiny --bits 5 --tokens 64 --schemes int4 int8 --seed 3 --export tiny.safetensors"
    assert main([*arguments.split(), "--compare"]) == 0
    assert "sampled from the model, seed 3" in capsys.readouterr().out
    assert (tmp_path / "plan.csv").read_text() == "edited by hand"
    assert "The plan has a KL" in (tmp_path / "report.html").read_text()
    assert pd.read_csv("plan-2.csv")["layer"].size == 7
    assert torch.equal(
        compute_logits(wb.quantize_model("tiny", "plan-2.csv")),
        compute_logits(wb.load_quantized_model("tiny.safetensors")),
    )
    assert main(["recommend", "tiny", "--plan", "plan.xlsx"]) == 1
    assert ".csv or .json" in capsys.readouterr().err
