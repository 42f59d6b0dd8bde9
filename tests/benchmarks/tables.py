"""Format benchmark results as Markdown and CSV rows."""

from tests.benchmarks.runner import OURS
from tests.benchmarks.targets import find_fastest, get_targets

COLUMNS = ("Work", "Ours", "Rate", "Fastest peer", "Its time", "Speed-up", "Limit", "Ours / limit", "Targets")
CSV_COLUMNS = ("work", "library", "case", "status", "check", "seconds", "min_seconds", "max_seconds")


def format_markdown_row(cells):
    return f"| {' | '.join(cells)} |"


def format_duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def build_summary_row(workload, results, limits):
    """Return one row's cells. Only correct results enter a ratio; `list_notes` reports the others."""
    correct = [result for result in results if result.status == "right"]
    peers = [result for result in correct if result.library != OURS]
    ours, peer = find_fastest(correct, f"^{OURS}"), find_fastest(peers)
    limit = workload.estimate_min_seconds(limits)
    cells = {"Work": workload.name, "Limit": format_duration(limit)}
    if peer:
        cells |= {"Fastest peer": peer.title, "Its time": format_duration(peer.seconds)}
    if ours:
        cells |= {
            "Ours": format_duration(ours.seconds),
            "Rate": workload.format_rate(ours.seconds),
            "Speed-up": f"{peer.seconds / ours.seconds:.2f}x" if peer else "-",
            "Ours / limit": f"{ours.seconds / limit:.2f}x",
        }
    else:
        cells["Ours"] = next((result.status for result in results if result.library == OURS), "not run")
    cells["Targets"] = (
        "; ".join(f"{t}: {_format_outcome(t, ours, peers, limit)}" for t in get_targets(workload)) or "-"
    )
    return [cells.get(column, "-") for column in COLUMNS]


def _format_outcome(target, ours, peers, limit):
    outcome = ours and target.evaluate(ours.seconds, peers, limit)
    if not outcome:
        return "not judged"
    is_met, measurement = outcome
    return f"{'met' if is_met else '**missed**'} ({measurement})"


def list_notes(workload, results):
    """Yield a line for each case that is wrong, failed or missing."""
    for result in results:
        if result.status != "right":
            prefix = "" if result.status == "missing" else f"{workload.name}: "
            time = f", {format_duration(result.seconds)}" if result.rounds else ""
            yield f"- {prefix}{result.title}: {result.status} ({result.detail}){time}"


def build_csv_rows(workload, results):
    for result in results:
        times = (result.seconds, min(result.rounds), max(result.rounds)) if result.rounds else ("", "", "")
        yield workload.name, result.library, result.label, result.status, result.detail, *times
