"""Assembly of runs into one document: findings, chapters, missing data, then the method."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from workbench.plot.formatting import format_count
from workbench.reports.document import (
    METHOD,
    MISSING,
    TABLES,
    Block,
    Chapter,
    Code,
    Document,
    Facts,
    Finding,
    Findings,
    Folded,
    Heading,
    Paragraph,
    Row,
    Section,
    Table,
)
from workbench.reports.runs import Run, group_tables_by_kind, split_incomparable_runs

_CLOSING_SECTIONS = [TABLES, MISSING, METHOD]


def compose_document(runs: Mapping[str, Run]) -> Document:
    runs = split_incomparable_runs(runs)
    tables = list(group_tables_by_kind(runs))
    chapters_by_run = {
        label: _merge_chapters(
            [
                *(
                    kind.write(tables_by_run[label])
                    for kind, tables_by_run in tables
                    if label in tables_by_run
                ),
                _build_provenance_chapter(run),
            ]
        )
        for label, run in runs.items()
    }
    if len(runs) == 1:
        ((label, run),) = runs.items()
        title, merged = ", ".join(run.get_attr_values("source")) or "Results", chapters_by_run[label]
    else:
        comparisons = [
            kind.compare(tables_by_run)
            for kind, tables_by_run in tables
            if kind.compare and len(tables_by_run) > 1
        ]
        title, merged = " against ".join(runs), _merge_chapters([*comparisons, _compare_metadata(runs)])
        merged.scope = [format_count(len(runs), "run")]
        for label, chapter in chapters_by_run.items():
            summary_findings = chapter.cautions if comparisons else chapter.findings + chapter.cautions
            merged.cautions += [
                Finding(f"{label}: {headline}", detail) for headline, detail in summary_findings
            ]
            merged.glossary += chapter.glossary
            merged.sections.append(
                Section(label, [Paragraph(" · ".join(chapter.scope)), Findings(chapter.findings)])
            )
            merged.sections += [Section(f"{label}: {name}", blocks) for name, blocks in chapter.sections]
    subtitle = " · ".join([*merged.scope, f"{datetime.now(UTC):%Y-%m-%d}"])
    summary_blocks: list[Block] = [
        Findings(merged.findings + merged.cautions),
        *map(Paragraph, dict.fromkeys(merged.glossary)),
    ]
    return Document(title, subtitle, [Section("Findings", summary_blocks), *merged.sections])


def _merge_chapters(chapters: list[Chapter]) -> Chapter:
    merged, blocks = Chapter(), defaultdict[str, list[Block]](list)
    for chapter in chapters:
        merged.findings += chapter.findings
        merged.cautions += chapter.cautions
        merged.scope += chapter.scope
        merged.glossary += chapter.glossary
        for section in chapter.sections:
            blocks[section.title] += section.blocks
    titles = [title for title in blocks if title not in _CLOSING_SECTIONS] + _CLOSING_SECTIONS
    merged.sections = [Section(title, blocks[title]) for title in titles if blocks[title]]
    return merged


def _build_provenance_chapter(run: Run) -> Chapter:
    return Chapter(
        sections=[
            Section(MISSING, list(_describe_skipped_tensors(run))),
            Section(METHOD, list(_describe_method(run))),
        ]
    )


def _describe_skipped_tensors(run: Run) -> Iterator[Block]:
    names_by_reason = defaultdict(list)
    for name, reason in run.get_skipped_tensors().items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        yield Folded(f"Left out: {reason}", format_count(len(names), "tensor"), Paragraph(", ".join(names)))
    if run.get_attr_values("left_out") and not names_by_reason:
        yield Paragraph("No tensor of the source was left out.")


def _describe_method(run: Run) -> Iterator[Block]:
    if calls := run.get_attr_values("call"):
        yield Code("\n".join(["import workbench as wb", "", *calls]))
    yield from map(Facts, _list_revisions(run))
    yield from map(Facts, run.get_attr_values("machine"))
    yield from (Facts(_format_limits(limits)) for limits in run.get_attr_values("limits"))
    if not run.get_attr_values("machine"):
        yield Paragraph("The tables carry no record of the machine that made them.")


def _list_revisions(run: Run) -> list[dict[str, str]]:
    return [{"Hub revision": revision} for revision in run.get_attr_values("revision") if revision]


def _format_limits(limits: Mapping[str, float]) -> dict[str, str]:
    """Format limits for display: {"read_gb_per_s": 11.23} becomes {"Limit, read": "11.2 GB/s"}."""
    formatted = {}
    for key, value in limits.items():
        name, _, unit = key.removesuffix("_per_s").rpartition("_")
        formatted[f"Limit, {name}"] = f"{value:,.1f} {unit.upper()}/s"
    return formatted


def _compare_metadata(runs: Mapping[str, Run]) -> Chapter:
    metadata_by_run = list(map(_collect_metadata, runs.values()))
    rows = [
        Row(None, [name, *(metadata.get(name, "not recorded") for metadata in metadata_by_run)])
        for name in dict.fromkeys(name for metadata in metadata_by_run for name in metadata)
        if len({metadata.get(name) for metadata in metadata_by_run}) > 1
    ]
    table = Table([Heading(text, is_number=False) for text in ("", *runs)], rows)
    return Chapter(sections=[Section("What differs between the runs", [table] if rows else [])])


def _collect_metadata(run: Run) -> dict[str, str]:
    """Collect a run's metadata. Distinct values of one key, as from several machines, are joined."""
    records = [
        *({"Source": source} for source in run.get_attr_values("source")),
        *_list_revisions(run),
        *run.get_attr_values("machine"),
        *map(_format_limits, run.get_attr_values("limits")),
    ]
    values: dict[str, dict[str, None]] = defaultdict(dict)
    for record in records:
        for name, value in record.items():
            values[name][str(value)] = None
    return {name: "; ".join(distinct) for name, distinct in values.items()}
