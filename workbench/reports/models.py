"""The report chapters for whole models: evaluations, sensitivities and plans."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench import plot
from workbench.methods.layer_config import DENSE
from workbench.plot.formatting import format_count, format_name_list
from workbench.plot.model_quality import format_row_labels
from workbench.plot.speed import format_shapes
from workbench.reports.document import TABLES, Block, Chapter, Finding, Kind, Paragraph, Picture, Section
from workbench.reports.findings import describe_unfinished_schemes
from workbench.reports.tables import Column, build_folded_table, build_sqnr_column, build_table

_KL_DEFINITION = (
    "KL is the divergence of the quantized model's predictions from the original's, in nats a token or a "
    "sample; 0 is no change. Its standard error (SE) is taken across windows of text, or across samples."
)
_FEATURES_NOTE = "This model's output is not logits, so its KL is half the output's relative squared error."
_SPEED_NOTE = (
    "Speeds were measured in eager PyTorch with float32 activations, on this machine. Tokens are for one "
    "sequence after a prompt of 128. The file has every tensor, the embeddings and the head included."
)
_PREDICTED_KL_NOTE = (
    "Each layer's KL is predicted from gradients, as if it alone were quantized. The parts add up to about "
    "the whole model's KL while that is small."
)
_MIN_REPORTED_KL_RATIO = 1.5


def _build_text_column(heading: str) -> Column:
    return Column(heading, is_number=False)


_COLUMNS = {
    **{
        name: _build_text_column(name.capitalize())
        for name in ("layer", "kind", "block", "method", "activations")
    },
    "layers": Column("Layers", "{:,}".format),
    "file_megabytes": Column("File (MB)", "{:,.1f}".format),
    "kl": Column("KL", "{:.3g}".format),
    "kl_se": Column("SE", "{:.2g}".format),
    "top1": Column("Same top choice", "{:.1%}".format),
    "perplexity": Column("Perplexity", "{:,.2f}".format),
    "decode_tokens_per_s": Column("Decode (tokens/s)", "{:,.1f}".format),
    "prefill_tokens_per_s": Column("Prefill (tokens/s)", "{:,.0f}".format),
    "samples_per_s": Column("Samples/s", "{:,.1f}".format),
    "values_share": Column("Share of weights", "{:.1%}".format),
    "kl_share": Column("Share of KL", "{:.1%}".format),
    "output_sqnr_db": build_sqnr_column("Output SQNR (dB)"),
}
_SPEED_TEMPLATES = {
    "decode_tokens_per_s": "decodes {:,.1f} tokens",
    "samples_per_s": "handles {:,.1f} samples",
}


def _build_evaluation_chapter(table: pd.DataFrame) -> Chapter:
    rows, chapter = table.assign(name=format_row_labels(table)), Chapter(glossary=[_KL_DEFINITION])
    chapter.cautions += describe_unfinished_schemes(table, "evaluation")
    if (rows["outputs"] == "features").any():
        chapter.glossary.append(_FEATURES_NOTE)
    blocks: list[Block] = []
    # Metrics from different texts are not comparable.
    for (text, tokens), dataset_rows in rows.groupby(["text", "tokens"], sort=False):
        calibrations = dataset_rows["calibration"].fillna("")
        caption = f"Scored at {tokens:,} positions ({text})."
        if calibrations.ne("").any():
            caption += (
                f" Calibration used separate data ({format_name_list(calibrations[calibrations != ''])})."
            )
        metrics = ["bits_per_value", "file_megabytes", "kl", "kl_se", "top1", "perplexity"]
        displayed = dataset_rows.assign(scheme=dataset_rows["name"]).filter(
            ["scheme", *metrics, *filter(_is_speed_column, dataset_rows)]
        )
        blocks += [Paragraph(caption), build_table(displayed.dropna(axis=1, how="all"), _COLUMNS)]
        blocks.append(Picture.of(plot.tradeoff(dataset_rows)))
        chapter.findings += _describe_evaluation(dataset_rows, table.attrs)
    if has_speeds := any(map(_is_speed_column, rows)):
        blocks.append(Paragraph(_SPEED_NOTE))
    chapter.sections = [Section("Size, KL and speed" if has_speeds else "Size and KL", blocks)]
    chapter.scope = [f"{format_count(int((rows['scheme'] != DENSE).sum()), 'variant')} scored"]
    return chapter


def _is_speed_column(column: object) -> bool:
    return str(column).endswith("_per_s")


def _describe_evaluation(rows: pd.DataFrame, attrs: dict[Any, Any]) -> Iterator[Finding]:
    quantized = rows[(rows["scheme"] != DENSE) & rows["kl"].notna()]
    if quantized.empty:
        return
    plans = quantized[quantized["scheme"] == "plan"]
    if len(plans) != 1:
        best = quantized.sort_values("kl").iloc[0]
        yield Finding(
            f"Of those scored, {best['name']} changes the answers least.", f"It has {_format_metrics(best)}."
        )
        return
    plan, others = plans.iloc[0], quantized[quantized["scheme"] != "plan"]
    constraint_templates = {
        "budget_bits": "The budget was {:g} bits.",
        "kl_ceiling": "The ceiling was {:g}.",
        "target": "It can be exported as {}.",
    }
    details = [
        template.format(attrs[key]) for key, template in constraint_templates.items() if attrs.get(key)
    ]
    rtn_rows = others[others["method"] == "rtn"]
    if len(baselines := rtn_rows if len(rtn_rows) else others):
        baseline = baselines.sort_values("kl").iloc[0]
        kind = "plain" if len(rtn_rows) else "uniform"
        details.append(
            f"The best {kind} scheme beside it, {baseline['name']}, has {_format_metrics(baseline)}."
        )
    yield Finding(f"The plan has {_format_metrics(plan)}.", " ".join(details))
    for original in rows[rows["scheme"] == DENSE].head(1).to_dict("records"):
        for column in _SPEED_TEMPLATES.keys() & set(rows):
            yield Finding(
                f"It {_SPEED_TEMPLATES[column].format(plan[column])} a second, "
                f"{plan[column] / original[column]:.2f}x the speed of the original in float32.",
                f"Its file takes {plan['file_megabytes']:,.1f} MB, and the original's "
                f"{original['file_megabytes']:,.1f} MB.",
            )


def _format_metrics(row: "pd.Series[Any]") -> str:
    size = "" if pd.isna(row["bits_per_value"]) else f" at {row['bits_per_value']:.2f} bits a value"
    error = "" if pd.isna(row["kl_se"]) else f" ± {row['kl_se']:.2g}"
    return f"a KL of {row['kl']:.3g}{error}{size}"


def _build_sensitivity_chapter(table: pd.DataFrame) -> Chapter:
    by = "kind" if "kind" in table else "block"
    totals = table.groupby(by)[["kl_share", "values_share"]].sum()
    ratios, findings = (totals["kl_share"] / totals["values_share"]).dropna(), []
    if len(ratios) and ratios.max() > _MIN_REPORTED_KL_RATIO:
        worst = totals.loc[ratios.nlargest(1).index].iloc[0]
        detail = f"It has {worst['values_share']:.1%} of the weights and {worst['kl_share']:.1%} of the KL."
        findings.append(Finding(f"For its size, {ratios.idxmax()} loses most.", detail))
    names = ["layer", "scheme"] if "layer" in table else [by]
    displayed = table.filter([*names, "values_share", "kl", "kl_share", "sqnr_db", "output_sqnr_db"])
    full_table = build_table(displayed.sort_values("kl", ascending=False), _COLUMNS)
    sections = [
        Section(
            "Where the KL comes from", [Paragraph(_PREDICTED_KL_NOTE), Picture.of(plot.sensitivity(table))]
        ),
        Section(TABLES, [build_folded_table(f"The KL of each {names[0]}", full_table)]),
    ]
    return Chapter(findings, sections, glossary=[_KL_DEFINITION])


def _build_plan_chapter(table: pd.DataFrame) -> Chapter:
    rows = table.fillna({"activations": ""}).assign(
        shape=format_shapes, values=table["rows"] * table["columns"]
    )
    names = ["scheme", "method", *["activations"] * bool(rows["activations"].ne("").any())]
    groups = rows.groupby(names).agg(layers=("layer", "size"), values_share=("values", "sum"))
    scheme_shares = groups.assign(values_share=groups["values_share"] / rows["values"].sum()).reset_index()
    full_table = build_table(rows[["layer", *names, "shape", "bits_per_value"]], _COLUMNS)
    blocks: list[Block] = [build_table(scheme_shares.sort_values("values_share", ascending=False), _COLUMNS)]
    sections = [
        Section("The plan", [*blocks, Picture.of(plot.plan(table))]),
        Section(TABLES, [build_folded_table("The plan, layer by layer", full_table)]),
    ]
    return Chapter(sections=sections, scope=[format_count(len(rows), "layer")])


def _has_evaluation_conflict(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Return whether the tables are of different models, or of different plans (both named "plan")."""
    plans = [table[table["scheme"] == "plan"] for table in (first, second)]
    joined = plans[0].merge(plans[1], on=["text", "tokens"])
    return first.attrs.get("source") != second.attrs.get("source") or not joined["kl_x"].equals(
        joined["kl_y"]
    )


def _are_different(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    return not first.equals(second)


_EVALUATION_COLUMNS = {
    "scheme",
    "method",
    "activations",
    "bits_per_value",
    "kl",
    "kl_se",
    "text",
    "tokens",
    "outputs",
}
KINDS = [
    Kind(
        "evaluation",
        _EVALUATION_COLUMNS | {"calibration"},
        _build_evaluation_chapter,
        clash=_has_evaluation_conflict,
    ),
    Kind(
        "plan",
        {"layer", "scheme", "method", "activations", "rows", "columns", "counted"},
        _build_plan_chapter,
        clash=_are_different,
    ),
    Kind(
        "sensitivity",
        {"kl", "kl_share", "values_share", "sqnr_db"},
        _build_sensitivity_chapter,
        clash=_are_different,
    ),
]
