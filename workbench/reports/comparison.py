"""Comparison of runs. Each run is compared with the first, on the measurements that both have."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from workbench.plot.formatting import format_count, format_decibels
from workbench.plot.speed import describe_case, format_shapes
from workbench.reports import comparison_plots
from workbench.reports.document import Block, Chapter, Finding, Paragraph, Picture, Section
from workbench.reports.findings import MIN_REPORTED_GAP_DB
from workbench.reports.tables import Column, build_folded_table, build_sqnr_column, build_table
from workbench.sweeps import summarize
from workbench.sweeps.coverage import partition_by_schemes, select_comparable

CASE_COLUMNS = ["operation", "batch", "rows", "columns"]
_SQNR_TOLERANCE_DB = 0.05  # below the precision that the tables display
_SPEED_TOLERANCE_RATIO = 1.05  # timings within this ratio count as equal


def compare_errors(runs: Mapping[str, pd.DataFrame]) -> Chapter:
    summaries = {label: summarize(errors) for label, errors in runs.items()}
    sqnr = {
        label: select_comparable(summary).set_index("scheme")["sqnr_db"]
        for label, summary in summaries.items()
    }
    first, *others = runs
    frame = pd.concat(summaries.values()).drop_duplicates("scheme").sort_values("bits_per_value")
    frame, columns = frame[["scheme", "family", "bits_per_value"]], {}
    findings: list[Finding] = []
    for index, label in enumerate(runs):
        frame = frame.assign(**{f"sqnr {index}": frame["scheme"].map(sqnr[label])})
        columns[f"sqnr {index}"] = build_sqnr_column(f"{label} (dB)")
    for index, label in enumerate(others, start=1):
        gaps = _compute_sqnr_gaps(sqnr[first], sqnr[label])
        frame = frame.assign(**{f"gap {index}": frame["scheme"].map(gaps)})
        columns[f"gap {index}"] = Column(f"{label} less {first} (dB)", "{:+z.1f}".format)
        findings += _describe_error_gaps(first, label, gaps, runs)
    blocks = _plot_fronts(runs, summaries)
    if len(shared := frame.dropna(subset=[f"sqnr {index}" for index in range(len(runs))], thresh=2)):
        blocks.append(build_folded_table("SQNR under the schemes in common", build_table(shared, columns)))
    return Chapter(findings, [Section("Error, run against run", blocks)])


def _plot_fronts(runs: Mapping[str, pd.DataFrame], summaries: Mapping[str, pd.DataFrame]) -> list[Block]:
    """Plot the runs' Pareto fronts, which may differ in their tensors or their schemes, but not both."""
    text = "Each line is a run's Pareto front: the highest SQNR that it reaches within each size."
    scheme_sets = [set(summary["scheme"]) for summary in summaries.values()]
    shared_schemes = set.intersection(*scheme_sets)
    # With run labels in place of schemes, one partition means that every run has every tensor.
    tensors = pd.concat(errors.assign(scheme=label) for label, errors in runs.items())
    has_same_tensors = partition_by_schemes(tensors).nunique() == 1
    if not has_same_tensors and shared_schemes != set.union(*scheme_sets):
        if not shared_schemes:
            return []
        text += " The runs have different tensors, so it covers only the schemes that all of them have."
        summaries = {
            label: summarize(errors[errors["scheme"].isin(shared_schemes)]) for label, errors in runs.items()
        }
    return [Paragraph(text), Picture.of(comparison_plots.plot_pareto_fronts(summaries))]


def _compute_sqnr_gaps(first: "pd.Series[float]", other: "pd.Series[float]") -> "pd.Series[float]":
    """Return ``other - first`` in dB. It is 0 if both are exact, and omitted if only one is."""
    first, other = first.align(other, join="inner")
    gaps = (other - first).mask(other == first, 0.0)
    return gaps[np.isfinite(gaps)]


