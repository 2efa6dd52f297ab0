"""Selects the task of a source from its rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import TypeVar

from pixelvl.boxes import BOX_PATTERN
from pixelvl.data import examples
from pixelvl.data.examples import ClassLabels, Detections, Example
from pixelvl.data.rows import Rows
from pixelvl.data.sampling import SAMPLE_ROW_COUNT
from pixelvl.data.streams import StreamedRows
from pixelvl.tasks.base import Target, Task
from pixelvl.tasks.box_formats import BoxFormat
from pixelvl.tasks.classification import ClassificationTask
from pixelvl.tasks.detection import DetectionTask, asks_for_all_objects, get_query
from pixelvl.tasks.example_text import get_message_text, get_question, split_answer
from pixelvl.tasks.extraction import ExtractionTask
from pixelvl.tasks.json_schemas import Schema
from pixelvl.tasks.json_text import parse_json
from pixelvl_core.errors import InputError

TASK_NAMES = ("text", "classification", "extraction", "detection")

_ValueT = TypeVar("_ValueT")
_STREAM_ROW_COUNT = 10_000
_CLASSIFICATION_PROMPTS = {
    prompt.format(media_type=media_type)
    for prompt in (examples.CLASSIFICATION_PROMPT, examples.MULTI_LABEL_PROMPT)
    for media_type in ("image", "video")
}
_BOX_RECORD_KEYS = [{"label", key} for key in ("box", "bbox_2d")]


def detect_task_name(sources: Sequence[Rows | StreamedRows], saved_task: Task | None = None) -> str:
    """Determine the task from a seeded sample of each source's rows. A task applies only if it fits them all.

    Args:
        sources: The opened sources.
        saved_task: The model's task. Rows whose question is its prompt belong to it.

    Returns:
        One of `TASK_NAMES`.
    """
    sample = [example for source in sources for example in _iterate_examples(source, SAMPLE_ROW_COUNT)]
    if not sample:
        return "text"
    if all(map(_is_detection, sample)) and any(_has_boxes(example) for example in sample):
        return "detection"
    if not all(sum(message["role"] == "assistant" for message in example.messages) == 1 for example in sample):
        return "text"
    question = _get_only_value({get_question(example.prompt) for example in sample})
    if saved_task and question is not None and question == saved_task.prompt:
        return saved_task.name
    has_labels = all(isinstance(example.annotation, ClassLabels) for example in sample)
    if question in _CLASSIFICATION_PROMPTS or has_labels:
        return "classification"
    return "extraction" if all(map(_is_record, sample)) else "text"


def build_task(
    name: str,
    sources: Sequence[Rows | StreamedRows],
    *,
    schema: Schema | None = None,
    get_box_format: Callable[[], BoxFormat] = BoxFormat,
) -> Task | None:
    """Build a task from all rows of the sources, or from the first 10,000 of a stream.

    Args:
        name: One of `TASK_NAMES`.
        sources: The opened sources.
        schema: The JSON schema for extraction. The default is inferred from the answers.
        get_box_format: Returns the box format for detection.

    Returns:
        The task, or None for free text.
    """
    require_task_name(name)
    if name == "text":
        return None
    box_format = get_box_format() if name == "detection" else BoxFormat()
    target_reader = {
        "classification": ClassificationTask(classes=()),
        "extraction": ExtractionTask(schema={}),
        "detection": DetectionTask(box_format=box_format),
    }[name]
    targets: list[Target] = []
    questions, system_prompts = set[str | None](), set[str | None]()
    has_only_annotations, first_error = True, None
    for example in chain.from_iterable(map(_iterate_examples, sources)):
        try:
            targets.append(target_reader.read_target(example))
        except InputError as error:  # the row check reports it with its location
            first_error = first_error or error
            continue
        has_only_annotations &= isinstance(example.annotation, Detections)
        if name == "detection" and asks_for_all_objects(example):
            questions.add(sources[0].prompt or box_format.detection_prompt)
        else:
            questions.add(None if targets[-1].query else get_question(example.prompt))
        first_message = example.messages[0]
        system_prompts.add(get_message_text(first_message) if first_message["role"] == "system" else None)
    if not targets:
        reason = first_error or "Check it with `pixelvl data check`."
        raise InputError(f"{sources[0].name} has no row for the task {name}. {reason}")

    declared_classes = [class_name for source in sources for class_name in source.classes]
    task: Task
    if name == "classification":
        task = ClassificationTask.from_targets(targets, declared_classes)
    elif name == "extraction":
        task = ExtractionTask.from_targets(targets, schema)
    else:
        task = DetectionTask.from_targets(targets, box_format, declared_classes if has_only_annotations else None)
    if len(questions) > 1 and questions <= _CLASSIFICATION_PROMPTS:  # some rows have one label and others a list
        questions = {max(questions, key=lambda question: "JSON list" in str(question))}
    return replace(task, prompt=_get_only_value(questions), system_prompt=_get_only_value(system_prompts))


def select_task_name(
    requested_name: str | None,
    sources: Sequence[Rows | StreamedRows],
    *,
    saved_task: Task | None = None,
    has_schema: bool = False,
) -> str:
    """Return the user's `--task`, or extraction if they gave `--schema`, or else the task that the rows show."""
    if requested_name is None:
        return "extraction" if has_schema else detect_task_name(sources, saved_task)
    require_task_name(requested_name)
    if has_schema and requested_name != "extraction":
        raise InputError(f"--schema is for extraction, and --task is {requested_name}. Drop one of them.")
    return requested_name


def require_task_name(name: str) -> None:
    """Raise `InputError` unless `name` is in `TASK_NAMES`."""
    if name not in TASK_NAMES:
        raise InputError(f"task is {name!r}. Use one of: {', '.join(TASK_NAMES)}.")


def _iterate_examples(source: Rows | StreamedRows, sample_size: int | None = None) -> Iterator[Example]:
    """Yield the readable examples that have an answer: of a seeded sample, or else of all rows in their order."""
    rows: Iterable[object]
    if sample_size is None and isinstance(source, Rows):
        rows = source.rows
    else:
        rows = (row for _, row in islice(source.iterate_shuffled(0), sample_size or _STREAM_ROW_COUNT))
    parser = source.parser
    for row in rows:
        with suppress(InputError):  # the row check reports it
            if (example := parser.parse(row)).completion:
                yield example


def _get_only_value(values: set[_ValueT]) -> _ValueT | None:
    return next(iter(values)) if len(values) == 1 else None


def _has_boxes(example: Example) -> bool:
    return isinstance(example.annotation, Detections) or bool(BOX_PATTERN.search(split_answer(example)[1]))


def _is_detection(example: Example) -> bool:
    if isinstance(example.annotation, Detections):
        return True
    if sum(message["role"] == "assistant" for message in example.messages) > 1:
        return False
    items = parse_json(split_answer(example)[1])
    is_box_list = isinstance(items, list) and all(
        isinstance(item, dict) and set(item) in _BOX_RECORD_KEYS for item in items
    )
    return is_box_list or get_query(example) is not None


def _is_record(example: Example) -> bool:
    """A list of scalars that answers the row's own question, such as coordinates or letters, is free text."""
    record = parse_json(split_answer(example)[1])
    if isinstance(record, list) and example.has_question:
        return all(isinstance(item, dict) for item in record)
    return record is not None
