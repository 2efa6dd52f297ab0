"""Answers rows that have no reference, and writes each with its own columns."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pixelvl.boxes import Box, draw_boxes
from pixelvl.data.columns import ColumnOption
from pixelvl.data.conversations import Conversation, get_parts
from pixelvl.data.examples import CLASSIFICATION_PROMPT, EXTRACTION_PROMPT, Example
from pixelvl.data.rows import Rows, compute_fingerprint
from pixelvl.data.sources import ReadOptions, Source, open_media_directory, open_rows, require_columns
from pixelvl.data.splits import HELD_OUT_SPLITS
from pixelvl.data.writers import require_new_table_path, write_table
from pixelvl.engine.grammar import Grammar
from pixelvl.evaluation.answer_log import Answer, AnswerLog
from pixelvl.evaluation.evaluated_model import EvaluatedModel, ModelSource, load_saved_task
from pixelvl.evaluation.inference_runner import InferenceRunner, Prompt, build_prompt, get_tokens
from pixelvl.evaluation.questions import parse_rows
from pixelvl.outputs import require_unused, write_directory_atomically, write_file_atomically
from pixelvl.tasks import ClassificationTask, DetectionTask, ExtractionTask, Task
from pixelvl.tasks.base import Target
from pixelvl.tasks.confidence import compute_joint_probability, compute_mean_probability, round_confidences
from pixelvl.tasks.detection import get_image_size, get_query
from pixelvl.tasks.detection_metrics import serialize_objects
from pixelvl.tasks.example_text import get_question
from pixelvl.tasks.extraction import MAX_DEFAULT_TOKENS
from pixelvl.tasks.grammar_options import build_grammar
from pixelvl.tasks.json_schemas import SchemaSource
from pixelvl.utils.names import get_public_name
from pixelvl_core.errors import InputError, require_positive_integers
from pixelvl_core.media.image_loading import load_image

_OUTPUT_COLUMNS = {"prediction", "prediction_reasoning", "cut_short", "prediction_error", "confidence"}
_TASK_COLUMNS = {"extraction": "field_confidence", "classification": "class_confidence", "detection": "boxes"}
_DEFAULT_ANSWER_TOKENS = 256


def predict(
    model: ModelSource,
    data: Source,
    out: str | os.PathLike[str],
    *,
    prompt: str | None = None,
    schema: SchemaSource | None = None,
    json: bool = False,
    regex: str | None = None,
    choices: Sequence[str] | None = None,
    draw: str | os.PathLike[str] | None = None,
    box_format: str | None = None,
    limit: int | None = None,
    split: str | None = None,
    batch_size: int = 8,
    max_new_tokens: int | None = None,
    media_root: str | None = None,
    allow_urls: bool = False,
    columns: ColumnOption = None,
    max_bad_share: float = 0.01,
    **loading: Any,
) -> dict[str, int]:
    """Answer each row, and write it with its own columns and a confidence.

    A model that was trained for a task needs only images. Until the run finishes, its answers are kept in a directory
    beside `out`, from which the same call resumes.

    Args:
        model: A model's or an adapter's location, or a loaded (model, processor).
        data: A directory of images and videos, or any source of rows, with or without answers.
        out: A new .jsonl, .csv or .parquet file.
        prompt: The question of a row that has none. It is appended to the last question of any other row.
        schema: Restricts answers to this JSON schema, or to the one in this file.
        json: Restricts answers to a JSON object.
        regex: Restricts answers to this regular expression.
        choices: Restricts answers to one of these texts.
        draw: A new directory, which receives each image with its predicted boxes.
        box_format: The format in which the model writes boxes. The default is its own.
        limit: The most rows to answer.
        split: The split to read. The default is a held-out one, or else `train`.
        batch_size: The most prompts that run at once.
        max_new_tokens: The token limit. The default is the task's or 256, and 4,096 more for a model that reasons.
        media_root: The directory in which relative media paths are resolved first.
        allow_urls: Whether to download media that rows name by URL.
        columns: Roles for columns, as `ROLE=NAME` strings or a dictionary.
        max_bad_share: The fraction of rows that may get an error in place of an answer.
        **loading: Arguments for `load_for_inference`.

    Returns:
        The number of rows that were `answered`, `cut_short` and `skipped`.
    """
    require_positive_integers(limit=limit, batch_size=batch_size, max_new_tokens=max_new_tokens)
    require_new_table_path(output_file := Path(out))
    if draw is not None:
        require_unused(draw)
    grammar = build_grammar(schema, json, regex, choices)
    log = AnswerLog(output_file.with_name(f"{output_file.name}.unfinished"))
    saved_task = load_saved_task(model, loading.get("base"))
    task = saved_task if grammar is None else _build_grammar_task(grammar, saved_task)
    has_boxes = draw is not None or box_format is not None or isinstance(task, DetectionTask)
    has_prompt = bool(prompt or (task and task.prompt))
    rows = _open_input(data, split, ReadOptions(media_root, allow_urls, columns, prompt), has_prompt)
    require_columns([rows], columns)
    reader = _RowReader(rows, task, grammar is not None, has_boxes)
    prompts, errors = parse_rows(rows, limit, reader.build_row_prompt, task, needs_answer=False)
    row_count = len(prompts) + len(errors)
    runner = InferenceRunner(rows, prompts, errors, max_bad_share, reader.read_prompt)

    evaluated = EvaluatedModel.load(model, log.processes.device, **loading)
    settings = evaluated.settings | {"data": get_public_name(data), "max_new_tokens": max_new_tokens}
    box_task = None
    if has_boxes:
        box_task = task if isinstance(task, DetectionTask) else DetectionTask()
        box_task = replace(box_task, box_format=evaluated.load_box_format(box_format))
    if grammar := grammar or (task.grammar if task else None):
        settings["grammar"] = compute_fingerprint(repr(grammar))
    is_task_only = task and all(row_prompt.is_constrained for row_prompt in prompts)
    answer_tokens = max(task.max_answer_tokens if task else 0, 0 if is_task_only else _DEFAULT_ANSWER_TOKENS)
    with log.lock_run(settings):
        answers = runner.run(
            evaluated,
            log,
            batch_size,
            max_new_tokens=max_new_tokens,
            answer_tokens=answer_tokens,
            grammar=grammar,
            logprobs=True,
        )
        log.processes.wait_for_everyone()
        if log.processes.is_main_process:
            outputs = {
                row_prompt.index: reader.build_columns(row_prompt, answers[row_prompt.index], box_task)
                for row_prompt in prompts
                if row_prompt.index in answers
            }
            with write_file_atomically(output_file) as file:
                write_table(file, list(_add_columns(rows, row_count, outputs, runner.format_errors())))
            if draw is not None:
                _draw_predictions(Path(draw), outputs, reader)
            log.discard_answers()
    cut_short_count = sum(answer["cut_short"] for answer in answers.values())
    return {"answered": len(answers), "cut_short": cut_short_count, "skipped": len(errors)}


@dataclass(frozen=True)
class _RowReader:
    """Builds each row's prompt and output columns. The user's own grammar applies to every row."""

    rows: Rows
    task: Task | None
    has_user_grammar: bool
    has_boxes: bool

    def read_prompt(self, index: int) -> Conversation:
        return self._build_conversation(self._read_example(index))

    def build_row_prompt(self, index: int, example: Example) -> Prompt:
        output_columns = _OUTPUT_COLUMNS | ({"boxes"} if self.has_boxes else set())
        if self.task:
            output_columns |= {_TASK_COLUMNS[self.task.name]}
        if conflicts := self.rows.rows[index].keys() & output_columns:
            raise InputError(f"The row has a column {min(conflicts)!r}, which would be overwritten. Rename it.")
        conversation = self._build_conversation(example)
        if not conversation or conversation[-1]["role"] != "user":
            raise InputError("The row has no user message to answer. Add one.")
        if len(conversation) == 1 and not get_question(conversation):
            raise InputError("The row has no question. Add --prompt, or name its field with --columns question=NAME.")
        is_constrained = self.has_user_grammar or (self.task is not None and self.task.applies_to(conversation))
        return build_prompt(index, conversation, is_constrained)

    def build_columns(self, prompt: Prompt, answer: Answer, box_task: DetectionTask | None) -> dict[str, Any]:
        text, tokens = answer["prediction"], get_tokens(answer)
        columns = {"prediction": text, "cut_short": answer["cut_short"]}
        if not tokens:  # as for reasoning that did not finish
            columns["confidence"] = None
        elif self.task and prompt.is_constrained:
            columns |= round_confidences(self.task.compute_confidences(text, tokens))
        else:
            compute_confidence = compute_joint_probability if prompt.is_constrained else compute_mean_probability
            columns["confidence"] = round_confidences(compute_confidence(tokens))
        if box_task and get_parts((example := self._read_example(prompt.index)).prompt):
            target = Target(None, get_image_size(example.prompt), get_query(example))
            columns["boxes"] = serialize_objects(box_task.parse(text, target, tokens) or [])
        if "reasoning" in answer:  # the row may have a `reasoning` column of its own
            columns["prediction_reasoning"] = answer["reasoning"]
        return columns

    def _read_example(self, index: int) -> Example:
        return self.rows.parser.parse(self.rows.rows[index], needs_answer=False)

    def _build_conversation(self, example: Example) -> Conversation:
        if self.task is None or self.rows.prompt not in (None, self.task.prompt):
            return example.prompt
        return self.task.build_prompt(example)


def _build_grammar_task(grammar: Grammar, saved_task: Task | None) -> Task | None:
    """Return the task that supplies a default prompt and the confidences for the user's schema or choices."""
    task: Task
    if grammar.json_schema is not None:
        task = ExtractionTask(schema=grammar.json_schema, max_answer_tokens=MAX_DEFAULT_TOKENS)
        prompt = EXTRACTION_PROMPT
    elif grammar.choices is not None:
        task, prompt = ClassificationTask.from_targets([], grammar.choices), CLASSIFICATION_PROMPT
    else:
        return None
    if saved_task and saved_task.name == task.name:
        return replace(task, prompt=saved_task.prompt, system_prompt=saved_task.system_prompt)
    return replace(task, prompt=prompt.format(media_type="image"))


