"""Publishes a model that is in memory. It implements `push_to_hub` for models, codebooks and trainers."""

import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from pixelvl.hub.publishing import push_to_hub
from pixelvl.loading import load_processor
from pixelvl.models.model_state import get_model_state, get_pixel_state
from pixelvl.models.protocols import Model, Processor
from pixelvl.models.serialization.locations import locate_model
from pixelvl.models.serialization.provenance import copy_source_files, get_derived_sources
from pixelvl.models.serialization.task_file import copy_task_file
from pixelvl.models.vision_language_model import VisionLanguageModel
from pixelvl_core.errors import InputError
from tokenization_pixel import PixelCodebookConfig


def push_loaded(
    model: Model,
    repo_id: str,
    *,
    processor: Processor | None = None,
    max_shard_size: int | str = "50GB",
    tags: list[str] | str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> CommitInfo | None:
    """Save `model` to a temporary directory and publish that with `push_to_hub`.

    Args:
        model: A model, a PEFT model or a codebook.
        repo_id: The target repository.
        processor: By default the processor of the model's trainer, or else that of its source checkpoint.
        max_shard_size: As in `save_pretrained`.
        tags: Additional tags for the card.
        token: An access token. Any value that is not a string selects the stored token.
        **options: Passed to `push_to_hub`, except those that are None.

    Returns:
        The commit, or None after a dry run.
    """
    with tempfile.TemporaryDirectory(prefix="pixelvl-model-") as directory:
        if model.config.model_type == PixelCodebookConfig.model_type:
            model.save_pretrained(directory, max_shard_size=max_shard_size)
        else:
            _save_for_upload(model, processor or get_model_state(model).processor, Path(directory), max_shard_size)
        options = {name: value for name, value in options.items() if value is not None}
        extra_tags = [tags] if isinstance(tags, str) else tags or []
        all_tags = [*(model.model_tags or []), *extra_tags]
        explicit_token = token if isinstance(token, str) else None
        return push_to_hub(directory, repo_id, tags=all_tags, token=explicit_token, **options).commit


def _save_for_upload(model: Model, processor: Processor | None, directory: Path, max_shard_size: int | str) -> None:
    source, pixel_state = model.name_or_path, get_pixel_state(model)
    if not (processor or source):
        raise InputError("A model is published with its processor. Call push_to_hub(..., processor=processor).")
    processor = processor or load_processor(locate_model(source, revision=pixel_state.stored_revision))
    if source:
        pixel_state.pixel_config.sources = get_derived_sources(source, pixel_state.pixel_config)
    VisionLanguageModel(model, processor).save(directory, max_shard_size=max_shard_size)
    if source:
        copy_source_files(source, directory)
    state = get_model_state(model)
    if state.location and state.processor is None:  # a model that a trainer has changed may have another task
        copy_task_file(state.location, directory)
