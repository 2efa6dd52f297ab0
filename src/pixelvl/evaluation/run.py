"""One evaluation on a user's data."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from pixelvl.data.columns import ColumnOption
from pixelvl.data.rows import compute_fingerprint
from pixelvl.data.sources import ReadOptions, Source, open_rows, require_columns
from pixelvl.data.splits import HELD_OUT_SPLITS
from pixelvl.evaluation.answer_log import AnswerLog
from pixelvl.evaluation.custom_scorer import CustomScorer
from pixelvl.evaluation.evaluated_model import EvaluatedModel, ModelSource, load_saved_task
from pixelvl.evaluation.inference_runner import InferenceRunner
from pixelvl.evaluation.media_files import set_media_paths
from pixelvl.evaluation.questions import Question, QuestionReader
from pixelvl.evaluation.report import REPORT_FILE, render_report
from pixelvl.evaluation.results import apply_scorer, apply_task, build_samples, summarize_results
from pixelvl.evaluation.scorers import SCORERS
from pixelvl.evaluation.scorers.answer_cleanup import CLEANUP_DESCRIPTION
from pixelvl.evaluation.scorers.base import OfficialScorer
from pixelvl.evaluation.scorers.selection import select_scorer
from pixelvl.evaluation.task_selection import select_evaluation_task
from pixelvl.models.image_options import count_views_and_tokens, summarize_views
from pixelvl.tasks import DetectionTask, ExtractionTask
from pixelvl.tasks.json_schemas import SchemaSource
from pixelvl.tasks.user_functions import is_function_reference
from pixelvl.utils.names import get_public_name
from pixelvl_core.errors import InputError, require_positive_integers

_EXTRA_ANSWER_TOKENS = 32
_MAX_TEXT_TOKENS = 1024


def evaluate_data(
    model: ModelSource,
    data: Source,
    out: str | os.PathLike[str],
    *,
    task: str | None = None,
    schema: SchemaSource | None = None,
    box_format: str | None = None,
    constrain: bool = True,
    scorer: str | Callable[..., float] | None = None,
    instruction: str | None = None,
    prompt: str | None = None,
    limit: int | None = None,
    split: str | None = None,
    batch_size: int = 8,
    max_new_tokens: int | None = None,
    media_root: str | None = None,
    allow_urls: bool = False,
    columns: ColumnOption = None,
    max_bad_share: float = 0.01,
    **loading: Any,
) -> dict[str, Any]:
    """Score a model, and write `results.json`, `samples.jsonl` and `report.html`.

    Under `accelerate launch` the processes split the questions.

    Args:
        model: A model's or an adapter's location, or a loaded (model, processor).
        data: A source of rows with answers.
        out: A new directory. If it holds this run unfinished, the run resumes.
        task: `text`, `classification`, `extraction` or `detection`. The default is inferred from the rows.
        schema: The JSON schema for extraction, or its file. The default is the model's, or else inferred.
        box_format: The format in which the model writes boxes. The default is its own.
        constrain: Whether the task's grammar restricts the answers.
        scorer: A built-in scorer's name, `FILE.py:FUNCTION`, or a function of (prediction, reference) that returns a
            number from 0 to 1. A built-in one reads the rows as free text unless `task` or `schema` is given.
        instruction: A line to add to every question.
        prompt: The question of a row that has none. It is appended to the last question of any other row.
        limit: The most rows to score.
        split: The split to read. The default is a held-out one.
        batch_size: The most prompts that run at once.
        max_new_tokens: The token limit. The default follows from the task, or from the longest reference.
        media_root: The directory in which relative media paths are resolved first.
        allow_urls: Whether to download media that rows name by URL.
        columns: Roles for columns, as `ROLE=NAME` strings or a dictionary.
        max_bad_share: The fraction of rows that may be invalid. They are reported and not scored.
        **loading: Arguments for `load_for_inference`, such as `dtype`, `thinking` or `do_image_splitting`.

    Returns:
        The content of `results.json`.
    """
    require_positive_integers(limit=limit, batch_size=batch_size, max_new_tokens=max_new_tokens)
    scorer_name, custom_scorer = _resolve_scorer(scorer)
    log = AnswerLog(Path(out))
    read_options = ReadOptions(media_root, allow_urls, columns, prompt)
    rows = open_rows(data, [split] if split else HELD_OUT_SPLITS, options=read_options)
    require_columns([rows], columns)
    # The model is loaded as late as possible, so that errors in the data are reported first.
    get_model = cache(partial(EvaluatedModel.load, model, log.processes.device, **loading))
    task_name = "text" if scorer_name and task is None and schema is None else task
    selected_task = select_evaluation_task(
        rows,
        load_saved_task(model, loading.get("base")),
        task_name,
        schema,
        lambda: get_model().load_box_format(box_format),
    )
    reader = QuestionReader(rows, selected_task, instruction)
    questions, errors = reader.read_questions(limit)
    if scorer_name:
        questions = _remove_unreadable_references(scorer_name, questions, errors)
    elif not (selected_task or custom_scorer):
        scorer_name = select_scorer([question.context for question in questions])
    runner = InferenceRunner(rows, questions, errors, max_bad_share, reader.read_prompt)
    has_boxes = scorer_name == "boxes" or isinstance(selected_task, DetectionTask)
    if box_format and not has_boxes:
        raise InputError(f"box_format is {box_format!r}, but the rows are not scored as boxes. Drop it.")

    evaluated = get_model()
    model_box_format = evaluated.load_box_format(box_format) if has_boxes else None
    longest_reference = max(len(text) for question in questions for text in question.context.references)
    answer_tokens = min(_EXTRA_ANSWER_TOKENS + longest_reference, _MAX_TEXT_TOKENS)
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens}
    settings: dict[str, Any] = evaluated.settings | {"data": get_public_name(data), "split": split, "limit": limit}
    if selected_task:
        grammar = selected_task.grammar if constrain else None
        answer_tokens = max(selected_task.max_answer_tokens, 0 if grammar else _EXTRA_ANSWER_TOKENS)
        options |= {"grammar": grammar, "logprobs": True}
        if isinstance(selected_task, ExtractionTask) and grammar:  # `json_validity` is measured without the grammar
            options["baseline_options"] = {"grammar": None, "logprobs": False}
        settings |= {"task": selected_task.name, "grammar": grammar and compute_fingerprint(repr(grammar))}
    settings |= {"instruction": instruction, "max_new_tokens": max_new_tokens or answer_tokens}
    if prompt:
        settings["prompt"] = prompt

    with log.lock_run(settings):
        answers = runner.run(evaluated, log, batch_size, answer_tokens=answer_tokens, **options)
        questions = [question for question in questions if question.index in answers]
        name = custom_scorer.name if custom_scorer else scorer_name or settings["task"]
        samples = build_samples(questions, answers, name)
        metrics = apply_task(selected_task, questions, answers, samples) if selected_task else {}
        if scorer_name:
            metrics = apply_scorer(scorer_name, questions, samples, model_box_format) | metrics
        if custom_scorer:
            for question, sample in zip(questions, samples, strict=True):
                sample["score"] = custom_scorer.score(sample["prediction"], question, rows)

        results: dict[str, Any] = summarize_results(samples, name, metrics) | {"skipped": len(errors)}
        results["cut_short"] = sum(bool(answer.get("cut_short")) for answer in answers.values())
        image_sizes = {question.media_key: question.image_sizes for question in questions}.values()
        results["images"] = summarize_views(count_views_and_tokens(evaluated.processor, chain(*image_sizes)))
        results["settings"] = settings | {"batch_size": batch_size}
        if model_box_format:
            results["settings"]["box_format"] = model_box_format.name
        if scorer_name and issubclass(SCORERS[scorer_name], OfficialScorer):
            results["settings"]["clean_up"] = CLEANUP_DESCRIPTION

        def write_media_and_report(directory: Path) -> None:
            set_media_paths(samples, reader.read_prompt, directory, Path(out))
            page = render_report(results, samples, reader.read_prompt)
            (directory / REPORT_FILE).write_text(page, encoding="utf-8", errors="backslashreplace")

        invalid_samples = [
            {"row": index + 1, "prediction": None, "score": None, "error": message}
            for index, message in runner.format_errors().items()
        ]
        all_samples = sorted(samples + invalid_samples, key=lambda sample: sample["row"])
        log.save_results(results, all_samples, write_media_and_report)
    return results


def _resolve_scorer(scorer: str | Callable[..., float] | None) -> tuple[str | None, CustomScorer | None]:
    """Return the name of a built-in scorer, or the user's own."""
    if scorer is None or (isinstance(scorer, str) and scorer in SCORERS):
        return scorer, None
    if isinstance(scorer, str) and not is_function_reference(scorer):
        raise InputError(f"There is no scorer {scorer!r}. Pass FILE.py:FUNCTION, or one of: {', '.join(SCORERS)}.")
    return None, CustomScorer.load(scorer)


def _remove_unreadable_references(
    scorer_name: str, questions: Sequence[Question], errors: dict[int, str]
) -> list[Question]:
    """Return the questions whose reference the scorer can parse, and add the others to `errors`."""
    scorer = SCORERS[scorer_name](keep_in_memory=True)
    for question in questions:
        reference = question.context.references[0]
        if scorer.parse_reference(reference, question.context) is None:
            message = f"The scorer {scorer_name} cannot read the reference {reference[:80]!r}. Choose another."
            errors[question.index] = message
    return [question for question in questions if question.index not in errors]
