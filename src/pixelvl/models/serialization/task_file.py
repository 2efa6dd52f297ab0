"""The file that stores the task of a trained model. `pixelvl.tasks` defines its content."""

import os
import shutil
from pathlib import Path

from pixelvl.models.serialization.locations import ModelLocation
from pixelvl_core.pretrained.loading import Location
from pixelvl_core.storage.adapter_records import resolve_optional_file

TASK_FILE = "task.json"


def resolve_model_file(model: Location, name: str) -> Path | None:
    """Return the local path of a model's or an adapter's own file, or None. Offline, only a cached file is found."""
    revision = model.revision if isinstance(model, ModelLocation) and not model.base else None
    return resolve_optional_file(
        os.fspath(model), name, revision=revision, _raise_exceptions_for_connection_errors=False
    )


def copy_task_file(model: Location, output_directory: Path) -> None:
    """Copy the task of `model`, if it has one, to the directory of a model that gives the same answers."""
    if file := resolve_model_file(model, TASK_FILE):
        shutil.copyfile(file, output_directory / TASK_FILE)