def _open_input(data: Source, split: str | None, options: ReadOptions, has_prompt: bool) -> Rows:
    """A directory gives all of its media. Without a prompt, its labels are read, since they select a default one."""
    media_rows = None if split else open_media_directory(data, options)
    if media_rows and (has_prompt or any("video" in row for row in media_rows.rows)):
        return media_rows
    return open_rows(data, [split] if split else [*HELD_OUT_SPLITS, "train"], options=options)


def _add_columns(
    rows: Rows, row_count: int, outputs: dict[int, dict[str, Any]], errors: dict[int, str]
) -> Iterator[dict[str, Any]]:
    for index in range(row_count):
        row = rows.rows[index]
        error_columns = {"prediction": None, "cut_short": None, "prediction_error": errors.get(index)}
        yield (row if isinstance(row, dict) else {}) | outputs.get(index, error_columns)


def _draw_predictions(output_directory: Path, outputs: dict[int, dict[str, Any]], reader: _RowReader) -> None:
    """Save each image as `ROW-NAME.jpg`. The row number keeps images with the same name apart."""
    with write_directory_atomically(output_directory) as directory:
        for index, columns in outputs.items():
            if "boxes" not in columns:
                continue
            source = get_parts(reader.read_prompt(index))[-1]["image"]
            boxes = [Box(*entry["box"]) for entry in columns["boxes"]]
            captions = [f"{entry['label']} {entry['confidence']:.2f}" for entry in columns["boxes"]]
            name = f"{index + 1}-{source.stem[:100]}" if isinstance(source, Path) else str(index + 1)
            draw_boxes(load_image(source), boxes, captions).save(directory / f"{name}.jpg", quality=90)
