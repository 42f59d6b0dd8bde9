from pathlib import Path

import pandas as pd
import pytest
from torch import nn

import workbench as wb
from workbench.methods.layer_config import parse_layer_config
from workbench.models.plans.plan import resolve_plan

VERSION_1_PATH = Path(__file__).with_name("plan_version_1.csv")
CHOICES = {"0": "int4-g32 + awq+gptq", "2": "dense", "3": "int8, int8 activations"}


def build_model():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 8))


def test_load_plan_reads_version_1():
    plan = wb.load_plan(VERSION_1_PATH)
    assert plan.choices == {name: parse_layer_config(text) for name, text in CHOICES.items()}
    assert plan.nbytes == (1024 + 128 + 256) + 4096 + (256 + 16)
    assert plan.calibration == "sampled from the model, seed 7"


def test_version_1_stochastic_scheme_keeps_seed_0(tmp_path):
    text = VERSION_1_PATH.read_text(encoding="utf-8").replace("int4-g32", "int4-g32-stochastic")
    (path := tmp_path / "plan.csv").write_text(text, encoding="utf-8")
    assert wb.load_plan(wb.load_plan(path).save(path)).table["scheme"][0] == "int4-g32-stochastic-seed0"


@pytest.mark.parametrize(
    ("name", "content"), [("config.json", '{"layer": 1}'), ("errors.csv", "tensor,scheme\n")]
)
def test_save_does_not_overwrite_file_of_another_type(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(FileExistsError, match="a plan"):
        wb.load_plan(VERSION_1_PATH).save(path)
    assert path.read_text() == content


@pytest.mark.parametrize("suffix", [".csv", ".json"])
def test_save_round_trips_table_and_keeps_names_as_strings(tmp_path, suffix):
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("=SUM(A1)", "007", "None", "'x", "<b>é")})
    plan = resolve_plan(model, "int4 + hqq")
    path = plan.save(tmp_path / f"plan{suffix}")
    pd.testing.assert_frame_equal(wb.load_plan(path).table, plan.table)
    assert "\n=" not in path.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "edit_text",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: (
            text.replace("seed", "SEED").replace(",", ";").replace("; SEED", ", seed").replace(".", ",")
        ),
        lambda text: text.replace("\n", "\n,,,,,,,,,,,\n") + "\n\n",
        lambda text: text.replace("layer,scheme", "Layer, Scheme ").replace("dense,", " Dense ,"),
    ],
)
def test_load_plan_reads_spreadsheet_variants(tmp_path, edit_text):
    (path := tmp_path / "plan.csv").write_bytes(
        edit_text(VERSION_1_PATH.read_text(encoding="utf-8")).encode()
    )
    pd.testing.assert_series_equal(
        wb.load_plan(path).table["bits_per_value"], wb.load_plan(VERSION_1_PATH).table["bits_per_value"]
    )
    assert wb.load_plan(path).choices == wb.load_plan(VERSION_1_PATH).choices


@pytest.mark.parametrize(
    ("edit_text", "message"),
    [
        (lambda text: text.replace(",1\n", ",3\n"), "version 3"),
        (lambda text: text.replace("int4", "int44"), "row for 0: Unknown format"),
        (lambda text: text.replace(",dense,", ",,"), "row for 2: The scheme is empty"),
        (lambda text: text.replace("\n2,", "\n3,"), "more than one row for '3'"),
        (lambda text: text.replace("\n2,", "\n22,"), "the model has none. Is it 2"),
        (lambda text: text[: text.index("\n3,")], "no row for 1 of the model's layers"),
        (lambda text: text.replace(",32,64,", ",32,128,"), "for another model"),
        (lambda text: "", "Cannot read"),
    ],
)
def test_invalid_plan_file_reports_cause(tmp_path, edit_text, message):
    (path := tmp_path / "plan.csv").write_text(
        edit_text(VERSION_1_PATH.read_text(encoding="utf-8")), encoding="utf-8"
    )
    with pytest.raises(ValueError, match=message):
        resolve_plan(build_model(), path)


def test_plan_follows_in_place_table_edits(tmp_path):
    plan = resolve_plan(build_model(), {"*": "int4-g32", "3": "dense"})
    plan.table.loc[2, "scheme"] = "int9"
    with pytest.raises(ValueError, match="row for 3"):
        plan.save(tmp_path / "plan.csv")
    plan.table.loc[2, "scheme"] = "int4-g32"
    assert plan.bits_per_value == 4.5
    assert plan.table["bits_per_value"].tolist() == [4.5] * 3
    with pytest.raises(ValueError, match="no layer that matches"):
        plan.edit("*.v_proj", "int8")
