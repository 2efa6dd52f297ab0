"""Saves a task with a model, and loads it."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pixelvl.loading import load_processor
from pixelvl.models.families import get_model_family
from pixelvl.models.protocols import Processor
from pixelvl.models.serialization.locations import locate_model
from pixelvl.models.serialization.task_file import TASK_FILE, resolve_model_file
from pixelvl.tasks.base import Task
from pixelvl.tasks.box_formats import BoxFormat, ResizeLimits
from pixelvl.tasks.classification import ClassificationTask
from pixelvl.tasks.detection import DetectionTask
from pixelvl.tasks.extraction import ExtractionTask
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.storage.formats import check_format_version, read_json

FORMAT_VERSION = 1
_TASK_CLASSES: dict[str, type[Task]] = {cls.name: cls for cls in (ClassificationTask, ExtractionTask, DetectionTask)}


def serialize_task(task: Task) -> dict[str, Any]:
    """Return the content of task.json."""
    return {"format_version": FORMAT_VERSION, "task": task.name, **asdict(task)}


def save_task(task: Task, directory: Path) -> None:
    """Write `task` to task.json in a model's or an adapter's `directory`."""
    (directory / TASK_FILE).write_text(json.dumps(serialize_task(task), indent=2) + "\n", encoding="utf-8")


def load_task(model: Location, processor: Processor | None = None) -> Task | None:
    """Load the task that a model or an adapter was trained for.

    Args:
        model: A directory or a Hub id.
        processor: The processor in use, if its image settings may differ from the saved ones.

    Returns:
        The task, or None if the model has none.
    """
    if not (file := resolve_model_file(model, TASK_FILE)):
        return None
    record = read_json(file)
    try:
        check_format_version("task", record.pop("format_version"), FORMAT_VERSION)
        if box_format := record.get("box_format"):
            limits = box_format["resize_limits"]
            record["box_format"] = BoxFormat(box_format["name"], limits and ResizeLimits(*limits))
        task = _TASK_CLASSES[record.pop("task")](**record)
    except (KeyError, TypeError) as error:
        raise InputError(f"{os.fspath(file)!r} is damaged ({error!r}). Restore or remove it.") from error
    if isinstance(task, DetectionTask) and task.box_format.resize_limits and processor is not None:
        task = replace(task, box_format=BoxFormat.from_name(task.box_format.name, processor, "qwen2_5_vl"))
    return task


def load_box_format(model: Location, processor: Processor | None = None, name: str | None = None) -> BoxFormat:
    """Return the format in which a model writes boxes.

    That is the format of its saved task, or else its family's. A result that was tuned without a task writes fractions.

    Args:
        model: A directory or a Hub id.
        processor: The processor in use. The default is the saved one.
        name: A format to use instead.

    Returns:
        The format, whose `parse(answer, image_size)` gives labeled boxes in pixels.
    """
    location = locate_model(model)
    family_format_name = get_model_family(location.config).get_box_format_name(location.config)
    if name is None and isinstance(task := load_task(location, processor), DetectionTask):
        return task.box_format
    if name is None:
        is_tuned = family_format_name != "fractions" and (location.base or resolve_model_file(location, "recipe.yaml"))
        name = "fractions" if is_tuned else family_format_name
    return BoxFormat.from_name(name, processor or load_processor(location), family_format_name)
