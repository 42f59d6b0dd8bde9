"""The report chapter for a table from `wb.sweep`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from workbench import plot
from workbench.plot.activations import summarize_output_errors
from workbench.plot.formatting import format_count, format_name_list
from workbench.plot.speed import format_shapes
from workbench.plot.sqnr_heatmap import list_heatmap_families
from workbench.reports.comparison import compare_errors
from workbench.reports.document import (
    MISSING,
    TABLES,
    Block,
    Chapter,
    Gallery,
    Kind,
    Paragraph,
    Picture,
    Section,
    Table,
)
from workbench.reports.findings import describe_sweep_warnings, list_error_findings
from workbench.reports.tables import (
    build_folded_table,
    build_sqnr_column,
    build_table,
    drop_duplicates_and_attrs,
)
from workbench.sweeps.coverage import SAME_VALUE_TOLERANCE, partition_by_schemes, select_shared_tensors
from workbench.sweeps.summary import select_best_per_bit_budget, summarize

_MAX_SCHEME_COLUMNS, _MAX_LISTED_NAMES = 6, 12
_SQNR_DEFINITION = (
    "SQNR is the energy of the tensors over the energy of the error, in decibels: 20 dB is an error of 10%, "
    "and every 6 dB halves it. It measures the stored values, not a model's answers."
)


def _build_chapter(table: pd.DataFrame) -> Chapter:
    table = select_shared_tensors(table)
    errors = drop_duplicates_and_attrs(table)
    summary = summarize(errors)
    tensors = errors.drop_duplicates(["tensor", "values"])
    scope = [
        format_count(len(tensors), "tensor"),
        format_count(int(tensors["values"].sum()), "value"),
        f"{format_count(len(summary), 'scheme')} swept",
    ]
    return Chapter(
        list_error_findings(errors, summary),
        list(_build_sections(errors, summary)),
        scope,
        [_SQNR_DEFINITION],
        list(describe_sweep_warnings(table)),
    )


def _build_sections(errors: pd.DataFrame, summary: pd.DataFrame) -> Iterator[Section]:
    metrics = ["bits_per_value", "sqnr_db", "worst_sqnr_db"]
    best = select_best_per_bit_budget(
        summary.assign(megabytes=summary["bits_per_value"] * summary["values"] / 8e6)
    )
    if len(best):
        caption = (
            "The highest SQNR within each budget, to a hundredth of a bit. Bits per value count scales and "
            "zero points. A budget that buys nothing better than a smaller one has no row."
        )
        best_table = build_table(best[["budget_bits", "scheme", "family", *metrics, "megabytes"]])
        yield Section("The best scheme at each size", [Paragraph(caption), best_table])

    caption = "One point a scheme. A scheme is on the front when no other is both as small and more accurate."
    yield Section("The Pareto front", [Paragraph(caption), Picture.of(plot.pareto(summary))])

    if "output_sqnr_db" in errors and errors["output_sqnr_db"].notna().any():
        yield _build_output_section(errors)

    if heatmaps := [Picture.of(plot.heatmap(summary, name)) for name in list_heatmap_families(summary)]:
        caption = "Smaller groups follow the values more closely, and store more scales."
        yield Section("Bit width and group size", [Paragraph(caption), Gallery(heatmaps)])

    if errors["tensor"].nunique() > 1:
        caption = "One point a scheme. Tensors to the left lose most; outliers are the usual cause."
        yield Section("Tensor by tensor", [Paragraph(caption), Picture.of(plot.tensors(errors))])

    scheme_table = build_table(summary[["scheme", "family", *metrics, "mse", "max_error", "pareto"]])
    tensor_table = _build_tensor_table(errors, list(best["scheme"]))
    yield Section(
        TABLES,
        [
            build_folded_table("Every scheme", scheme_table),
            build_folded_table("Every tensor: SQNR (dB) under some of the best schemes", tensor_table),
        ],
    )
    yield Section(MISSING, [_describe_failures(errors)])


def _build_output_section(errors: pd.DataFrame) -> Section:
    caption = (
        "The error of each layer's output on real inputs, which is nearer to what a model loses. Methods "
        "such as GPTQ add to the error of the weights in order to cut this one."
    )
    best = select_best_per_bit_budget(summarize_output_errors(errors))[
        ["budget_bits", "scheme", "family", "bits_per_value", "sqnr_db"]
    ]
    best_table = build_table(best, {"sqnr_db": build_sqnr_column("Output SQNR (dB)")})
    return Section("The layers' outputs", [Paragraph(caption), best_table, Picture.of(plot.outputs(errors))])


def _build_tensor_table(errors: pd.DataFrame, best_schemes: list[str]) -> Table:
    stride = max(1, -(-len(best_schemes) // _MAX_SCHEME_COLUMNS))
    schemes = best_schemes[::stride]
    sqnr_db = errors[errors["scheme"].isin(schemes)].groupby(["tensor", "scheme"])["sqnr_db"].min().unstack()
    tensors = errors.drop_duplicates("tensor")
    frame = tensors[["tensor"]].assign(shape=format_shapes(tensors)).join(sqnr_db[schemes], on="tensor")
    return build_table(frame, {scheme: build_sqnr_column(scheme) for scheme in schemes})


def _describe_failures(errors: pd.DataFrame) -> Block:
    """Build a table with one row per type of failure, aggregated over tensors and schemes."""
    is_ok = errors["status"] == "ok"
    failures = [
        (f"Failed: {status}", format_count(len(rows), "row"), rows)
        for status, rows in errors[~is_ok].groupby("status")
    ]
    if len(flushed := errors[errors["flushed_blocks"] > 0]):
        failures.append(
            ("Flushed to zero", format_count(int(flushed["flushed_blocks"].sum()), "block"), flushed)
        )
    if len(all_zero := errors[errors["sqnr_db"].isna() & is_ok]):
        failures.append(("All zeros, so no SQNR", format_count(len(all_zero), "row"), all_zero))
    if not failures:
        return Paragraph("No measurement of error failed, and no block was flushed to zero.")
    records = [
        (
            description,
            count,
            format_name_list(rows["tensor"], _MAX_LISTED_NAMES),
            format_name_list(rows["scheme"], _MAX_LISTED_NAMES),
        )
        for description, count, rows in failures
    ]
    return build_table(pd.DataFrame(records, columns=["what", "count", "where", "schemes"]))


def _has_conflict(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Return whether one name denotes two different tensors, or one measurement has two results."""
    rows = [table.groupby(["tensor", "scheme"])[["mse"]].first() for table in (first, second)]
    tensors = [table.groupby("tensor")[["values", "signal_power"]].first() for table in (first, second)]
    for left, right in (tensors, rows):
        left, right = left.align(right, join="inner")
        if not np.allclose(left, right, rtol=SAME_VALUE_TOLERANCE, atol=0, equal_nan=True):
            return True
    return False


_REQUIRED_COLUMNS = {
    "tensor",
    "scheme",
    "family",
    "rows",
    "columns",
    "values",
    "sqnr_db",
    "mse",
    "signal_power",
    "status",
}
KIND = Kind("errors", _REQUIRED_COLUMNS, _build_chapter, compare_errors, _has_conflict, partition_by_schemes)
