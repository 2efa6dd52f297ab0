"""Combines the user's options, the model's saved task and the rows into the task of an evaluation."""

from collections.abc import Callable
from dataclasses import replace

from pixelvl.data.rows import Rows
from pixelvl.tasks import BoxFormat, DetectionTask, ExtractionTask, Task
from pixelvl.tasks.inference import build_task, select_task_name
from pixelvl.tasks.json_schemas import SchemaSource, load_schema


def select_evaluation_task(
    rows: Rows,
    saved_task: Task | None,
    name: str | None,
    schema: SchemaSource | None,
    get_box_format: Callable[[], BoxFormat],
) -> Task | None:
    """Return the task that scores `rows`, or None for free text.

    Args:
        rows: The source.
        saved_task: The model's task. If the rows have that type of task, they get its prompt, schema and classes.
        name: The user's `--task`.
        schema: The user's `--schema`.
        get_box_format: Returns the box format. It is called only for detection.
    """
    json_schema = None if schema is None else load_schema(schema)
    name = select_task_name(name, [rows], saved_task=saved_task, has_schema=json_schema is not None)
    task = build_task(name, [rows], schema=json_schema, get_box_format=get_box_format)
    if task is None or saved_task is None or saved_task.name != name:
        return task
    if isinstance(task, DetectionTask) and isinstance(saved_task, DetectionTask):
        if not (task.classes and saved_task.classes):  # one of them has questions that name the objects
            return task
        if task.box_format.name != saved_task.box_format.name:  # the saved prompt asks for the saved format
            saved_task = replace(saved_task, prompt=task.prompt)
        saved_task = replace(
            saved_task, box_format=task.box_format, max_objects=max(task.max_objects, saved_task.max_objects)
        )
    if json_schema is not None and isinstance(saved_task, ExtractionTask):
        saved_task = replace(saved_task, schema=json_schema)
    max_answer_tokens = max(task.max_answer_tokens, saved_task.max_answer_tokens)
    return replace(saved_task, prompt=rows.prompt or saved_task.prompt, max_answer_tokens=max_answer_tokens)
