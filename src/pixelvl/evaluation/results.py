"""Scores answers, and builds the content of results.json and samples.jsonl."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pixelvl.evaluation.answer_log import SAMPLES_FILE, Answer
from pixelvl.evaluation.inference_runner import get_tokens
from pixelvl.evaluation.intervals import compute_accuracy_interval, compute_jackknife_intervals
from pixelvl.evaluation.questions import Question
from pixelvl.evaluation.scorers import SCORERS
from pixelvl.evaluation.scorers.answer_cleanup import clean_answer
from pixelvl.evaluation.scorers.answer_text import extract_final_answer, normalize_answer
from pixelvl.evaluation.scorers.base import OfficialScorer
from pixelvl.tasks import BoxFormat, DetectionTask, ExtractionTask, Task
from pixelvl.tasks.base import Target
from pixelvl.tasks.confidence import round_confidences
from pixelvl.tasks.detection import get_pixel_objects
from pixelvl.tasks.detection_metrics import serialize_objects
from pixelvl_core.errors import InputError

Sample = dict[str, Any]

_SHORT_ANSWER_SCORERS = ("exact", "vqa", "relaxed", "chartqa", "vqav2", "anls")


def build_samples(questions: Sequence[Question], answers: dict[int, Answer], scorer_name: str) -> list[Sample]:
    """Return an unscored sample for each question. Questions about the same images have the same `group`."""
    samples, group_ids = [], dict[str, int]()
    for question in questions:
        answer, references = answers[question.index], question.context.references
        sample = {
            "row": question.index + 1,
            "id": question.row_id,
            "media": [],  # set when the files are saved
            "question": question.context.question,
            "prediction": answer["prediction"],
            "reference": references[0] if len(references) == 1 else references,
            "parsed": answer["prediction"] or None,
            "score": None,
            "scorer": scorer_name,
            "category": question.category,
            "group": group_ids.setdefault(question.media_key or question.key, len(group_ids)),
        }
        samples.append(sample | ({"reasoning": answer["reasoning"]} if "reasoning" in answer else {}))
    return samples


def apply_scorer(
    scorer_name: str, questions: Sequence[Question], samples: Sequence[Sample], box_format: BoxFormat | None
) -> dict[str, Any]:
    """Set each sample's `parsed` and `score` with a built-in scorer, and return that scorer's other metrics."""
    scorer_class = SCORERS[scorer_name]
    predictions = [sample["prediction"] for sample in samples]
    if issubclass(scorer_class, OfficialScorer):
        predictions = [clean_answer(sample["prediction"], sample["question"]) for sample in samples]
    metrics = scorer_class(keep_in_memory=True).compute(
        predictions=predictions,
        references=[question.context.references for question in questions],
        questions=[question.context.question for question in questions],
        image_sizes=[question.context.image_size for question in questions],
        box_format=box_format,
    )
    for sample, parsed, score in zip(samples, metrics.pop("parsed"), metrics.pop("scores"), strict=True):
        sample.update(parsed=parsed, score=score)
    return metrics


def apply_task(
    task: Task, questions: Sequence[Question], answers: dict[int, Answer], samples: Sequence[Sample]
) -> dict[str, Any]:
    """Set each sample's `parsed`, `score` and confidences, and return the task's metrics with their `intervals`."""
    predictions, targets = [], []
    for question, sample in zip(questions, samples, strict=True):
        answer, target = answers[question.index], question.target or Target(None)
        tokens = get_tokens(answer)
        prediction = task.parse(answer["prediction"], target, tokens)
        predictions.append(prediction)
        targets.append(target)
        sample.update(parsed=prediction, score=task.score(prediction, target))
        sample["partial_score"] = task.compute_partial_score(prediction, target)
        if tokens:
            sample.update(round_confidences(task.compute_confidences(answer["prediction"], tokens)))
        if "baseline" in answer:
            sample["unconstrained_prediction"] = answer["baseline"]
        if isinstance(task, DetectionTask):
            sample["parsed"] = prediction and serialize_objects(prediction)
            sample["reference_boxes"] = serialize_objects(get_pixel_objects(target))

    def compute_scalar_metrics(indices: Sequence[int]) -> dict[str, float]:
        subset_metrics = task.compute_metrics([predictions[i] for i in indices], [targets[i] for i in indices])
        return {name: subset_metrics[name] for name in task.metric_names if name != "accuracy"}

    groups = [sample["group"] for sample in samples]
    metrics = task.compute_metrics(predictions, targets)
    intervals = compute_jackknife_intervals(compute_scalar_metrics, groups)
    if isinstance(task, ExtractionTask):
        free_answers = [str(sample.get("unconstrained_prediction", sample["prediction"])) for sample in samples]
        for name, outcomes in task.check_validity(free_answers).items():
            metrics[name], intervals[name] = fmean(outcomes), list(compute_accuracy_interval(outcomes, groups))
    return {"task": task.name, **metrics, "intervals": intervals}


def summarize_results(samples: Sequence[Sample], scorer_name: str, metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the scores of results.json, from scored samples and the scorer's or the task's own `metrics`."""
    summary = _summarize_samples(samples)
    categories = group_by_field(samples, "category")
    return {
        **summary,
        "wordy": sum(map(_is_wordy, samples)) if scorer_name in _SHORT_ANSWER_SCORERS else 0,
        "scorer": scorer_name,
        **{name: value for name, value in metrics.items() if name not in summary},
        "categories": {name: _summarize_samples(members) for name, members in categories.items()},
        "scorers": {scorer_name: summary},
    }


def group_by_field(samples: Sequence[Sample], field: str) -> dict[str, list[Sample]]:
    """Return the samples for each value of `field` other than None, sorted by that value."""
    groups = defaultdict(list)
    for sample in samples:
        if sample[field] is not None:
            groups[sample[field]].append(sample)
    return dict(sorted(groups.items()))


def read_samples(run: str | os.PathLike[str]) -> list[Sample]:
    """Read an evaluation's samples.

    Args:
        run: The output directory of a finished `pixelvl eval`.

    Returns:
        The rows of its samples.jsonl.
    """
    try:
        return [json.loads(line) for line in Path(run, SAMPLES_FILE).read_bytes().splitlines()]
    except (OSError, ValueError) as error:
        raise InputError(
            f"{os.fspath(run)!r} has no readable {SAMPLES_FILE}. Name the --out of a finished `pixelvl eval --data`."
        ) from error


def _is_wordy(sample: Sample) -> bool:
    """Return whether the answer is scored as wrong although it contains a reference among other words."""
    if sample["score"]:
        return False
    references = [sample["reference"]] if isinstance(sample["reference"], str) else sample["reference"]
    answer = normalize_answer(extract_final_answer(sample["prediction"]))
    return any(
        f" {reference} " in f" {answer} " and reference != answer for reference in map(normalize_answer, references)
    )


def _summarize_samples(samples: Sequence[Sample]) -> dict[str, Any]:
    scores = [sample["score"] for sample in samples]
    return {
        "accuracy": fmean(scores),
        "confidence_interval": list(compute_accuracy_interval(scores, [sample["group"] for sample in samples])),
        "rows": len(samples),
        "unparsed": sum(sample["parsed"] is None for sample in samples),
    }
