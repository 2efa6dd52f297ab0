"""Selects the task of a run, and formats the run's rows for it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from pixelvl.data.rows import Rows
from pixelvl.data.streams import StreamedRows
from pixelvl.models.protocols import Processor
from pixelvl.models.serialization.locations import ModelLocation
from pixelvl.tasks import Task, load_box_format, load_task
from pixelvl.tasks.inference import build_task, select_task_name
from pixelvl.tasks.json_schemas import load_schema
from pixelvl.training.sft.config import PixelSFTConfig
from pixelvl_core.errors import InputError

_SourceT = TypeVar("_SourceT", bound=Rows | StreamedRows)


def select_training_task(
    sources: Sequence[Rows | StreamedRows], location: ModelLocation, processor: Processor, args: PixelSFTConfig
) -> Task | None:
    """Return the task that `args` name or that all sources share, or None for free text.

    Args:
        sources: The training sources.
        location: The model that the run starts from, whose box format is the default.
        processor: Its processor, with the run's image settings.
        args: The run's options. Pixel supervision and distillation have a task only if they name one.
    """
    schema = None if args.schema is None else load_schema(args.schema)
    is_pretraining = args.pixel_supervision or args.distill
    requested_name = "text" if is_pretraining and args.task is None and schema is None else args.task
    name = select_task_name(requested_name, sources, saved_task=load_task(location), has_schema=schema is not None)
    if args.box_format and name != "detection":
        raise InputError(f"box_format is {args.box_format!r}, but the task is {name}. Remove it.")
    return build_task(
        name, sources, schema=schema, get_box_format=lambda: load_box_format(location, processor, args.box_format)
    )


def format_source(source: _SourceT, task: Task | None) -> _SourceT:
    """Return `source` with the task's prompt and canonical answers, and with the task in its summary."""
    if task is None:
        return source
    return replace(source, transform=task.format_example, notes=(*source.notes, f"Task: {task.describe()}"))
