"""Records the ViT that initialized a HaploVL's pre-decoder, which is the default teacher in distillation.

The record is separate from config.json, so that a local path is not uploaded to the Hub with the model.
"""

import json
from pathlib import Path

from pixelvl.utils.names import resolve_location
from pixelvl_core.errors import InputError
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.storage.adapter_records import read_record

TEACHER_FILE = "teacher.json"


def write_teacher_record(directory: Path, vision: Location) -> None:
    """Record `vision` as the teacher of the model in `directory`."""
    (directory / TEACHER_FILE).write_text(json.dumps({"teacher": resolve_location(vision)}))


def read_teacher_record(model: Location) -> str:
    """Return the directory or Hub id of the teacher of `model`. Raise `InputError` if it is unrecorded or missing."""
    teacher = read_record(model, TEACHER_FILE).get("teacher")
    if not teacher:
        raise InputError(f"{str(model)!r} does not record the ViT that initialized it. Pass that ViT with --teacher.")
    if Path(teacher).is_absolute() and not Path(teacher).is_dir():
        raise InputError(f"The ViT that initialized the model is no longer at {teacher!r}. Pass it with --teacher.")
    return teacher
