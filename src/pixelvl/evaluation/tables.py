"""Formats evaluation results as text tables for the command line."""

from typing import Any

from pixelvl.models.image_options import describe_views
from pixelvl.utils.terminal import format_table

_TRUNCATION_NOTE = "{} answer(s) were truncated. Raise --max-new-tokens to get complete answers."
_ACCURACY_NOTES = {
    "extraction": "Accuracy counts records with no wrong field. Validity is measured without the constraint.",
    "detection": "Accuracy is the mean fraction of an image's boxes that match at an IoU of 0.5.",
}
_MAX_LISTED_ROWS = 20
_MAX_CELL_LENGTH = 32


def format_results_table(results: dict[str, Any]) -> str:
    """Format the results of `eval --data`, with a row per category, and a task's metrics per class or field."""
    summaries = [*results["categories"].items(), (f"all ({results['scorer']})", results)]
    rows = [
        (name, summary["rows"], f"{summary['accuracy']:.1%}", format_interval(summary), summary["unparsed"])
        for name, summary in summaries
    ]
    tables = [format_table([("", "rows", "accuracy", "95% interval", "unparsed"), *rows])]
    if "task" in results:
        tables.append(format_table([("", "score", "95% interval"), *list_metric_rows(results)]))
        breakdown = list_breakdown_rows(results)
        omitted_count = len(breakdown) - 1 - _MAX_LISTED_ROWS
        tables.append(format_table(breakdown[: 1 + _MAX_LISTED_ROWS]))
        if omitted_count > 0:
            tables[-1] += f"\n{omitted_count:,} more are in report.html."
    return "\n".join(["\n\n".join(tables), *list_notes(results)])


def list_metric_rows(results: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Return the name, the value and the interval of each of a task's metrics."""
    return [
        (name, f"{results[name]:.1%}", format_interval({"confidence_interval": bounds}))
        for name, bounds in results.get("intervals", {}).items()
    ]


def list_breakdown_rows(results: dict[str, Any]) -> list[tuple[str, ...]]:
    """Return a header, and a row for each of a task's classes or fields."""
    title, summaries = ("field", results["fields"]) if "fields" in results else ("class", results["classes"])
    columns = [name for name in next(iter(summaries.values()), {}) if name != "support"]
    rows = [
        (name, *("-" if summary[key] is None else f"{summary[key]:.1%}" for key in columns), str(summary["support"]))
        for name, summary in summaries.items()
    ]
    return [(title, *columns, "support"), *rows]


def list_notes(results: dict[str, Any]) -> list[str]:
    """Return the sentences that qualify the scores of `eval --data`."""
    notes = [f"F1 of yes: {results['f1']:.1%}"] if "f1" in results else []
    if "bleu" in results:
        notes.append(f"For captions, the accuracy column is chrF++. BLEU: {results['bleu']:.1%}")
    if results["scorer"] in _ACCURACY_NOTES:
        notes.append(_ACCURACY_NOTES[results["scorer"]])
    if results["images"]:
        notes.append(f"An image got {describe_views(results['images'])}.")
    if results["unparsed"]:
        notes.append(f"{results['unparsed']} answer(s) could not be parsed, and count as wrong.")
    if results["cut_short"]:
        notes.append(_TRUNCATION_NOTE.format(results["cut_short"]))
    if results["wordy"]:
        notes.append(
            f"{results['wordy']} answer(s) contain the reference among other words, and count as wrong. "
            "Try --instruction 'Answer with a single word or phrase.'"
        )
    if results["skipped"]:
        notes.append(f"{results['skipped']} row(s) were invalid and are excluded. samples.jsonl has their errors.")
    return notes


def format_tasks_table(results: dict[str, Any]) -> str:
    """Format the results of lmms-eval tasks, with a row per metric."""
    rows = [
        (task, summary["rows"], metric, f"{value:.4g}")
        for task, summary in results["tasks"].items()
        for metric, value in summary["metrics"].items()
    ]
    notes = [f"Not run: {task} {reason}." for task, reason in results["not_run"].items()]
    unanswered = results["unanswered"]
    if unanswered:
        notes.append(f"{len(unanswered)} row(s) got no answer, and count as wrong. The first is {unanswered[0]}")
    if results["cut_short"]:
        notes.append(_TRUNCATION_NOTE.format(results["cut_short"]))
    if results["images"]:
        notes.append(f"An image got {describe_views(results['images'])}.")
    return "\n".join([format_table([("task", "rows", "metric", "score"), *rows]), *notes])


def format_comparison_table(comparison: dict[str, Any]) -> str:
    """Format the paired comparison of two runs, with a row per category, and the rows that changed."""
    rows = [
        (
            name,
            summary["rows"],
            f"{summary['first']:.1%}",
            f"{summary['second']:.1%}",
            f"{summary['difference']:+.1%}",
            format_interval(summary, "+"),
            summary["better"],
            summary["worse"],
        )
        for name, summary in [*comparison["categories"].items(), ("all", comparison)]
    ]
    header = ("", "rows", "first", "second", "difference", "95% interval", "better", "worse")
    notes = [
        f"The runs differ in {name}: {first} and {second}." for name, (first, second) in comparison["settings"].items()
    ]
    tables = [format_table([header, *rows])]
    if metrics := comparison["metrics"]:
        metric_rows = [
            (name, f"{first:.1%}", f"{second:.1%}", f"{second - first:+.1%}")
            for name, (first, second) in metrics.items()
        ]
        tables.append(format_table([("", "first", "second", "difference"), *metric_rows]))
    if changed_rows := comparison["changed"]:
        tables.append(_format_changed_rows(changed_rows))
    return "\n".join(["\n\n".join(tables), *notes])


def _format_changed_rows(changed_rows: list[dict[str, Any]]) -> str:
    rows = [
        (
            row["row"],
            f"{row['first_score']:.2g} to {row['second_score']:.2g}",
            *(_truncate_text(str(row[name])) for name in ("reference", "first", "second")),
        )
        for row in changed_rows[:_MAX_LISTED_ROWS]
    ]
    table = format_table([("changed row", "score", "reference", "first", "second"), *rows])
    omitted_count = len(changed_rows) - len(rows)
    return f"{table}\n{omitted_count:,} more row(s) changed. --json lists all." if omitted_count else table


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[: _MAX_CELL_LENGTH - 3]}..."


def format_interval(results: dict[str, Any], sign: str = "") -> str:
    """Format `results["confidence_interval"]` as percentages. Pass `sign="+"` to always show the sign."""
    return " to ".join(f"{bound:{sign}.1%}" for bound in results["confidence_interval"])
