"""lmms-eval's tasks and ours, redirected to local copies of their data if there are any."""

import os
from collections.abc import Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import get_token
from lmms_eval.tasks import TaskManager

from pixelvl.evaluation.harness import TASKS_FOLDER
from pixelvl_core.errors import InputError

GROUP_NAMES = ("uvu", "haplovl")
LISA_TASK = "lisa_grounding"
LISA_FILE = "lisa_test.json"
_MAX_SEARCH_DEPTH = 3


class TaskCatalog(TaskManager):
    """The tasks that `pixelvl eval --tasks` can run.

    Args:
        include_path: A directory of the user's task files.
        local_data: A directory that has copies of datasets under their Hub ids, as in `lmms-lab-encoder/POPE`.
    """

    def __init__(self, include_path: str | None = None, local_data: str | None = None) -> None:
        for flag, directory in (("--include-path", include_path), ("--local-data", local_data)):
            if directory is not None and not Path(directory).is_dir():
                raise InputError(f"{flag} {directory!r} is not a directory. Check the path.")
        user_paths = [os.path.abspath(include_path)] if include_path else []
        super().__init__(include_path=[str(TASKS_FOLDER), *user_paths], model_name="pixelvl")
        self.local_data = None if local_data is None else Path(local_data).resolve()
        self.lisa_file = _find_lisa_file(self.local_data) if self.local_data else None

    def expand_names(self, names: Sequence[str]) -> list[str]:
        """Return each task once. Our groups are replaced by their members, so that each is run and stored alone."""
        task_names: list[str] = []
        for name in filter(None, map(str.strip, ",".join(names).split(","))):
            if name not in self.all_tasks:
                suggestions = get_close_matches(name, self.all_tasks, 1)
                fix = f"Did you mean {suggestions[0]}?" if suggestions else "See `lmms-eval tasks list`."
                raise InputError(f"There is no task {name!r}. {fix}")
            task_names += self._get_config(name)["task"] if name in GROUP_NAMES else [name]
        return list(dict.fromkeys(task_names))

    def _get_config(self, name: str) -> dict[str, Any]:
        config = super()._get_config(name)
        if not get_token():  # many tasks require a token for public data
            (config.get("dataset_kwargs") or {}).pop("token", None)
        if name == LISA_TASK and self.lisa_file:
            config["dataset_kwargs"] = {"data_files": {"test": str(self.lisa_file)}}
            directories = (self.lisa_file.parent, self.local_data)
            config["process_docs"] = partial(config["process_docs"], directories=directories)
        return config


def _find_lisa_file(directory: Path) -> Path | None:
    for depth in range(_MAX_SEARCH_DEPTH + 1):
        if files := sorted(directory.glob("*/" * depth + LISA_FILE)):
            return files[0]
    return None
