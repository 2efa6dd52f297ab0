"""Propagates a source model's license files and license metadata to derived models."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import metadata_load
from transformers.utils import cached_file
from yaml import YAMLError

from pixelvl_core.pretrained.loading import Location

LICENSE_FILE_PATTERNS = ["LICENSE*", "License*", "NOTICE*", "Notice*"]


def find_license_files(directory: Path) -> list[Path]:
    """Return the license and notice files in `directory`."""
    return sorted({file for pattern in LICENSE_FILE_PATTERNS for file in directory.glob(pattern) if file.is_file()})


def copy_license_files(source: Path, target: Path, label: str = "") -> None:
    """Copy license files from `source` to `target`. `label` is appended to their stems, to distinguish sources."""
    suffix = f"-{label}" if label else ""
    for file in find_license_files(source):
        with suppress(shutil.SameFileError):
            shutil.copyfile(file, target / f"{file.stem}{suffix}{file.suffix}")


def describe_source(location: Location, follow_base: bool = False) -> dict[str, str]:
    """Build an entry of a configuration's `sources` from a model card.

    Args:
        location: The source model's directory or Hub repository.
        follow_base: For a local directory, use its card's `base_model` as the id.

    Returns:
        The known values among `id`, `license` and `license_name`.
    """
    try:
        card = metadata_load(cached_file(location, "README.md")) or {}
    except (OSError, ValueError, YAMLError):
        card = {}
    license_fields = {name: card[name] for name in ("license", "license_name") if isinstance(card.get(name), str)}
    name: object = str(location)
    if os.path.isdir(location):
        name = card.get("base_model") if follow_base else None
    is_repo_id = isinstance(name, str) and not (os.path.exists(name) or os.path.isabs(name))
    return {"id": str(name), **license_fields} if is_repo_id else license_fields
