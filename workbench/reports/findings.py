"""Findings and warnings derived from a sweep's table."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from workbench.plot.by_tensor import add_relative_sqnr
from workbench.plot.formatting import format_count, format_decibels, format_name_list
from workbench.plot.pareto_front import DB_PER_BIT
from workbench.reports.document import Finding
from workbench.sweeps.coverage import EXCLUDED_KEY, select_comparable
from workbench.sweeps.summary import get_nominal_bits

COMMON_BUDGETS_BITS = (4.5, 8.5)
MIN_REPORTED_GAP_DB = 1.0


def list_error_findings(errors: pd.DataFrame, summary: pd.DataFrame) -> list[Finding]:
    """List the findings that the table has enough data for; a small sweep yields few."""
    comparable = select_comparable(summary)
    return [
        *_describe_best_schemes(comparable),
        *_describe_gain_per_bit(comparable),
        *_describe_group_size_gain(comparable),
        *_describe_worst_tensor(errors),
    ]


def _describe_best_schemes(summary: pd.DataFrame) -> Iterator[Finding]:
    ranked = summary.sort_values(["sqnr_db", "bits_per_value"], ascending=[False, True])
    reported: set[str] = set()
    for budget in (*COMMON_BUDGETS_BITS, np.inf):
        within_budget = ranked[get_nominal_bits(ranked) <= budget]
        if (
            within_budget.empty
            or within_budget["scheme"].iloc[0] in reported
            or (reported and budget == np.inf)
        ):
            continue
        best = within_budget.iloc[0]
        reported.add(best["scheme"])
        detail = f"It gives {_format_metrics(best)}."
        base_families = within_budget["family"].str.removesuffix(" asym")
        if not (alternatives := within_budget[base_families != base_families.iloc[0]]).empty:
            alternative = alternatives.iloc[0]
            detail += (
                f" The best of another kind, {alternative['scheme']}, gives {_format_metrics(alternative)}."
            )
        scope = "Of those swept" if budget == np.inf else f"Within {budget} bits a value"
        yield Finding(f"{scope}, {best['scheme']} loses least.", detail)


def _format_metrics(scheme: "pd.Series[float]") -> str:
    sqnr = "an exact copy" if scheme["sqnr_db"] == np.inf else format_decibels(scheme["sqnr_db"])
    return f"{sqnr} at {scheme['bits_per_value']:.2f} bits"


def _describe_gain_per_bit(summary: pd.DataFrame) -> Iterator[Finding]:
    front = summary[summary["pareto"] & np.isfinite(summary["sqnr_db"])]
    if len(front) < 3 or np.ptp(front["bits_per_value"]) < 1:
        return
    slope = np.polyfit(front["bits_per_value"], front["sqnr_db"], 1)[0]
    gap = (DB_PER_BIT * front["bits_per_value"] - front["sqnr_db"]).median()
    yield Finding(
        f"Each further bit buys {slope:.1f} dB along the Pareto front.",
        f"The front holds {summary['pareto'].sum()} of {format_count(len(summary), 'scheme')} and runs about "
        f"{abs(gap):.1f} dB {'below' if gap > 0 else 'above'} the bound for Gaussian values.",
    )


def _describe_group_size_gain(summary: pd.DataFrame) -> Iterator[Finding]:
    integers = summary[(summary["family"] == "int") & np.isfinite(summary["sqnr_db"])]
    if integers.empty:
        return
    nearest_four_bits = integers["format"].iloc[np.argmin(np.abs(integers["bits"] - 4))]
    candidates = integers[integers["format"] == nearest_four_bits].sort_values("bits_per_value")
    coarse, fine = candidates.iloc[0], candidates.iloc[-1]
    gain, cost = fine["sqnr_db"] - coarse["sqnr_db"], fine["bits_per_value"] - coarse["bits_per_value"]
    if coarse["block"] != fine["block"] and gain > 0 and cost > 0:
        yield Finding(
            f"Smaller groups buy {gain:.1f} dB for {cost:.2f} bits.",
            f"That is {fine['scheme']} against {coarse['scheme']}. "
            f"The same space spent on wider elements would buy about {DB_PER_BIT * cost:.1f} dB.",
        )


def _describe_worst_tensor(errors: pd.DataFrame) -> Iterator[Finding]:
    points = add_relative_sqnr(errors)
    median_gaps = points.groupby("tensor")["relative_db"].median()
    if len(median_gaps) < 3:
        return
    name = median_gaps.idxmin()
    worst = points[points["tensor"] == name].sort_values("relative_db").iloc[0]
    if -worst["relative_db"] >= MIN_REPORTED_GAP_DB:
        yield Finding(
            f"{name} suffers most.",
            f"It is typically {-median_gaps.min():.1f} dB below the median tensor, "
            f"and {-worst['relative_db']:.1f} dB below it under {worst['scheme']}.",
        )


def describe_sweep_warnings(errors: pd.DataFrame) -> Iterator[Finding]:
    if unfinished := errors.attrs.get("unfinished_rows"):
        yield Finding(
            "The sweep was stopped before its end.",
            f"It lacks {format_count(unfinished, 'row')}, and {len(errors):,} are reported.",
        )
    if excluded := errors.attrs.get(EXCLUDED_KEY):
        yield Finding(
            f"The results exclude {format_count(len(excluded), 'tensor')} ({format_name_list(excluded)}).",
            "Some schemes were not measured there, and schemes compare only on the same tensors.",
        )
    if source_formats := errors.attrs.get("restored"):
        yield Finding(
            f"{format_count(len(source_formats), 'tensor')} came as "
            f"{format_name_list(source_formats.values())}.",
            "Errors are against those values, not the original weights, which flatters that format.",
        )
    yield from describe_failed_rows(errors, "error measurement")
    if len(flushed := errors[errors["flushed_blocks"] > 0]):
        yield Finding(
            f"Whole blocks came back as zeros under {format_count(flushed['scheme'].nunique(), 'scheme')}.",
            f"This affects {format_count(flushed['tensor'].nunique(), 'tensor')} "
            f"({format_name_list(flushed['tensor'])}).",
        )


def describe_unfinished_schemes(table: pd.DataFrame, measurement: str) -> Iterator[Finding]:
    if count := table.attrs.get("unfinished_schemes"):
        yield Finding(
            f"The {measurement} was stopped before its end.", f"It lacks {format_count(count, 'scheme')}."
        )


def describe_failed_rows(table: pd.DataFrame, noun: str) -> Iterator[Finding]:
    if len(reasons := table["status"][table["status"] != "ok"]):
        yield Finding(
            f"{len(reasons):,} of {format_count(len(table), noun)} failed.",
            f"The figures here leave them out. Why: {format_name_list(reasons)}.",
        )
