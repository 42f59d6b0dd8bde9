"""A corrupted byte in a stored format is detected, or does not change the result."""

import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch

import workbench as wb
from tests.example_tables import make_gaussian_tensors, run_sweep
from tests.helpers import generate_corruptions
from workbench.jobs.result_store import ResultStore
from workbench.ops import file_format


@pytest.fixture(scope="module")
def errors():
    return run_sweep(make_gaussian_tensors("ab"), schemes=["int4-g32", "int8-g32"])


def test_read_table_detects_corrupted_byte(errors, tmp_path):
    path = wb.report(errors, tmp_path / "errors.parquet")
    accepted_count = 0
    for content in generate_corruptions(path.read_bytes(), step=7):
        path.write_bytes(content)
        with suppress(ValueError):
            table = wb.read_table(path)
            pd.testing.assert_frame_equal(table, errors, check_exact=True)
            assert table.attrs == errors.attrs
            accepted_count += 1
    assert accepted_count <= 4  # the offsets within the checksum's own label


def test_read_table_accepts_file_saved_again_by_other_libraries(errors, tmp_path):
    path, copy = wb.report(errors, tmp_path / "errors.parquet"), tmp_path / "copy.parquet"
    pd.read_parquet(path).head(2).to_parquet(copy)
    pd.testing.assert_frame_equal(wb.read_table(copy), errors.head(2))
    pq.write_table(pq.read_table(path).slice(0, 3), copy)
    pd.testing.assert_frame_equal(wb.read_table(copy), errors.head(3))


def test_store_discards_file_corrupted_at_any_offset(tmp_path):
    ResultStore(tmp_path, "errors", "v").add_rows("key", {"mse": np.array([0.25, 0.5])})
    assert ResultStore(tmp_path, "errors", "v").find_rows("key", ["mse"])["mse"].tolist() == [0.25, 0.5]
    (path,) = (tmp_path / "errors").iterdir()
    for content in generate_corruptions(path.read_bytes(), masks=(1, 3)):
        path.write_bytes(content)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert not list(ResultStore(tmp_path, "errors", "v").iterate_batches())
        assert path.name in str(caught[0].message)


def test_quantized_file_detects_corruption_at_every_offset(tmp_path):
    q, path = wb.quantize(torch.linspace(-1, 2, 64).view(2, 32), "int4-g32-f16"), tmp_path / "q.safetensors"
    attachment = file_format.Attachment({"size": 12}, {"bias": torch.tensor([1.5, -2.0])})
    file_format.write_records(
        [file_format.Record("w", str(q.scheme), q.shape, q.parts, False)], path, attachment
    )
    for content in generate_corruptions(path.read_bytes(), masks=(1, ord("F") ^ ord("I"))):
        path.write_bytes(content)
        with suppress(ValueError):
            assert torch.equal(wb.load_quantized(path)["w"].dequantize(), q.dequantize())
            if loaded := file_format.read_attachment(path):
                assert (loaded.description, loaded.arrays["bias"].tolist()) == ({"size": 12}, [1.5, -2.0])
