import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.models.packed_models import build_causal_lm, build_seeded
from tests.models.tiny_models import (
    CALIBRATION_IDS,
    IMAGES,
    SCORING_IDS,
    build_resnet,
    compute_kl_per_position,
    get_nonuniform_llama,
)
from workbench.models.calibration import observers, runner
from workbench.models.plans.plan import resolve_plan


def measure_single_layer_kl(model, names, scheme, inputs):
    return np.array(
        [
            float(compute_kl_per_position(model, wb.quantize_model(model, {n: scheme}), inputs).mean())
            for n in names
        ]
    )


@pytest.mark.parametrize("scheme", ["int4-g32", "int8 + hadamard, int4-g32 activations"])
def test_sensitivity_ranking_matches_measured_kl(scheme):
    table = wb.sensitivity(get_nonuniform_llama(), scheme, CALIBRATION_IDS)
    measured = measure_single_layer_kl(get_nonuniform_llama(), table["layer"], scheme, CALIBRATION_IDS)
    assert table["kl"].rank().corr(table.assign(kl=measured)["kl"].rank()) > 0.95
    assert np.abs(np.log(table["kl"] / measured)).max() < np.log(1.6)


def test_sensitivity_estimates_convolutions():
    table = wb.sensitivity(build_resnet(), "int4-g32", IMAGES)
    assert table["layer"].tolist() == ["stem", "blocks.0.0", "blocks.1.0"]
    measured = measure_single_layer_kl(build_resnet(), table["layer"], "int4-g32", IMAGES)
    assert np.abs(np.log(table["kl"] / measured)).max() < np.log(3)


def test_sensitivity_uses_one_forward_pass():
    model, calls = build_causal_lm(num_hidden_layers=4), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert len(wb.sensitivity(model, "int4-g32", SCORING_IDS)) == 28
    assert len(calls) == 1
    assert all(parameter.grad is None for parameter in model.parameters())


def test_sensitivity_sums_by_kind_and_matches_sweep_sqnr():
    layers, kinds = (
        wb.sensitivity(get_nonuniform_llama(), "int4-g32", SCORING_IDS, by=by) for by in ("layer", "kind")
    )
    assert kinds["kl"].tolist() == pytest.approx(layers.groupby("kind", sort=False)["kl"].sum().tolist())
    assert kinds["kl_share"].sum() == pytest.approx(1)
    sweep_table = wb.sweep(
        get_nonuniform_llama(), schemes=["int4-g32"], inputs=wb.capture(get_nonuniform_llama(), SCORING_IDS)
    )
    for column in ("sqnr_db", "output_sqnr_db"):
        assert layers[column].tolist() == pytest.approx(sweep_table[column].tolist(), abs=1e-3)


def test_capture_returns_layer_inputs_that_sweep_accepts():
    model, recorded_inputs = build_causal_lm("gpt2"), []
    inputs = wb.capture(model, SCORING_IDS, layers="*.mlp.c_proj")
    model.transformer.h[1].mlp.c_proj.register_forward_pre_hook(lambda _, x: recorded_inputs.append(x[0]))
    model(SCORING_IDS)
    torch.testing.assert_close(inputs["transformer.h.1.mlp.c_proj.weight"], recorded_inputs[0].flatten(0, 1))
    assert wb.sweep(inputs, schemes=["int8"])["rows"].tolist() == [256, 256]
    assert wb.capture(build_resnet(), IMAGES)["blocks.1.0.weight"].shape == (24 * 64, 16 * 9)


class IrregularModel(nn.Module):
    """One layer runs twice, two share a weight, and one never runs."""

    def __init__(self):
        super().__init__()
        self.twice, self.first, self.second, self.unused = (nn.Linear(32, 32) for _ in range(4))
        self.second.weight = self.first.weight

    def compute_layer_inputs(self, x):
        hidden = self.twice(x).relu()
        return {"twice": [x, hidden], "first": [x, 3 * x.flip(1)], "unused": [0 * x]}

    def forward(self, x):
        return self.twice(input=self.twice(x).relu()) + self.first(x) + self.second(3 * x.flip(1))


def test_calibration_pools_inputs_of_repeated_and_tied_layers():
    model, x = build_seeded(IrregularModel), IMAGES.view(-1, 32)
    results = runner.calibrate_plan(model, resolve_plan(model, "int4-g32 + search"), x)
    for name, inputs in model.compute_layer_inputs(x).items():
        expected = wb.calibrate_weight(getattr(model, name).weight, "int4-g32", "search", torch.cat(inputs))
        assert torch.equal(results[name].dequantize(), expected.dequantize())
    plan = wb.recommend(model, 6, inputs=x, schemes=["int4-g32", "int8"], compare=[])
    assert plan.choices["first"] == plan.choices["second"]
    assert plan.bits_per_value <= 6
    assert plan.sensitivity.set_index("layer")["kl"].isna().to_dict() == dict.fromkeys(results, False) | {
        "unused": True
    }
    assert (
        wb.recommend(model, 9, inputs=x, schemes=["int4-g32", "int8"], compare=[])
        .choices["unused"]
        .scheme.bits
        == 8
    )
    assert plan.table["counted"].tolist() == [1, 1, 0, 1]


def test_calibration_keeps_moments_of_one_layer_at_a_time(monkeypatch):
    live_instances, live_counts = [], []

    class CountedMoments(observers.InputMoments):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            live_instances.append(1)
            live_counts.append(len(live_instances))

        def __del__(self):
            live_instances.pop()

    monkeypatch.setattr(observers, "InputMoments", CountedMoments)
    model = build_causal_lm(num_hidden_layers=3)
    wb.quantize_model(model, "int4-g32 + gptq", calibration=SCORING_IDS)
    assert live_counts == [1] * 12  # q, k and v share theirs, and so do gate and up


def test_outlier_and_sensitivity_plots_render():
    x = torch.randn(50, 40, generator=torch.Generator().manual_seed(0))
    ax = wb.plot.outliers({"calm.weight": x, "wild.weight": x.index_fill(1, torch.tensor([17]), 900)})
    assert ax.get_title("left").endswith("wild")
    assert [text.get_text() for text in ax.texts] == ["17: 900"]
    ax = wb.plot.sensitivity(wb.sensitivity(get_nonuniform_llama(), "int4-g32", SCORING_IDS))
    assert ax.collections[0].get_array().shape == (7, 2)
    assert wb.plot.sensitivity(
        wb.sensitivity(get_nonuniform_llama(), "int4-g32", SCORING_IDS, by="kind")
    )._repr_png_()


def test_calibration_skips_logits_when_layer_is_unused():
    model, calls = build_causal_lm(), []
    model.model.unused = nn.Linear(32, 32)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    wb.quantize_model(model, "int4-g32 + search", head="int8 + search", calibration=CALIBRATION_IDS)
    assert not calls
