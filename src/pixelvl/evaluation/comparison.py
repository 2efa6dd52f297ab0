"""A paired comparison of two evaluation runs on the same rows."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pixelvl.evaluation.answer_log import RESULTS_FILE
from pixelvl.evaluation.intervals import compute_difference_interval
from pixelvl.evaluation.results import Sample, group_by_field, read_samples
from pixelvl.models.image_options import IMAGE_OPTIONS
from pixelvl_core.errors import InputError
from pixelvl_core.storage.formats import read_json

_COMPARED_SETTINGS = ("dtype", "int8", *IMAGE_OPTIONS, "max_new_tokens", "instruction", "box_format")
_MISMATCH_HINT = "Compare runs on the same data, with the same limit and scorer."


def compare_runs(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> dict[str, Any]:
    """Compare two runs of `pixelvl eval --data` on the rows that both scored.

    Args:
        first: The output directory of the baseline run.
        second: The output directory of the other run.

    Returns:
        Both accuracies, their `difference` (second minus first) and its `confidence_interval`, the same values for
        each of the `categories`, the task's `metrics` in both runs, the rows whose score `changed`, and the `settings`
        that differ.
    """
    first_samples, second_samples = read_samples(first), read_samples(second)
    if not all("score" in sample for sample in first_samples + second_samples):
        raise InputError("Only runs of `eval --data` have a score for each row. lmms-eval's --baseline compares tasks.")
    if len(first_samples) != len(second_samples):
        raise InputError(f"The runs have {len(first_samples)} and {len(second_samples)} rows. {_MISMATCH_HINT}")
    first_results, second_results = read_json(Path(first, RESULTS_FILE)), read_json(Path(second, RESULTS_FILE))
    first_settings, second_settings = first_results["settings"], second_results["settings"]
    _strip_instruction(first_samples, first_settings.get("instruction"))
    _strip_instruction(second_samples, second_settings.get("instruction"))
    # A task's question depends on the model's saved prompt and box format.
    compared_fields = ("reference", "scorer") if "task" in first_results else ("question", "reference", "scorer")
    pairs = _pair_samples(first_samples, second_samples, compared_fields)
    if not pairs:
        raise InputError(f"No row was answered in both runs. {_MISMATCH_HINT}")
    categories = {name: _summarize_pairs(members) for name, members in group_by_field(pairs, "category").items()}
    different_settings = {
        name: [first_settings[name], second_settings[name]]
        for name in _COMPARED_SETTINGS
        if name in first_settings and name in second_settings and first_settings[name] != second_settings[name]
    }
    metrics = {
        name: [first_results[name], second_results[name]]
        for name in first_results.get("intervals", {})
        if name in second_results
    }
    details = {"categories": categories, "metrics": metrics, "changed": _list_changed_rows(pairs)}
    return _summarize_pairs(pairs) | details | {"settings": different_settings}


def _strip_instruction(samples: Sequence[Sample], instruction: str | None) -> None:
    """Remove the run's `instruction` from each question, so that runs with different instructions can be paired."""
    for sample in samples:
        if instruction and "question" in sample:
            sample["question"] = sample["question"].removesuffix(f"\n{instruction}")


def _pair_samples(
    first_samples: Sequence[Sample], second_samples: Sequence[Sample], compared_fields: Sequence[str]
) -> list[Sample]:
    """Return the first run's samples, each with its `second` sample, for the rows that both runs scored."""
    pairs = []
    for first, second in zip(first_samples, second_samples, strict=True):
        if first["score"] is None or second["score"] is None:
            continue
        different_fields = [field for field in compared_fields if first[field] != second[field]]
        # The directory is ignored, because the data may have moved and embedded images are saved with each run.
        if [Path(path).stem for path in first["media"]] != [Path(path).stem for path in second["media"]]:
            different_fields.insert(0, "media")
        if different_fields:
            raise InputError(f"Row {first['row']} differs in its {different_fields[0]}. {_MISMATCH_HINT}")
        pairs.append(first | {"second": second})
    return pairs


def _list_changed_rows(pairs: Sequence[Sample]) -> list[dict[str, Any]]:
    """Return the rows whose score changed, from the largest loss to the largest gain. Partial credit counts."""
    changed_rows = []
    for pair in pairs:
        samples = (pair, pair["second"])
        score_name = "partial_score" if samples[0]["score"] == samples[1]["score"] else "score"
        first_score, second_score = (sample.get(score_name, sample["score"]) for sample in samples)
        if first_score != second_score:
            changed_rows.append(
                {name: pair[name] for name in ("row", "id", "media", "reference")}
                | {"first": pair["prediction"], "second": pair["second"]["prediction"]}
                | {"first_score": first_score, "second_score": second_score}
            )
    return sorted(changed_rows, key=lambda row: row["second_score"] - row["first_score"])


def _summarize_pairs(pairs: Sequence[Sample]) -> dict[str, Any]:
    differences = [pair["second"]["score"] - pair["score"] for pair in pairs]
    return {
        "rows": len(pairs),
        "first": fmean(pair["score"] for pair in pairs),
        "second": fmean(pair["second"]["score"] for pair in pairs),
        "difference": fmean(differences),
        "confidence_interval": list(compute_difference_interval(differences, [pair["group"] for pair in pairs])),
        "better": sum(difference > 0 for difference in differences),
        "worse": sum(difference < 0 for difference in differences),
    }
