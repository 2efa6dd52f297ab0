"""A few conversations of the kind that a run trained on, for comparing its result with a converted copy."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pixelvl.data.conversations import Conversation
from pixelvl.data.rows import Rows, translate_open_errors
from pixelvl.data.sources import ReadOptions, open_stream
from pixelvl.utils.photographs import HELD_OUT_PHOTOGRAPHS
from pixelvl.utils.recipe_files import read_recipe
from pixelvl_core.errors import InputError

SAMPLE_ROW_COUNT = 8
_MAX_SCANNED_ROWS = 64  # per source, since training skips invalid rows too
_IN_MEMORY_SOURCE = "a dataset"  # how recipe.yaml names a source that was a Python object


@dataclass(frozen=True)
class RunSample:
    """Conversations with answers.

    Attributes:
        conversations: At most `SAMPLE_ROW_COUNT`.
        description: Where they come from, as a phrase that follows "on".
        num_frames: The run's limit on the frames of a video.
    """

    conversations: list[Conversation]
    description: str
    num_frames: int | None = None


def load_run_sample(run_directory: str | os.PathLike[str]) -> RunSample:
    """Sample the data named in a run's `recipe.yaml`. If that fails, use a captioned photograph and record why."""
    try:
        return _sample_training_data(_read_run_recipe(Path(run_directory)))
    except InputError as error:
        reason = str(error).partition(". ")[0].removesuffix(".")
        return build_photograph_sample(f"the run's training rows are unavailable ({reason})")


def build_photograph_sample(reason: str) -> RunSample:
    """Return one conversation about a bundled photograph. `reason` says why no training rows are used."""
    photograph = HELD_OUT_PHOTOGRAPHS[0]
    question = [{"type": "image", "image": photograph.load()}, {"type": "text", "text": "Describe the image."}]
    answer = [{"type": "text", "text": photograph.caption}]
    conversation: Conversation = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return RunSample([conversation], f"one generic photograph and its caption, because {reason}")


def _read_run_recipe(directory: Path) -> dict[str, Any]:
    if directory.name.startswith("checkpoint-"):
        directory = directory.parent
    if not (directory / "recipe.yaml").is_file():
        raise InputError(f"{str(directory)!r} has no recipe.yaml")
    return read_recipe(directory / "recipe.yaml")


def _sample_training_data(recipe: dict[str, Any]) -> RunSample:
    data = recipe.get("data") or []
    sources = [str(source) for source in (data if isinstance(data, list) else [data]) if source != _IN_MEMORY_SOURCE]
    if not sources:
        raise InputError("recipe.yaml names no data file or dataset")
    sources = sources[:SAMPLE_ROW_COUNT]
    conversations: list[Conversation] = []
    for source in sources:
        conversations += islice(_iterate_conversations(source, recipe), SAMPLE_ROW_COUNT // len(sources))
    names = ", ".join(sources)
    if not conversations:
        raise InputError(f"found no readable row with an answer in {names}")
    return RunSample(conversations, f"{len(conversations)} training rows of {names}", recipe.get("num_frames"))


def _iterate_conversations(source: str, recipe: dict[str, Any]) -> Iterator[Conversation]:
    """A Hub dataset is streamed, not downloaded. Image URLs are never fetched, since the recipe may be another's."""
    options = ReadOptions(recipe.get("media_root"), False, recipe.get("columns"), recipe.get("prompt"))
    opened = open_stream(source, [recipe.get("split") or "train"], options=options)
    if isinstance(opened, Rows):
        rows = (row for _, row in opened.iterate_shuffled(0))
    else:
        rows = (row for _, row in opened.select_rows(iter(opened.stream)))
    with translate_open_errors(source):
        for row in islice(rows, _MAX_SCANNED_ROWS):
            try:
                yield opened.parser.parse(row).messages
            except InputError:
                continue
