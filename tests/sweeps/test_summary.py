"""Aggregation of an error table to one row per scheme."""

import io

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.helpers import random_normal

TENSORS = {
    "a": random_normal(3, 64),
    "b": random_normal(40, 64, seed=1) * 0.1 + 0.05,
    "c": random_normal(8, 64, seed=2) ** 3,
}
SCHEMES = ["int4-g32", "int2-g32", "int8-g32", "e3m0-g32", "int4-g32-f32", "mxfp4"]


def run_sweep(source=TENSORS, schemes=SCHEMES, metrics="all"):
    return wb.sweep(source, schemes=schemes, metrics=metrics, progress=False)


def index_by_scheme(table):
    return table.set_index("scheme").sort_index()


def test_summary_equals_sweep_of_concatenated_tensor():
    summary, concatenated = (
        index_by_scheme(wb.summarize(run_sweep())),
        index_by_scheme(run_sweep(np.concatenate([*TENSORS.values()]))),
    )
    shared = summary.columns.intersection(concatenated.columns)
    assert {"sqnr_db", "max_error", "bias", "clipped_share", "cosine", "calc_diff"} <= set(shared)
    pd.testing.assert_frame_equal(summary[shared], concatenated[shared], rtol=1e-5, atol=1e-9)
    assert summary["worst_sqnr_db"].equals(run_sweep().groupby("scheme")["sqnr_db"].min())


def test_pareto_front_contains_only_non_dominated_schemes():
    summary = wb.summarize(wb.sweep(TENSORS, formats=["int", "fp"], metrics="all", progress=False))
    distinct = summary.drop_duplicates(["bits_per_value", "sqnr_db"])
    size, quality = distinct["bits_per_value"].to_numpy(), distinct["sqnr_db"].to_numpy()
    at_least_as_good = (size <= size[:, None]) & (quality >= quality[:, None])
    assert summary["bits_per_value"].is_monotonic_increasing
    assert summary.index[summary["pareto"]].equals(distinct.index[at_least_as_good.sum(axis=1) == 1])


def test_failed_rows_are_counted_and_exclude_scheme_from_pareto_front():
    tensors = {"fine": random_normal(4, 64), "huge": random_normal(4, 64) * 1e9, "nan": np.full(64, np.nan)}
    summary = wb.summarize(run_sweep(tensors, ["int4-g32", "int8-g32-f16"]))
    assert summary["tensors"].tolist() == [2, 1]
    assert summary["failed_tensors"].tolist() == [1, 2]
    assert summary["pareto"].tolist() == [True, False]
    assert summary["cosine"].notna().all()


def test_scheme_that_failed_on_all_tensors_has_a_size():
    (row,) = wb.summarize(run_sweep(np.full(64, np.nan), ["int4-g32"])).to_dict("records")
    assert (row["bits_per_value"], row["pareto"]) == (4.5, False)
    assert np.isnan(row["sqnr_db"])


def test_summarize_accepts_filtered_and_concatenated_tables():
    table, without_b = run_sweep(), run_sweep({name: TENSORS[name] for name in "ac"})
    categories = table.astype({"scheme": "category", "tensor": "category"})
    for filtered in (table.query("tensor != 'b'"), categories.query("tensor != 'b'")):
        pd.testing.assert_frame_equal(wb.summarize(filtered), wb.summarize(without_b))
    overlapping = pd.concat([without_b, run_sweep({name: TENSORS[name] for name in "bc"})])
    pd.testing.assert_frame_equal(wb.summarize(overlapping), wb.summarize(table))
    assert wb.summarize(table.iloc[:0]).empty


def test_distinct_tensors_with_same_name_are_both_counted():
    joined = pd.concat([run_sweep(TENSORS["a"]), run_sweep(TENSORS["b"])])
    assert set(wb.summarize(joined)["values"]) == {43 * 64}


def test_metric_missing_from_some_rows_is_nan():
    summary = wb.summarize(
        pd.concat([run_sweep({"a": TENSORS["a"]}), run_sweep({"b": TENSORS["b"]}, metrics=())])
    )
    assert summary[["bias", "cosine"]].isna().all(axis=None)
    assert summary["sqnr_db"].notna().all()


def test_summarize_accepts_table_read_from_csv():
    table = run_sweep()
    summary = wb.summarize(pd.read_csv(io.StringIO(table.to_csv(index=False))))
    assert summary["cosine"].to_numpy() == pytest.approx(wb.summarize(table)["cosine"].to_numpy())


def test_summarize_rejects_table_without_required_column():
    with pytest.raises(ValueError, match="'mse'"):
        wb.summarize(run_sweep().drop(columns="mse"))
