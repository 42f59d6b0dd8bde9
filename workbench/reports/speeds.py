"""The report chapter for a table from `wb.benchmark`."""

from collections.abc import Iterator

import pandas as pd

from workbench import plot
from workbench.plot.formatting import format_count, format_name_list
from workbench.plot.speed import describe_case, format_shapes, split_benchmark_cases
from workbench.reports.comparison import CASE_COLUMNS, compare_speeds
from workbench.reports.document import (
    MISSING,
    TABLES,
    Block,
    Chapter,
    Finding,
    Kind,
    Paragraph,
    Picture,
    Section,
)
from workbench.reports.findings import describe_failed_rows, describe_unfinished_schemes
from workbench.reports.tables import build_folded_table, build_table, drop_duplicates_and_attrs

_MAX_PLAUSIBLE_SHARE_OF_LIMIT = 1.25
_METHOD_NOTE = (
    "Each kernel's output is checked before it is timed. The grey bar is what this machine's measured memory "
    "or instruction rate would allow; a bar that passes the black line is faster than dense torch."
)
_INT8_NOTE = (
    "With int8 activations, the inputs are rounded too, and no SQNR here counts that loss. Only schemes that "
    "this processor can multiply as integers are timed that way."
)


def _build_chapter(table: pd.DataFrame) -> Chapter:
    speeds = drop_duplicates_and_attrs(table)
    notes = [_METHOD_NOTE, _INT8_NOTE] if (speeds["operation"] == "linear_int8").any() else [_METHOD_NOTE]
    cases = (
        rows for _, shape in speeds.groupby(["rows", "columns"]) for rows in split_benchmark_cases(shape)
    )
    pictures = [Picture.of(plot.throughput(rows)) for rows in cases]

    ordered = speeds.sort_values(["operation", "batch", "bits_per_value"]).assign(shape=format_shapes)
    metrics = ["median_ms", "spread_ms", "gb_per_s", "gop_per_s", "speedup_vs_dense", "share_of_limit"]
    full_table = build_table(ordered[["scheme", "family", "operation", "batch", "shape", *metrics, "limit"]])
    failure_blocks: list[Block] = [
        Paragraph(
            f"Failed: {status}, in {format_count(len(rows), 'timing')} of "
            f"{format_name_list(rows['operation'], max_count=12)} "
            f"under {format_name_list(rows['scheme'], max_count=12)}."
        )
        for status, rows in speeds[speeds["status"] != "ok"].groupby("status")
    ]
    sections = [
        Section("Throughput", [*map(Paragraph, notes), *pictures]),
        Section(TABLES, [build_folded_table("Every timing", full_table)]),
        Section(MISSING, failure_blocks or [Paragraph("No timing failed.")]),
    ]
    scope = [f"{format_count(speeds['scheme'].nunique(), 'scheme')} timed"]
    return Chapter(
        list(_describe_fastest_schemes(speeds)),
        sections,
        scope,
        cautions=list(describe_benchmark_warnings(table)),
    )


def _describe_fastest_schemes(speeds: pd.DataFrame) -> Iterator[Finding]:
    timed = speeds.dropna(subset="median_ms")
    matmuls = timed.dropna(subset="batch")
    matmuls = matmuls[(matmuls["operation"] == "linear") | (matmuls["batch"] == matmuls["batch"].min())]
    has_several_shapes = format_shapes(timed).nunique() > 1
    for _, rows in (timed if matmuls.empty else matmuls).groupby(CASE_COLUMNS, dropna=False):
        best = rows.sort_values("speedup_vs_dense").iloc[-1]
        shape = f" on {format_shapes(rows).iloc[0]}" if has_several_shapes else ""
        yield Finding(
            f"For {describe_case(best['operation'], best['batch'])}{shape}, {best['scheme']} is fastest: "
            f"{best['speedup_vs_dense']:.2f}x the speed of dense torch.",
            f"It takes {best['median_ms']:.2f} ms, and reaches {best['share_of_limit']:.0%} of this "
            f"machine's {best['limit']} limit. Of {format_count(len(rows), 'scheme')} timed, "
            f"{(rows['speedup_vs_dense'] > 1).sum()} beat dense torch ({best['dense']}).",
        )


def describe_benchmark_warnings(speeds: pd.DataFrame) -> Iterator[Finding]:
    yield from describe_unfinished_schemes(speeds, "benchmark")
    yield from describe_failed_rows(speeds, "timing")
    if speeds["share_of_limit"].max() > _MAX_PLAUSIBLE_SHARE_OF_LIMIT:
        yield Finding(
            "Some timings pass the measured hardware limit.",
            "The machine's load probably changed during the run. Repeat it when the machine is idle.",
        )


def _has_conflict(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Return whether the tables are from different machines, or have different timings of one case."""
    machines = [table.attrs["machine"] for table in (first, second) if "machine" in table.attrs]
    joined = first.merge(second, on=["scheme", *CASE_COLUMNS])
    return machines[1:] not in ([], machines[:1]) or not joined["median_ms_x"].equals(joined["median_ms_y"])


_REQUIRED_COLUMNS = {
    *("scheme", "family", "bits_per_value", *CASE_COLUMNS, "median_ms", "spread_ms", "gb_per_s", "gop_per_s"),
    *("limit", "share_of_limit", "dense", "speedup_vs_dense", "status"),
}
KIND = Kind("speeds", _REQUIRED_COLUMNS, _build_chapter, compare_speeds, _has_conflict)
