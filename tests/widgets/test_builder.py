import base64
import threading

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.example_tables import make_gaussian_tensors, make_speed_table, run_sweep
from workbench.sources.tensors import TensorEntry, Tensors

GRID = {"formats": ["int", "nf4"], "bits": [3, 4], "groups": [32, 48]}


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tensors():
    return make_gaussian_tensors("abc")


def make_hooked_source(tensors, name, hook):
    """Return a source that calls `hook` when it reads the tensor `name`."""

    def read_tensor():
        hook()
        return tensors[name]

    entries = {key: TensorEntry.from_tensor(value) for key, value in tensors.items()}
    return Tensors("hooked", entries | {name: TensorEntry(tensors[name].shape, "float32", read_tensor)})


def test_builder_runs_selected_grid_and_code_reproduces_it(tensors, tmp_path):
    builder = wb.sweep_builder(tensors, **GRID)
    assert "5 schemes on 3 tensors" in builder.status.value
    builder.bits.buttons[8].value = True
    builder.groups.value = ["row", (4, 4)]
    builder.schemes.value = "ternary,codebook[-1, 0, 1]-g8 "
    builder.run_button.click()
    builder.wait()
    grid = {"formats": ["int", "nf4"], "bits": [3, 4, 8], "groups": ["row", (4, 4)]}
    pd.testing.assert_frame_equal(
        builder.errors, run_sweep(tensors, **grid, schemes=["ternary", "codebook[-1,0,1]-g8"])
    )
    assert builder.progress.value == 1
    assert builder.results.table.value.count("<tr>") == 9
    assert all(
        builder.results.galleries[tab].images[0].value for tab in ("Pareto front", "Heat maps", "Tensors")
    )

    namespace = {"source": tensors}
    exec(builder.code, namespace)
    pd.testing.assert_frame_equal(namespace["errors"], builder.errors)
    assert (tmp_path / "report.html").exists()


def test_builder_cancel_keeps_rows_and_continue_resumes(tensors):
    reads = []
    builder = wb.sweep_builder(
        make_hooked_source(tensors, "b", lambda: reads.append(builder.cancel_button.click())), **GRID
    )
    builder.run()
    expected = run_sweep(tensors, **GRID)
    pd.testing.assert_frame_equal(builder.errors, expected[:10])
    assert "Cancelled: kept 10 of 15 rows" in builder.status.value
    assert "c" in builder.errors.attrs["left_out"]
    assert builder.run_button.description == "Continue"
    pd.testing.assert_frame_equal(builder.run().errors, expected)
    assert len(reads) == 1


def test_builder_disables_grid_controls_while_running(tensors):
    release_event = threading.Event()
    builder = wb.sweep_builder(make_hooked_source(tensors, "a", lambda: release_event.wait(300)), **GRID)
    builder.start()
    states = [
        control.disabled for control in (builder.run_button, builder.bits.buttons[3], builder.cancel_button)
    ]
    release_event.set()
    builder.wait()
    assert states == [True, True, False]
    assert (builder.run_button.disabled, builder.cancel_button.disabled) == (False, True)


def test_builder_reports_error_and_keeps_finished_rows(tensors):
    def raise_os_error():
        raise OSError("<the disk> is gone")

    builder = wb.sweep_builder(make_hooked_source(tensors, "c", raise_os_error), **GRID).run()
    assert "Stopped after 10 rows: &lt;the disk&gt; is gone" in builder.status.value
    assert set(builder.errors["tensor"]) == {"a", "b"}


def test_builder_shows_table_when_all_rows_fail():
    builder = wb.sweep_builder({"broken": np.full((4, 64), np.nan)}, **GRID).run()
    assert "no figure" in builder.results.table.value
    assert "alert" not in builder.status.value


@pytest.mark.parametrize(
    ("control", "value", "expected"),
    [
        ("schemes", "int99", "Unknown format"),
        ("source", "./absent.safetensors", "does not exist"),
        ("bits", [], "at least one of the bits"),
        ("formats", [], "Choose a format"),
    ],
)
def test_builder_reports_invalid_setting_and_disables_run(tensors, control, value, expected):
    builder = wb.sweep_builder(tensors, **GRID).run()
    before = builder.errors
    getattr(builder, control).value = value
    assert expected in builder.run().status.value
    assert builder.run_button.disabled
    assert builder.errors is before


def test_builder_marks_stale_results(tensors):
    builder = wb.sweep_builder(tensors, **GRID).run()
    builder.bits.value = [2]
    assert "earlier grid" in builder.status.value
    builder.bits.value = [3, 4]
    assert "Done" in builder.status.value


def test_builder_benchmark_adds_speeds_and_is_cancellable(tensors):
    builder = wb.sweep_builder(tensors, formats=[], schemes=["int4-g128"])
    builder.timing.value = True
    builder.status.observe(cancel := lambda change: "Timing" in change.new and builder.cancel(), "value")
    assert "kept 3 of 3 rows, and no timings" in builder.run().status.value
    assert builder.speeds is None
    builder.status.unobserve(cancel, "value")
    assert set(builder.run().speeds["scheme"]) == {"int4-g128"}
    assert builder.results.galleries["Speed"].images[0].value
    assert "speeds = wb.benchmark(['int4-g128']" in builder.code


def test_export_writes_each_format_and_rejects_other_files(tensors, tmp_path):
    export = wb.sweep_builder(tensors, formats=["nf4"]).run().export
    for suffix in export.kind.options.values():
        export.kind.value = suffix
        export.button.click()
        assert (tmp_path / f"report{suffix}").stat().st_size, export.message.value

    (tmp_path / "mine.html").write_text("mine")
    export.path.value = "mine.html"
    export.button.click()
    export.replace_button.click()
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert "is not an HTML report" in export.message.value
    export.path.value = "nowhere/report.html"
    export.button.click()
    assert "alert" in export.message.value


def test_export_overwrites_companion_file_only_after_confirmation(tensors, tmp_path):
    builder = wb.sweep_builder(tensors, formats=["nf4"]).run()
    builder.speeds, export = make_speed_table(["nf4"]), builder.export
    builder.speeds.attrs["call"] = "wb.benchmark('nf4')"
    companion = wb.report(make_speed_table(["int8"]), tmp_path / "r-speeds.csv")
    export.path.value = "r.csv"
    export.button.click()
    export.button.click()
    assert "r-speeds.csv exists" in export.message.value
    assert not (tmp_path / "r.csv").exists()
    assert set(wb.read_table(companion)["scheme"]) == {"int8"}
    export.replace_button.click()
    export.replace_button.click()
    assert export.message.value == "Wrote r.csv and r-speeds.csv."
    assert set(wb.read_table(companion)["scheme"]) == {"nf4"}


def test_builder_static_image_shows_grid_and_pareto_front(tensors):
    builder = wb.sweep_builder(tensors, **GRID)
    before, after = builder._repr_mimebundle_(), builder.run()._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in before
    assert "groups: 32, 48" in before["text/plain"]
    assert base64.b64decode(before["image/png"]).startswith(b"\x89PNG")
    assert len(after["image/png"]) > 2 * len(before["image/png"])