def _describe_error_gaps(
    first: str, other: str, gaps: "pd.Series[float]", runs: Mapping[str, pd.DataFrame]
) -> Iterator[Finding]:
    if gaps.empty:
        yield Finding(
            f"{first} and {other} have no scheme to compare on.", "Each has its own findings below."
        )
        return
    tensor_names = [set(runs[label]["tensor"]) for label in (first, other)]
    scope = f"Over the {format_count(len(gaps), 'scheme')} that both swept"
    shared_count, total_count = len(tensor_names[0] & tensor_names[1]), len(tensor_names[0] | tensor_names[1])
    tensor_note = (
        f" They share {shared_count:,} of {format_count(total_count, 'tensor name')}."
        if shared_count < total_count
        else ""
    )
    median_gap, widest_scheme = gaps.median(), str(gaps.abs().idxmax())
    if abs(gaps[widest_scheme]) < _SQNR_TOLERANCE_DB:
        yield Finding(
            f"{first} and {other} lose the same.",
            f"{scope}, no gap reaches {_SQNR_TOLERANCE_DB} dB.{tensor_note}",
        )
    else:
        better, worse = (other, first) if median_gap > 0 else (first, other)
        yield Finding(
            f"{better} keeps {format_decibels(abs(median_gap))} more SQNR than {worse}."
            if abs(median_gap) >= _SQNR_TOLERANCE_DB
            else f"{first} and {other} lose the same under most schemes.",
            f"{scope}, that is the median gap. "
            f"The widest is {format_decibels(abs(gaps[widest_scheme]))}, under {widest_scheme}, "
            f"in favour of {other if gaps[widest_scheme] > 0 else first}.{tensor_note}",
        )
    sqnr_by_run = [runs[label].groupby(["tensor", "scheme"])["sqnr_db"].first() for label in (first, other)]
    by_tensor = _compute_sqnr_gaps(*sqnr_by_run).groupby("tensor").median()
    if len(by_tensor) > 1 and by_tensor.abs().max() >= MIN_REPORTED_GAP_DB:
        name = str(by_tensor.abs().idxmax())
        gap = f"{format_decibels(abs(by_tensor[name]))} {'higher' if by_tensor[name] > 0 else 'lower'}"
        yield Finding(f"{name} differs most.", f"Its SQNR is typically {gap} in {other} than in {first}.")


def compare_speeds(runs: Mapping[str, pd.DataFrame]) -> Chapter:
    timed = {
        label: rows.dropna(subset="median_ms").astype({"batch": "Int64"}) for label, rows in runs.items()
    }
    labels, keys = list(runs), ["scheme", *CASE_COLUMNS]
    frame = pd.concat(timed.values()).drop_duplicates(keys)[[*keys, "family", "bits_per_value"]]
    columns = {}
    for index, label in enumerate(labels):
        times = timed[label].drop_duplicates(keys)[[*keys, "median_ms"]]
        frame = frame.merge(times.rename(columns={"median_ms": f"ms {index}"}), how="left")
        columns[f"ms {index}"] = Column(f"{label} (ms)", "{:.3f}".format)
    ratios = {label: f"ratio {index}" for index, label in enumerate(labels) if index}
    for index, (label, name) in enumerate(ratios.items(), start=1):
        frame[name] = frame["ms 0"] / frame[f"ms {index}"]
        columns[name] = Column(f"Speed of {label}", "{:.2f}x".format)
    frame = frame.sort_values([*CASE_COLUMNS, "bits_per_value"]).assign(shape=format_shapes)
    frame["case"] = [describe_case(*case) for case in zip(frame["operation"], frame["batch"], strict=True)]
    if frame["shape"].nunique() > 1:
        frame["case"] += ", " + frame["shape"]

    shared = {label: frame.assign(ratio=frame[name]).dropna(subset="ratio") for label, name in ratios.items()}
    findings = [_describe_speed_ratio(labels[0], label, rows) for label, rows in shared.items()]
    blocks: list[Block] = []
    if len(common := frame.dropna(subset=list(ratios.values()), how="all")):
        caption = f"One point a scheme that both runs timed. Right of the line is faster than {labels[0]}."
        table = build_table(common[["scheme", "family", "operation", "batch", "shape", *columns]], columns)
        picture = Picture.of(comparison_plots.plot_speed_ratios(labels[0], shared))
        blocks = [Paragraph(caption), picture, build_folded_table("The timings in common", table)]
    return Chapter(findings, [Section("Speed, run against run", blocks)])


def _describe_speed_ratio(first: str, other: str, rows: pd.DataFrame) -> Finding:
    if rows.empty:
        return Finding(
            f"{first} and {other} have no timing in common.", "Time the same schemes and shape on both."
        )
    log_ratios = rows["ratio"].map(np.log)
    is_faster = log_ratios.mean() >= 0
    faster, slower = (other, first) if is_faster else (first, other)
    log_ratios = log_ratios if is_faster else -log_ratios
    geometric_mean, by_case = (
        np.exp(log_ratios.mean()),
        log_ratios.groupby(rows["case"]).mean().map(np.exp).sort_values(),
    )
    detail = f"That is the geometric mean of the {format_count(len(rows), 'timing')} that both have."
    if len(by_case) > 1:
        detail += (
            f" The speed of {faster} runs from {by_case.iloc[0]:.2f}x for {by_case.index[0]} "
            f"to {by_case.iloc[-1]:.2f}x for {by_case.index[-1]}."
        )
    if geometric_mean < _SPEED_TOLERANCE_RATIO:
        return Finding(
            f"{first} and {other} are level in speed, within {_SPEED_TOLERANCE_RATIO - 1:.0%}.", detail
        )
    return Finding(f"{faster} is {geometric_mean:.2f}x as fast as {slower}.", detail)
